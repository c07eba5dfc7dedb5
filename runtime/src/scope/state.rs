//! The count of a scope's children: which run, which queue, and whether more may come.

use super::child::Child;
use super::node::ScopeNode;
use crate::context::Core;
use crate::context::span::Span;
use crate::error::{Cancelled, Reason};
use crate::tree::{NodeId, NodePtr, Tree, Work};
use crate::util::WaitList;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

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
pub(super) struct ScopeState {
    pub(super) scope_node: ScopeNode,
    pub(super) span: Span,
    pub(super) phase: Cell<Phase>,
    limit: u32,
    /// Children that run or queue, but not in the background.
    required: Cell<u32>,
    background: Cell<u32>,
    /// Children that were cancelled by themselves, and have not ended yet.
    cancelled_alone: Cell<u32>,
    waiting: OnceCell<Box<Queue>>,
}

/// Who waits for room under the limit.
#[derive(Default)]
struct Queue {
    /// The queued children, first come first, among some that have ended since.
    tasks: RefCell<VecDeque<NodeId>>,
    queued: Cell<u32>,
    want_room: WaitList,
}

impl ScopeState {
    #[inline]
    pub(super) fn new(scope_node: ScopeNode, limit: usize, parent: Option<&Span>) -> ScopeState {
        ScopeState {
            span: Span::new(&scope_node.core, scope_node.node, parent),
            scope_node,
            phase: Cell::new(Phase::Fresh),
            limit: limit.try_into().unwrap_or(u32::MAX),
            required: Cell::new(0),
            background: Cell::new(0),
            cancelled_alone: Cell::new(0),
            waiting: OnceCell::new(),
        }
    }

    #[inline]
    pub(super) fn core(&self) -> &Rc<Core> {
        &self.scope_node.core
    }

    #[inline]
    pub(super) fn node(&self) -> NodePtr {
        self.scope_node.node
    }

    #[inline]
    pub(super) fn len(&self) -> u32 {
        self.required.get() + self.background.get()
    }

    /// Fails unless the scope is open (G11).
    #[inline]
    pub(super) fn check_open(&self) -> Result<(), Cancelled> {
        let is_open = match self.phase.get() {
            Phase::Fresh | Phase::Body => true,
            Phase::Children => self.len() > self.cancelled_alone.get(),
            Phase::Closed => false,
        };
        if is_open && !self.node().is_cancelled() { Ok(()) } else { Err(self.refusal()) }
    }

    #[cold]
    fn refusal(&self) -> Cancelled {
        let scope = self.node();
        match scope.cancelled() {
            Some(_) if self.phase.get() != Phase::Closed => scope.interrupt(),
            cancelled => cancelled.unwrap_or(Cancelled::new(Reason::Request, scope.name())),
        }
    }

    /// Gives a new child its node, and schedules it unless it has to queue. The scope must be open.
    #[inline(always)]
    pub(super) fn add_child<E>(&self, name: &'static str, child: Child<'_, E>) -> NodePtr {
        let is_background = child.header().is_background;
        let has_room = is_background || self.required.get() < self.limit;
        let core = self.core();
        let task = core.tree.insert_task(self.node(), name);
        child.put_in_node(task);
        self.count(is_background).update(|count| count + 1);
        if has_room {
            core.tree.start_task(task)
        } else {
            self.queue(&core.tree, task)
        }
        core.flush();
        task
    }

    #[inline]
    fn count(&self, is_background: bool) -> &Cell<u32> {
        if is_background { &self.background } else { &self.required }
    }

    #[cold]
    fn queue(&self, tree: &Tree, task: NodePtr) {
        let waiting = self.waiting.get_or_init(Box::default);
        let mut tasks = waiting.tasks.borrow_mut();
        if tasks.len() > 2 * waiting.queued.get() as usize {
            tasks.retain(|&task| self.still_queued(tree, task).is_some());
        }
        tasks.push_back(task.id());
        waiting.queued.update(|count| count + 1);
        task.queue();
    }

    fn still_queued(&self, tree: &Tree, task: NodeId) -> Option<NodePtr> {
        let is_ours = |task: &NodePtr| task.parent() == Some(self.node());
        tree.resolve(task).filter(is_ours).filter(|task| task.work() == Work::Queued)
    }

    /// Removes the node of a child that has ended, and wakes whoever awaits it.
    #[inline(always)]
    pub(super) fn remove_child<E>(&self, task: NodePtr, child: &Child<'_, E>) {
        let header = child.header();
        let was_queued = task.work() == Work::Queued;
        if task.is_cancelled() {
            header.saw_cancel.set(task.saw_cancel());
            self.cancelled_alone.update(|count| count - u32::from(!self.node().is_cancelled()));
        }
        self.count(header.is_background).update(|count| count - 1);
        header.node.set(None);
        let core = self.core();
        core.tree.remove(task);
        if header.joiner.get() != NodeId::default() {
            core.tree.wake_id(header.joiner.get());
        }
        core.flush();
        if let Some(waiting) = self.waiting.get() {
            self.leave_queue(waiting, was_queued);
        }
    }

    #[cold]
    fn leave_queue(&self, waiting: &Queue, was_queued: bool) {
        waiting.queued.update(|count| count - u32::from(was_queued));
        if self.required.get() < self.limit {
            waiting.want_room.wake_first();
        }
    }

    /// Does what follows from the end of a child or of the body, once its failure has been dealt with.
    #[inline]
    pub(super) fn after_end(&self) {
        if let Some(waiting) = self.waiting.get() {
            self.core().with_tree(|tree| self.promote(tree, waiting));
        }
        let only_background = self.required.get() == 0 && self.phase.get() == Phase::Children;
        if self.background.get() > 0 && only_background {
            self.cancel_children();
        }
    }

    /// Starts the queued children that may now run. One that is cancelled is left to be dropped.
    #[cold]
    fn promote(&self, tree: &Tree, waiting: &Queue) {
        let mut tasks = waiting.tasks.borrow_mut();
        while self.required.get() - waiting.queued.get() < self.limit
            && let Some(&first) = tasks.front()
        {
            if let Some(task) = self.still_queued(tree, first) {
                if task.is_cancelled() {
                    return;
                }
                waiting.queued.update(|count| count - 1);
                tree.promote(task);
            }
            tasks.pop_front();
        }
    }

    pub(super) async fn room(&self) {
        let has_room = || self.required.get() < self.limit;
        if !has_room() {
            self.waiting.get_or_init(Box::default).want_room.until(|_| has_room()).await;
        }
    }

    pub(super) fn cancel_child(&self, task: NodePtr) {
        self.core().with_tree(|tree| self.cancel_alone(tree, task));
    }

    pub(super) fn cancel_children(&self) {
        // The newest come first, so this does not walk over those that an earlier call cancelled.
        let any_left = || self.len() > self.cancelled_alone.get() && !self.node().is_cancelled();
        let tasks = self.node().tasks().take_while(|_| any_left());
        self.core().with_tree(|tree| tasks.for_each(|task| self.cancel_alone(tree, task)));
    }

    fn cancel_alone(&self, tree: &Tree, task: NodePtr) {
        self.cancelled_alone.update(|count| count + u32::from(tree.cancel(task, Reason::Request)));
    }

    /// Takes every child off the schedule and cancels it, for a scope that is being dropped.
    pub(super) fn abandon(&self) {
        self.node().unschedule_tasks();
        self.core().with_tree(|tree| tree.abandon(self.node()));
    }
}
