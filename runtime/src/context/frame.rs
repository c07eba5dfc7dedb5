//! The poll in progress: whose it is, and how much it may still do.

use super::{Core, OnDrop};
use crate::driver::Nanos;
use crate::error::Cancelled;
use crate::report::ReportKind;
use crate::tree::{NodeId, PATIENCE, TimerKey, Verdict};
use std::cell::Cell;
use std::task::{Context, Poll, ready};

/// Waits that a task may begin in one poll before it has to yield.
const BUDGET: u32 = 128;

/// What is known about the poll in progress.
pub(super) struct Frame {
    node: Cell<NodeId>,
    conduct: Cell<Conduct>,
    /// The poll is inside an arm that has lost a `select!`.
    has_lost: Cell<bool>,
}

impl Frame {
    pub(super) fn new(root: NodeId) -> Frame {
        Frame {
            node: Cell::new(root),
            conduct: Cell::new(Conduct::FRESH),
            has_lost: Cell::new(false),
        }
    }
}

/// What a future has done in this poll. It is one word, because every poll saves and restores it:
/// the low byte counts refusals, two flags follow, and the top is what is left of the budget.
#[derive(Clone, Copy)]
struct Conduct(u32);

impl Conduct {
    const REFUSALS: u32 = 0xff;
    /// It was made to yield for swallowing `Cancelled`.
    const SWALLOWING: u32 = 1 << 8;
    /// A cancelled scope inside it is still joining.
    const INNER: u32 = 1 << 9;
    const WAIT: u32 = 1 << 16;
    const FRESH: Conduct = Conduct(BUDGET * Conduct::WAIT);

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
    outer: NodeId,
    /// The outer poll's, if this one has its own.
    saved: Option<Conduct>,
}

impl Polling<'_> {
    /// Ends the poll. A cancelled future that is still pending is `on_trial`, and this returns
    /// whether it must be dropped (G8). It must have had a budget of its own.
    #[inline(always)]
    pub(crate) fn end(self, on_trial: bool) -> bool {
        let core = self.core;
        let trial = on_trial.then(|| (core.node(), core.frame.conduct.get()));
        drop(self);
        trial.is_some_and(|(node, conduct)| core.judge(node, conduct))
    }
}

impl Drop for Polling<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let frame = &self.core.frame;
        frame.node.set(self.outer);
        if let Some(conduct) = self.saved {
            frame.conduct.set(conduct);
        }
        if let Some(watch) = self.core.watch.get() {
            watch.leave();
        }
    }
}

/// The polls of one pass. They share the saving of the outer poll, which goes on when this is dropped.
pub(crate) struct Pass<'a> {
    core: &'a Core,
    outer: (NodeId, Conduct),
}

impl Pass<'_> {
    /// Begins a poll as `task`, unless that needs [`Core::begin_poll`]: it will be on trial, or
    /// somebody looks on.
    #[inline(always)]
    pub(crate) fn begin_plainly(&self, task: NodeId) -> bool {
        let is_plain = !task.is_cancelled() && self.core.watch.get().is_none();
        if is_plain {
            self.core.polls_left.update(|left| left - 1);
            self.core.frame.node.set(task);
            self.core.frame.conduct.set(Conduct::FRESH);
        }
        is_plain
    }

    /// Goes back to the outer poll, as it must before any code but the next task's runs.
    #[inline(always)]
    pub(crate) fn step_out(&self) {
        self.core.frame.node.set(self.outer.0);
        self.core.frame.conduct.set(self.outer.1);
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
        Pass { core: self, outer: (self.node(), self.frame.conduct.get()) }
    }

    /// The node being polled: the owner of whatever starts now.
    #[inline(always)]
    pub(crate) fn node(&self) -> NodeId {
        self.frame.node.get()
    }

    /// Begins a poll as `node`, on a budget of its own or on that of the task being polled.
    #[inline(always)]
    pub(crate) fn begin_poll(&self, node: NodeId, own_budget: bool) -> Polling<'_> {
        if let Some(watch) = self.watch.get() {
            watch.enter(node);
        }
        let saved = own_budget.then(|| {
            self.polls_left.update(|left| left - 1);
            self.frame.conduct.replace(Conduct::FRESH)
        });
        Polling { core: self, outer: self.frame.node.replace(node), saved }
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

    #[cold]
    fn judge(&self, node: NodeId, conduct: Conduct) -> bool {
        let (swallowing, inner) = (conduct.has(Conduct::SWALLOWING), conduct.has(Conduct::INNER));
        let verdict = self.tree(|tree| tree.judge(node, swallowing, inner));
        if verdict == Verdict::DropAndReport {
            self.report(ReportKind::IgnoredCancellation, node, None, None);
        }
        verdict != Verdict::Keep
    }

    /// Tells the future being polled that it waits for a cancelled scope, which will end.
    #[inline]
    pub(crate) fn note_inner_join(&self) {
        self.frame.conduct.update(|conduct| Conduct(conduct.0 | Conduct::INNER));
    }

    /// The gate at the start of every wait: refuses in a cancelled scope (G3), and makes a task
    /// yield that has had its share of the core.
    #[inline(always)]
    pub(crate) fn admit(&self, cx: &Context<'_>) -> Poll<Result<(), Cancelled>> {
        match self.frame.conduct.get().0.checked_sub(Conduct::WAIT) {
            Some(left) if !self.node().is_cancelled() => self.frame.conduct.set(Conduct(left)),
            _ => return self.turn_away(cx).map(Err),
        }
        Poll::Ready(Ok(()))
    }

    #[cold]
    fn turn_away(&self, cx: &Context<'_>) -> Poll<Cancelled> {
        let conduct = self.frame.conduct.get();
        if !self.node().is_cancelled() {
            return self.yield_now(cx);
        }
        let (node, is_swallowing) = (self.node(), conduct.refusals() == PATIENCE);
        if !node.has_patience() && (is_swallowing || node.is_ignoring()) {
            node.note_ignoring();
            return Poll::Pending;
        }
        if is_swallowing {
            self.frame.conduct.set(Conduct(conduct.0 | Conduct::SWALLOWING));
            return self.yield_now(cx);
        }
        self.frame.conduct.set(Conduct(conduct.0 + 1));
        Poll::Ready(self.node().tell())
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
        let Some(left) = self.frame.conduct.get().0.checked_sub(Conduct::WAIT) else {
            self.note_inner_join();
            return self.yield_now(cx);
        };
        // Shields that never wait must use up their time in the simulator too.
        self.clock.work();
        self.catch_up();
        if self.tree.grant_shield(node, grace) {
            self.frame.conduct.set(Conduct(left & !Conduct::REFUSALS));
            return Poll::Ready(Ok(()));
        }
        if node.note_refused_shield(name) {
            self.skip_cleanup(node, Some(name));
        }
        Poll::Ready(Err(ready!(self.turn_away(cx))))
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
        let conduct = &self.frame.conduct;
        let before = conduct.replace(Conduct(conduct.get().0 & !Conduct::INNER)).0 & Conduct::INNER;
        let _restore = OnDrop(|| conduct.update(|conduct| Conduct(conduct.0 | before)));
        (poll(), conduct.get().has(Conduct::INNER))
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
