//! Blocks for direct I/O that are registered with the ring, so that the kernel pins their pages once and
//! not for every call.

use crate::driver::page_size;
use crate::memory::{Arena, Chunk};
use io_uring::IoUring;
use std::rc::Rc;

/// Enough for the calls that keep a disk busy.
const MOST: usize = 64;

pub(super) enum RegisteredBlocks {
    /// There has been no direct I/O yet. They may take this much locked memory.
    Unneeded {
        budget: usize,
    },
    Registered(Rc<Arena>),
    Refused,
}

impl RegisteredBlocks {
    /// `None` if all are in use, or there are none. Every call gives the same `size`.
    pub(super) fn take(&mut self, ring: &IoUring, size: usize) -> Option<Chunk> {
        if let RegisteredBlocks::Unneeded { budget } = *self {
            let count = MOST.min(budget / (size + 2 * page_size()));
            *self = register(ring, size, count).map_or(Self::Refused, Self::Registered);
        }
        let RegisteredBlocks::Registered(arena) = self else { return None };
        arena.take_cached()
    }

    /// The index under which this ring knows the block of `chunk`.
    #[inline]
    pub(super) fn index_of(&self, chunk: &Chunk) -> Option<u16> {
        let RegisteredBlocks::Registered(arena) = self else { return None };
        arena.number_of(chunk)
    }
}

#[cold]
fn register(ring: &IoUring, size: usize, count: usize) -> Option<Rc<Arena>> {
    let arena = Arena::new(size, count);
    let mut blocks = Vec::from_iter((0..count as u16).map(|number| arena.numbered_block(number)));
    let vector = |block: &mut Chunk| libc::iovec {
        iov_base: block.spare().as_mut_ptr().cast(),
        iov_len: size,
    };
    let vectors = Vec::from_iter(blocks.iter_mut().map(vector));
    // SAFETY: the kernel touches a block only for a request that names its index. Such a request holds that
    // very block, whose memory has not moved, since `index_of` reads the index from it.
    unsafe { ring.submitter().register_buffers(&vectors) }.ok()?;
    Some(arena)
}
