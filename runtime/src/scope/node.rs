//! The node of a scope or a timeout, from its opening to its join.

use crate::context::Core;
use crate::driver::{Nanos, Tick};
use crate::error::{Cancelled, Reason};
use crate::tree::{Count, Kind, Life, NodePtr, Tree};
use std::rc::Rc;
use std::task::{Context, Poll};

/// Owns a node. When it is dropped, what still lives beneath passes to the parent, and is
/// cancelled first unless it was [finished](Self::finish).
pub(super) struct ScopeNode {
    pub(super) core: Rc<Core>,
    pub(super) node: NodePtr,
}

impl ScopeNode {
    /// Opens one under the node being polled.
    #[inline(always)]
    pub(super) fn open(
        core: Rc<Core>,
        kind: Kind,
        name: &'static str,
        deadline: Tick,
    ) -> Result<ScopeNode, Cancelled> {
        if Tree::is_too_deep(core.node(), kind) {
            return Err(Cancelled::new(Reason::Nesting, name));
        }
        let node = core.tree.insert(core.node(), kind, name);
        core.tree.set_deadline(node, deadline);
        Ok(ScopeNode { core, node })
    }

    /// Waits until all that was stopped beneath it has ended (G1).
    #[inline]
    pub(super) fn poll_join(&self, cx: &Context<'_>) -> Poll<()> {
        if !self.node.has_children() || self.core.with_tree(|tree| tree.settle(self.node)) {
            Poll::Ready(())
        } else {
            self.park(cx)
        }
    }

    fn park(&self, cx: &Context<'_>) -> Poll<()> {
        self.core.assert_current();
        let notify = self.core.notify(cx.waker());
        self.node.take_woken();
        self.core.with_tree(|tree| tree.park_scope(self.node, false, notify));
        Poll::Pending
    }

    /// Says that it ended normally, so that futures which live on keep their operations.
    #[inline]
    pub(super) fn finish(&self) {
        self.node.finish();
    }

    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        self.node.life() == Life::Finished
    }
}

impl Drop for ScopeNode {
    #[inline]
    fn drop(&mut self) {
        let (tree, node) = (&self.core.tree, self.node);
        if !self.is_finished() {
            tree.count(node, Count::DroppedScope);
            tree.abandon(node);
        }
        tree.remove(node);
        self.core.flush();
    }
}

/// The earlier of `budget` from now and `at`. Fails if that leaves no time at all (G9).
#[inline]
pub(super) fn deadline(
    core: &Core,
    name: &'static str,
    budget: Nanos,
    at: Tick,
) -> Result<Tick, Cancelled> {
    if budget == Nanos::MAX && at == Tick::NEVER {
        return Ok(Tick::NEVER);
    }
    let now = core.clock.now();
    let deadline = now.after(budget).min(at);
    if deadline > now { Ok(deadline) } else { Err(Cancelled::new(Reason::Deadline, name)) }
}
