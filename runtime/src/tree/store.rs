//! The memory of a tree's nodes, and the two ways to name one.
//!
//! A node never moves, and its memory stays a node for as long as the store lives. So a name that
//! has gone stale is at worst the wrong node.

use super::Node;
use std::cell::RefCell;
use std::fmt;
use std::ops::Deref;
use std::ptr::NonNull;

/// A node that its holder knows to be alive. Whoever keeps one also keeps the node's core: it is a
/// part of the core, or lies beside an `Rc<Core>` or a borrow of one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct NodePtr(NonNull<Node>);

impl Deref for NodePtr {
    type Target = Node;

    #[inline]
    fn deref(&self) -> &Node {
        // SAFETY: the holder keeps the core, and so the store, which frees its pages only when it is
        // dropped. Nothing else takes a `&mut Node`.
        unsafe { self.0.as_ref() }
    }
}

impl fmt::Debug for NodePtr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id().fmt(f)
    }
}

/// A node that may have ended: a slot and its generation, in the low 52 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeId(pub(crate) u64);

impl NodeId {
    const SLOT_BITS: u32 = 26;
    pub(crate) const BITS: u32 = 2 * NodeId::SLOT_BITS;

    #[inline]
    pub(crate) fn slot(self) -> u32 {
        self.0 as u32 % (1 << NodeId::SLOT_BITS)
    }

    /// The same slot's next node.
    #[inline]
    pub(super) fn successor(self) -> NodeId {
        NodeId((self.0 + (1 << NodeId::SLOT_BITS)) % (1 << NodeId::BITS))
    }
}

const PAGE: usize = 256;

#[derive(Default)]
pub(super) struct Store(RefCell<Vec<NonNull<[Node; PAGE]>>>);

impl Store {
    /// The node in a slot, which may be free.
    #[inline]
    pub(super) fn get(&self, slot: u32) -> Option<NodePtr> {
        // SAFETY: the reference ends with this statement, which calls nothing that borrows the cell.
        let page = *unsafe { self.0.try_borrow_unguarded() }.ok()?.get(slot as usize / PAGE)?;
        // SAFETY: the remainder is inside the page.
        Some(NodePtr(unsafe { page.cast::<Node>().add(slot as usize % PAGE) }))
    }

    /// Every slot from `first` on.
    pub(super) fn slots(&self, first: u32) -> impl DoubleEndedIterator<Item = NodePtr> {
        (first..self.len()).filter_map(|slot| self.get(slot))
    }

    fn len(&self) -> u32 {
        (self.0.borrow().len() * PAGE) as u32
    }

    /// Adds a page of free nodes, and returns them.
    pub(super) fn grow(&self) -> impl DoubleEndedIterator<Item = NodePtr> {
        let first = self.len();
        assert!(
            first < 1 << NodeId::SLOT_BITS,
            "one core holds at most 67 million tasks, scopes and waits"
        );
        // Not as an array, which would pass through the stack, however deep that is by now.
        let nodes = (first..).take(PAGE).map(|slot| Node::free(NodeId(slot.into())));
        let page = Box::<[Node; PAGE]>::try_from(nodes.collect::<Box<[_]>>());
        let page = NonNull::from(Box::leak(page.ok().expect("there are that many")));
        self.0.borrow_mut().push(page);
        self.slots(first)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        for page in self.0.take() {
            // SAFETY: `grow` leaked this box, and the core is going, so nobody holds a `NodePtr`.
            drop(unsafe { Box::from_raw(page.as_ptr()) });
        }
    }
}
