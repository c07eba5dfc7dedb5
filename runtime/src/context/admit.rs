//! Whether a wait may begin, or take what it has waited for (G3, G8).

use super::Core;
use super::frame::{Loser, PollBudget};
use crate::driver::Nanos;
use crate::error::Cancelled;
use crate::tree::{Kind, MAX_REFUSALS, NodePtr, TimerKey, Waiting};
use std::task::{Context, Poll};

impl Core {
    /// Comes at the start of every wait: refuses in a cancelled scope (G3), and makes a task yield
    /// that has had its share of the core.
    #[inline]
    pub(crate) fn admit(&self, cx: &Context<'_>) -> Poll<Result<(), Cancelled>> {
        let budget = self.frame.budget.get();
        if budget.waits_left == 0 || self.node().is_cancelled() {
            return self.refuse_or_yield(cx).map(Err);
        }
        self.frame.budget.set(PollBudget { waits_left: budget.waits_left - 1, ..budget });
        Poll::Ready(Ok(()))
    }

    #[cold]
    fn refuse_or_yield(&self, cx: &Context<'_>) -> Poll<Cancelled> {
        let (node, budget) = (self.node(), self.frame.budget.get());
        if !node.is_cancelled() {
            return self.yield_now(cx);
        }
        let is_swallowing = budget.refusals == MAX_REFUSALS;
        if !node.has_polls_left() && (is_swallowing || node.is_ignoring()) {
            node.note_ignoring();
            return Poll::Pending;
        }
        if is_swallowing {
            self.frame.budget.set(PollBudget { is_swallowing, ..budget });
            return self.yield_now(cx);
        }
        self.frame.budget.set(PollBudget { refusals: budget.refusals + 1, ..budget });
        Poll::Ready(node.interrupt())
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
        let Some(waits_left) = self.frame.budget.get().waits_left.checked_sub(1) else {
            self.note_inner_join();
            return self.yield_now(cx);
        };
        // Shields that never wait must use up their time in the simulator too.
        self.clock.work();
        self.catch_up();
        if self.tree.grant_shield(node, grace) {
            self.frame.budget.update(|budget| PollBudget { waits_left, refusals: 0, ..budget });
            return Poll::Ready(Ok(()));
        }
        if node.note_refused_shield(name) {
            self.skip_cleanup(node, Some(name));
        }
        self.refuse_or_yield(cx).map(Err)
    }

    /// Fails if what a wait took now would be thrown away, because it is cancelled inside an arm that
    /// has lost a `select!`. The wait must then leave it for the next.
    #[inline]
    pub(crate) fn check_wanted(&self) -> Result<(), Cancelled> {
        if self.frame.loser.get().is_some() { self.check() } else { Ok(()) }
    }

    /// The same for the outcome of a task, which a `late` handler is there to take.
    #[inline]
    pub(crate) fn check_outcome_wanted(&self) -> Result<(), Cancelled> {
        if self.frame.loser.get() == Some(Loser::Discarded) { self.check() } else { Ok(()) }
    }

    /// Fails if the node being polled is cancelled, which then counts as a wait cut short.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Cancelled> {
        self.node().check()
    }

    /// Has the caller polled again after the driver has had a turn.
    pub(crate) fn yield_now<T>(&self, cx: &Context<'_>) -> Poll<T> {
        self.pace.ask_for_turn();
        if self.guest.recall() {
            self.renew_budget();
        } else if self.pace.are_polls_slow() {
            self.make_way();
        }
        self.node().wait_for(Waiting::Yield);
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Has the task that is yielding wait behind those that others wake. Not if it is cancelled,
    /// which should end soon, and not under a weight, which says how much of the core it gets.
    #[cold]
    fn make_way(&self) {
        let is_polled_alone = |node: &NodePtr| matches!(node.kind(), Kind::Task | Kind::Scope);
        if let Some(task) = self.node().ancestry().find(is_polled_alone)
            && !(self.node().is_cancelled() || self.shares.is_inside())
        {
            self.tree.set_aside(task, self.pace.since_reading(self.clock.now()));
        }
    }
}
