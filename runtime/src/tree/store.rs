//! The memory of a tree's nodes, and the two ways to name one.
//!
//! A node never moves, and its memory stays a node for as long as the store lives. So a name that
//! has gone stale is at worst the wrong node. That holds for a page which was given back to the system
//! too: it stays mapped and reads as zeros, and zeros are a free node.

use super::Node;
use std::alloc::{Layout, handle_alloc_error};
use std::cell::RefCell;
use std::ops::Deref;
use std::ptr::NonNull;
use std::{fmt, mem, ptr};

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

/// How many nodes a page has.
pub(super) const PAGE: usize = 256;

type Page = [Node; PAGE];

// SAFETY: the compiler checks the value of a constant, so this builds only if zeros are a valid node.
const _: Node = unsafe { mem::zeroed() };
const _: () = assert!(super::Kind::Free as u8 == 0);

/// What is left of a page that was given back: the generation from which its nodes go on.
#[derive(Clone, Copy, Default)]
pub(super) struct Generation(u64);

#[derive(Default)]
pub(super) struct Store(RefCell<Vec<NonNull<Page>>>);

impl Store {
    /// The node in a slot, which may be free.
    #[inline]
    pub(super) fn get(&self, slot: u32) -> Option<NodePtr> {
        // SAFETY: the reference ends with this statement, which calls nothing that borrows the cell.
        let page = *unsafe { self.0.try_borrow_unguarded() }.ok()?.get(slot as usize / PAGE)?;
        // SAFETY: the remainder is inside the page.
        Some(NodePtr(unsafe { page.cast::<Node>().add(slot as usize % PAGE) }))
    }

    pub(super) fn pages(&self) -> usize {
        self.0.borrow().len()
    }

    pub(super) fn nodes_of(&self, page: usize) -> impl DoubleEndedIterator<Item = NodePtr> {
        (page * PAGE..(page + 1) * PAGE).filter_map(|slot| self.get(slot as u32))
    }

    /// Adds a page of free nodes, and returns them.
    pub(super) fn grow(&self) -> impl DoubleEndedIterator<Item = NodePtr> {
        let page = self.pages();
        assert!(
            page * PAGE < 1 << NodeId::SLOT_BITS,
            "one core holds at most 67 million tasks, scopes and waits"
        );
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
        // SAFETY: the kernel picks the address, so this replaces no mapping.
        let mapped =
            unsafe { libc::mmap(ptr::null_mut(), size_of::<Page>(), access, flags, -1, 0) };
        let mapped = NonNull::new(mapped).filter(|_| mapped != libc::MAP_FAILED);
        let mapped = mapped.unwrap_or_else(|| handle_alloc_error(Layout::new::<Page>()));
        self.0.borrow_mut().push(mapped.cast());
        self.revive(page, Generation::default())
    }

    /// Gives the memory of a page to the system. All its nodes must be free, and in no list.
    pub(super) fn give_back(&self, page: usize) -> Generation {
        let newest = self.nodes_of(page).map(|node| node.id().0 >> NodeId::SLOT_BITS).max();
        let start = self.0.borrow()[page].as_ptr().cast();
        // SAFETY: this is a whole mapping of ours. Zeros are valid nodes, and a node is made of cells.
        // If the call fails, as on locked memory, the nodes stay as they are.
        unsafe { libc::madvise(start, size_of::<Page>(), libc::MADV_DONTNEED) };
        Generation(newest.unwrap_or_default())
    }

    /// Names the nodes of a page that is new or was given back, and returns them.
    pub(super) fn revive(
        &self,
        page: usize,
        Generation(generation): Generation,
    ) -> impl DoubleEndedIterator<Item = NodePtr> {
        for (slot, node) in ((page * PAGE) as u64..).zip(self.nodes_of(page)) {
            node.id.set(NodeId(generation << NodeId::SLOT_BITS | slot));
        }
        self.nodes_of(page)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        for page in self.0.take() {
            // SAFETY: `grow` mapped this, and the core is going, so nobody holds a `NodePtr`.
            unsafe {
                page.drop_in_place();
                libc::munmap(page.as_ptr().cast(), size_of::<Page>());
            }
        }
    }
}
