//! The one tree of a core: its scopes, tasks, waits and kernel operations.
//!
//! The tree polls no futures and runs no user code. Wakers from elsewhere that need waking or
//! dropping are [deferred](Tree::next_deferred), for the caller to see to once its work is done.
//!
//! # Rules
//! A scope finds its children through their nodes, so its unsafe code leans on these. Debug builds
//! assert them.
//!
//! 1. A task stays under the scope that spawned it, until that scope removes it.
//! 2. A task is in its scope's ready list, or in the pass made of that, at most once, and only while
//!    it is [`Run::Ready`]. It is not removed meanwhile.
//! 3. The tree never writes a task's [`child`](Node::child). A [`NodeId`] may be the wrong node once
//!    its generation has wrapped, so what is done through one is harmless or checks the kind.

mod alarms;
mod cancel;
mod deadline;
mod ids;
mod job;
mod node;
mod outcome;
mod ready;
mod record;
mod shrink;
mod state;
mod store;

pub use ids::{TaskId, TraceContext, TraceId};
pub(crate) use job::Stop;
pub(crate) use node::Node;
pub(crate) use outcome::{DropDecision, MAX_REFUSALS, TimerKey};
pub(crate) use ready::Notify;
pub(crate) use record::{Count, Probe};
pub(crate) use state::{Kind, Life, Run, Waiting, Work};
pub(crate) use store::{NodeId, NodePtr};

use crate::driver::{Clock, Nanos, OpId};
use crate::error::Cancelled;
use alarms::Alarms;
use record::Record;
use shrink::Shrinking;
use slab::Slab;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use store::Store;

/// How deep scopes and timeouts may nest. Each level takes stack while it is polled.
const MAX_DEPTH: u16 = 256;

pub(crate) enum Deferred {
    Wake(Waker),
    Drop(Waker),
    Stop(Arc<dyn Stop>, Cancelled),
}

pub(crate) struct Tree {
    pub(crate) root: NodePtr,
    /// The bits that make a node's reference into its waker and its [`TaskId`](crate::tree::TaskId).
    pub(crate) core_bits: u64,
    store: Store,
    free: Cell<Option<NodePtr>>,
    shrinking: Shrinking,
    alarms: RefCell<Alarms>,
    /// Nodes whose deadline is a limit from the next reading of the clock.
    restarts: RefCell<Vec<(NodeId, Nanos)>>,
    clock: Clock,
    /// Operations for the driver to cancel at its next turn.
    pub(crate) stops: RefCell<Vec<OpId>>,
    /// The wakers from elsewhere that nodes wait with.
    foreign: RefCell<Slab<Waker>>,
    deferred: RefCell<VecDeque<Deferred>>,
    pub(crate) has_deferred: Cell<bool>,
    /// The tasks that are [set aside](Run::SetAside), each with what its last poll took.
    set_aside: RefCell<VecDeque<(NodeId, Duration)>>,
    pub(crate) record: Record,
    /// When set, a woken task joins either end of its ready list, so a seed decides the order.
    pub(crate) shuffle: OnceCell<RefCell<fastrand::Rng>>,
}

impl Tree {
    pub(crate) fn new(clock: Clock, core_bits: u64) -> Tree {
        let store = Store::default();
        let mut slots = store.grow();
        // Slot 0 stays free, so that `NodeId::default()` is nobody.
        let root = slots.nth(1).expect("a page has room");
        root.renew(Kind::Root, "root");
        root.run.set(Run::Polling);
        Tree {
            root,
            core_bits,
            free: Cell::new(Some(chain(slots))),
            store,
            shrinking: Shrinking::new(),
            alarms: RefCell::default(),
            restarts: RefCell::default(),
            clock,
            stops: RefCell::default(),
            foreign: RefCell::default(),
            deferred: RefCell::default(),
            has_deferred: Cell::new(false),
            set_aside: RefCell::new(VecDeque::with_capacity(64)),
            record: Record::default(),
            shuffle: OnceCell::new(),
        }
    }

    /// Adds an uncancelled node.
    #[inline]
    pub(crate) fn insert(&self, parent: NodePtr, kind: Kind, name: &'static str) -> NodePtr {
        debug_assert_ne!(parent.kind(), Kind::Free, "a node outlives its poll");
        let born = self.birth_time();
        let node = self.free.get().unwrap_or_else(|| self.grow());
        self.free.set(node.next.get());
        node.renew(kind, name);
        node.born.set(born);
        if !kind.is_leaf() {
            node.depth.set(parent.depth.get() + u16::from(kind != Kind::Task));
        }
        link(node, parent);
        node
    }

