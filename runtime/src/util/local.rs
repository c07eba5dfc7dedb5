//! A value that stays on its thread, in a wrapper that may leave it.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::{fmt, mem};

/// Makes any value `Send + Sync`, for libraries that demand it though they stay on one thread.
///
/// The value is boxed. Using it on another thread panics, and dropping it there leaks it. Around a
/// future it is a future, so a handler that must be `Send` opens a scope like this:
///
/// ```
/// use ringfence::{Cancelled, Local, Runtime, ScopeError, scope};
///
/// async fn handler() -> Result<u32, ScopeError<Cancelled>> {
///     Local::new(scope("page").fail_fast(async |s| s.spawn("part", async { Ok(7) }).await)).await
/// }
///
/// fn must_be_send<F: Future + Send>(future: F) -> F {
///     future
/// }
/// assert_eq!(Runtime::new()?.block_on(must_be_send(handler()))?, 7);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct Local<T> {
    /// `None` only on the way out of `into_inner` or `drop`.
    value: Option<Pin<Box<T>>>,
    home: u64,
}

// SAFETY: the value is reached and dropped only on the thread that wrapped it, whose number no
// other thread ever has. Moving the wrapper moves only the pointer.
unsafe impl<T> Send for Local<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Local<T> {}

const PRESENT: &str = "the value stays until its wrapper goes";

/// A number for the calling thread. Unlike `thread::current`, it costs one load.
fn this_thread() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(LAST.fetch_add(1, Ordering::Relaxed) + 1);
    }
    NUMBER.get()
}

impl<T> Local<T> {
    /// Ties `value` to the calling thread.
    pub fn new(value: T) -> Local<T> {
        Local { value: Some(Box::pin(value)), home: this_thread() }
    }

    /// Takes the value out.
    ///
    /// # Panics
    /// On another thread.
    #[track_caller]
    #[must_use]
    pub fn into_inner(mut local: Local<T>) -> T
    where
        T: Unpin,
    {
        local.assert_home();
        *Pin::into_inner(local.value.take().expect(PRESENT))
    }

    #[track_caller]
    fn assert_home(&self) {
        assert!(
            self.home == this_thread(),
            "a `Local` was used on another thread than the one that made it: make one on each core"
        );
    }
}

impl<T> Deref for Local<T> {
    type Target = T;

    #[track_caller]
    fn deref(&self) -> &T {
        self.assert_home();
        self.value.as_ref().expect(PRESENT)
    }
}

impl<T: Unpin> DerefMut for Local<T> {
    #[track_caller]
    fn deref_mut(&mut self) -> &mut T {
        self.assert_home();
        self.value.as_mut().expect(PRESENT)
    }
}

impl<F: Future> Future for Local<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.assert_home();
        self.get_mut().value.as_mut().expect(PRESENT).as_mut().poll(cx)
    }
}

impl<T: Clone> Clone for Local<T> {
    fn clone(&self) -> Local<T> {
        Local::new(T::clone(self))
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.home != this_thread() {
            mem::forget(self.value.take());
        }
    }
}

impl<T> fmt::Debug for Local<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Local").finish_non_exhaustive()
    }
}
