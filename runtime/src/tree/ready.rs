//! Waking: marking the way from a node up to the root, so that a pass costs what is ready.

use super::{Deferred, Kind, NodeId, NodePtr, Run, Tree, Waiting};
use crate::driver::Tick;
use std::iter;
use std::task::Waker;
use std::time::Duration;

/// Whom a node wakes: the waker that its future was last polled with.
pub(crate) enum Notify {
    /// One of this core's own wakers, or nobody if the node has ended.
    Node(NodeId),
    Foreign(Waker),
}

impl Notify {
    pub(crate) const NOBODY: Notify = Notify::Node(NodeId(0));
}

/// A [`Notify`] in one word: a reference, or the inverted key of a waker in [`Tree::foreign`]. A task
/// notifies nobody, and keeps here the time at which it last became ready.
#[derive(Clone, Copy)]
pub(super) struct Target(u64);

impl Target {
    pub(super) const NOBODY: Target = Target(0);

    #[inline]
    pub(super) fn foreign(self) -> Option<usize> {
        (self.0.cast_signed() < 0).then_some(!self.0 as usize)
    }
}

impl Tree {
    #[inline]
    pub(crate) fn set_notify(&self, node: NodePtr, notify: Notify) {
        let target = match notify {
            Notify::Node(id) => Target(id.0),
            Notify::Foreign(waker) => self.keep_foreign(waker),
        };
        if let Some(key) = node.target.replace(target).foreign() {
            self.release_foreign(key, Deferred::Drop);
        }
    }

    #[cold]
    fn keep_foreign(&self, waker: Waker) -> Target {
        Target(!(self.foreign.borrow_mut().insert(waker) as u64))
    }

    #[cold]
    fn release_foreign(&self, key: usize, fate: fn(Waker) -> Deferred) {
        self.defer(fate(self.foreign.borrow_mut().remove(key)));
    }

    /// Wakes a node that may have ended.
    #[inline]
    pub(crate) fn wake_id(&self, id: NodeId) {
        if let Some(node) = self.resolve(id) {
            self.wake(node);
        }
    }

    /// Gets a node's future polled.
    #[inline]
    pub(crate) fn wake(&self, node: NodePtr) {
        if let Some(waiter) = self.mark_ready(node) {
            self.call_wakers(waiter);
        }
    }

    /// Marks one node, and returns the node whose waker must be called for it, if any.
    #[inline]
    fn mark_ready(&self, node: NodePtr) -> Option<NodePtr> {
        let (kind, run) = (node.kind(), node.run());
        if kind == Kind::Task {
            if run == Run::Idle {
                return self.enqueue(node).mark_due();
            }
            node.wake_if_polling();
            None
        } else if matches!(kind, Kind::Scope | Kind::Root) {
            node.wait_for(Waiting::Woken);
            node.mark_due()
        } else {
            Some(node)
        }
    }

    /// Uses up a node's waker, and so on upwards for as long as the wakers are ours.
    #[inline(never)]
    fn call_wakers(&self, node: NodePtr) {
        let mut next = Some(node);
        while let Some(node) = next {
            let target = node.target.replace(Target::NOBODY);
            if let Some(key) = target.foreign() {
                return self.release_foreign(key, Deferred::Wake);
            }
            next = self.resolve(NodeId(target.0)).and_then(|woken| self.mark_ready(woken));
        }
    }

    /// Puts a task in its scope's ready list, and returns the scope.
    #[inline]
    fn enqueue(&self, task: NodePtr) -> NodePtr {
        let scope = task.parent().expect("a task has a scope");
        debug_assert_eq!((task.kind(), task.run()), (Kind::Task, Run::Idle), "rule 2");
        task.run.set(Run::Ready);
        task.target.set(Target(self.record.now.get().to_bits() >> 1));
        match scope.ready.replace(Some(task)) {
            None => task.ready.set(Some(task)),
            Some(last) => {
                task.ready.set(last.ready.replace(Some(task)));
                if self.shuffle.get().is_some() && self.toss() {
                    scope.ready.set(Some(last));
                }
            }
        }
        scope
    }

    #[cold]
    fn toss(&self) -> bool {
        self.shuffle.get().is_some_and(|random| random.borrow_mut().bool())
    }

    /// Schedules a new task.
    #[inline]
    pub(crate) fn start_task(&self, task: NodePtr) {
        if let Some(scope) = self.enqueue(task).mark_due() {
            self.call_wakers(scope);
        }
    }

    /// A task is pending. If it was woken meanwhile, it runs in the next pass.
    #[inline]
    pub(crate) fn park_task(&self, task: NodePtr) {
        match task.run.replace(Run::Idle) {
            Run::Rewoken => _ = self.enqueue(task),
            Run::SetAside => task.run.set(Run::SetAside),
            _ => {}
        }
    }

    /// [Sets aside](Run::SetAside) `node`, if it is a task that is being polled.
    pub(crate) fn set_aside(&self, node: NodePtr, took: Duration) {
        if node.kind() == Kind::Task && matches!(node.run(), Run::Polling | Run::Rewoken) {
            node.run.set(Run::SetAside);
            node.target.set(Target(self.record.now.get().to_bits() >> 1));
            self.set_aside.borrow_mut().push_back((node.id(), took));
        }
    }

