//! The distributions that a core records when asked to.

use super::metrics::{Distribution, Metrics, queue_of};
use crate::driver::Tick;
use crate::tree::{Kind, NodePtr};
use prometheus::core::Metric;
use prometheus::{Histogram, HistogramOpts, exponential_buckets};
use std::cell::RefCell;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Measure {
    FanOut,
    Duration,
    CancelToJoin,
    Budget,
    BudgetUsed,
    ErrorSize,
    Wait(&'static str),
}

impl Measure {
    fn histogram(self) -> Histogram {
        let bounds = match self {
            Measure::FanOut | Measure::ErrorSize => exponential_buckets(1.0, 2.0, 15),
            Measure::BudgetUsed => Ok(vec![0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1.0, 1.1]),
            // From 16 microseconds to two minutes.
            _ => exponential_buckets(1.0 / 65_536.0, 2.0, 24),
        };
        bounds
            .and_then(|bounds| Histogram::with_opts(HistogramOpts::new("_", "_").buckets(bounds)))
            .expect("the bounds rise")
    }
}

/// One histogram for each scope name and measure. Names are fixed, so this is bounded.
#[derive(Default)]
pub(super) struct Histograms(RefCell<BTreeMap<(Measure, &'static str), Histogram>>);

impl Histograms {
    fn observe(&self, scope: &'static str, measure: Measure, value: f64) {
        self.0
            .borrow_mut()
            .entry((measure, scope))
            .or_insert_with(|| measure.histogram())
            .observe(value);
    }

    /// Records the time that a wait or a queued task has spent in its queue.
    pub(super) fn dequeued(&self, node: NodePtr, now: Tick) {
        if let Some((scope, wait)) = queue_of(node) {
            self.observe(scope, Measure::Wait(wait), now.since(node.born()).as_secs_f64());
        }
    }

    pub(super) fn ended(&self, node: NodePtr, now: Tick) {
        if node.kind() == Kind::Task || node.kind().is_leaf() {
            return self.dequeued(node, now);
        }
        let duration = now.since(node.born()).as_secs_f64();
        self.observe(node.name(), Measure::Duration, duration);
        if node.kind() == Kind::Scope {
            self.observe(node.name(), Measure::FanOut, node.fan_out() as f64);
        }
        if let Some(cause) = node.cause() {
            self.observe(node.name(), Measure::CancelToJoin, now.since(cause.at).as_secs_f64());
        }
        let deadline = node.effective_deadline();
        if deadline != Tick::NEVER && deadline > node.born() {
            let budget = deadline.since(node.born()).as_secs_f64();
            self.observe(node.name(), Measure::Budget, budget);
            self.observe(node.name(), Measure::BudgetUsed, duration / budget);
        }
    }

    pub(super) fn failed(&self, scope: &'static str, failures: usize) {
        self.observe(scope, Measure::ErrorSize, failures as f64);
    }

    pub(super) fn copy_into(&self, metrics: &mut Metrics) {
        for (&(measure, name), histogram) in self.0.borrow().iter() {
            let scope = metrics.scope(name);
            let metric = histogram.metric();
            let buckets = metric.get_histogram().get_bucket().iter();
            *match measure {
                Measure::FanOut => &mut scope.fan_out,
                Measure::Duration => &mut scope.duration,
                Measure::CancelToJoin => &mut scope.cancel_to_join,
                Measure::Budget => &mut scope.budget,
                Measure::BudgetUsed => &mut scope.budget_used,
                Measure::ErrorSize => &mut scope.error_size,
                Measure::Wait(wait) => &mut scope.waits.entry(wait).or_default().time,
            } = Distribution {
                count: histogram.get_sample_count(),
                sum: histogram.get_sample_sum(),
                buckets: buckets
                    .map(|bucket| (bucket.upper_bound(), bucket.cumulative_count()))
                    .collect(),
            };
        }
    }
}
