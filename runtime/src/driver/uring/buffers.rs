//! The ring of provided buffers, from which the kernel picks one when bytes arrive.

use crate::driver::page_size;
use crate::memory::{Arena, Chunk};
use io_uring::IoUring;
use io_uring::types::BufRingEntry;
use std::alloc::{self, Layout};
use std::io;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::{AtomicU16, Ordering};

/// The only group. It is never unregistered, so its id is never reused under a receive.
pub(super) const GROUP: u16 = 0;

/// The stock starts here, and does not shrink below it.
const LEAST_STOCK: usize = 16;
/// Refills between two looks at whether the stock is more than the load needs.
const REVIEW_PERIOD: u32 = 4096;

/// The kernel uses buffers in rotation, so a large stock is a large cache footprint. The stock
/// therefore doubles when it runs out, and halves when three quarters of it go unused.
pub(super) struct BufferRing {
    entries: NonNull<BufRingEntry>,
    layout: Layout,
    /// The block behind each entry. A buffer's id is its position in the ring.
    blocks: Box<[Option<Chunk>]>,
    tail: u16,
    arena: Rc<Arena>,
    stock: usize,
    wanted: usize,
    most: usize,
    ran_out: bool,
    peak_use: usize,
    refills: u32,
}

impl BufferRing {
    /// The result must outlive every receive on `ring`.
    pub(super) fn register(
        ring: &IoUring,
        arena: &Rc<Arena>,
        most: usize,
    ) -> io::Result<BufferRing> {
        let count = most.next_power_of_two();
        let layout = Layout::from_size_align(count * size_of::<BufRingEntry>(), page_size());
        let layout = layout.map_err(io::Error::other)?.pad_to_align();
        // SAFETY: the layout is at least one page.
        let entries = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })
            .ok_or(io::ErrorKind::OutOfMemory)?;
        let buffers = BufferRing {
            entries: entries.cast(),
            layout,
            blocks: vec![None; count].into(),
            tail: 0,
            arena: arena.clone(),
            stock: 0,
            wanted: LEAST_STOCK.min(most),
            most,
            ran_out: false,
            peak_use: 0,
            refills: 0,
        };
        // SAFETY: the memory holds `count` entries. The kernel reads it only for a receive, and the
        // driver is dropped only when none is in flight (rule 2).
        unsafe {
            ring.submitter().register_buf_ring_with_flags(
                entries.as_ptr() as u64,
                count as u16,
                GROUP,
                0,
            )
        }?;
        Ok(buffers)
    }

    /// Replaces the buffers that the kernel has used.
    #[inline]
    pub(super) fn refill(&mut self) {
        self.adapt();
        while self.stock < self.wanted {
            let position = usize::from(self.tail) & (self.blocks.len() - 1);
            if self.blocks[position].is_some() {
                // Its completion is still waiting behind an overflow.
                break;
            }
            let spare = self.blocks[position].insert(self.arena.take()).spare();
            // SAFETY: the mask keeps the position inside the allocation. The entry has no block, so
            // the kernel is done with it, and reads it again only after the tail has passed it.
            let entry = unsafe { self.entries.add(position).as_mut() };
            entry.set_addr(spare.as_mut_ptr() as u64);
            entry.set_len(spare.len() as u32);
            entry.set_bid(position as u16);
            self.tail = self.tail.wrapping_add(1);
            self.stock += 1;
        }
        // SAFETY: the tail is an aligned `u16` inside the first entry, which the setters skip.
        let tail =
            unsafe { AtomicU16::from_ptr(BufRingEntry::tail(self.entries.as_ptr()).cast_mut()) };
        tail.store(self.tail, Ordering::Release);
    }

    #[inline]
    fn adapt(&mut self) {
        self.peak_use = self.peak_use.max(self.wanted.saturating_sub(self.stock));
        self.refills += 1;
        if self.ran_out {
            self.wanted = self.most.min(self.wanted * 2);
        } else if self.refills < REVIEW_PERIOD {
            return;
        } else if self.peak_use * 4 <= self.wanted && self.wanted >= LEAST_STOCK * 2 {
            self.wanted /= 2;
        }
        (self.ran_out, self.peak_use, self.refills) = (false, 0, 0);
    }

    pub(super) fn ran_out(&mut self) {
        self.ran_out = true;
    }

    /// Takes out a buffer that a completion names.
    ///
    /// # Safety
    /// The kernel must have written `len` bytes to it.
    #[inline]
    pub(super) unsafe fn take(&mut self, id: u16, len: usize) -> Chunk {
        let mut block =
            self.blocks[usize::from(id)].take().expect("the kernel names a buffer once");
        self.stock -= 1;
        // SAFETY: the entry pointed at the block's spare room, and the caller vouches for `len`.
        unsafe { block.assume_filled(len) };
        block
    }
}

impl Drop for BufferRing {
    fn drop(&mut self) {
        // SAFETY: allocated with this layout. The kernel reads it only for a receive, and none is in
        // flight (rule 2).
        unsafe { alloc::dealloc(self.entries.as_ptr().cast(), self.layout) };
    }
}
