//! A future's hold on a wait in user space.

use super::Core;
use crate::driver::Tick;
use crate::error::Cancelled;
use crate::tree::{Kind, NodeId, NodePtr, Work};
use std::rc::Rc;
use std::task::{Context, Poll};

/// A parked wait's leaf in the tree, through which cancellation and its deadline reach it.
pub(crate) struct Wait {
    pub(crate) core: Rc<Core>,
    node: NodePtr,
}

impl Wait {
    #[inline]
    pub(crate) fn new(core: Rc<Core>, name: &'static str, deadline: Tick) -> Wait {
        let node = core.with_tree(|tree| {
            let node = tree.insert(core.node(), Kind::Wait, name);
            tree.set_deadline(node, deadline);
            // The caller may have cancelled its own scope since it was admitted.
            tree.adopt(node, core.node());
            node
        });
        Wait { core, node }
    }

    /// What to wake to have its future polled.
    #[inline]
    pub(crate) fn id(&self) -> NodeId {
        self.node.id()
    }

    /// Waits for the deadline, or for cancellation.
    #[inline]
    pub(crate) fn poll(&self, cx: &Context<'_>) -> Poll<Result<(), Cancelled>> {
        self.core.assert_current();
        self.core.set_waker(self.node, cx.waker());
        if self.node.work() == Work::Done {
            return Poll::Ready(Ok(()));
        }
        self.node.check()?;
        Poll::Pending
    }

    /// Parks in `slot` if it has not yet, and waits for cancellation alone.
    #[inline]
    pub(crate) fn poll_cancelled(
        slot: &mut Option<Wait>,
        name: &'static str,
        cx: &Context<'_>,
    ) -> Poll<Cancelled> {
        let wait = slot.get_or_insert_with(|| Wait::new(Core::current(), name, Tick::NEVER));
        wait.poll(cx).map(|ended| ended.expect_err("it has no deadline"))
    }
}

impl Drop for Wait {
    #[inline(never)]
    fn drop(&mut self) {
        self.core.with_tree(|tree| tree.remove(self.node));
    }
}
