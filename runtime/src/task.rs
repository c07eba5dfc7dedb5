//! Cooperating with the runtime from inside a task.

use crate::context::Core;
use crate::driver::Tick;
use crate::error::Cancelled;
use crate::tree::{Kind, NodeId, NodeRef, Work};
use pin_project_lite::pin_project;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

/// Lets the other tasks, the timers and the kernel have a turn.
///
/// # Cancellation
/// Fails at once in a cancelled scope.
pub async fn yield_now() -> Result<(), Cancelled> {
    let mut yielded = false;
    poll_fn(|cx| {
        let core = Core::current();
        if mem::replace(&mut yielded, true) {
            return core.admit(cx);
        }
        ready!(core.admit(cx))?;
        core.yield_now(cx)
    })
    .await
}

/// Fails if the current scope is cancelled. For loops that compute without waiting.
///
/// It reads the clock and the messages from other threads, so it sees deadlines and
/// [`CancelHandle`](crate::CancelHandle)s too. No other task on the core runs meanwhile.
///
/// # Panics
/// Outside a runtime.
pub fn check_cancelled() -> Result<(), Cancelled> {
    let core = Core::current();
    core.clock.work();
    core.catch_up();
    core.check()
}

/// Makes any future a wait of the runtime, which shows in the task tree as `name`.
///
/// A cancelled task that waits for a future from elsewhere is dropped. With this it gets
/// `Cancelled` instead, and can clean up. Use it to build channels and locks of your own.
///
/// # Cancellation
/// In a cancelled scope `future` is never polled. If cancellation comes later, it is polled once
/// more, and its output stands if it has one. In an arm that has lost a [`select!`](crate::select!)
/// it is not, so that it takes nothing.
pub fn cancellable<F: IntoFuture>(name: &'static str, future: F) -> Cancellable<F::IntoFuture> {
    Cancellable { name, future: future.into_future(), wait: None }
}

pin_project! {
    /// The future of [`cancellable`].
    #[must_use = "futures do nothing unless awaited"]
    pub struct Cancellable<F> {
        name: &'static str,
        #[pin]
        future: F,
        wait: Option<Wait>,
    }
}

impl<F: Future> Future for Cancellable<F> {
    type Output = Result<F::Output, Cancelled>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        match this.wait {
            None => ready!(Core::current().admit(cx))?,
            Some(wait) => wait.core.check_wanted().inspect_err(|_| *this.wait = None)?,
        }
        let outcome = match this.future.poll(cx) {
            Poll::Ready(output) => Ok(output),
            Poll::Pending => Err(ready!(Wait::poll_cancelled(this.wait, this.name, cx))),
        };
        *this.wait = None;
        Poll::Ready(outcome)
    }
}

impl<F> fmt::Debug for Cancellable<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cancellable").field("name", &self.name).finish_non_exhaustive()
    }
}

/// A parked wait's leaf in the tree, through which cancellation and its deadline reach it.
pub(crate) struct Wait {
    core: Rc<Core>,
    node: NodeId,
}

impl Wait {
    #[inline]
    pub(crate) fn new(core: Rc<Core>, name: &'static str, deadline: Tick) -> Wait {
        let node = core.tree(|tree| {
            let node = tree.insert(core.node(), Kind::Wait, name);
            tree.set_deadline(node, deadline);
            // The caller may have cancelled its own scope since it was admitted.
            tree.adopt(node, core.node());
            node
        });
        Wait { core, node }
    }

    /// What to wake to have its future polled.
    #[inline]
    pub(crate) fn reference(&self) -> NodeRef {
        self.node.reference()
    }

    /// Waits for the deadline, or for cancellation.
    #[inline]
    pub(crate) fn poll(&self, cx: &Context<'_>) -> Poll<Result<(), Cancelled>> {
        self.core.assert_current();
        self.core.set_waker(self.node, cx.waker());
        if self.node.work.get() == Work::Done {
            return Poll::Ready(Ok(()));
        }
        self.node.check()?;
        Poll::Pending
    }

    /// Parks in `slot` if it has not yet, and waits for cancellation alone.
    #[inline]
    pub(crate) fn poll_cancelled(
        slot: &mut Option<Wait>,
        name: &'static str,
        cx: &Context<'_>,
    ) -> Poll<Cancelled> {
        let wait = slot.get_or_insert_with(|| Wait::new(Core::current(), name, Tick::NEVER));
        wait.poll(cx).map(|ended| ended.expect_err("it has no deadline"))
    }
}

impl Drop for Wait {
    #[inline(never)]
    fn drop(&mut self) {
        self.core.tree(|tree| tree.remove(self.node));
    }
}
