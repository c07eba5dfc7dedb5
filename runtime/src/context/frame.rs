//! The poll in progress: whose it is, and how much it may still do.

use super::Core;
use crate::error::ReportKind;
use crate::tree::{DropDecision, NodePtr, Waiting};
use crate::util::OnDrop;
use std::cell::Cell;

/// What is known about the poll in progress.
pub(super) struct Frame {
    node: Cell<NodePtr>,
    pub(super) budget: Cell<PollBudget>,
    /// Set if the poll is inside an arm that has lost a `select!`.
    pub(super) loser: Cell<Option<Loser>>,
}

impl Frame {
    pub(super) fn new(root: NodePtr) -> Frame {
        Frame { node: root.into(), budget: PollBudget::FRESH.into(), loser: None.into() }
    }
}

/// What becomes of the output of an arm that has lost a `select!`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Loser {
    Discarded,
    HandledLate,
}

/// What a task may still do in this poll, and what it has done. Every poll saves and restores it.
#[derive(Clone, Copy)]
#[repr(align(4))]
pub(super) struct PollBudget {
    /// Waits that it may begin before it has to yield.
    pub(super) waits_left: u8,
    pub(super) refusals: u8,
    /// It was made to yield for swallowing `Cancelled`.
    pub(super) is_swallowing: bool,
    /// A cancelled scope inside it is still joining.
    pub(super) has_inner_join: bool,
}

impl PollBudget {
    const FRESH: PollBudget =
        PollBudget { waits_left: 128, refusals: 0, is_swallowing: false, has_inner_join: false };
}

/// Makes a node the one being polled, until this is dropped.
pub(crate) struct Polling<'a> {
    core: &'a Core,
    outer: NodePtr,
    /// The outer poll's, if this one has its own.
    saved: Option<PollBudget>,
}

impl Polling<'_> {
    /// Ends the poll, and returns whether the future must be dropped (G8). That `may_be_dropped` if it
    /// is still pending, and was cancelled before this poll, which then had a budget of its own.
    #[inline]
    pub(crate) fn end(self, may_be_dropped: bool) -> bool {
        let core = self.core;
        let polled = may_be_dropped.then(|| (core.node(), core.frame.budget.get()));
        drop(self);
        polled.is_some_and(|(node, budget)| core.decide_drop(node, budget))
    }
}

impl Drop for Polling<'_> {
    #[inline]
    fn drop(&mut self) {
        let frame = &self.core.frame;
        frame.node.set(self.outer);
        if let Some(budget) = self.saved {
            frame.budget.set(budget);
            if self.core.guest.shares_budget() {
                self.core.guest.end_task();
            }
        }
        if let Some(tracker) = self.core.tracker.get() {
            tracker.leave();
        }
    }
}

impl Core {
    /// The node being polled: the owner of whatever starts now.
    #[inline]
    pub(crate) fn node(&self) -> NodePtr {
        self.frame.node.get()
    }

    /// Begins a poll as `node`, on a budget of its own or on that of the task being polled.
    #[inline]
    pub(crate) fn begin_poll(&self, node: NodePtr, own_budget: bool) -> Polling<'_> {
        if let Some(tracker) = self.tracker.get() {
            tracker.enter(node);
        }
        let saved = own_budget.then(|| {
            self.pace.count_poll();
            if self.guest.shares_budget() {
                self.guest.begin_task();
            }
            self.frame.budget.replace(PollBudget::FRESH)
        });
        Polling { core: self, outer: self.frame.node.replace(node), saved }
    }

    /// For a pass, whose polls share one saving of the outer poll: returns what goes back to that.
    #[inline]
    pub(crate) fn save_poll(&self) -> impl Fn() + Copy {
        let (frame, node, budget) = (&self.frame, self.node(), self.frame.budget.get());
        move || (frame.node.set(node), frame.budget.set(budget)).0
    }

    /// Begins a poll as `task` and saves nothing, unless that needs [`begin_poll`](Self::begin_poll):
    /// the task may have to be dropped, a stall detector looks on, or tokio is hosted.
    #[inline]
    pub(crate) fn switch_to(&self, task: NodePtr) -> bool {
        let is_plain =
            !task.is_cancelled() && self.tracker.get().is_none() && !self.guest.shares_budget();
        if is_plain {
            self.pace.count_poll();
            self.frame.node.set(task);
            self.frame.budget.set(PollBudget::FRESH);
            task.wait_for(Waiting::Other);
        }
        is_plain
    }

    /// Runs `poll` as `node`, on the budget of the task that is being polled.
    pub(crate) fn poll_as<T>(&self, node: NodePtr, poll: impl FnOnce() -> T) -> T {
        let _polling = self.begin_poll(node, false);
        poll()
    }

    /// Runs `poll` as `node`, on a budget of its own.
    pub(crate) fn poll_task<T>(&self, node: NodePtr, poll: impl FnOnce() -> T) -> T {
        let _polling = self.begin_poll(node, true);
        poll()
    }

    /// For tokio's tasks, whose polls the core does not see. They share a budget, and one that uses
    /// it up leaves a new one for the next.
    pub(crate) fn renew_budget(&self) {
        let waits_left = PollBudget::FRESH.waits_left;
        self.frame.budget.update(|budget| PollBudget { waits_left, ..budget });
    }

    #[cold]
    fn decide_drop(&self, node: NodePtr, budget: PollBudget) -> bool {
        let PollBudget { is_swallowing, has_inner_join, .. } = budget;
        let decision = self.with_tree(|tree| tree.decide_drop(node, is_swallowing, has_inner_join));
        if decision == DropDecision::DropAndReport {
            self.report(ReportKind::IgnoredCancellation, node, None, None);
        }
        decision != DropDecision::Keep
    }

    /// Tells the future being polled that it waits for a cancelled scope, which will end.
    #[inline]
    pub(crate) fn note_inner_join(&self) {
        self.frame.budget.update(|budget| PollBudget { has_inner_join: true, ..budget });
    }

    /// Runs `poll`, and says whether it waits for a cancelled scope.
    pub(crate) fn watch_for_inner_join<T>(&self, poll: impl FnOnce() -> T) -> (T, bool) {
        let budget = &self.frame.budget;
        let before = budget.replace(PollBudget { has_inner_join: false, ..budget.get() });
        let _restore = OnDrop(|| _ = before.has_inner_join.then(|| self.note_inner_join()));
        (poll(), budget.get().has_inner_join)
    }

    /// Runs `poll` on an arm that has lost a `select!`.
    pub(crate) fn poll_loser<T>(&self, loser: Loser, poll: impl FnOnce() -> T) -> T {
        let outer = self.frame.loser.replace(Some(loser));
        let _restore = OnDrop(|| self.frame.loser.set(outer));
        poll()
    }
}
