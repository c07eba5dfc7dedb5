//! The count of a scope's children: which run, which queue, and whether more may come.

use super::region::Region;
use crate::error::{Cancelled, Reason};
use crate::span::Span;
use crate::tree::{Kind, NodeId, Run, Tree};
use crate::waitlist::WaitList;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Running,
    /// It waits for room under the limit, with this ticket.
    Queued(u64),
    Background,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// The body has not been polled yet.
    Fresh,
    Body,
    /// The body has ended, and children may be left.
    Children,
    /// All has ended, or the scope's future is being dropped.
    Closed,
}

/// The part of a scope that does not depend on its types.
pub(super) struct Roster {
    pub(super) region: Region,
    pub(super) span: Span,
    pub(super) phase: Cell<Phase>,
    limit: usize,
    running: Cell<usize>,
    background: Cell<usize>,
    /// Children that were cancelled by themselves, and have not ended yet.
    withdrawn: Cell<usize>,
    queue: RefCell<BTreeMap<u64, NodeId>>,
    want_room: WaitList,
}

impl Roster {
    #[inline]
    pub(super) fn new(region: Region, limit: usize, parent: Option<&Span>) -> Roster {
        Roster {
            span: Span::new(&region.core, region.id, parent),
            region,
            phase: Cell::new(Phase::Fresh),
            limit,
            running: Cell::new(0),
            background: Cell::new(0),
            withdrawn: Cell::new(0),
            queue: RefCell::default(),
            want_room: WaitList::default(),
        }
    }

    #[inline]
    fn required(&self) -> usize {
        self.running.get() + self.queue.borrow().len()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.required() + self.background.get()
    }

    /// Gives a new child its node, if the scope is open (G11).
    #[inline]
    pub(super) fn enrol(
        &self,
        name: &'static str,
        background: bool,
    ) -> Result<(NodeId, Role), Cancelled> {
        let Region { core, id, .. } = &self.region;
        let open = match self.phase.get() {
            Phase::Fresh | Phase::Body => true,
            Phase::Children => self.len() > self.withdrawn.get(),
            Phase::Closed => false,
        };
        let node = core.tree(|tree| {
            if tree[*id].cause.is_some() && self.phase.get() != Phase::Closed {
                return Err(tree.cut(*id).expect("it is cancelled"));
            }
            if !open {
                return Err(tree[*id]
                    .cancelled()
                    .unwrap_or(Cancelled::new(Reason::Request, tree[*id].name)));
            }
            let node = tree.insert(*id, Kind::Task, name);
            tree[*id].key = tree[*id].key.saturating_add(1);
            Ok(node)
        })?;
        let role = if background {
            self.background.update(|count| count + 1);
            Role::Background
        } else if self.required() < self.limit {
            self.running.update(|count| count + 1);
            Role::Running
        } else {
            let mut queue = self.queue.borrow_mut();
            let ticket = queue.last_key_value().map_or(0, |(last, _)| last + 1);
            queue.insert(ticket, node);
            Role::Queued(ticket)
        };
        Ok((node, role))
    }

    /// Tells an enrolled child's node its key, and schedules it unless it has to queue.
    #[inline]
    pub(super) fn launch(&self, node: NodeId, key: usize, role: Role) {
        self.region.core.tree(|tree| {
            tree[node].key = key as u32;
            match role {
                Role::Queued(_) => tree[node].queued = true,
                _ => tree.wake(node),
            }
        });
    }

    /// Strikes off a child that has ended.
    #[inline]
    pub(super) fn discharge(&self, role: Role, was_withdrawn: bool) {
        self.withdrawn.update(|count| count - usize::from(was_withdrawn));
        match role {
            Role::Running => self.running.update(|count| count - 1),
            Role::Background => self.background.update(|count| count - 1),
            Role::Queued(ticket) => drop(self.queue.borrow_mut().remove(&ticket)),
        }
        if self.required() < self.limit {
            self.want_room.wake_first();
        }
    }

    /// The queued child that may now run, if any. One that is cancelled is left to be dropped.
    #[inline]
    pub(super) fn promote(&self) -> Option<NodeId> {
        if self.queue.borrow().is_empty() {
            return None;
        }
        let mut queue = self.queue.borrow_mut();
        let first = queue.first_entry().filter(|_| self.running.get() < self.limit)?;
        if self.region.core.tree(|tree| tree[*first.get()].cause.is_some()) {
            return None;
        }
        self.running.update(|count| count + 1);
        Some(first.remove())
    }

    pub(super) async fn room(&self) {
        if self.required() >= self.limit {
            self.want_room.until(|_| self.required() < self.limit).await;
        }
    }

    pub(super) fn cancel_child(&self, node: NodeId) {
        self.region.core.tree(|tree| {
            self.withdrawn.update(|count| count + usize::from(tree.cancel(node, Reason::Request)))
        });
    }

    pub(super) fn cancel_children(&self) {
        self.region.core.tree(|tree| {
            tree.for_each_child(self.region.id, |tree, child| {
                if tree[child].kind == Kind::Task && tree.cancel(child, Reason::Request) {
                    self.withdrawn.update(|count| count + 1);
                }
            });
        });
    }

    /// Cancels the background children if only they are left.
    #[inline]
    pub(super) fn dismiss_background(&self) {
        if self.background.get() > 0
            && self.phase.get() == Phase::Children
            && self.required() == 0
            && self.len() > self.withdrawn.get()
        {
            // In a cancelled scope they have been told already, and looking again would be quadratic.
            if self.region.cancelled().is_none() {
                self.cancel_children();
            }
        }
    }

    /// Takes every child off the schedule and cancels it, for a scope that is being dropped.
    pub(super) fn abandon(&self) {
        self.region.core.tree(|tree| {
            tree.begin_pass(self.region.id);
            self.tasks(tree).into_iter().for_each(|task| tree[task].run = Run::Polling);
            tree.abandon(self.region.id);
        });
    }

    /// Removes the nodes of abandoned children.
    pub(super) fn remove_children(&self) {
        self.region
            .core
            .tree(|tree| self.tasks(tree).into_iter().for_each(|task| tree.remove(task)));
    }

    fn tasks(&self, tree: &Tree) -> Vec<NodeId> {
        tree.children(self.region.id).filter(|&child| tree[child].kind == Kind::Task).collect()
    }
}
