//! A core's cache of the small allocations that tasks live in.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ptr::NonNull;

/// The largest allocation that is kept.
const LARGEST: usize = 4096;

/// How many bytes of each size are kept. None under a sanitizer, which must see every free.
const KEPT: usize = if cfg!(ringfence_sanitize) { 0 } else { 1 << 20 };

/// Every size is a multiple of this.
const STEP: usize = align_of::<Spare>();

/// What is kept has this alignment, which `malloc` gives in any case.
const ALIGN: usize = 16;

/// A stack of freed allocations for each size.
pub(crate) struct Recycler([Stack; LARGEST / STEP + 1]);

type Stack = Cell<Option<NonNull<Spare>>>;

/// What a freed allocation holds.
#[derive(Clone, Copy)]
struct Spare {
    below: Option<NonNull<Spare>>,
    /// Its own, and those of all below it.
    bytes: usize,
}

impl Recycler {
    pub(crate) fn new() -> Recycler {
        Recycler([const { Cell::new(None) }; _])
    }

    /// The stack whose allocations have the [`layout`] of a `T`.
    fn stack<T>(&self) -> Option<&Stack> {
        const { assert!(size_of::<T>() >= size_of::<Spare>() && align_of::<T>() >= STEP) };
        self.0.get(size_of::<T>() / STEP).filter(|_| align_of::<T>() <= ALIGN)
    }

    /// Room for a `T`.
    pub(crate) fn take<T>(&self) -> NonNull<T> {
        if let Some(stack) = self.stack::<T>()
            && let Some(top) = stack.get()
        {
            // SAFETY: `give` wrote this, and the stack has owned it since.
            stack.set(unsafe { top.read() }.below);
            return top.cast();
        }
        // SAFETY: the size is not zero, as `stack` asserts.
        let room = NonNull::new(unsafe { alloc::alloc(layout::<T>()) });
        room.unwrap_or_else(|| alloc::handle_alloc_error(layout::<T>())).cast()
    }

    /// Takes back room, without dropping what was in it.
    ///
    /// # Safety
    /// It must have come from [`take`](Self::take) for the same type, and must not be used again.
    pub(crate) unsafe fn give<T>(&self, room: NonNull<T>) {
        if let Some(stack) = self.stack::<T>() {
            let below = stack.get();
            // SAFETY: this function wrote it, and the stack has owned it since.
            let bytes = size_of::<T>() + below.map_or(0, |below| unsafe { below.read() }.bytes);
            if bytes <= KEPT {
                // SAFETY: the room is ours again, and `stack` has checked its size and alignment.
                unsafe { room.cast().write(Spare { below, bytes }) };
                return stack.set(Some(room.cast()));
            }
        }
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(room.as_ptr().cast(), layout::<T>()) };
    }

    /// Frees all that is kept.
    pub(crate) fn clear(&self) {
        for (index, stack) in self.0.iter().enumerate() {
            let layout = Layout::from_size_align(index * STEP, ALIGN).expect("it is small");
            while let Some(top) = stack.get() {
                // SAFETY: the stack owns it, and holds only allocations of this layout.
                unsafe {
                    stack.set(top.read().below);
                    alloc::dealloc(top.as_ptr().cast(), layout);
                }
            }
        }
    }
}

impl Drop for Recycler {
    fn drop(&mut self) {
        self.clear();
    }
}

fn layout<T>() -> Layout {
    Layout::new::<T>().align_to(ALIGN).expect("a task is far smaller than the address space")
}

#[cfg(all(test, not(ringfence_sanitize)))]
mod tests {
    use super::*;

    fn depth<T>(recycler: &Recycler) -> usize {
        // SAFETY: the stack owns what it holds.
        let below = |spare: &NonNull<Spare>| unsafe { spare.read() }.below;
        std::iter::successors(recycler.stack::<T>().and_then(Cell::get), below).count()
    }

    fn cycle<T>(recycler: &Recycler, count: usize) -> Vec<NonNull<T>> {
        let rooms: Vec<_> = (0..count).map(|_| recycler.take::<T>()).collect();
        // SAFETY: each was just taken.
        rooms.iter().for_each(|&room| unsafe { recycler.give(room) });
        rooms
    }

    #[test]
    fn room_is_used_again_up_to_a_bound_for_each_size() {
        let recycler = Recycler::new();
        assert_eq!(cycle::<[u64; 4]>(&recycler, 1), cycle::<[u64; 4]>(&recycler, 1));
        cycle::<[u64; 128]>(&recycler, 2000);
        assert_eq!(depth::<[u64; 128]>(&recycler), KEPT / 1024);
        assert_eq!(depth::<[u64; 4]>(&recycler), 1);
    }

    #[test]
    fn room_of_another_alignment_is_not_mixed_in() {
        #[repr(align(64))]
        struct Line(#[expect(dead_code)] [u64; 8]);
        let recycler = Recycler::new();
        cycle::<[u64; 8]>(&recycler, 8);
        assert!(cycle::<Line>(&recycler, 8).iter().all(|room| room.is_aligned()));
        assert_eq!(depth::<[u64; 8]>(&recycler), 8);
    }
}
