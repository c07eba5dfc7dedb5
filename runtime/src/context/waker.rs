//! Wakers that are a number: a core, a slot and a generation.

use super::Core;
use crate::context::inbox;
use crate::tree::{NodeId, NodePtr, Notify};
use std::mem::ManuallyDrop;
use std::ptr;
use std::task::{Context, RawWaker, RawWakerVTable, Waker};

// A static, so that its address tells our wakers from others.
static VTABLE: RawWakerVTable =
    RawWakerVTable::new(|data| RawWaker::new(data, &VTABLE), wake, wake, |_| {});

pub(super) fn core_bits(id: usize) -> u64 {
    (id as u64) << NodeId::BITS
}

#[inline]
fn wake(data: *const ()) {
    let bits = data.addr() as u64;
    Core::with_current(|core| match core {
        // A task that yields.
        Some(core) if core.bits(core.node()) == bits && core.node().wake_if_polling() => {}
        _ => wake_other(core.map(|core| &**core), bits),
    });
}

#[inline(never)]
fn wake_other(current: Option<&Core>, bits: u64) {
    match current.and_then(|core| Some((core, core.own(bits)?))) {
        Some((core, node)) => core.with_tree(|tree| tree.wake_id(node)),
        None => inbox::wake((bits >> NodeId::BITS) as usize, NodeId(bits % core_bits(1))),
    }
}

/// A node's waker, as the number that it is.
#[derive(Clone, Copy)]
pub(crate) struct OwnWaker(u64);

impl OwnWaker {
    /// Runs `poll` with it. Next to the future, the compiler can see which waker this is.
    pub(crate) fn lend<T>(self, poll: impl FnOnce(&mut Context<'_>) -> T) -> T {
        // SAFETY: the data is never dereferenced, and every function of the table is safe to call
        // with any value on any thread.
        let waker = unsafe { Waker::new(ptr::without_provenance(self.0 as usize), &VTABLE) };
        poll(&mut Context::from_waker(&ManuallyDrop::new(waker)))
    }
}

impl Core {
    #[inline]
    pub(crate) fn waker(&self, node: NodePtr) -> OwnWaker {
        OwnWaker(self.bits(node))
    }

    #[inline]
    fn bits(&self, node: NodePtr) -> u64 {
        self.tree.core_bits | node.id().0
    }

    #[inline]
    fn own(&self, bits: u64) -> Option<NodeId> {
        let node = bits ^ self.tree.core_bits;
        (node >> NodeId::BITS == 0).then_some(NodeId(node))
    }

    /// The node that a waker wakes, if it is one of this core's.
    #[inline]
    pub(crate) fn recognise(&self, waker: &Waker) -> Option<NodeId> {
        self.own(waker.data().addr() as u64).filter(|_| ptr::eq(waker.vtable(), &VTABLE))
    }

    /// A waker in the form that the tree takes. This may run user code.
    #[inline]
    pub(crate) fn notify(&self, waker: &Waker) -> Notify {
        self.recognise(waker).map_or_else(|| Notify::Foreign(waker.clone()), Notify::Node)
    }

    /// Has `node` wake `waker`. This may run user code, so look at the node afterwards.
    #[inline]
    pub(crate) fn set_waker(&self, node: NodePtr, waker: &Waker) {
        let notify = self.notify(waker);
        self.with_tree(|tree| tree.set_notify(node, notify));
    }
}
