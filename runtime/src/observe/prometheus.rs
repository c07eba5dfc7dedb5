//! A snapshot's metrics in Prometheus's text format.

use super::{CoreSnapshot, CoreStatus, Distribution, ScopeMetrics, Snapshot};
use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use std::collections::BTreeMap;

impl Snapshot {
    /// The metrics in Prometheus's text format, each with the prefix `ringfence_` and the label
    /// `core`. A stalled core has only `ringfence_core_up`.
    #[must_use]
    pub fn to_prometheus(&self) -> String {
        let mut families = Families::default();
        self.cores.iter().for_each(|core| families.core(core));
        let families: Vec<_> = families.0.into_values().collect();
        TextEncoder::new()
            .encode_to_string(&families)
            .expect("every family has a name and a metric")
    }
}

type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Default)]
struct Families(BTreeMap<&'static str, MetricFamily>);

impl Families {
    #[rustfmt::skip]
    fn core(&mut self, core: &CoreSnapshot) {
        let number = core.core.to_string();
        let at = &[("core", number.as_str())];
        self.gauge("core_up", "Whether the core answered.", at, f64::from(core.status == CoreStatus::Running));
        if core.status == CoreStatus::Stalled {
            return;
        }
        let (metrics, stats) = (&core.metrics, &core.metrics.stats);
        self.gauge("tasks", "Spawned tasks that have not ended.", at, stats.tasks as f64);
        self.gauge("operations_in_flight", "Kernel operations not yet reaped.", at, stats.operations as f64);
        self.gauge("buffers_held", "Buffers that count against a pool.", at, stats.buffers as f64);
        self.counter("operations_total", "Kernel operations started.", at, stats.operations_started);
        self.counter("cancels_sent_total", "Cancels given to the kernel.", at, stats.cancels_sent);
        self.counter("cancels_won_total", "Operations that stopped when asked to.", at, stats.cancels_won);
        self.counter("cancels_lost_total", "Operations that completed when asked to stop.", at, stats.cancels_lost);
        self.counter("queue_overflows_total", "Times that a ring's queue was full.", at, stats.queue_overflows);
        self.counter("empty_buffer_rings_total", "Receives that found no buffer.", at, stats.empty_buffer_rings);
        self.gauge("tokio_tasks", "Tasks of the hosted tokio runtime that have not ended.", at, stats.tokio_tasks as f64);
        self.counter("tokio_tasks_dropped_total", "Tokio's tasks that were dropped at the stop.", at, stats.tokio_tasks_dropped as u64);
        if let Some(join) = metrics.shutdown_join {
            self.gauge("shutdown_join_seconds", "The time that shutdown took to join.", at, join.as_secs_f64());
        }
        for (name, scope) in &metrics.scopes {
            self.scope([at[0], ("scope", name)], scope);
        }
    }

    #[rustfmt::skip]
    fn scope(&mut self, [core, name]: [(&str, &str); 2], scope: &ScopeMetrics) {
        let at = &[core, name];
        self.gauge("scope_active_children", "Children that have not ended.", at, scope.active_children as f64);
        self.gauge("scope_cancelled_children", "Children still running after cancellation.", at, scope.cancelled_children as f64);
        self.counter("scope_service_tasks_total", "Tasks handed to a service scope.", at, scope.service_tasks);
        for (kind, count) in [("dropped", scope.dropped), ("forgotten", scope.forgotten), ("forced", scope.forced_drops)] {
            self.counter("scope_orphans_total", "Scopes dropped or forgotten, and futures dropped by force.", &[core, name, ("kind", kind)], count);
        }
        for (cause, &count) in &scope.errors {
            self.counter("scope_errors_total", "Errors, by their first cause.", &[core, name, ("cause", cause)], count);
        }
        for (reason, &count) in &scope.refusals {
            self.counter("refusals_total", "Work that was turned away.", &[core, name, ("reason", reason)], count);
        }
        if !scope.cpu_time.is_zero() {
            self.total("scope_cpu_seconds_total", "The time that polls of weighted scopes took.", at, scope.cpu_time.as_secs_f64());
        }
        for (wait, queue) in &scope.waits {
            let at = &[core, name, ("wait", *wait)];
            self.gauge("wait_queue_length", "Tasks that wait now.", at, queue.queued as f64);
            self.histogram("wait_seconds", "The time spent waiting.", at, &queue.time);
        }
        self.histogram("scope_fan_out", "Children spawned by each scope.", at, &scope.fan_out);
        self.histogram("scope_duration_seconds", "The time from opening to returning.", at, &scope.duration);
        self.histogram("scope_cancel_to_join_seconds", "The time from cancellation to returning.", at, &scope.cancel_to_join);
        self.histogram("scope_budget_seconds", "The time until the deadline, at opening.", at, &scope.budget);
        self.histogram("scope_budget_used_ratio", "The part of the budget that was used.", at, &scope.budget_used);
        self.histogram("scope_error_failures", "Failures in each error.", at, &scope.error_size);
    }

    fn gauge(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: f64) {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        self.add(name, help, MetricType::GAUGE, labels).set_gauge(gauge);
    }

    fn counter(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: u64) {
        self.total(name, help, labels, value as f64);
    }

    fn total(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: f64) {
        let mut counter = Counter::default();
        counter.set_value(value);
        self.add(name, help, MetricType::COUNTER, labels).set_counter(counter);
    }

    fn histogram(
        &mut self,
        name: &'static str,
        help: &str,
        labels: Labels<'_>,
        values: &Distribution,
    ) {
        if values.count == 0 {
            return;
        }
        let buckets = values.buckets.iter().map(|&(bound, count)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        });
        let mut histogram = Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(values.count);
        histogram.set_sample_sum(values.sum);
        self.add(name, help, MetricType::HISTOGRAM, labels).set_histogram(histogram);
    }

    fn add(
        &mut self,
        name: &'static str,
        help: &str,
        kind: MetricType,
        labels: Labels<'_>,
    ) -> &mut Metric {
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("ringfence_{name}"));
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            family
        });
        let labels = labels.iter().map(|&(name, value)| {
            let mut label = LabelPair::default();
            label.set_name(name.to_owned());
            label.set_value(value.to_owned());
            label
        });
        family.mut_metric().push_mut(Metric::from_label(labels.collect()))
    }
}
