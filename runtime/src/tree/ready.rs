//! Waking: marking the way from a node up to the root, so that a pass costs what is ready.

use super::{Deferred, Kind, NodeId, NodeRef, Notify, Run, Tree};
use std::mem;

impl Tree {
    #[inline(always)]
    pub(crate) fn set_notify(&mut self, id: NodeId, notify: Notify) {
        if let Notify::Foreign(previous) = mem::replace(&mut self[id].notify, notify) {
            self.defer(Deferred::Drop(previous));
        }
    }

    #[cold]
    fn defer(&mut self, deferred: Deferred) {
        self.deferred.push_back(deferred);
    }

    /// Wakes a node that may have ended.
    #[inline(always)]
    pub(crate) fn wake_ref(&mut self, reference: NodeRef) {
        let Some(id) = self.resolve(reference) else { return };
        match &mut self[id] {
            // A task that yields.
            node if (node.kind, node.run) == (Kind::Task, Run::Polling) => node.run = Run::Rewoken,
            _ => self.wake(id),
        }
    }

    /// Gets a node's future polled.
    pub(crate) fn wake(&mut self, id: NodeId) {
        let mut next = Some(id);
        while let Some(id) = next {
            let node = &mut self[id];
            next = match (node.kind, node.run) {
                (Kind::Root, _) => {
                    node.woken = true;
                    None
                }
                (Kind::Task, Run::Idle) => {
                    let scope = self.enqueue(id);
                    self.notify_scope(scope)
                }
                (Kind::Task, Run::Polling) => {
                    node.run = Run::Rewoken;
                    None
                }
                (Kind::Task, _) => None,
                (Kind::Scope, _) => {
                    node.woken = true;
                    self.notify_scope(id)
                }
                _ => self.notify(id),
            };
        }
    }

    /// A scope calls its waker once between polls. During one, it looks for itself at the end.
    #[inline(always)]
    fn notify_scope(&mut self, scope: NodeId) -> Option<NodeId> {
        if self[scope].run != Run::Idle {
            return None;
        }
        self[scope].run = Run::Queued;
        self.notify(scope)
    }

    /// Uses up a node's waker, and returns the node to wake next if it is one of ours.
    #[inline(always)]
    fn notify(&mut self, id: NodeId) -> Option<NodeId> {
        match mem::replace(&mut self[id].notify, Notify::NOBODY) {
            Notify::Node(target) => self.resolve(target),
            Notify::Foreign(waker) => {
                self.defer(Deferred::Wake(waker));
                None
            }
        }
    }

    /// Puts a task in its scope's ready list, and returns the scope.
    #[inline(always)]
    fn enqueue(&mut self, task: NodeId) -> NodeId {
        let node = &mut self[task];
        node.run = Run::Queued;
        let scope = node.parent.expect("a task has a scope");
        let jumps = self.shuffle.is_some() && self.toss();
        match &mut self[scope].ready {
            ready @ None => *ready = Some((task, task)),
            Some((first, _)) if jumps => self[task].next_ready = Some(mem::replace(first, task)),
            Some((_, last)) => {
                let last = mem::replace(last, task);
                self[last].next_ready = Some(task);
            }
        }
        scope
    }

    #[cold]
    fn toss(&mut self) -> bool {
        self.shuffle.as_mut().is_some_and(|random| random.bool())
    }

    /// Takes a scope's ready list for one pass, and returns its first task.
    #[inline]
    pub(crate) fn begin_pass(&mut self, scope: NodeId) -> Option<NodeId> {
        self[scope].ready.take().map(|(first, _)| first)
    }

    /// Marks a task of the pass as being polled, and returns the one after it.
    #[inline]
    pub(crate) fn begin_task(&mut self, task: NodeId) -> Option<NodeId> {
        let node = &mut self[task];
        node.run = Run::Polling;
        node.next_ready.take()
    }

    /// Notes that a node's future is about to be polled. Returns what its waker wakes, and whether
    /// it is cancelled.
    #[inline]
    pub(crate) fn begin_poll(&mut self, id: NodeId) -> (NodeRef, bool) {
        self[id].awaits_task = false;
        (self.reference(id), self[id].cause.is_some())
    }

    /// A task is pending. If it was woken meanwhile, it runs in the next pass.
    #[inline(always)]
    pub(crate) fn park_task(&mut self, task: NodeId) {
        if mem::replace(&mut self[task].run, Run::Idle) == Run::Rewoken {
            self.enqueue(task);
        }
    }

    /// A scope is pending. If anything in it is ready, it is woken at once.
    #[inline]
    pub(crate) fn park_scope(&mut self, scope: NodeId, notify: Notify) {
        self.set_notify(scope, notify);
        let node = &mut self[scope];
        node.run = Run::Idle;
        if (node.woken || node.ready.is_some())
            && let Some(next) = self.notify_scope(scope)
        {
            self.wake(next);
        }
    }
}
