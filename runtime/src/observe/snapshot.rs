//! All cores at one moment.

use super::{Entry, Metrics};

/// The task trees and metrics of an [`Observer`](super::Observer)'s cores.
///
/// It displays as text, with like siblings folded into one line. The features `json` and `metrics`
/// add `to_json` and `to_prometheus`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// In the order of their numbers.
    pub cores: Vec<CoreSnapshot>,
}

/// Whether a core answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CoreStatus {
    /// It did.
    Running,
    /// It did not in time: a poll is blocking it, or its thread is outside `block_on`.
    Stalled,
    /// Its runtime has been dropped. The metrics are its last.
    Stopped,
}

impl CoreStatus {
    pub(super) fn label(self) -> &'static str {
        match self {
            CoreStatus::Running => "running",
            CoreStatus::Stalled => "stalled",
            CoreStatus::Stopped => "stopped",
        }
    }
}

/// One core at the moment when it answered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CoreSnapshot {
    /// Its [`core_index`](crate::core_index), or for another runtime the lowest number then free.
    pub core: usize,
    /// Whether it answered.
    pub status: CoreStatus,
    /// The path of the poll that is stalling it, if the stall detector is on.
    pub blocked_in: Vec<&'static str>,
    /// Its scopes and tasks, each followed by its descendants.
    pub entries: Vec<Entry>,
    /// Its metrics.
    pub metrics: Metrics,
}

impl CoreSnapshot {
    pub(super) fn empty(core: usize, status: CoreStatus) -> CoreSnapshot {
        CoreSnapshot {
            core,
            status,
            blocked_in: Vec::new(),
            entries: Vec::new(),
            metrics: Metrics::default(),
        }
    }
}
