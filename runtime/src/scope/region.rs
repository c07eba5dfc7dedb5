//! The node of a scope or a timeout, from its opening to its join.

use crate::context::Core;
use crate::driver::Tick;
use crate::error::{Cancelled, Reason};
use crate::tree::{Count, Kind, NodeId, NodeRef};
use std::cell::Cell;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

/// Owns a node. When it is dropped, what still lives beneath passes to the parent, and is
/// cancelled first unless the region was [finished](Self::finish).
pub(super) struct Region {
    pub(super) core: Rc<Core>,
    pub(super) id: NodeId,
    finished: Cell<bool>,
}

impl Region {
    /// Opens a region under the node being polled.
    #[inline(always)]
    pub(super) fn open(
        core: Rc<Core>,
        kind: Kind,
        name: &'static str,
        deadline: Tick,
    ) -> Result<Region, Cancelled> {
        let id = core.tree(|tree| {
            if tree.is_too_deep(core.node(), kind) {
                return Err(Cancelled::new(Reason::Nesting, name));
            }
            let id = tree.insert(core.node(), kind, name);
            tree.set_deadline(id, deadline);
            Ok(id)
        })?;
        Ok(Region { core, id, finished: Cell::new(false) })
    }

    pub(super) fn name(&self) -> &'static str {
        self.core.peek(|tree| tree[self.id].name)
    }

    #[inline]
    pub(super) fn reference(&self) -> NodeRef {
        self.core.peek(|tree| tree.reference(self.id))
    }

    #[inline]
    pub(super) fn cancelled(&self) -> Option<Cancelled> {
        self.core.peek(|tree| tree[self.id].cancelled())
    }

    /// Waits until all that was stopped beneath it has ended (G1).
    #[inline(always)]
    pub(super) fn poll_join(&self, cx: &Context<'_>) -> Poll<()> {
        if self.core.tree(|tree| tree.is_settled(self.id)) {
            Poll::Ready(())
        } else {
            self.park(cx)
        }
    }

    fn park(&self, cx: &Context<'_>) -> Poll<()> {
        self.core.assert_current();
        let notify = self.core.notify(cx.waker());
        self.core.tree(|tree| {
            tree[self.id].woken = false;
            tree.park_scope(self.id, notify);
        });
        Poll::Pending
    }

    /// Says that it ended normally, so that futures which live on keep their operations.
    #[inline]
    pub(super) fn finish(&self) {
        self.finished.set(true);
    }

    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        self.finished.get()
    }
}

impl Drop for Region {
    #[inline]
    fn drop(&mut self) {
        self.core.tree(|tree| {
            if !self.finished.get() {
                tree.count(self.id, Count::DroppedScope);
                tree.abandon(self.id);
            }
            tree.remove(self.id);
        });
    }
}

/// The earlier of `budget` from now and `at`. Fails if that leaves no time at all (G9).
#[inline]
pub(super) fn deadline(
    core: &Core,
    name: &'static str,
    budget: Duration,
    at: Tick,
) -> Result<Tick, Cancelled> {
    if budget == Duration::MAX && at == Tick::NEVER {
        return Ok(Tick::NEVER);
    }
    let now = core.clock.now();
    let deadline = now.after(budget).min(at);
    if deadline > now { Ok(deadline) } else { Err(Cancelled::new(Reason::Deadline, name)) }
}
