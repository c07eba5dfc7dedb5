//! Snapshots and timelines as JSON.

use super::{Entry, EntryKind, Snapshot, Timeline};
use crate::error::Cancelled;
use serde_json::{Value, json};
use std::time::{Duration, Instant};

impl Snapshot {
    /// The task trees as JSON: `{"cores": [{"core", "status", "blocked_in", "tasks": [...]}]}`.
    /// Nothing is folded, ids are strings and times are seconds.
    #[must_use]
    pub fn to_json(&self) -> String {
        let cores = self.cores.iter().map(|core| {
            let tasks: Value = core.entries.iter().map(entry).collect();
            json!({ "core": core.core, "status": core.status.label(), "blocked_in": core.blocked_in, "tasks": tasks })
        });
        json!({ "cores": cores.collect::<Value>() }).to_string()
    }
}

fn entry(entry: &Entry) -> Value {
    json!({
        "id": entry.id.to_string(),
        "parent_id": entry.parent.map(|id| id.to_string()),
        "trace_id": entry.trace.map(|id| id.to_string()),
        "name": entry.name,
        "kind": kind(entry.kind),
        "state": entry.state.label(),
        "age": entry.age.as_secs_f64(),
        "time_left": entry.time_left.as_ref().map(Duration::as_secs_f64),
        "cancelled": entry.cancelled.map(cancellation),
        "operations": entry.operations,
        "waits": entry.waits,
        "buffers": entry.buffers,
        "weight": entry.weight,
        "cpu_time": entry.cpu_time.as_ref().map(Duration::as_secs_f64),
    })
}

fn kind(kind: EntryKind) -> &'static str {
    match kind {
        EntryKind::Root => "root",
        EntryKind::Scope => "scope",
        EntryKind::Timeout => "timeout",
        EntryKind::Shield => "shield",
        EntryKind::Task => "task",
    }
}

fn cancellation(cancelled: Cancelled) -> Value {
    json!({ "reason": cancelled.reason().label(), "origin": cancelled.scope() })
}

impl Timeline {
    /// The timeline in the Trace Event format, which Perfetto opens. Each core is a process, and
    /// each scope or task a track, on which a slice `stopping` runs from its cancellation to its end.
    #[must_use]
    pub fn to_json(&self) -> String {
        let mut events = Vec::new();
        let rows = self.in_tree_order();
        let origin = rows.iter().map(|(_, life)| life.started).min();
        let micros =
            |at: Instant| at.duration_since(origin.unwrap_or(at)).as_nanos() as f64 / 1000.0;
        for (track, (_, life)) in (1_u64..).zip(rows) {
            let core = life.core + 1;
            let slice = |name: &str, from: Instant, args: Value| {
                let (from, to) = (micros(from), micros(life.ended));
                json!({ "ph": "X", "pid": core, "tid": track, "name": name, "cat": kind(life.kind), "ts": from, "dur": to - from, "args": args })
            };
            events.push(json!({ "ph": "M", "pid": core, "name": "process_name", "args": { "name": format!("core {}", life.core) } }));
            events.push(json!({ "ph": "M", "pid": core, "tid": track, "name": "thread_name", "args": { "name": life.name } }));
            let ids = json!({
                "task_id": life.id.to_string(),
                "parent_id": life.parent.map(|id| id.to_string()),
                "trace_id": life.trace.map(|id| id.to_string()),
            });
            events.push(slice(life.name, life.started, ids));
            events.extend(life.cancelled.map(|(at, why)| slice("stopping", at, cancellation(why))));
        }
        json!({ "traceEvents": events, "displayTimeUnit": "ms" }).to_string()
    }
}
