//! A core's metrics, typed.

use super::stats::{Stats, stats_of};
use crate::context::Core;
use crate::tree::{Count, Kind, NodePtr, Work};
use std::collections::BTreeMap;
use std::time::Duration;

/// The metrics of one core.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Metrics {
    /// What the core holds, and what its driver has done.
    pub stats: Stats,
    /// By the name of the scope. Timeouts go by `timeout`, `within` and `idle_timeout`.
    pub scopes: BTreeMap<&'static str, ScopeMetrics>,
    /// The longest that a scope of this core took to join, once it was cancelled for a shutdown.
    pub shutdown_join: Option<Duration>,
}

/// The metrics of all the scopes of one name on a core.
///
/// The distributions stay empty unless the observer was built with `histograms`, which is part of
/// the feature `metrics`. Times are in seconds.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ScopeMetrics {
    /// Children that have not ended.
    pub active_children: u64,
    /// Children that have been cancelled, and have not ended.
    pub cancelled_children: u64,
    /// Errors, by their first cause: `failure`, `panic`, `cleanup`, `deadline`, `request`,
    /// `shutdown`, `nesting`, or `outer_failure` for a cancellation by a failure elsewhere.
    pub errors: BTreeMap<&'static str, u64>,
    /// Tasks handed to it as a service scope.
    pub service_tasks: u64,
    /// Times that its future was dropped before its end.
    pub dropped: u64,
    /// Times that it was started, and then neither finished nor dropped.
    pub forgotten: u64,
    /// Futures in it that were dropped because they did not end when cancelled.
    pub forced_drops: u64,
    /// For those with a [weight](crate::ScopeBuilder::weight), the time that polls inside took.
    pub cpu_time: Duration,
    /// Work that was [turned away](super::count_refusal) in it, by the reason.
    pub refusals: BTreeMap<&'static str, u64>,
    /// Waits in it, by their name: `limit`, `pool`, `semaphore`, `channel send` and so on.
    pub waits: BTreeMap<&'static str, WaitMetrics>,
    /// Children spawned by each scope.
    pub fan_out: Distribution,
    /// The time from opening to returning.
    pub duration: Distribution,
    /// The time from cancellation to returning.
    pub cancel_to_join: Distribution,
    /// The time that a scope had until its effective deadline, when it opened.
    pub budget: Distribution,
    /// The part of that time which it used: 1 is all of it.
    pub budget_used: Distribution,
    /// Failures in each error.
    pub error_size: Distribution,
}

/// The queue at one kind of wait.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WaitMetrics {
    /// How many wait now.
    pub queued: u64,
    /// How long each waited, of those that had to.
    pub time: Distribution,
}

/// A histogram's contents.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Distribution {
    /// How many values there were.
    pub count: u64,
    /// Their sum.
    pub sum: f64,
    /// Rising bounds, each with how many values were at or below it.
    pub buckets: Vec<(f64, u64)>,
}

/// The scope and the name under which a wait is measured, if it is one that queues.
pub(super) fn queue_of(node: NodePtr) -> Option<(&'static str, &'static str)> {
    let name = match node.kind() {
        Kind::Task if node.work() == Work::Queued => "limit",
        Kind::Wait if !matches!(node.name(), "sleep" | "join") => node.name(),
        _ => return None,
    };
    let scope = node.ancestry().find(|node| matches!(node.kind(), Kind::Scope | Kind::Root))?;
    Some((scope.name(), name))
}

impl Metrics {
    /// The gauges and the counters.
    pub(super) fn of(core: &Core) -> Metrics {
        let mut metrics = Metrics { stats: stats_of(core), ..Metrics::default() };
        core.with_tree(|tree| {
            metrics.shutdown_join = tree.record.shutdown_join.get();
            for node in tree.nodes().filter(|node| node.work() != Work::Done) {
                if node.kind() == Kind::Task {
                    let scope = metrics.scope(node.scope_name());
                    scope.active_children += 1;
                    scope.cancelled_children += u64::from(node.is_cancelled());
                }
                if let Some((scope, wait)) = queue_of(node) {
                    metrics.scope(scope).waits.entry(wait).or_default().queued += 1;
                }
            }
            for (&(name, what), &count) in &*tree.record.counts.borrow() {
                let scope = metrics.scope(name);
                *match what {
                    Count::ServiceTask => &mut scope.service_tasks,
                    Count::DroppedScope => &mut scope.dropped,
                    Count::ForgottenScope => &mut scope.forgotten,
                    Count::ForcedDrop => &mut scope.forced_drops,
                    Count::Error(first_cause) => scope.errors.entry(first_cause).or_default(),
                    Count::Refusal(reason) => scope.refusals.entry(reason).or_default(),
                    Count::CpuTime => {
                        scope.cpu_time = Duration::from_nanos(count);
                        continue;
                    }
                } = count;
            }
        });
        metrics
    }

    pub(super) fn scope(&mut self, name: &'static str) -> &mut ScopeMetrics {
        self.scopes.entry(name).or_default()
    }
}
