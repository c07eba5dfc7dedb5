//! Cancelling a subtree, and knowing when its work has stopped.

use super::node::{Cause, Told};
use super::{Count, Kind, NodeId, NodeRef, Notify, Tree, Work};
use crate::error::{Cancelled, Reason};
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
    pub(crate) fn cancel(&self, node: NodeId, reason: Reason) -> bool {
        if node.is_cancelled() {
            return false;
        }
        let cancelled = Cancelled::new(reason, node.scope_name());
        let cause = Rc::new(Cause { cancelled, at: self.clock.now() });
        if node.kind.get() == Kind::Shield {
            self.set_work(node, Work::None);
        }
        self.mark(node, &cause);
        true
    }

    /// Cancels a node that may have ended.
    pub(crate) fn cancel_ref(&self, reference: NodeRef, reason: Reason) {
        if let Some(node) = self.resolve(reference) {
            self.cancel(node, reason);
        }
    }

    /// Cancels what lies beneath a scope whose future was dropped. Nobody is left to wake for it.
    pub(crate) fn abandon(&self, node: NodeId) {
        self.set_notify(node, Notify::NOBODY);
        if node.has_children() {
            self.cancel(node, Reason::Request);
        }
    }

    /// Passes a parent's cancellation on to a node that has just come under it.
    #[cold]
    pub(super) fn inherit(&self, node: NodeId, parent: NodeId) {
        parent.cause().iter().for_each(|cause| self.spread(node, cause));
    }

    fn spread(&self, node: NodeId, cause: &Rc<Cause>) {
        match (node.kind.get(), node.work.get()) {
            _ if node.is_cancelled() => {}
            // It completed first, and that answer stands (G4).
            (_, Work::Done) => {}
            (Kind::Shield, _) => self.start_grace(node),
            _ => self.mark(node, cause),
        }
    }

    fn mark(&self, node: NodeId, cause: &Rc<Cause>) {
        node.cause.set(Some(cause.clone()));
        node.children().for_each(|child| self.spread(child, cause));
        // What is busy is woken when it no longer is.
        match node.kind.get() {
            Kind::Op | Kind::Job => self.stop(node),
            _ if node.busy.get() == 0 || node.awaits_task.get() => self.wake(node),
            _ => {}
        }
    }

    /// Starts a shield's grace period. Until it ends, the shield keeps its ancestors waiting.
    pub(crate) fn start_grace(&self, shield: NodeId) {
        if shield.work.get() != Work::Stopping {
            self.set_work(shield, Work::Stopping);
            self.set_deadline(shield, self.clock.now().after(shield.grace()));
        }
    }

    /// Has the driver cancel an operation, or tells a job to stop, if it is under way.
    pub(crate) fn stop(&self, leaf: NodeId) {
        match (leaf.kind.get(), leaf.work.get()) {
            (Kind::Op, Work::InFlight) => self.stops.borrow_mut().push(leaf.op()),
            (Kind::Job, Work::InFlight) => self.tell_job(leaf),
            _ => return,
        }
        self.set_work(leaf, Work::Stopping);
    }

    /// Records an operation's final completion.
    #[inline(always)]
    pub(crate) fn end(&self, op: NodeId, result: i32) {
        op.set_detail(result as u64);
        self.set_work(op, Work::Done);
        if op.held.get() { self.wake(op) } else { self.remove(op) }
    }

    /// Changes a node's work, and keeps its ancestors' `busy` counts true.
    #[inline(always)]
    pub(super) fn set_work(&self, node: NodeId, work: Work) {
        let was_stopping = node.work.replace(work) == Work::Stopping;
        if was_stopping != (work == Work::Stopping) {
            self.count_busy(node, if was_stopping { -1 } else { 1 });
        }
    }

    fn count_busy(&self, node: NodeId, change: i32) {
        for above in node.ancestry().skip(1) {
            above.busy.update(|busy| busy.wrapping_add_signed(change));
            if above.busy.get() == 0 && (above.is_cancelled() || above.joining.get()) {
                self.wake(above);
            }
        }
    }

    /// Whether a scope whose futures are gone has nothing left to wait for (G1). If it has, it is
    /// woken when that changes.
    pub(crate) fn settle(&self, node: NodeId) -> bool {
        if node.busy.get() == 0 {
            // A standing receive ends with its pool's scope. All else that lives on has a future.
            node.children().filter(|child| !child.held.get()).for_each(|child| self.stop(child));
        }
        node.joining.set(node.busy.get() > 0);
        !node.joining.get()
    }

    /// Judges a cancelled node whose future returned `Pending` (G8). `swallowing` says that it was
    /// made to yield, and `inner` that a cancelled scope or task inside it has yet to end.
    pub(crate) fn judge(&self, node: NodeId, swallowing: bool, inner: bool) -> Verdict {
        node.extra(|extra| extra.shielding = false);
        let verdict = if swallowing {
            if node.strike() { Verdict::Keep } else { Verdict::DropAndReport }
        } else if inner || node.busy.get() > 0 {
            Verdict::Keep
        } else if node.has_children() && node.strike() {
            // A wait of ours was woken and not polled, as when a combinator yields half-way.
            self.wake(node);
            Verdict::Keep
        } else {
            Verdict::Drop
        };
        if verdict != Verdict::Keep {
            self.count(node, Count::ForcedDrop);
            node.tell();
        }
        verdict
    }
}

impl NodeId {
    /// Fails if the node is cancelled, which then counts as a wait cut short.
    #[inline(always)]
    pub(crate) fn check(self) -> Result<(), Cancelled> {
        if self.is_cancelled() { Err(self.tell()) } else { Ok(()) }
    }

    /// Records that the node's cancellation cut something short, in every node that the same
    /// cancellation reached on the way up (G6).
    #[cold]
    pub(crate) fn tell(self) -> Cancelled {
        let cause = self.cause().expect("only a cancelled node is told");
        let shares_it = |node: &NodeId| node.cause().is_some_and(|own| Rc::ptr_eq(&own, &cause));
        let mut from_a_child = false;
        for node in self.ancestry().take_while(shares_it) {
            if node.told.get() == Told::No && !from_a_child {
                node.told.set(Told::Yes);
            }
            if node.cut.replace(true) {
                break;
            }
            from_a_child = node.kind.get() == Kind::Task;
        }
        cause.cancelled
    }

    /// Records that a scope inside the node ended with failures, which its task should keep (G7).
    pub(crate) fn blame(self) {
        for node in self.ancestry().take_while(|node| node.is_cancelled()) {
            node.told.set(Told::Blamed);
            if matches!(node.kind.get(), Kind::Task | Kind::Scope) {
                break;
            }
        }
    }

    /// Uses up some of a cancelled node's patience. Returns false when there is none left.
    fn strike(self) -> bool {
        self.strikes.update(|strikes| strikes.saturating_add(1));
        self.strikes.get() < PATIENCE
    }

    /// Whether a cancelled node may open another shield. One after another would ignore the
    /// cancellation for ever, so each costs a strike, but those that start side by side share one.
    pub(crate) fn grant_shield(self) -> bool {
        self.add_extra(|extra| {
            extra.shielding = (extra.shielding && self.busy.get() > 0) || self.strike();
            extra.shielding
        })
    }
}
