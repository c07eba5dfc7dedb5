//! The count of a scope's children: which run, which queue, and whether more may come.

use super::child::Child;
use super::region::Region;
use crate::error::{Cancelled, Reason};
use crate::span::Span;
use crate::tree::{Kind, NodeId, NodeRef, Run, Tree, Work};
use crate::waitlist::WaitList;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;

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
    limit: u32,
    /// Children that run or queue, but not in the background.
    required: Cell<u32>,
    background: Cell<u32>,
    /// Children that were cancelled by themselves, and have not ended yet.
    withdrawn: Cell<u32>,
    line: OnceCell<Box<Line>>,
}

/// Who waits for room under the limit.
#[derive(Default)]
struct Line {
    /// The queued children, first come first, among some that have ended since.
    tasks: RefCell<VecDeque<NodeRef>>,
    queued: Cell<u32>,
    want_room: WaitList,
}

impl Roster {
    #[inline(always)]
    pub(super) fn new(region: Region, limit: usize, parent: Option<&Span>) -> Roster {
        Roster {
            span: Span::new(&region.core, region.node, parent),
            region,
            phase: Cell::new(Phase::Fresh),
            limit: limit.try_into().unwrap_or(u32::MAX),
            required: Cell::new(0),
            background: Cell::new(0),
            withdrawn: Cell::new(0),
            line: OnceCell::new(),
        }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> u32 {
        self.required.get() + self.background.get()
    }

    /// Fails unless the scope is open (G11).
    #[inline(always)]
    pub(super) fn check_open(&self) -> Result<(), Cancelled> {
        let is_open = match self.phase.get() {
            Phase::Fresh | Phase::Body => true,
            Phase::Children => self.len() > self.withdrawn.get(),
            Phase::Closed => false,
        };
        if is_open && !self.region.node.is_cancelled() { Ok(()) } else { Err(self.refusal()) }
    }

    #[cold]
    fn refusal(&self) -> Cancelled {
        let scope = self.region.node;
        match scope.cancelled() {
            Some(_) if self.phase.get() != Phase::Closed => scope.tell(),
            cancelled => cancelled.unwrap_or(Cancelled::new(Reason::Request, scope.name.get())),
        }
    }

    /// Gives a new child its node, and schedules it unless it has to queue. The scope must be open.
    #[inline(always)]
    pub(super) fn enrol<E>(&self, name: &'static str, child: Child<'_, E>) -> NodeId {
        let is_background = child.header().is_background;
        let has_room = is_background || self.required.get() < self.limit;
        let core = &*self.region.core;
        let task = core.tree.insert_task(self.region.node, name);
        child.seat(task);
        self.count(is_background).update(|count| count + 1);
        if has_room {
            core.tree.start_task(task)
        } else {
            self.queue(&core.tree, task)
        }
        core.flush();
        task
    }

    #[inline(always)]
    fn count(&self, is_background: bool) -> &Cell<u32> {
        if is_background { &self.background } else { &self.required }
    }

    #[cold]
    fn queue(&self, tree: &Tree, task: NodeId) {
        let line = self.line.get_or_init(Box::default);
        let mut tasks = line.tasks.borrow_mut();
        if tasks.len() > 2 * line.queued.get() as usize {
            tasks.retain(|&task| self.still_queued(tree, task).is_some());
        }
        tasks.push_back(task.reference());
        line.queued.update(|count| count + 1);
        task.work.set(Work::Queued);
    }

    fn still_queued(&self, tree: &Tree, task: NodeRef) -> Option<NodeId> {
        let is_ours = |task: &NodeId| task.parent.get() == Some(self.region.node);
        tree.resolve(task).filter(is_ours).filter(|task| task.work.get() == Work::Queued)
    }

    /// Strikes off a child that has ended, removes its node, and wakes whoever awaits it.
    #[inline(always)]
    pub(super) fn discharge<E>(&self, task: NodeId, child: &Child<'_, E>) {
        let header = child.header();
        let was_queued = task.work.get() == Work::Queued;
        if task.is_cancelled() {
            header.was_told.set(task.was_told());
            self.withdrawn.update(|count| count - u32::from(!self.region.node.is_cancelled()));
        }
        self.count(header.is_background).update(|count| count - 1);
        header.node.set(None);
        let core = &*self.region.core;
        core.tree.remove(task);
        if header.joiner.get() != NodeRef::default() {
            core.tree.wake_ref(header.joiner.get());
        }
        core.flush();
        if let Some(line) = self.line.get() {
            self.leave_line(line, was_queued);
        }
    }

    #[cold]
    fn leave_line(&self, line: &Line, was_queued: bool) {
        line.queued.update(|count| count - u32::from(was_queued));
        if self.required.get() < self.limit {
            line.want_room.wake_first();
        }
    }

    /// Does what follows from the end of a child or of the body, once its failure has been dealt with.
    #[inline(always)]
    pub(super) fn move_up(&self) {
        if let Some(line) = self.line.get() {
            self.region.core.tree(|tree| self.promote(tree, line));
        }
        if self.background.get() > 0 {
            self.dismiss_background();
        }
    }

    /// Starts the queued children that may now run. One that is cancelled is left to be dropped.
    #[cold]
    fn promote(&self, tree: &Tree, line: &Line) {
        let mut tasks = line.tasks.borrow_mut();
        while self.required.get() - line.queued.get() < self.limit
            && let Some(&first) = tasks.front()
        {
            if let Some(task) = self.still_queued(tree, first) {
                if task.is_cancelled() {
                    return;
                }
                line.queued.update(|count| count - 1);
                tree.promote(task);
            }
            tasks.pop_front();
        }
    }

    /// Cancels the background children if only they are left.
    #[cold]
    fn dismiss_background(&self) {
        // In a cancelled scope they have been told already, and looking again would be quadratic.
        if self.phase.get() == Phase::Children
            && self.required.get() == 0
            && self.len() > self.withdrawn.get()
            && !self.region.node.is_cancelled()
        {
            self.cancel_children();
        }
    }

    pub(super) async fn room(&self) {
        let has_room = || self.required.get() < self.limit;
        if !has_room() {
            self.line.get_or_init(Box::default).want_room.until(|_| has_room()).await;
        }
    }

    pub(super) fn cancel_child(&self, task: NodeId) {
        self.region.core.tree(|tree| self.withdraw(tree, task));
    }

    pub(super) fn cancel_children(&self) {
        // The newest come first, so this does not walk over those that an earlier call cancelled.
        let any_left = || self.len() > self.withdrawn.get() && !self.region.node.is_cancelled();
        let tasks = self.tasks().take_while(|_| any_left());
        self.region.core.tree(|tree| tasks.for_each(|task| self.withdraw(tree, task)));
    }

    fn withdraw(&self, tree: &Tree, task: NodeId) {
        self.withdrawn.update(|count| count + u32::from(tree.cancel(task, Reason::Request)));
    }

    /// Takes every child off the schedule and cancels it, for a scope that is being dropped.
    pub(super) fn abandon(&self) {
        self.region.node.begin_pass();
        self.tasks().for_each(|task| task.run.set(Run::Polling));
        self.region.core.tree(|tree| tree.abandon(self.region.node));
    }

    /// Newest first.
    pub(super) fn tasks(&self) -> impl Iterator<Item = NodeId> {
        self.region.node.children().filter(|child| child.kind.get() == Kind::Task)
    }
}