    #[inline]
    pub(crate) fn has_set_aside(&self) -> bool {
        !self.set_aside.borrow().is_empty()
    }

    /// Wakes tasks that were set aside, oldest first, until their polls are likely to take `time`.
    /// No poll may be in progress.
    pub(crate) fn bring_back(&self, mut time: Duration) {
        while !time.is_zero() {
            let Some((id, took)) = self.set_aside.borrow_mut().pop_front() else { return };
            if let Some(task) = self.resolve(id).filter(|task| task.run() == Run::SetAside) {
                let ready_since = task.target.get();
                task.run.set(Run::Idle);
                self.wake(task);
                task.target.set(ready_since);
                time = time.saturating_sub(took);
            }
        }
    }

    /// Gets a scope polled, without waking its body.
    pub(crate) fn schedule(&self, scope: NodePtr) {
        if let Some(scope) = scope.mark_due() {
            self.call_wakers(scope);
        }
    }

    /// A scope is pending, until something in it is woken or it is [scheduled](Self::schedule).
    #[inline(always)]
    pub(crate) fn idle_scope(&self, scope: NodePtr, notify: Notify) {
        scope.run.set(Run::Idle);
        self.set_notify(scope, notify);
    }

    /// A scope is pending. If anything in it is ready, or its pass `is_paused`, it is woken at once.
    #[inline(always)]
    pub(crate) fn park_scope(&self, scope: NodePtr, is_paused: bool, notify: Notify) {
        if !(is_paused || scope.has_work()) {
            return self.idle_scope(scope, notify);
        }
        scope.run.set(Run::Ready);
        match notify {
            Notify::Node(waiter) => self.wake_id(waiter),
            Notify::Foreign(waker) => self.defer(Deferred::Wake(waker)),
        }
    }
}

impl NodePtr {
    /// Has a task that is being polled run again. Returns whether it is one.
    #[inline]
    pub(crate) fn wake_if_polling(self) -> bool {
        let is_polling = (self.kind.get(), self.run.get()) == (Kind::Task, Run::Polling);
        if is_polling {
            self.run.set(Run::Rewoken);
        }
        is_polling
    }

    /// Returns a scope if it must call its waker, which it does once between polls. During one, it
    /// looks for itself at the end.
    #[inline]
    fn mark_due(self) -> Option<NodePtr> {
        (self.run.get() == Run::Idle).then(|| {
            self.run.set(Run::Ready);
            self
        })
    }

    /// Whether a scope's body needs a poll, or its ready list holds a task.
    #[inline]
    pub(crate) fn has_work(self) -> bool {
        self.waiting() == Waiting::Woken || self.ready.get().is_some()
    }

    /// Since when the longest waiting of the tasks around a node that is being polled was ready.
    pub(crate) fn ready_since(self) -> Option<Tick> {
        let tasks = self.ancestry().filter(|node| node.kind() == Kind::Task);
        tasks.map(|task| Tick::from_bits(task.target.get().0 << 1)).min()
    }

    /// Marks a scope as being polled, until [`Tree::park_scope`].
    #[inline]
    pub(crate) fn begin_scope(self) {
        self.run.set(Run::Polling);
    }

    /// Takes every task of a scope that is being dropped off the schedule, for good.
    pub(crate) fn unschedule_tasks(self) {
        self.ready.set(None);
        self.tasks().for_each(|task| task.run.set(Run::Polling));
    }

    /// A scope's tasks, newest first.
    pub(crate) fn tasks(self) -> impl Iterator<Item = NodePtr> {
        self.children().filter(|child| child.kind() == Kind::Task)
    }

    /// Takes a scope's ready list for one pass, and returns its first task.
    #[inline]
    pub(crate) fn begin_pass(self) -> Option<NodePtr> {
        self.ready.take()?.ready.take()
    }

    /// Makes a pass of one task alone: the one of this scope's that `inner` lies within, if that is
    /// ready. It is taken from the ready list, or from the `paused` pass.
    #[cold]
    pub(crate) fn begin_pass_to(
        self,
        inner: NodePtr,
        paused: &mut Option<NodePtr>,
    ) -> Option<NodePtr> {
        let task = inner.ancestry().find(|node| node.parent() == Some(self))?;
        if (task.kind(), task.run()) != (Kind::Task, Run::Ready) {
            return None;
        }
        let from = |first| iter::successors(first, |node: &NodePtr| node.ready.get());
        let leads_to_it = |node: &NodePtr| node.ready.get() == Some(task);
        let last = self.ready.get();
        let in_ring =
            from(last.and_then(|last| last.ready.get())).take_while(|&it| Some(it) != last);
        if *paused == Some(task) {
            *paused = task.ready.get();
        } else if let Some(before) = last.into_iter().chain(in_ring).find(leads_to_it) {
            before.ready.set(task.ready.get());
            if last == Some(task) {
                self.ready.set((before != task).then_some(before));
            }
        } else {
            from(*paused).find(leads_to_it)?.ready.set(task.ready.get());
        }
        task.ready.set(None);
        Some(task)
    }

    /// Marks a task of the pass as being polled, and returns the one after it.
    #[inline]
    pub(crate) fn begin_task(self) -> Option<NodePtr> {
        debug_assert_eq!(self.run.get(), Run::Ready, "rule 2");
        self.run.set(Run::Polling);
        self.ready.get()
    }
}
