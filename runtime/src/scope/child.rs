//! A spawned child, in one allocation that its scope and its [`Task`] share.

use super::roster::Roster;
use crate::error::Cancelled;
use crate::task::Wait;
use crate::tree::{NodeId, NodeRef};
use std::cell::{Cell, RefCell};
use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

/// What a [`Task`] sees of its child.
struct Status<T> {
    /// `None` once the child has ended.
    node: Cell<Option<NodeId>>,
    outcome: Cell<Option<Result<T, Cancelled>>>,
    /// What to wake for whoever awaits the task.
    joiner: Cell<NodeRef>,
}

/// Always lives in an `Rc`, which is what pins its future.
pub(super) struct Child<T, F> {
    status: Status<T>,
    future: RefCell<Option<F>>,
}

impl<T, F> Child<T, F> {
    #[inline]
    pub(super) fn new(future: F) -> Rc<Child<T, F>> {
        let status =
            Status { node: Cell::new(None), outcome: Cell::new(None), joiner: Cell::default() };
        Rc::new(Child { status, future: RefCell::new(Some(future)) })
    }

    #[inline]
    pub(super) fn started(&self, node: NodeId) {
        self.status.node.set(Some(node));
    }
}

/// What a scope sees of a child.
pub(super) trait Runnable<E> {
    /// Polls the future. Its value is kept for the task, and its error is the scope's.
    fn poll(&self, cx: &mut Context<'_>) -> Poll<Result<(), E>>;

    fn drop_future(&self);

    /// Ends the child. `instead` is its outcome if it may have no value. Returns what to wake.
    fn finish(&self, instead: Option<Cancelled>) -> NodeRef;
}

impl<T, E, F: Future<Output = Result<T, E>>> Runnable<E> for Child<T, F> {
    #[inline]
    fn poll(&self, cx: &mut Context<'_>) -> Poll<Result<(), E>> {
        let mut future = self.future.borrow_mut();
        // SAFETY: `new` puts the child in an `Rc` that is never unwrapped. The future leaves its
        // `Option` only by the assignment in `drop_future`, which drops it in place.
        let future =
            unsafe { Pin::new_unchecked(future.as_mut().expect("an ended child is not polled")) };
        future.poll(cx).map_ok(|value| self.status.outcome.set(Some(Ok(value))))
    }

    fn drop_future(&self) {
        *self.future.borrow_mut() = None;
    }

    fn finish(&self, instead: Option<Cancelled>) -> NodeRef {
        let Status { node, outcome, joiner } = &self.status;
        node.set(None);
        if let Some(cancelled) = instead {
            outcome.set(outcome.take().or(Some(Err(cancelled))));
        }
        joiner.take()
    }
}

trait Joinable<T> {
    fn status(&self) -> &Status<T>;
}

impl<T, F> Joinable<T> for Child<T, F> {
    fn status(&self) -> &Status<T> {
        &self.status
    }
}

/// A child of a scope. Awaiting it gives its value, or [`Cancelled`] if it has none: its error
/// goes to the scope.
///
/// Dropping a `Task` does not stop the child. Its value is then dropped as soon as it ends.
///
/// # Cancellation
/// A child that has finished always yields its value. Otherwise the wait fails when the scope of
/// the one who waits is cancelled, and can be repeated on `&mut task`.
pub struct Task<'s, T> {
    roster: &'s Roster,
    child: Rc<dyn Joinable<T> + 's>,
    wait: Option<Wait>,
    /// The scope was not open, so the child never started.
    refused: bool,
}

impl<'s, T: 's> Task<'s, T> {
    #[inline]
    pub(super) fn new<F: 's>(roster: &'s Roster, child: Rc<Child<T, F>>) -> Task<'s, T> {
        let refused = child.status.node.get().is_none();
        Task { roster, child, wait: None, refused }
    }
}

impl<T> Task<'_, T> {
    /// Cancels this child alone, which is no failure of the scope. Await the task to know that it
    /// has ended.
    pub fn cancel(&self) {
        if let Some(node) = self.child.status().node.get() {
            self.roster.cancel_child(node);
        }
    }

    /// Whether the child has ended, so that awaiting it would not wait.
    #[must_use]
    pub fn is_finished(&self) -> bool {
        self.child.status().node.get().is_none()
    }
}

impl<T> Future for Task<'_, T> {
    type Output = Result<T, Cancelled>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Task { roster, child, wait, refused } = self.get_mut();
        let (core, status) = (&roster.region.core, child.status());
        if status.node.get().is_none() {
            if *refused {
                // A refusal like any other, or a loop that spawns again would never yield (G8).
                core.assert_current();
                ready!(core.admit(cx))?;
            }
            drop(wait.take());
            let outcome =
                status.outcome.take().expect("a task was polled after it had yielded its outcome");
            // If the one who waits is cancelled too, this is how it is told.
            return Poll::Ready(outcome.map_err(|own| core.check().err().unwrap_or(own)));
        }
        if wait.is_none() {
            core.assert_current();
            ready!(core.admit(cx))?;
            // With a waker of ours, a cancellation can wake the waiter with no leaf between them.
            if let Some(waiter) = core.recognise(cx.waker()) {
                status.joiner.set(waiter);
                core.tree(|tree| tree[core.node()].awaits_task = true);
                return Poll::Pending;
            }
        }
        let polled = Wait::poll_cancelled(wait, "join", cx);
        match polled {
            Poll::Ready(_) => *wait = None,
            Poll::Pending => {
                status.joiner.set(wait.as_ref().map(Wait::reference).unwrap_or_default())
            }
        }
        polled.map(Err)
    }
}

impl<T> fmt::Debug for Task<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("finished", &self.is_finished()).finish_non_exhaustive()
    }
}
