//! Deadlines: setting, inheriting and firing them.

use super::{Kind, NodeId, NodePtr, Tree, Work};
use crate::driver::{Nanos, Tick};
use crate::error::Reason;

/// How many restarts share one reading of the clock.
const RESTARTS: usize = 256;

impl Tree {
    #[inline]
    pub(crate) fn set_deadline(&self, node: NodePtr, deadline: Tick) {
        // For a later one, the alarm that is set rings in time.
        if deadline < node.deadline.replace(deadline) {
            self.alarms.borrow_mut().ring_by(node.id().slot(), deadline);
        }
    }

    /// Moves a deadline to `limit` from the core's next turn. That is never early, and spares a
    /// busy connection a reading of the clock for every message.
    #[inline]
    pub(crate) fn restart(&self, node: NodeId, limit: Nanos) {
        if self.restarts.borrow().len() == RESTARTS {
            self.apply_restarts();
        }
        self.restarts.borrow_mut().push((node, limit));
    }

    /// Comes before anything that goes by the deadlines.
    #[inline]
    pub(crate) fn apply_restarts(&self) {
        if !self.restarts.borrow().is_empty() {
            self.apply_restarts_at(self.clock.now());
        }
    }

    /// For a caller that has just read the clock.
    #[inline]
    pub(crate) fn apply_restarts_at(&self, now: Tick) {
        for (node, limit) in self.restarts.borrow_mut().drain(..) {
            self.resolve(node)
                .into_iter()
                .for_each(|node| self.set_deadline(node, now.after(limit)));
        }
    }

    /// No deadline is earlier than this, though none need be this early.
    #[inline]
    pub(super) fn next_alarm(&self) -> Option<Tick> {
        self.alarms.borrow().first().map(|(at, _)| at)
    }

    /// Fires every deadline up to `now`, in order.
    #[inline]
    pub(crate) fn fire_deadlines(&self, now: Tick) {
        self.apply_restarts();
        if self.next_alarm().is_some_and(|at| at <= now) {
            self.ring_alarms(now);
        }
    }

    /// Goes on past `now` to the first alarm that is true, so that stale ones do not each cost a wake.
    fn ring_alarms(&self, now: Tick) {
        let first = || self.alarms.borrow().first();
        while let Some((at, slot)) = first() {
            let node = self.at(slot);
            let pending =
                node.kind() != Kind::Free && !node.is_cancelled() && node.work() != Work::Done;
            let deadline = if pending { node.deadline() } else { Tick::NEVER };
            if deadline == at && at > now {
                return;
            }
            self.alarms.borrow_mut().pop();
            match node.kind() {
                _ if deadline == Tick::NEVER => {}
                _ if deadline != at => self.alarms.borrow_mut().ring_by(slot, deadline),
                Kind::Wait => {
                    node.work.set(Work::Done);
                    self.wake(node);
                }
                Kind::Job => self.give_up_on(node),
                _ => _ = self.cancel(node, Reason::Deadline),
            }
        }
    }
}

impl NodePtr {
    /// The earliest deadline of a node and its ancestors (G9).
    pub(crate) fn effective_deadline(self) -> Tick {
        let inherited = || self.parent.get().map_or(Tick::NEVER, NodePtr::effective_deadline);
        match (self.kind.get(), self.deadline.get()) {
            (Kind::Shield, Tick::NEVER) => inherited().after(self.grace()),
            (Kind::Shield, own) => own,
            (Kind::IdleTimeout, _) => inherited(),
            (_, own) => inherited().min(own),
        }
    }
}
