//! A caught panic.

use std::any::Any;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Mutex, PoisonError};
use std::{fmt, mem, panic};

/// A panic that a scope caught.
pub struct Panic(Box<Caught>);

struct Caught {
    message: String,
    // The mutex makes the payload `Sync`.
    payload: Mutex<Box<dyn Any + Send>>,
}

impl Panic {
    /// Runs user code, catching its panic.
    pub(crate) fn catch<T>(code: impl FnOnce() -> T) -> Result<T, Panic> {
        panic::catch_unwind(panic::AssertUnwindSafe(code)).map_err(Panic::new)
    }

    /// Runs user code whose panic has nobody to go to, and never unwinds.
    pub(crate) fn contain(code: impl FnOnce()) {
        if let Err(panic) = Panic::catch(code) {
            // A payload's destructor is user code too, and so is that of the payload it panics with.
            mem::forget(Panic::catch(|| drop(panic)));
        }
    }

    /// Runs a future of the user's, catching a panic in any of its polls.
    pub(crate) async fn catch_future<F: Future>(future: F) -> Result<F::Output, Panic> {
        let mut future = pin!(future);
        poll_fn(|cx| Panic::catch(|| future.as_mut().poll(cx))?.map(Ok)).await
    }

    #[cold]
    fn new(payload: Box<dyn Any + Send>) -> Panic {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        let message = text.unwrap_or("a value that is not text").to_owned();
        Panic(Box::new(Caught { message, payload: Mutex::new(payload) }))
    }

    /// The panic's message.
    #[must_use]
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Goes on unwinding with the original payload.
    pub fn resume(self) -> ! {
        panic::resume_unwind(self.0.payload.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

impl fmt::Debug for Panic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Panic").field(&self.0.message).finish()
    }
}
