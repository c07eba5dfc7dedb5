//! Blocks for direct I/O that are registered with the ring, so that the kernel pins their pages once and
//! not for every call.

use crate::driver::file::Alignment;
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
    /// Each block is registered from its first aligned byte, whose address is at its number in `starts`.
    Registered {
        arena: Rc<Arena>,
        starts: Vec<usize>,
    },
    Refused,
}

impl RegisteredBlocks {
    /// `None` if all are in use, or there are none. Every call gives the same `size`.
    pub(super) fn take(&mut self, ring: &IoUring, size: usize) -> Option<Chunk> {
        if let RegisteredBlocks::Unneeded { budget } = *self {
            *self = register(ring, size, MOST.min(budget / (size + page_size())));
        }
        let RegisteredBlocks::Registered { arena, .. } = self else { return None };
        arena.take_cached()
    }

    /// The index under which this ring knows the block of `chunk`, for a call that begins at `start`.
    /// That must be where the block's registration does: Linux 6.4 to 6.6 can miscount an offset.
    #[inline]
    pub(super) fn index_of(&self, chunk: &Chunk, start: *const u8) -> Option<u16> {
        let RegisteredBlocks::Registered { arena, starts } = self else { return None };
        arena.number_of(chunk).filter(|&number| starts[usize::from(number)] == start.addr())
    }
}

#[cold]
fn register(ring: &IoUring, size: usize, count: usize) -> RegisteredBlocks {
    let arena = Arena::new(size, count);
    let mut blocks = Vec::from_iter((0..count as u16).map(|number| arena.numbered_block(number)));
    let vector = |block: &mut Chunk| {
        let whole = block.spare();
        let skipped = whole.as_ptr().addr().wrapping_neg() % Alignment::USUAL;
        libc::iovec { iov_base: whole[skipped..].as_mut_ptr().cast(), iov_len: size - skipped }
    };
    let vectors = Vec::from_iter(blocks.iter_mut().map(vector));
    let starts = vectors.iter().map(|vector| vector.iov_base.addr()).collect();
    // SAFETY: the kernel touches a block only for a request that names its index. Such a request holds that
    // very block, whose memory has not moved, since `index_of` reads the index from it.
    match unsafe { ring.submitter().register_buffers(&vectors) } {
        Ok(()) => RegisteredBlocks::Registered { arena, starts },
        Err(_) => RegisteredBlocks::Refused,
    }
}
