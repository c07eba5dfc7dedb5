//! What the tree remembers for observers. Counts are kept always, but only on paths that are rare.

use super::{Kind, NodeId, Tree};
use crate::driver::Tick;
use crate::error::Reason;
use crate::ids::{TaskId, TraceId};
use std::collections::BTreeMap;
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
}

/// Takes measurements that are switched on by the user. It runs while the tree is borrowed, so it
/// must not call user code.
pub(crate) trait Probe {
    /// A node is about to be removed.
    fn ended(&self, tree: &Tree, id: NodeId, now: Tick);

    /// A task that was queued under a limit starts.
    fn promoted(&self, tree: &Tree, task: NodeId, now: Tick);

    /// A scope ended in an error that holds this many failures.
    fn failed(&self, scope: &'static str, failures: usize);
}

#[derive(Default)]
pub(crate) struct Record {
    /// The time of the last turn, which is exact enough for an age.
    pub(crate) now: Tick,
    /// The bits that make a node's reference into its [`TaskId`].
    pub(crate) core_bits: u64,
    pub(crate) counts: BTreeMap<(&'static str, Count), u64>,
    /// The longest that a scope took to join after it was cancelled for a shutdown.
    pub(crate) shutdown_join: Option<Duration>,
    pub(crate) probe: Option<Rc<dyn Probe>>,
}

impl Tree {
    /// Counts an event under the name of the scope at or around `id`.
    pub(crate) fn count(&mut self, id: NodeId, what: Count) {
        *self.record.counts.entry((self.scope_name(id), what)).or_default() += 1;
    }

    /// Counts a scope that ends in an error.
    pub(crate) fn count_error(
        &mut self,
        scope: NodeId,
        first_cause: &'static str,
        failures: usize,
    ) {
        self.count(scope, Count::Error(first_cause));
        if let Some(probe) = &self.record.probe {
            probe.failed(self[scope].name, failures);
        }
    }

    /// Lets a queued task run.
    pub(crate) fn promote(&mut self, task: NodeId) {
        if let Some(probe) = &self.record.probe {
            probe.promoted(self, task, self.clock.now());
        }
        self[task].queued = false;
        self.wake(task);
    }

    #[inline]
    pub(super) fn birth_time(&self) -> Tick {
        if self.record.probe.is_none() { self.record.now } else { self.clock.now() }
    }

    pub(super) fn record_end(&mut self, id: NodeId) {
        if let Some(probe) = &self.record.probe {
            probe.ended(self, id, self.clock.now());
        }
        let node = &self[id];
        if let Some(cause) = &node.cause
            && (node.kind, cause.cancelled.reason()) == (Kind::Scope, Reason::Shutdown)
        {
            self.record.shutdown_join =
                self.record.shutdown_join.max(Some(self.clock.now().since(cause.at)));
        }
    }

    /// The name of the nearest scope, timeout or shield at or above `id`.
    pub(crate) fn scope_name(&self, id: NodeId) -> &'static str {
        let scope = self.ancestry(id).find(|node| node.kind != Kind::Task && !node.kind.is_leaf());
        scope.expect("the root is a scope").name
    }

    pub(crate) fn task_id(&self, id: NodeId) -> TaskId {
        TaskId(self.record.core_bits | self.reference(id).0)
    }

    /// The node's parent, which may be on another core. The root is nobody's.
    pub(crate) fn parent_id(&self, id: NodeId) -> Option<TaskId> {
        let node = &self[id];
        let remote = node.extra.as_ref().and_then(|extra| extra.remote_parent);
        remote.or_else(|| {
            node.parent.filter(|&parent| parent != NodeId::ROOT).map(|parent| self.task_id(parent))
        })
    }

    /// The nearest scope or task at or above `id`, which passes over timeouts.
    pub(crate) fn scope_or_task(&self, id: NodeId) -> Option<TaskId> {
        match self[id].kind {
            Kind::Scope | Kind::Task => Some(self.task_id(id)),
            _ => self.scope_or_task(self[id].parent?),
        }
    }

    /// The nearest ancestor that has a span, on any core.
    #[cfg(feature = "tracing")]
    pub(crate) fn spanned_parent(&self, id: NodeId) -> Option<TaskId> {
        let remote = self[id].extra.as_ref().and_then(|extra| extra.remote_parent);
        remote.or_else(|| self.scope_or_task(self[id].parent?))
    }

    pub(crate) fn trace_id(&self, id: NodeId) -> Option<TraceId> {
        self.ancestry(id).find_map(|node| node.extra.as_ref()?.trace)
    }
}
