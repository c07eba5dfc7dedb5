//! Cancelling a subtree, and knowing when its work has stopped.

use super::node::{Cause, Told};
use super::{Count, Kind, NodeId, NodeRef, Notify, Tree, Work};
use crate::error::{Cancelled, Reason};
use std::mem;
use std::rc::Rc;

/// Refusals in one poll before a task must yield, and such polls before it is dropped (G8).
pub(crate) const PATIENCE: u8 = 64;

/// What becomes of a cancelled future that is still pending.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// It waits for something of ours that will end.
    Keep,
    /// It waits only for futures from elsewhere.
    Drop,
    /// It keeps swallowing `Cancelled`.
    DropAndReport,
}

impl Tree {
    /// Cancels a node and all beneath it, unless an earlier cause has. Returns whether it did.
    pub(crate) fn cancel(&mut self, id: NodeId, reason: Reason) -> bool {
        if self[id].cause.is_some() {
            return false;
        }
        let cancelled = Cancelled::new(reason, self.scope_name(id));
        let cause = Rc::new(Cause { cancelled, at: self.clock.now() });
        if self[id].kind == Kind::Shield {
            self.set_work(id, Work::None);
        }
        self.mark(id, &cause);
        true
    }

    /// Cancels a node that may have ended.
    pub(crate) fn cancel_ref(&mut self, reference: NodeRef, reason: Reason) {
        if let Some(id) = self.resolve(reference) {
            self.cancel(id, reason);
        }
    }

    /// Cancels what lies beneath a scope whose future was dropped. Nobody is left to wake for it.
    pub(crate) fn abandon(&mut self, id: NodeId) {
        self.set_notify(id, Notify::NOBODY);
        if self[id].first_child.is_some() {
            self.cancel(id, Reason::Request);
        }
    }

    /// Passes a parent's cancellation on to a child.
    pub(super) fn spread(&mut self, id: NodeId, cause: &Rc<Cause>) {
        let node = &self[id];
        match (node.kind, node.work) {
            _ if node.cause.is_some() => {}
            // It completed first, and that answer stands (G4).
            (_, Work::Done(_)) => {}
            (Kind::Shield, _) => self.start_grace(id),
            _ => self.mark(id, cause),
        }
    }

    fn mark(&mut self, id: NodeId, cause: &Rc<Cause>) {
        self[id].cause = Some(cause.clone());
        self.for_each_child(id, |tree, child| tree.spread(child, cause));
        // What is busy is woken when it no longer is.
        match self[id].kind {
            Kind::Op | Kind::Job => self.stop(id),
            _ if self[id].busy == 0 || self[id].awaits_task => self.wake(id),
            _ => {}
        }
    }

    /// Starts a shield's grace period. Until it ends, the shield keeps its ancestors waiting.
    pub(crate) fn start_grace(&mut self, shield: NodeId) {
        if self[shield].work != Work::Stopping {
            self.set_work(shield, Work::Stopping);
            self.set_deadline(shield, self.clock.now().after(self[shield].grace()));
        }
    }

    /// Has the driver cancel an operation, or tells a job to stop, if it is under way.
    pub(crate) fn stop(&mut self, op: NodeId) {
        match self[op].work {
            Work::InFlight(id) => self.stops.push(id),
            Work::Away => self.tell_job(op),
            _ => return,
        }
        self.set_work(op, Work::Stopping);
    }

    /// Records an operation's final completion.
    #[inline(always)]
    pub(crate) fn end(&mut self, op: NodeId, result: i32) {
        self.set_work(op, Work::Done(result));
        if self[op].held { self.wake(op) } else { self.remove(op) }
    }

    /// Changes a node's work, and keeps its ancestors' `busy` counts true.
    #[inline(always)]
    pub(super) fn set_work(&mut self, id: NodeId, work: Work) {
        let was_stopping = mem::replace(&mut self[id].work, work) == Work::Stopping;
        if was_stopping != (work == Work::Stopping) {
            self.count_busy(id, if was_stopping { -1 } else { 1 });
        }
    }

