//! Wakers that are a number: a core, a slot and a generation.

use super::{CURRENT, Core};
use crate::inbox;
use crate::tree::{NodeRef, Notify};
use std::ptr;
use std::task::{RawWaker, RawWakerVTable, Waker};

const NODE_MASK: u64 = (1 << NodeRef::BITS) - 1;

// A static, so that its address tells our wakers from others.
static VTABLE: RawWakerVTable =
    RawWakerVTable::new(|data| RawWaker::new(data, &VTABLE), wake, wake, |_| {});

pub(super) fn core_bits(id: usize) -> u64 {
    (id as u64) << NodeRef::BITS
}

fn wake(data: *const ()) {
    let bits = data.addr() as u64;
    let node = NodeRef(bits & NODE_MASK);
    CURRENT.with(|current| match &*current.borrow() {
        Some(core) if core.waker_bits == bits & !NODE_MASK => core.tree(|tree| tree.wake_ref(node)),
        _ => inbox::wake((bits >> NodeRef::BITS) as usize, node),
    });
}

impl Core {
    #[inline]
    pub(crate) fn waker(&self, node: NodeRef) -> Waker {
        // SAFETY: the data is never dereferenced, and every function of the table is safe to call
        // with any value on any thread.
        unsafe { Waker::new(ptr::without_provenance((self.waker_bits | node.0) as usize), &VTABLE) }
    }

    /// The node that a waker wakes, if it is one of this core's.
    #[inline]
    pub(crate) fn recognise(&self, waker: &Waker) -> Option<NodeRef> {
        let bits = waker.data().addr() as u64;
        let ours = ptr::eq(waker.vtable(), &VTABLE) && bits & !NODE_MASK == self.waker_bits;
        ours.then_some(NodeRef(bits & NODE_MASK))
    }

    /// A waker in the form that the tree keeps. This may run user code.
    #[inline]
    pub(crate) fn notify(&self, waker: &Waker) -> Notify {
        self.recognise(waker).map_or_else(|| Notify::Foreign(waker.clone()), Notify::Node)
    }
}
