//! The poll in progress: whose it is, and how much it may still do.

use super::Core;
use crate::driver::Nanos;
use crate::error::{Cancelled, ReportKind};
use crate::tree::{DropDecision, MAX_REFUSALS, NodePtr, TimerKey};
use crate::util::OnDrop;
use std::cell::Cell;
use std::task::{Context, Poll, ready};

/// Waits that a task may begin in one poll before it has to yield.
const BUDGET: u32 = 128;

/// What is known about the poll in progress.
pub(super) struct Frame {
    node: Cell<NodePtr>,
    budget: Cell<PollBudget>,
    /// The poll is inside an arm that has lost a `select!`.
    has_lost: Cell<bool>,
}

impl Frame {
    pub(super) fn new(root: NodePtr) -> Frame {
        Frame {
            node: Cell::new(root),
            budget: Cell::new(PollBudget::FRESH),
            has_lost: Cell::new(false),
        }
    }
}

/// What a future has done in this poll. It is one word, because every poll saves and restores it:
/// the low byte counts refusals, two flags follow, and the top is what is left of the budget.
#[derive(Clone, Copy)]
struct PollBudget(u32);

impl PollBudget {
    const REFUSALS: u32 = 0xff;
    /// It was made to yield for swallowing `Cancelled`.
    const SWALLOWING: u32 = 1 << 8;
    /// A cancelled scope inside it is still joining.
    const INNER: u32 = 1 << 9;
    const WAIT: u32 = 1 << 16;
    const FRESH: PollBudget = PollBudget(BUDGET * PollBudget::WAIT);

    fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    fn refusals(self) -> u8 {
        self.0 as u8
    }
}

/// Makes a node the one being polled, until this is dropped.
pub(crate) struct Polling<'a> {
    core: &'a Core,
    outer: NodePtr,
    /// The outer poll's, if this one has its own.
    saved: Option<PollBudget>,
}

impl Polling<'_> {
    /// Ends the poll. A cancelled future that is still pending is `on_trial`, and this returns
    /// whether it must be dropped (G8). It must have had a budget of its own.
    #[inline(always)]
    pub(crate) fn end(self, may_be_dropped: bool) -> bool {
        let core = self.core;
        let trial = may_be_dropped.then(|| (core.node(), core.frame.budget.get()));
        drop(self);
        trial.is_some_and(|(node, budget)| core.decide_drop(node, budget))
    }
}

impl Drop for Polling<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let frame = &self.core.frame;
        frame.node.set(self.outer);
        if let Some(budget) = self.saved {
            frame.budget.set(budget);
        }
        if let Some(tracker) = self.core.tracker.get() {
            tracker.leave();
        }
    }
}

/// The polls of one pass. They share the saving of the outer poll, which goes on when this is dropped.
pub(crate) struct Pass<'a> {
    core: &'a Core,
    outer: (NodePtr, PollBudget),
}

impl Pass<'_> {
    /// Begins a poll as `task`, unless that needs [`Core::begin_poll`]: it will be on trial, or
    /// somebody looks on.
    #[inline(always)]
    pub(crate) fn begin_plainly(&self, task: NodePtr) -> bool {
        let is_plain = !task.is_cancelled() && self.core.tracker.get().is_none();
        if is_plain {
            self.core.polls_left.update(|left| left - 1);
            self.core.frame.node.set(task);
            self.core.frame.budget.set(PollBudget::FRESH);
        }
        is_plain
    }

    /// Goes back to the outer poll, as it must before any code but the next task's runs.
    #[inline(always)]
    pub(crate) fn step_out(&self) {
        self.core.frame.node.set(self.outer.0);
        self.core.frame.budget.set(self.outer.1);
    }
}

impl Drop for Pass<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.step_out();
    }
}

