//! A core's own figures.

use crate::context::Core;
use crate::tree::Kind;

/// What a core holds now, and what its driver has done so far. From [`stats`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Spawned tasks that have not ended.
    pub tasks: usize,
    /// Kernel operations whose final completion has not been reaped.
    pub operations: usize,
    /// Buffers that count against any pool.
    pub buffers: usize,
    /// Operations started, in all.
    pub operations_started: u64,
    /// Cancels given to the kernel, repeats included.
    pub cancels_sent: u64,
    /// Operations that were asked to stop, and did.
    pub cancels_won: u64,
    /// Operations that were asked to stop, and completed first.
    pub cancels_lost: u64,
    /// Times that the submission or the completion queue was full.
    pub queue_overflows: u64,
    /// Times that a receive found the buffer ring empty.
    pub empty_buffer_rings: u64,
    /// Tasks of the tokio runtime that the core hosts, if it does, which have not ended.
    pub tokio_tasks: usize,
    /// Those that were dropped unfinished when the core stopped.
    pub tokio_tasks_dropped: usize,
}

/// The figures of the calling thread's core.
///
/// # Panics
/// Outside a runtime.
#[must_use]
pub fn stats() -> Stats {
    stats_of(&Core::current())
}

pub(super) fn stats_of(core: &Core) -> Stats {
    let operations = core.driver().in_flight();
    let counters = core.driver().counters();
    let (tokio_tasks, tokio_tasks_dropped) = core.guest.tasks();
    Stats {
        tasks: core.with_tree(|tree| tree.nodes().filter(|node| node.kind() == Kind::Task).count()),
        operations,
        buffers: core.arena.held(),
        operations_started: counters.submitted,
        cancels_sent: counters.cancels_sent,
        cancels_won: counters.cancels_won,
        cancels_lost: counters.cancels_lost,
        queue_overflows: counters.overflows,
        empty_buffer_rings: counters.empty_rings,
        tokio_tasks,
        tokio_tasks_dropped,
    }
}