    fn count_busy(&mut self, mut id: NodeId, change: i32) {
        while let Some(parent) = self[id].parent {
            id = parent;
            let node = &mut self[id];
            node.busy = node.busy.wrapping_add_signed(change);
            if node.busy == 0 && (node.cause.is_some() || node.joining) {
                self.wake(id);
            }
        }
    }

    /// Whether a scope whose futures are gone has nothing left to wait for (G1). If it has, it is
    /// woken when that changes.
    #[inline]
    pub(crate) fn is_settled(&mut self, id: NodeId) -> bool {
        let node = &self[id];
        (node.busy == 0 && node.first_child.is_none()) || self.settle(id)
    }

    fn settle(&mut self, id: NodeId) -> bool {
        if self[id].busy == 0 {
            // A standing receive ends with its pool's scope. All else that lives on has a future.
            self.for_each_child(id, |tree, child| {
                if !tree[child].held {
                    tree.stop(child);
                }
            });
        }
        let node = &mut self[id];
        node.joining = node.busy > 0;
        !node.joining
    }

    /// If the node is cancelled, records that this cut something short, in every node that the
    /// same cancellation reached on the way up (G6).
    pub(crate) fn cut(&mut self, id: NodeId) -> Option<Cancelled> {
        let cause = self[id].cause.clone()?;
        let (mut next, mut from_a_child) = (Some(id), false);
        while let Some(node) = next.map(|id| &mut self[id]) {
            if !node.cause.as_ref().is_some_and(|own| Rc::ptr_eq(own, &cause)) {
                break;
            }
            if node.told == Told::No && !from_a_child {
                node.told = Told::Yes;
            }
            if mem::replace(&mut node.cut, true) {
                break;
            }
            (next, from_a_child) = (node.parent, node.kind == Kind::Task);
        }
        Some(cause.cancelled)
    }

    /// Records that a scope inside `id` ended with failures, which its task should keep (G7).
    pub(crate) fn blame(&mut self, id: NodeId) {
        let mut next = Some(id);
        while let Some(node) = next.map(|id| &mut self[id]).filter(|node| node.cause.is_some()) {
            node.told = Told::Blamed;
            next = node.parent.filter(|_| !matches!(node.kind, Kind::Task | Kind::Scope));
        }
    }

    /// Uses up some of a cancelled node's patience. Returns false when there is none left.
    fn strike(&mut self, id: NodeId) -> bool {
        let node = &mut self[id];
        node.strikes = node.strikes.saturating_add(1);
        node.strikes < PATIENCE
    }

    /// Whether a cancelled node may open another shield. One after another would ignore the
    /// cancellation for ever, so each costs a strike, but those that start side by side share one.
    pub(crate) fn grant_shield(&mut self, id: NodeId) -> bool {
        let paid = self[id].extra.as_ref().is_some_and(|extra| extra.shielding);
        let granted = (paid && self[id].busy > 0) || self.strike(id);
        self[id].extra.get_or_insert_default().shielding = granted;
        granted
    }

    /// Judges a cancelled node whose future returned `Pending` (G8). `swallowing` says that it was
    /// made to yield, and `inner` that a cancelled scope or task inside it has yet to end.
    pub(crate) fn judge(&mut self, id: NodeId, swallowing: bool, inner: bool) -> Verdict {
        self[id].extra.iter_mut().for_each(|extra| extra.shielding = false);
        let verdict = if swallowing {
            if self.strike(id) { Verdict::Keep } else { Verdict::DropAndReport }
        } else if inner || self[id].busy > 0 {
            Verdict::Keep
        } else if self[id].first_child.is_some() && self.strike(id) {
            // A wait of ours was woken and not polled, as when a combinator yields half-way.
            self.wake(id);
            Verdict::Keep
        } else {
            Verdict::Drop
        };
        if verdict != Verdict::Keep {
            self.count(id, Count::ForcedDrop);
            self.cut(id);
        }
        verdict
    }
}
