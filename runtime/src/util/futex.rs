//! Sleeping on a word. Both calls are async-signal-safe, and touch no thread-local unless they fail.

use std::ptr;
use std::sync::atomic::AtomicU32;

/// Sleeps if `word` is `value`. It may return for no reason.
pub(crate) fn wait(word: &AtomicU32, value: u32) {
    call(word, libc::FUTEX_WAIT, value);
}

/// Wakes one sleeper.
pub(crate) fn wake(word: &AtomicU32) {
    call(word, libc::FUTEX_WAKE, 1);
}

fn call(word: &AtomicU32, operation: libc::c_int, value: u32) {
    let (operation, for_ever) =
        (operation | libc::FUTEX_PRIVATE_FLAG, ptr::null::<libc::timespec>());
    // SAFETY: the word is a live `u32`, and the timeout may be null.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, for_ever) };
}
