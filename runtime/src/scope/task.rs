//! The handle of a child.

use super::child::OutputHandle;
use crate::context::Wait;
use crate::error::Cancelled;
use crate::tree::Waiting;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// A child of a scope. Awaiting it gives its value, or [`Cancelled`] if it has none: its error
/// goes to the scope.
///
/// Dropping a `Task` does not stop the child. Its value is then dropped as soon as it ends.
///
/// ```
/// use ringfence::{Cancelled, scope, time::sleep};
/// use std::time::Duration;
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let job = scope("job").fail_fast(async |s| {
///     let task = s.spawn("unwanted", sleep(Duration::MAX));
///     task.cancel();
///     Ok::<_, Cancelled>(task.await.is_err())
/// });
/// assert!(job.await?);
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
///
/// # Cancellation
/// A child that has finished always yields its value. Otherwise the wait fails when the scope of
/// the one who waits is cancelled, and can be repeated on `&mut task`.
pub struct Task<'s, T> {
    output: OutputHandle<'s, T>,
    wait: Option<Wait>,
}

impl<'s, T> Task<'s, T> {
    pub(super) fn new(output: OutputHandle<'s, T>) -> Task<'s, T> {
        Task { output, wait: None }
    }

    /// Cancels this child alone, which is no failure of the scope. Await the task to know that it
    /// has ended.
    pub fn cancel(&self) {
        if let Some(node) = self.output.header().node.get() {
            self.output.state().cancel_child(node);
        }
    }

    /// Whether the child has ended, so that awaiting it would not wait.
    #[must_use]
    pub fn is_finished(&self) -> bool {
        self.output.header().node.get().is_none()
    }

    /// Waits for a child that is running. Only a cancellation ends this.
    #[inline(always)]
    fn poll_running(&mut self, cx: &Context<'_>) -> Poll<Cancelled> {
        let core = self.output.state().core();
        if self.wait.is_none() {
            core.assert_current();
            if let Err(refused) = ready!(core.admit(cx)) {
                return Poll::Ready(refused);
            }
            // With a waker of ours, a cancellation can wake the waiter with no leaf between them.
            if let Some(waiter) = core.recognise(cx.waker()) {
                self.output.header().joiner.set(waiter);
                core.node().wait_for(Waiting::Task);
                return Poll::Pending;
            }
        }
        self.poll_through_leaf(cx)
    }

    #[cold]
    fn poll_through_leaf(&mut self, cx: &Context<'_>) -> Poll<Cancelled> {
        let polled = Wait::poll_cancelled(&mut self.wait, "join", cx);
        if polled.is_ready() {
            self.wait = None;
        }
        self.output.header().joiner.set(self.wait.as_ref().map(Wait::id).unwrap_or_default());
        polled
    }
}

impl<T> Future for Task<'_, T> {
    type Output = Result<T, Cancelled>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if !this.is_finished() {
            return this.poll_running(cx).map(Err);
        }
        let core = this.output.state().core();
        if this.output.header().was_refused.get() {
            // A refusal like any other, or a loop that spawns again would never yield (G8).
            core.assert_current();
            ready!(core.admit(cx))?;
        }
        this.wait = None;
        core.check_outcome_wanted()?;
        let outcome = this.output.take_outcome();
        let outcome = outcome.expect("a task was polled after it had yielded its outcome");
        // If the one who waits is cancelled too, this is how it is told.
        Poll::Ready(outcome.map_err(|own| core.check().err().unwrap_or(own)))
    }
}

impl<T> fmt::Debug for Task<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("finished", &self.is_finished()).finish_non_exhaustive()
    }
}