    /// Adds a task that is not scheduled yet.
    #[inline]
    pub(crate) fn insert_task(&self, scope: NodePtr, name: &'static str) -> NodePtr {
        scope.set_detail(scope.fan_out() + 1);
        self.insert(scope, Kind::Task, name)
    }

    /// A shield may go one further, so that the deepest scope can still clean up.
    #[inline]
    pub(crate) fn is_too_deep(parent: NodePtr, kind: Kind) -> bool {
        parent.depth.get() >= MAX_DEPTH + u16::from(kind == Kind::Shield)
    }

    /// Removes a node. Whatever still lives beneath it passes to its parent.
    #[inline]
    pub(crate) fn remove(&self, node: NodePtr) {
        debug_assert_ne!(node.kind(), Kind::Free, "a node is removed once");
        debug_assert_ne!((node.kind(), node.run()), (Kind::Task, Run::Ready), "rule 2");
        if !node.is_bare() || self.record.is_probed.get() {
            self.strip(node);
        }
        unlink(node);
        node.kind.set(Kind::Free);
        node.id.set(node.id().successor());
        node.next.set(self.free.replace(Some(node)));
    }

    /// Leaves a node [bare](Node::is_bare).
    #[cold]
    fn strip(&self, node: NodePtr) {
        self.record_end(node);
        let parent = node.parent().expect("the root is never removed");
        for child in node.children() {
            // Another scope would take its future for one of its own.
            assert!(child.kind() != Kind::Task, "a scope removes its tasks");
            self.adopt(child, parent);
        }
        node.take_skipped().into_iter().for_each(|name| self.leave_skipped(parent, name));
        self.set_work(node, Work::None);
        self.set_notify(node, Notify::NOBODY);
        node.cause.set(None);
        node.extra.set(None);
        node.busy.set(0);
    }

    /// Moves a node, and cancels it if its new parent is cancelled. What is stopping may only move
    /// from a parent to the grandparent, which counts it already.
    #[inline]
    pub(crate) fn adopt(&self, node: NodePtr, parent: NodePtr) {
        debug_assert_ne!(node.kind(), Kind::Task, "rule 1");
        debug_assert!(node != parent && parent.kind() != Kind::Free);
        if node.parent() != Some(parent) {
            unlink(node);
            link(node, parent);
        }
        if parent.is_cancelled() {
            self.inherit(node, parent);
        }
    }

    /// The node in a slot that is known to be taken.
    #[inline]
    pub(crate) fn at(&self, slot: u32) -> NodePtr {
        self.store.get(slot).expect("a slot stays for good")
    }

    #[inline]
    pub(crate) fn resolve(&self, id: NodeId) -> Option<NodePtr> {
        let node = self.store.get(id.slot())?;
        (node.id() == id && node.kind() != Kind::Free).then_some(node)
    }

    /// Every node, in no particular order.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = NodePtr> {
        self.pages_in_use()
            .flat_map(|page| self.store.nodes_of(page))
            .filter(|node| node.kind() != Kind::Free)
    }

    #[cold]
    pub(crate) fn defer(&self, deferred: Deferred) {
        self.deferred.borrow_mut().push_back(deferred);
        self.has_deferred.set(true);
    }

    /// The next piece of user code that work on the tree has called for.
    pub(crate) fn next_deferred(&self) -> Option<Deferred> {
        let next = self.deferred.borrow_mut().pop_front();
        self.has_deferred.set(next.is_some());
        next
    }
}

/// Makes a free list of new slots.
fn chain(slots: impl DoubleEndedIterator<Item = NodePtr>) -> NodePtr {
    let first = slots.rfold(None, |next, node| {
        node.next.set(next);
        Some(node)
    });
    first.expect("a page has room")
}

#[inline]
fn link(node: NodePtr, parent: NodePtr) {
    let next = parent.first_child.replace(Some(node));
    node.parent.set(Some(parent));
    node.previous.set(None);
    node.next.set(next);
    if let Some(next) = next {
        next.previous.set(Some(node));
    }
}

#[inline]
fn unlink(node: NodePtr) {
    let (previous, next) = (node.previous.get(), node.next.get());
    if let Some(next) = next {
        next.previous.set(previous);
    }
    match (previous, node.parent()) {
        (Some(previous), _) => previous.next.set(next),
        (None, Some(parent)) => parent.first_child.set(next),
        (None, None) => {}
    }
}
