//! One scope or task, as a snapshot shows it.

use crate::driver::Tick;
use crate::error::Cancelled;
use crate::tree::{Kind, Life, Node, Run, TaskId, TraceId, Tree, Waiting, Work};
use std::time::Duration;

/// What an [`Entry`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EntryKind {
    /// The future given to `block_on`.
    Root,
    /// A scope with children.
    Scope,
    /// A `timeout`, a `within` or an `idle_timeout`.
    Timeout,
    /// A `shield`, or a `defer` that is running.
    Shield,
    /// A spawned child.
    Task,
}

impl EntryKind {
    /// `None` for a wait or an operation, which shows in its parent's entry.
    pub(super) fn of(node: &Node) -> Option<EntryKind> {
        match node.kind() {
            Kind::Root => Some(EntryKind::Root),
            Kind::Scope => Some(EntryKind::Scope),
            Kind::Timeout | Kind::IdleTimeout => Some(EntryKind::Timeout),
            Kind::Shield => Some(EntryKind::Shield),
            Kind::Task => Some(EntryKind::Task),
            _ => None,
        }
    }
}

/// What an [`Entry`] is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EntryState {
    /// It is being polled, or is ready to be.
    Running,
    /// It waits.
    Waiting,
    /// It has not started, because its scope is at its limit.
    Queued,
    /// It has been cancelled or has ended, and its work is stopping.
    CleaningUp,
}

impl EntryState {
    pub(super) fn label(self) -> &'static str {
        match self {
            EntryState::Running => "running",
            EntryState::Waiting => "waiting",
            EntryState::Queued => "queued",
            EntryState::CleaningUp => "cleaning up",
        }
    }
}

/// One scope or task at the moment of a snapshot.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// Its id.
    pub id: TaskId,
    /// Its parent, which may be on another core. `None` for the root and what is directly in it.
    pub parent: Option<TaskId>,
    /// The trace that it belongs to.
    pub trace: Option<TraceId>,
    /// Its name.
    pub name: &'static str,
    /// What it is.
    pub kind: EntryKind,
    /// How many entries of its core it lies within.
    pub depth: usize,
    /// What it is doing.
    pub state: EntryState,
    /// The time since it was spawned or opened, to within a turn of its core.
    pub age: Duration,
    /// The time until the first deadline or idle timeout that would cancel it.
    pub time_left: Option<Duration>,
    /// Why it is cancelled, and from which scope.
    pub cancelled: Option<Cancelled>,
    /// The kernel operations and jobs that it has outstanding.
    pub operations: Vec<&'static str>,
    /// Its other waits: `sleep`, `join`, `semaphore` and the like.
    pub waits: Vec<&'static str>,
    /// The buffers that count against its pool.
    pub buffers: usize,
    /// A scope's [weight](crate::ScopeBuilder::weight), if it was given one.
    pub weight: Option<u32>,
    /// For a scope with a weight, the time that all polls inside it have taken.
    pub cpu_time: Option<Duration>,
}

/// Every entry of a tree, each followed by its descendants, oldest first.
pub(super) fn entries(tree: &Tree, now: Tick) -> Vec<Entry> {
    let mut entries = Vec::new();
    let mut to_visit = vec![(tree.root, 0, Tick::NEVER)];
    while let Some((node, depth, inherited)) = to_visit.pop() {
        let Some(kind) = EntryKind::of(&node) else { continue };
        let deadline = if kind == EntryKind::Shield {
            node.effective_deadline()
        } else {
            inherited.min(node.deadline())
        };
        let (mut operations, mut waits) = (Vec::new(), Vec::new());
        waits.extend((node.waiting() == Waiting::Task).then_some("join"));
        for child in node.children() {
            match child.kind() {
                _ if child.work() == Work::Done => {}
                Kind::Wait => waits.push(child.name()),
                kind if kind.is_leaf() => operations.push(child.name()),
                _ => to_visit.push((child, depth + 1, deadline)),
            }
        }
        entries.push(Entry {
            id: tree.task_id(node),
            parent: tree.parent_id(node),
            trace: node.trace_id(),
            name: node.name(),
            kind,
            depth,
            state: state(&node),
            age: now.since(node.born()),
            time_left: (deadline != Tick::NEVER).then(|| deadline.since(now)),
            cancelled: node.cancelled(),
            operations,
            waits,
            buffers: node.pool().map_or(0, |pool| pool.held()),
            weight: node.share().map(|(weight, _)| weight),
            cpu_time: node.share().map(|(_, cpu_time)| cpu_time),
        });
    }
    entries
}

fn state(node: &Node) -> EntryState {
    match node.kind() {
        _ if node.is_cancelled()
            || node.life() == Life::Joining
            || node.work() == Work::Stopping =>
        {
            EntryState::CleaningUp
        }
        Kind::Task if node.work() == Work::Queued => EntryState::Queued,
        Kind::Task if node.run() != Run::Idle => EntryState::Running,
        Kind::Scope | Kind::Root if node.waiting() == Waiting::Woken => EntryState::Running,
        _ => EntryState::Waiting,
    }
}
