//! The one tree of a core: its scopes, tasks, waits and kernel operations.
//!
//! The tree holds no futures and runs no user code. Wakers from elsewhere that need waking or
//! dropping are put in [`Tree::deferred`], for the caller to see to once the borrow has ended.

mod cancel;
mod deadline;
mod job;
mod node;
mod ready;
mod record;

pub(crate) use cancel::{PATIENCE, Verdict};
pub(crate) use job::Stop;
pub(crate) use node::{Extra, Kind, Node, NodeId, NodeRef, Notify, Run, Work};
pub(crate) use record::{Count, Probe};

use crate::driver::{Clock, OpId};
use crate::error::Cancelled;
use crate::timer::Alarms;
use record::Record;
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;
use std::{iter, mem};

/// How deep scopes and timeouts may nest. Each level takes stack while it is polled.
const MAX_DEPTH: u16 = 256;

pub(crate) enum Deferred {
    Wake(Waker),
    Drop(Waker),
    Stop(Arc<dyn Stop>, Cancelled),
}

pub(crate) struct Tree {
    nodes: Vec<Node>,
    free: Option<NodeId>,
    alarms: Alarms,
    clock: Clock,
    /// Operations for the driver to cancel at its next turn.
    pub(crate) stops: Vec<OpId>,
    pub(crate) deferred: VecDeque<Deferred>,
    pub(crate) record: Record,
    /// When set, a woken task joins either end of its ready list, so a seed decides the order.
    pub(crate) shuffle: Option<Box<fastrand::Rng>>,
}

impl Tree {
    pub(crate) fn new(clock: Clock, core_bits: u64) -> Tree {
        Tree {
            nodes: vec![Node::new(Kind::Free, "", 0), Node::new(Kind::Root, "root", 0)],
            free: None,
            alarms: Alarms::default(),
            clock,
            stops: Vec::new(),
            deferred: VecDeque::new(),
            record: Record { core_bits, ..Record::default() },
            shuffle: None,
        }
    }

    /// Adds an uncancelled node.
    #[inline(always)]
    pub(crate) fn insert(&mut self, parent: NodeId, kind: Kind, name: &'static str) -> NodeId {
        let id = self.free.unwrap_or_else(|| self.grow());
        let born = self.birth_time();
        let above = &mut self[parent];
        let depth = above.depth + u16::from(!kind.is_leaf() && kind != Kind::Task);
        let next = above.first_child.replace(id);
        if let Some(next) = next {
            self[next].previous = Some(id);
        }
        let node = &mut self.nodes[id.index() as usize];
        self.free = node.next;
        let new = Node {
            parent: Some(parent),
            next,
            depth,
            born,
            ..Node::new(kind, name, node.generation)
        };
        // A free node owns nothing.
        mem::forget(mem::replace(node, new));
        id
    }

    #[cold]
    fn grow(&mut self) -> NodeId {
        let index = self.nodes.len() as u32;
        assert!(
            index <= NodeRef::MASK,
            "one core holds at most 67 million tasks, scopes and waits"
        );
        self.nodes.push(Node::new(Kind::Free, "", 0));
        NodeId::from_index(index)
    }

    /// A shield may go one further, so that the deepest scope can still clean up.
    pub(crate) fn is_too_deep(&self, parent: NodeId, kind: Kind) -> bool {
        self[parent].depth >= MAX_DEPTH + u16::from(kind == Kind::Shield)
    }

    /// Removes a node. Whatever still lives beneath it passes to its parent.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: NodeId) {
        if !self[id].is_bare() || self.record.probe.is_some() {
            self.strip(id);
        }
        let node = &mut self.nodes[id.index() as usize];
        let Node { parent, previous, next, .. } = *node;
        (node.kind, node.next) = (Kind::Free, self.free.replace(id));
        node.generation = (node.generation + 1) & NodeRef::MASK;
        self.close_gap(parent, previous, next);
    }

    /// Leaves a node [bare](Node::is_bare).
    #[inline(never)]
    fn strip(&mut self, id: NodeId) {
        self.record_end(id);
        let parent = self[id].parent.expect("the root is never removed");
        while let Some(child) = self[id].first_child {
            self.adopt(child, parent);
        }
        self.set_work(id, Work::None);
        self.set_notify(id, Notify::NOBODY);
        (self[id].cause, self[id].extra) = (None, None);
    }

    /// Moves a node, and cancels it if its new parent is cancelled. What is stopping may only move
    /// from a parent to the grandparent, which counts it already.
    #[inline(always)]
    pub(crate) fn adopt(&mut self, id: NodeId, parent: NodeId) {
        let Node { parent: old, previous, next, .. } = self[id];
        if old != Some(parent) {
            self.close_gap(old, previous, next);
            let next = self[parent].first_child.replace(id);
            if let Some(next) = next {
                self[next].previous = Some(id);
            }
            let node = &mut self[id];
            (node.parent, node.previous, node.next) = (Some(parent), None, next);
        }
        if let Some(cause) = self[parent].cause.clone() {
            self.spread(id, &cause);
        }
    }

    /// Joins the neighbours of a node that has left.
    #[inline(always)]
    fn close_gap(
        &mut self,
        parent: Option<NodeId>,
        previous: Option<NodeId>,
        next: Option<NodeId>,
    ) {
        if let Some(next) = next {
            self[next].previous = previous;
        }
        match (previous, parent) {
            (Some(previous), _) => self[previous].next = next,
            (None, Some(parent)) => self[parent].first_child = next,
            (None, None) => {}
        }
    }

    #[inline]
    pub(crate) fn reference(&self, id: NodeId) -> NodeRef {
        NodeRef(u64::from(self[id].generation) << NodeRef::SLOT_BITS | u64::from(id.index()))
    }

    #[inline]
    pub(crate) fn resolve(&self, reference: NodeRef) -> Option<NodeId> {
        let index = reference.0 as u32 & NodeRef::MASK;
        let node = self.nodes.get(index as usize)?;
        let alive = u64::from(node.generation) == reference.0 >> NodeRef::SLOT_BITS
            && node.kind != Kind::Free;
        alive.then(|| NodeId::from_index(index))
    }

    /// Every node, in no particular order.
    pub(crate) fn ids(&self) -> impl Iterator<Item = NodeId> {
        let slots = (0..).zip(&self.nodes);
        slots
            .filter(|(_, node)| node.kind != Kind::Free)
            .map(|(index, _)| NodeId::from_index(index))
    }

    /// Newest first.
    pub(crate) fn children(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        iter::successors(self[id].first_child, |&child| self[child].next)
    }

    /// Visits the children. `visit` must not move or remove them.
    pub(crate) fn for_each_child(&mut self, id: NodeId, mut visit: impl FnMut(&mut Tree, NodeId)) {
        let mut next = self[id].first_child;
        while let Some(child) = next {
            next = self[child].next;
            visit(self, child);
        }
    }

    /// From the node itself up to the root.
    pub(crate) fn ancestry(&self, id: NodeId) -> impl Iterator<Item = &Node> {
        iter::successors(Some(&self[id]), |node| node.parent.map(|parent| &self[parent]))
    }

    /// The names from beneath the root down to the node.
    pub(crate) fn path(&self, id: NodeId) -> Vec<&'static str> {
        let mut path: Vec<_> = self
            .ancestry(id)
            .filter(|node| node.kind != Kind::Root)
            .map(|node| node.name)
            .collect();
        path.reverse();
        path
    }
}

impl Index<NodeId> for Tree {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index() as usize]
    }
}

impl IndexMut<NodeId> for Tree {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.index() as usize]
    }
}
