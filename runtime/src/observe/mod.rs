//! Looking inside a running server: the task tree, metrics, a timeline and a stall detector.
//!
//! All of it is read from the tree that each core keeps anyway. It holds only the fixed names of
//! scopes and tasks, never payloads or users' text.
//!
//! ```
//! use ringfence::{Runtime, observe::Observer, scope, time::sleep};
//! use std::time::Duration;
//!
//! let observer = Observer::new();
//! let runtime = Runtime::builder().observer(&observer).build()?;
//! let snapshot = runtime.block_on(scope("page").fail_fast(async |s| {
//!     s.spawn_background("orders", sleep(Duration::MAX));
//!     observer.snapshot(Duration::from_secs(60)).await
//! }))?;
//! assert!(snapshot.to_string().contains("orders"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod core_observer;
mod entry;
#[cfg(feature = "metrics")]
mod histograms;
#[cfg(feature = "json")]
mod json;
mod metrics;
mod observer;
#[cfg(feature = "metrics")]
mod prometheus;
mod snapshot;
mod stall;
mod stats;
mod text;
mod timeline;

pub use crate::tree::{TaskId, TraceContext, TraceId};
pub(crate) use core_observer::CoreObserver;
pub use entry::{Entry, EntryKind, EntryState};
pub use metrics::{Distribution, Metrics, ScopeMetrics, WaitMetrics};
pub use observer::{Observer, ObserverBuilder};
pub use snapshot::{CoreSnapshot, CoreStatus, Snapshot};
pub use stats::{Stats, stats};
pub use timeline::{Lifetime, Timeline};

pub use crate::context::count_refusal;

use crate::context::Core;

/// The trace id that the caller has inherited, if any.
#[must_use]
pub fn trace_id() -> Option<TraceId> {
    let core = Core::try_current()?;
    core.node().trace_id()
}

/// The trace that the caller has inherited, if any, with all that goes on to the next service.
#[must_use]
pub fn trace_context() -> Option<TraceContext> {
    Core::try_current()?.node().trace_context()
}

/// The id of the task, scope or timeout that is being polled. `None` outside a runtime.
#[must_use]
pub fn task_id() -> Option<TaskId> {
    let core = Core::try_current()?;
    Some(core.with_tree(|tree| tree.task_id(core.node())))
}
