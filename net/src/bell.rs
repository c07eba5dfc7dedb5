//! Waking the one task that waits for a condition, at almost no cost while it does not wait.

use ringfence::Cancelled;
use ringfence::task::cancellable;
use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Poll, Waker};

#[derive(Default)]
pub(crate) struct Bell(Cell<Option<Waker>>);

impl Bell {
    /// Has the waiter, if there is one, look at its condition again.
    #[inline]
    pub(crate) fn ring(&self) {
        if let Some(waiter) = self.0.take() {
            waiter.wake();
        }
    }

    pub(crate) async fn wait_until(
        &self,
        name: &'static str,
        condition: impl Fn() -> bool,
    ) -> Result<(), Cancelled> {
        let holds = poll_fn(|cx| {
            if condition() {
                return Poll::Ready(());
            }
            self.0.set(Some(cx.waker().clone()));
            Poll::Pending
        });
        cancellable(name, holds).await
    }
}
