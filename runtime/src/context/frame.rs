//! The poll in progress: whose it is, and how much it may still do.

use super::Core;
use crate::error::Cancelled;
use crate::report::ReportKind;
use crate::tree::{NodeId, PATIENCE, Verdict};
use std::task::{Context, Poll};

/// Waits that a task may begin in one poll before it has to yield.
const BUDGET: u8 = 128;

/// What is known about the poll in progress.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    node: NodeId,
    budget: u8,
    refusals: u8,
    /// It was made to yield for swallowing `Cancelled`.
    swallowing: bool,
    /// A cancelled scope inside it is still joining.
    inner: bool,
}

impl Frame {
    #[inline]
    pub(super) fn new(node: NodeId) -> Frame {
        Frame { node, budget: BUDGET, refusals: 0, swallowing: false, inner: false }
    }
}

/// Makes a node the one being polled, until this is dropped.
pub(crate) struct Polling<'a> {
    core: &'a Core,
    outer: Frame,
    own_budget: bool,
}

impl Polling<'_> {
    /// Ends the poll. A cancelled future that is still pending is `on_trial`, and this returns
    /// whether it must be dropped (G8). It must have had a budget of its own.
    #[inline(always)]
    pub(crate) fn end(self, on_trial: bool) -> bool {
        on_trial && self.judge()
    }

    #[cold]
    fn judge(self) -> bool {
        let (core, frame) = (self.core, self.core.frame.get());
        drop(self);
        let verdict = core.tree(|tree| tree.judge(frame.node, frame.swallowing, frame.inner));
        if verdict == Verdict::DropAndReport {
            core.report(ReportKind::IgnoredCancellation, frame.node, None, None);
        }
        verdict != Verdict::Keep
    }
}

impl Drop for Polling<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let shared = Frame { node: self.outer.node, ..self.core.frame.get() };
        self.core.frame.set(if self.own_budget { self.outer } else { shared });
        if let Some(watch) = self.core.watch.get() {
            watch.leave();
        }
    }
}

impl Core {
    /// The node being polled: the owner of whatever starts now.
    #[inline]
    pub(crate) fn node(&self) -> NodeId {
        self.frame.get().node
    }

    #[inline]
    fn update_frame(&self, change: impl FnOnce(&mut Frame)) {
        let mut frame = self.frame.get();
        change(&mut frame);
        self.frame.set(frame);
    }

    /// Begins a poll as `node`, on a budget of its own or on that of the task being polled.
    #[inline(always)]
    pub(crate) fn begin_poll(&self, node: NodeId, own_budget: bool) -> Polling<'_> {
        let outer = self.frame.get();
        if own_budget {
            self.polls_left.set(self.polls_left.get().saturating_sub(1));
        }
        self.frame.set(if own_budget { Frame::new(node) } else { Frame { node, ..outer } });
        if let Some(watch) = self.watch.get() {
            self.peek(|tree| watch.enter(tree, node));
        }
        Polling { core: self, outer, own_budget }
    }

    /// Runs `poll` as `node`, on the budget of the task that is being polled.
    #[inline]
    pub(crate) fn poll_as<T>(&self, node: NodeId, poll: impl FnOnce() -> T) -> T {
        let _polling = self.begin_poll(node, false);
        poll()
    }

    /// Runs `poll` as `node`, on a budget of its own.
    #[inline]
    pub(crate) fn poll_task<T>(&self, node: NodeId, poll: impl FnOnce() -> T) -> T {
        let _polling = self.begin_poll(node, true);
        poll()
    }

    /// Tells the future being polled that it waits for a cancelled scope, which will end.
    pub(crate) fn note_inner_join(&self) {
        self.update_frame(|frame| frame.inner = true);
    }

    /// The gate at the start of every wait: refuses in a cancelled scope (G3), and makes a task
    /// yield that has had its share of the core.
    #[inline]
    pub(crate) fn admit(&self, cx: &Context<'_>) -> Poll<Result<(), Cancelled>> {
        let frame = self.frame.get();
        if self.peek(|tree| tree[frame.node].cause.is_some()) {
            return self.refuse(cx).map(Err);
        }
        if frame.budget == 0 {
            return self.yield_now(cx);
        }
        self.frame.set(Frame { budget: frame.budget - 1, ..frame });
        Poll::Ready(Ok(()))
    }

    #[cold]
    fn refuse(&self, cx: &Context<'_>) -> Poll<Cancelled> {
        if self.frame.get().refusals == PATIENCE {
            self.update_frame(|frame| frame.swallowing = true);
            return self.yield_now(cx);
        }
        self.update_frame(|frame| frame.refusals += 1);
        Poll::Ready(self.check().expect_err("the node is cancelled"))
    }

    /// Fails if the node being polled is cancelled, which then counts as told.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Cancelled> {
        if self.peek(|tree| tree[self.node()].cause.is_none()) {
            return Ok(());
        }
        self.tree(|tree| tree.cut(self.node())).map_or(Ok(()), Err)
    }

    /// Has the caller polled again after the driver has had a turn.
    pub(crate) fn yield_now<T>(&self, cx: &Context<'_>) -> Poll<T> {
        self.polls_left.set(0);
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}
