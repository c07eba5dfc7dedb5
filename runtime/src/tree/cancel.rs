//! Cancelling a subtree, and knowing when its work has stopped.

use super::node::Cause;
use super::{Kind, Life, NodeId, NodePtr, Notify, Tree, Waiting, Work};
use crate::driver::Nanos;
use crate::error::{Cancelled, Reason};
use std::rc::Rc;

impl Tree {
    /// Cancels a node and all beneath it, unless an earlier cause has. Returns whether it did.
    pub(crate) fn cancel(&self, node: NodePtr, reason: Reason) -> bool {
        if node.is_cancelled() {
            return false;
        }
        let cancelled = Cancelled::new(reason, node.scope_name());
        let cause = Rc::new(Cause { cancelled, at: self.clock.now() });
        if node.kind() == Kind::Shield {
            self.set_work(node, Work::None);
        }
        self.mark(node, &cause);
        true
    }

    /// Cancels a node that may have ended.
    pub(crate) fn cancel_id(&self, id: NodeId, reason: Reason) {
        if let Some(node) = self.resolve(id) {
            self.cancel(node, reason);
        }
    }

    /// Cancels what lies beneath a scope whose future was dropped. Nobody is left to wake for it.
    pub(crate) fn abandon(&self, node: NodePtr) {
        self.set_notify(node, Notify::NOBODY);
        if node.has_children() {
            self.cancel(node, Reason::Request);
        }
    }

    /// Passes a parent's cancellation on to a node that has just come under it.
    #[cold]
    pub(super) fn inherit(&self, node: NodePtr, parent: NodePtr) {
        parent.cause().iter().for_each(|cause| self.spread(node, cause));
    }

    fn spread(&self, node: NodePtr, cause: &Rc<Cause>) {
        match (node.kind(), node.work()) {
            _ if node.is_cancelled() => {}
            // It completed first, and that answer stands (G4).
            (_, Work::Done) => {}
            (Kind::Shield, _) => self.start_grace(node),
            _ => self.mark(node, cause),
        }
    }

    fn mark(&self, node: NodePtr, cause: &Rc<Cause>) {
        node.cause.set(Some(cause.clone()));
        node.children().for_each(|child| self.spread(child, cause));
        // What is busy is woken when it no longer is, unless it waits for something that has no leaf.
        match node.kind() {
            Kind::Op | Kind::Job => self.stop(node),
            _ if node.busy() == 0 || node.waiting() != Waiting::Other => self.wake(node),
            _ => {}
        }
    }

    /// Gives a new shield its grace period, which starts now or when its parent is cancelled.
    pub(crate) fn set_grace(&self, shield: NodePtr, grace: Nanos, starts_now: bool) {
        shield.add_extra(|extra| extra.grace = grace);
        if starts_now {
            self.start_grace(shield);
        }
    }

    /// Starts a shield's grace period. Until it ends, the shield keeps its ancestors waiting.
    fn start_grace(&self, shield: NodePtr) {
        if shield.work() != Work::Stopping {
            self.set_work(shield, Work::Stopping);
            self.set_deadline(shield, self.clock.now().after(shield.grace()));
            shield.note_grace();
        }
    }

    /// Has the driver cancel an operation, or tells a job to stop, if it is under way.
    pub(crate) fn stop(&self, leaf: NodePtr) {
        match (leaf.kind(), leaf.work()) {
            (Kind::Op, Work::InFlight) => self.stops.borrow_mut().push(leaf.op()),
            (Kind::Job, Work::InFlight) => self.stop_job(leaf),
            _ => return,
        }
        self.set_work(leaf, Work::Stopping);
    }

    /// Records an operation's final completion.
    #[inline]
    pub(crate) fn end(&self, op: NodePtr, result: i32) {
        op.set_detail(result as u64);
        self.set_work(op, Work::Done);
        if op.life() == Life::Awaited { self.wake(op) } else { self.remove(op) }
    }

    /// Changes a node's work, and keeps its ancestors' `busy` counts true.
    #[inline]
    pub(super) fn set_work(&self, node: NodePtr, work: Work) {
        let was_stopping = node.work.replace(work) == Work::Stopping;
        if was_stopping != (work == Work::Stopping) {
            self.count_busy(node, if was_stopping { -1 } else { 1 });
        }
    }

    fn count_busy(&self, node: NodePtr, change: i32) {
        for above in node.ancestry().skip(1) {
            above.busy.update(|busy| busy.wrapping_add_signed(change));
            if above.busy() == 0 && (above.is_cancelled() || above.life() == Life::Joining) {
                self.wake(above);
            }
        }
    }

    /// Whether a scope whose futures are gone has nothing left to wait for (G1). If it has, it is
    /// woken when that changes.
    pub(crate) fn settle(&self, node: NodePtr) -> bool {
        if node.busy() == 0 {
            // A standing receive ends with its pool's scope. All else that lives on has a future.
            node.children().filter(|child| child.is_standing()).for_each(|child| self.stop(child));
        }
        node.life.set(if node.busy() > 0 { Life::Joining } else { Life::Open });
        node.busy() == 0
    }
}
