//! The poll in progress: whose it is, and how much it may still do.

use super::Core;
use crate::error::Cancelled;
use crate::report::ReportKind;
use crate::tree::{NodeId, PATIENCE, Verdict};
use std::cell::Cell;
use std::task::{Context, Poll};

/// Waits that a task may begin in one poll before it has to yield.
const BUDGET: u32 = 128;

/// What is known about the poll in progress. The fields are separate cells because reading a whole
/// that was just written in parts stalls the CPU.
pub(super) struct Frame {
    node: Cell<NodeId>,
    budget: Cell<u32>,
    conduct: Cell<Conduct>,
}

impl Default for Frame {
    fn default() -> Frame {
        Frame { node: Cell::new(NodeId::ROOT), budget: Cell::new(BUDGET), conduct: Cell::default() }
    }
}

/// What a cancelled future has done in this poll.
#[derive(Clone, Copy, Default)]
#[repr(align(4))]
struct Conduct {
    refusals: u8,
    /// It was made to yield for swallowing `Cancelled`.
    swallowing: bool,
    /// A cancelled scope inside it is still joining.
    inner: bool,
}

/// Makes a node the one being polled, until this is dropped.
pub(crate) struct Polling<'a> {
    core: &'a Core,
    outer: NodeId,
    /// The outer poll's, if this one has its own.
    saved: Option<(u32, Conduct)>,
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
        let (core, node, conduct) = (self.core, self.core.node(), self.core.frame.conduct.get());
        drop(self);
        let verdict = core.tree(|tree| tree.judge(node, conduct.swallowing, conduct.inner));
        if verdict == Verdict::DropAndReport {
            core.report(ReportKind::IgnoredCancellation, node, None, None);
        }
        verdict != Verdict::Keep
    }
}

impl Drop for Polling<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let frame = &self.core.frame;
        frame.node.set(self.outer);
        if let Some((budget, conduct)) = self.saved {
            frame.budget.set(budget);
            frame.conduct.set(conduct);
        }
        if let Some(watch) = self.core.watch.get() {
            watch.leave();
        }
    }
}

impl Core {
    /// The node being polled: the owner of whatever starts now.
    #[inline]
    pub(crate) fn node(&self) -> NodeId {
        self.frame.node.get()
    }

    /// Begins a poll as `node`, on a budget of its own or on that of the task being polled.
    #[inline(always)]
    pub(crate) fn begin_poll(&self, node: NodeId, own_budget: bool) -> Polling<'_> {
        let frame = &self.frame;
        let saved = own_budget.then(|| {
            self.polls_left.set(self.polls_left.get().saturating_sub(1));
            (frame.budget.replace(BUDGET), frame.conduct.take())
        });
        if let Some(watch) = self.watch.get() {
            self.peek(|tree| watch.enter(tree, node));
        }
        Polling { core: self, outer: frame.node.replace(node), saved }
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
        self.frame.conduct.update(|conduct| Conduct { inner: true, ..conduct });
    }

    /// The gate at the start of every wait: refuses in a cancelled scope (G3), and makes a task
    /// yield that has had its share of the core.
    #[inline(always)]
    pub(crate) fn admit(&self, cx: &Context<'_>) -> Poll<Result<(), Cancelled>> {
        let budget = self.frame.budget.get();
        if budget == 0 || self.peek(|tree| tree[self.node()].cause.is_some()) {
            return self.turn_away(cx).map(Err);
        }
        self.frame.budget.set(budget - 1);
        Poll::Ready(Ok(()))
    }

    #[cold]
    fn turn_away(&self, cx: &Context<'_>) -> Poll<Cancelled> {
        let conduct = self.frame.conduct.get();
        if self.peek(|tree| tree[self.node()].cause.is_none()) {
            return self.yield_now(cx);
        }
        if conduct.refusals == PATIENCE {
            self.frame.conduct.set(Conduct { swallowing: true, ..conduct });
            return self.yield_now(cx);
        }
        self.frame.conduct.set(Conduct { refusals: conduct.refusals + 1, ..conduct });
        Poll::Ready(self.check().expect_err("the node is cancelled"))
    }

    /// Fails if the node being polled is cancelled, which then counts as told.
    #[inline(always)]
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