impl Core {
    #[inline(always)]
    pub(crate) fn begin_pass(&self) -> Pass<'_> {
        Pass { core: self, outer: (self.node(), self.frame.budget.get()) }
    }

    /// The node being polled: the owner of whatever starts now.
    #[inline(always)]
    pub(crate) fn node(&self) -> NodePtr {
        self.frame.node.get()
    }

    /// Begins a poll as `node`, on a budget of its own or on that of the task being polled.
    #[inline(always)]
    pub(crate) fn begin_poll(&self, node: NodePtr, own_budget: bool) -> Polling<'_> {
        if let Some(tracker) = self.tracker.get() {
            tracker.enter(node);
        }
        let saved = own_budget.then(|| {
            self.polls_left.update(|left| left - 1);
            self.frame.budget.replace(PollBudget::FRESH)
        });
        Polling { core: self, outer: self.frame.node.replace(node), saved }
    }

    /// Runs `poll` as `node`, on the budget of the task that is being polled.
    #[inline]
    pub(crate) fn poll_as<T>(&self, node: NodePtr, poll: impl FnOnce() -> T) -> T {
        let _polling = self.begin_poll(node, false);
        poll()
    }

    /// Runs `poll` as `node`, on a budget of its own.
    #[inline]
    pub(crate) fn poll_task<T>(&self, node: NodePtr, poll: impl FnOnce() -> T) -> T {
        let _polling = self.begin_poll(node, true);
        poll()
    }

    #[cold]
    fn decide_drop(&self, node: NodePtr, budget: PollBudget) -> bool {
        let (swallowing, inner) =
            (budget.has(PollBudget::SWALLOWING), budget.has(PollBudget::INNER));
        let decision = self.with_tree(|tree| tree.decide_drop(node, swallowing, inner));
        if decision == DropDecision::DropAndReport {
            self.report(ReportKind::IgnoredCancellation, node, None, None);
        }
        decision != DropDecision::Keep
    }

    /// Tells the future being polled that it waits for a cancelled scope, which will end.
    #[inline]
    pub(crate) fn note_inner_join(&self) {
        self.frame.budget.update(|budget| PollBudget(budget.0 | PollBudget::INNER));
    }

    /// The gate at the start of every wait: refuses in a cancelled scope (G3), and makes a task
    /// yield that has had its share of the core.
    #[inline(always)]
    pub(crate) fn admit(&self, cx: &Context<'_>) -> Poll<Result<(), Cancelled>> {
        match self.frame.budget.get().0.checked_sub(PollBudget::WAIT) {
            Some(left) if !self.node().is_cancelled() => self.frame.budget.set(PollBudget(left)),
            _ => return self.refuse_or_yield(cx).map(Err),
        }
        Poll::Ready(Ok(()))
    }

    #[cold]
    fn refuse_or_yield(&self, cx: &Context<'_>) -> Poll<Cancelled> {
        let budget = self.frame.budget.get();
        if !self.node().is_cancelled() {
            return self.yield_now(cx);
        }
        let (node, is_swallowing) = (self.node(), budget.refusals() == MAX_REFUSALS);
        if !node.has_polls_left() && (is_swallowing || node.is_ignoring()) {
            node.note_ignoring();
            return Poll::Pending;
        }
        if is_swallowing {
            self.frame.budget.set(PollBudget(budget.0 | PollBudget::SWALLOWING));
            return self.yield_now(cx);
        }
        self.frame.budget.set(PollBudget(budget.0 + 1));
        Poll::Ready(self.node().interrupt())
    }

    /// [Admits](Self::admit) a timer. A caller may take a timer's refusal for its ringing, so each
    /// refuses a task only once. After that it stays pending, and the task is dropped (G8).
    #[inline]
    pub(crate) fn admit_timer(
        &self,
        cx: &Context<'_>,
        timer: TimerKey,
    ) -> Poll<Result<(), Cancelled>> {
        let node = self.node();
        if node.is_cancelled() && node.has_refused_timer(timer) {
            node.note_ignoring();
            return Poll::Pending;
        }
        self.admit(cx)
    }

    /// [Admits](Self::admit) a shield, in a cancelled scope too while there is time for it (G8).
    pub(crate) fn admit_shield(
        &self,
        cx: &Context<'_>,
        name: &'static str,
        grace: Nanos,
    ) -> Poll<Result<(), Cancelled>> {
        let node = self.node();
        if !node.is_cancelled() {
            return self.admit(cx);
        }
        let Some(left) = self.frame.budget.get().0.checked_sub(PollBudget::WAIT) else {
            self.note_inner_join();
            return self.yield_now(cx);
        };
        // Shields that never wait must use up their time in the simulator too.
        self.clock.work();
        self.catch_up();
        if self.tree.grant_shield(node, grace) {
            self.frame.budget.set(PollBudget(left & !PollBudget::REFUSALS));
            return Poll::Ready(Ok(()));
        }
        if node.note_refused_shield(name) {
            self.skip_cleanup(node, Some(name));
        }
        Poll::Ready(Err(ready!(self.refuse_or_yield(cx))))
    }

    /// Runs `poll` on arms that have lost a `select!`.
    pub(crate) fn poll_losers<T>(&self, poll: impl FnOnce() -> T) -> T {
        let outer = self.frame.has_lost.replace(true);
        let _restore = OnDrop(|| self.frame.has_lost.set(outer));
        poll()
    }

    /// Fails if what a wait took now would be thrown away, because it is cancelled inside an arm that
    /// has lost a `select!`. The wait must then leave it for the next.
    #[inline(always)]
    pub(crate) fn check_wanted(&self) -> Result<(), Cancelled> {
        if self.frame.has_lost.get() { self.check() } else { Ok(()) }
    }

    /// Runs `poll`, and says whether it waits for a cancelled scope.
    pub(crate) fn watch_for_inner_join<T>(&self, poll: impl FnOnce() -> T) -> (T, bool) {
        let budget = &self.frame.budget;
        let before =
            budget.replace(PollBudget(budget.get().0 & !PollBudget::INNER)).0 & PollBudget::INNER;
        let _restore = OnDrop(|| budget.update(|budget| PollBudget(budget.0 | before)));
        (poll(), budget.get().has(PollBudget::INNER))
    }

    /// Fails if the node being polled is cancelled, which then counts as told.
    #[inline(always)]
    pub(crate) fn check(&self) -> Result<(), Cancelled> {
        self.node().check()
    }

    /// Has the caller polled again after the driver has had a turn.
    pub(crate) fn yield_now<T>(&self, cx: &Context<'_>) -> Poll<T> {
        self.polls_left.set(0);
        self.node().awaits_task.set(true);
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}
