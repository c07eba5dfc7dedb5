//! What the tree remembers for observers. Counts are kept always, but only on paths that are rare.

use super::{Kind, NodePtr, Tree, Work};
use crate::driver::Tick;
use crate::error::Reason;
use crate::tree::{TaskId, TraceContext, TraceId};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::mem;
use std::rc::Rc;
use std::time::Duration;

/// Something that is counted for each scope name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Count {
    ServiceTask,
    DroppedScope,
    ForgottenScope,
    ForcedDrop,
    /// The scope ended in an error, with a first cause of this kind.
    Error(&'static str),
    /// The nanoseconds that the polls of a weighted scope have taken.
    CpuTime,
    /// Work was turned away, for this reason.
    Refusal(&'static str),
}

/// Takes measurements that are switched on by the user. It runs during work on the tree, so it
/// must not call user code.
pub(crate) trait Probe {
    /// A node is about to be removed.
    fn ended(&self, tree: &Tree, node: NodePtr, now: Tick);

    /// A task that was queued under a limit starts.
    fn promoted(&self, task: NodePtr, now: Tick);

    /// A scope ended in an error that holds this many failures.
    fn failed(&self, scope: &'static str, failures: usize);
}

#[derive(Default)]
pub(crate) struct Record {
    /// The time of the last turn, which is exact enough for an age.
    pub(crate) now: Cell<Tick>,
    pub(crate) counts: RefCell<BTreeMap<(&'static str, Count), u64>>,
    /// The longest that a scope took to join after it was cancelled for a shutdown.
    pub(crate) shutdown_join: Cell<Option<Duration>>,
    probe: RefCell<Option<Rc<dyn Probe>>>,
    pub(super) is_probed: Cell<bool>,
}

impl Tree {
    pub(crate) fn set_probe(&self, probe: Option<Rc<dyn Probe>>) {
        self.record.is_probed.set(probe.is_some());
        self.record.probe.replace(probe);
    }

    /// Counts an event under the name of the scope at or around `node`.
    pub(crate) fn count(&self, node: NodePtr, what: Count) {
        *self.record.counts.borrow_mut().entry((node.scope_name(), what)).or_default() += 1;
    }

    /// Counts the time that a poll of a weighted scope took.
    pub(crate) fn count_cpu_time(&self, scope: NodePtr, took: Duration) {
        scope.extra(|extra| extra.share.iter_mut().for_each(|(_, total)| *total += took));
        let mut counts = self.record.counts.borrow_mut();
        *counts.entry((scope.name(), Count::CpuTime)).or_default() += took.as_nanos() as u64;
    }

    /// Counts a scope that ends in an error.
    pub(crate) fn count_error(&self, scope: NodePtr, first_cause: &'static str, failures: usize) {
        self.count(scope, Count::Error(first_cause));
        if let Some(probe) = &*self.record.probe.borrow() {
            probe.failed(scope.name(), failures);
        }
    }

    /// Counts the scopes that have outlived `block_on`, each once, and returns their names.
    pub(crate) fn count_forgotten(&self) -> Vec<&'static str> {
        let is_new = |scope: &NodePtr| !scope.add_extra(|it| mem::replace(&mut it.reported, true));
        let scopes = self.root.children().filter(|child| !child.kind().is_leaf()).filter(is_new);
        scopes
            .inspect(|&scope| self.count(scope, Count::ForgottenScope))
            .map(|it| it.name())
            .collect()
    }

    /// Lets a queued task run.
    pub(crate) fn promote(&self, task: NodePtr) {
        if let Some(probe) = &*self.record.probe.borrow() {
            probe.promoted(task, self.clock.now());
        }
        task.work.set(Work::None);
        self.wake(task);
    }

    #[inline]
    pub(super) fn birth_time(&self) -> Tick {
        if self.record.is_probed.get() { self.exact_time() } else { self.record.now.get() }
    }

    #[cold]
    fn exact_time(&self) -> Tick {
        self.clock.now()
    }

    pub(super) fn record_end(&self, node: NodePtr) {
        if let Some(probe) = &*self.record.probe.borrow() {
            probe.ended(self, node, self.clock.now());
        }
        if let Some(cause) = node.cause()
            && (node.kind(), cause.cancelled.reason()) == (Kind::Scope, Reason::Shutdown)
        {
            let took = self.clock.now().since(cause.at);
            self.record.shutdown_join.update(|longest| longest.max(Some(took)));
        }
    }

    pub(crate) fn task_id(&self, node: NodePtr) -> TaskId {
        TaskId(self.core_bits | node.id().0)
    }

    /// The node's parent, which may be on another core. The root is nobody's.
    pub(crate) fn parent_id(&self, node: NodePtr) -> Option<TaskId> {
        let local = || node.parent().filter(|&parent| parent != self.root);
        node.remote_parent().or_else(|| local().map(|parent| self.task_id(parent)))
    }

    /// The nearest scope or task at or above `node`, which passes over timeouts.
    pub(crate) fn scope_or_task(&self, node: NodePtr) -> Option<TaskId> {
        let found = node.ancestry().find(|node| matches!(node.kind(), Kind::Scope | Kind::Task));
        found.map(|node| self.task_id(node))
    }

    /// The nearest ancestor that has a span, on any core.
    #[cfg(feature = "tracing")]
    pub(crate) fn spanned_parent(&self, node: NodePtr) -> Option<TaskId> {
        node.remote_parent().or_else(|| self.scope_or_task(node.parent()?))
    }
}

impl NodePtr {
    /// The name of the nearest scope, timeout or shield at or above the node.
    pub(crate) fn scope_name(self) -> &'static str {
        let is_scope = |kind: Kind| kind != Kind::Task && !kind.is_leaf();
        let scope = self.ancestry().find(|node| is_scope(node.kind()));
        scope.expect("the root is a scope").name()
    }

    pub(crate) fn trace_id(self) -> Option<TraceId> {
        self.ancestry().find_map(|node| node.extra(|extra| Some(extra.trace.as_ref()?.id()))?)
    }

    pub(crate) fn trace_context(self) -> Option<TraceContext> {
        self.ancestry().find_map(|node| node.extra(|extra| extra.trace.clone())?)
    }

    fn remote_parent(self) -> Option<TaskId> {
        self.extra(|extra| extra.remote_parent)?
    }
}
