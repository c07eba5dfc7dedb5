//! Deadlines: setting, inheriting and firing them.

use super::{Kind, NodeId, Tree, Work};
use crate::driver::Tick;
use crate::error::Reason;

impl Tree {
    #[inline]
    pub(crate) fn set_deadline(&mut self, id: NodeId, deadline: Tick) {
        self[id].deadline = deadline;
        if deadline != Tick::NEVER {
            self.alarms.ring_by(id.index(), deadline);
        }
    }

    /// The earliest deadline of a node and its ancestors (G9).
    pub(crate) fn effective_deadline(&self, id: NodeId) -> Tick {
        let node = &self[id];
        let inherited =
            || node.parent.map_or(Tick::NEVER, |parent| self.effective_deadline(parent));
        match node.kind {
            Kind::Shield if node.deadline == Tick::NEVER => inherited().after(node.grace()),
            Kind::Shield => node.deadline,
            Kind::IdleTimeout => inherited(),
            _ => inherited().min(node.deadline),
        }
    }

    /// No deadline is earlier than this, though none need be this early.
    #[inline]
    pub(crate) fn next_alarm(&self) -> Option<Tick> {
        self.alarms.first().map(|(at, _)| at)
    }

    /// Fires every deadline up to `now`, in order.
    #[inline]
    pub(crate) fn fire_deadlines(&mut self, now: Tick) {
        if self.next_alarm().is_some_and(|at| at <= now) {
            self.ring_alarms(now);
        }
    }

    /// Goes on past `now` to the first alarm that is true, so that stale ones do not each cost a wake.
    fn ring_alarms(&mut self, now: Tick) {
        while let Some((at, slot)) = self.alarms.first() {
            let id = NodeId::from_index(slot);
            let node = &self[id];
            let pending = node.kind != Kind::Free
                && node.cause.is_none()
                && !matches!(node.work, Work::Done(_));
            let deadline = if pending { node.deadline } else { Tick::NEVER };
            if deadline == at && at > now {
                return;
            }
            self.alarms.pop();
            if deadline != at {
                if pending {
                    self.set_deadline(id, deadline);
                }
            } else if self[id].kind == Kind::Wait {
                self[id].work = Work::Done(0);
                self.wake(id);
            } else if self[id].kind == Kind::Job {
                self.give_up_on(id);
            } else {
                self.cancel(id, Reason::Deadline);
            }
        }
    }
}
