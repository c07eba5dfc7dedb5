//! Asking for memory ahead of its use.

const LINE: usize = 64;

/// More than this would push out of the cache as much as it brings.
const MOST: usize = 4096;

/// Has the processor start loading `len` bytes from `start`, which may be any address.
#[inline]
pub(crate) fn prefetch(start: *const (), len: usize) {
    (0..len.min(MOST)).step_by(LINE).for_each(|offset| line(start.wrapping_byte_add(offset)));
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn line(address: *const ()) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: every x86-64 processor has SSE, and a prefetch neither reads nor faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

#[cfg(not(target_arch = "x86_64"))]
fn line(_: *const ()) {}
