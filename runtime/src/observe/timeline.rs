//! The lives of the scopes and tasks that ended last.

use super::EntryKind;
use crate::error::Cancelled;
use crate::tree::{TaskId, TraceId};
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::time::Instant;

/// Columns in the bars of the text form.
const WIDTH: usize = 40;

/// One scope or task, from its start to its end.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lifetime {
    /// The number of its core.
    pub core: usize,
    /// Its id.
    pub id: TaskId,
    /// Its parent, which may be on another core.
    pub parent: Option<TaskId>,
    /// The trace that it belonged to.
    pub trace: Option<TraceId>,
    /// Its name.
    pub name: &'static str,
    /// What it was.
    pub kind: EntryKind,
    /// When it was spawned or opened.
    pub started: Instant,
    /// When the cancellation reached it, and why.
    pub cancelled: Option<(Instant, Cancelled)>,
    /// When it had stopped.
    pub ended: Instant,
}

/// What an [`Observer`](super::Observer) has recorded.
///
/// It displays as one bar for each scope or task: `=` while it ran, `x` where a cancellation
/// landed, `-` while it stopped, and `|` at its end. The feature `json` adds `to_json`, for Perfetto.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Timeline {
    /// In the order in which they ended.
    pub lifetimes: Vec<Lifetime>,
    /// How many older ones had to make room.
    pub overwritten: u64,
}

impl Timeline {
    /// Each lifetime with its depth, followed by its descendants.
    pub(super) fn in_tree_order(&self) -> Vec<(usize, &Lifetime)> {
        let known: HashSet<_> = self.lifetimes.iter().map(|life| life.id).collect();
        let mut children = HashMap::<_, Vec<_>>::new();
        for life in &self.lifetimes {
            children
                .entry(life.parent.filter(|parent| known.contains(parent)))
                .or_default()
                .push(life);
        }
        let mut latest_first = |parent, depth: usize| {
            let mut siblings = children.remove(&parent).unwrap_or_default();
            siblings.sort_by_key(|life| (life.started, life.id));
            siblings.into_iter().rev().map(move |life| (depth, life))
        };
        let (mut rows, mut to_visit) = (Vec::new(), latest_first(None, 0).collect::<Vec<_>>());
        while let Some((depth, life)) = to_visit.pop() {
            rows.push((depth, life));
            to_visit.extend(latest_first(Some(life.id), depth + 1));
        }
        rows
    }
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (starts, ends) = (
            self.lifetimes.iter().map(|life| life.started),
            self.lifetimes.iter().map(|life| life.ended),
        );
        let Some((origin, end)) = starts.min().zip(ends.max()) else { return Ok(()) };
        let column = |at: Instant| {
            ((at - origin).as_nanos() * (WIDTH as u128 - 2) / (end - origin).as_nanos().max(1))
                as usize
        };
        let millis = |at: Instant| (at - origin).as_secs_f64() * 1000.0;
        let rows = self.in_tree_order();
        let label = |depth: usize, life: &Lifetime| {
            format!("{:indent$}{}", "", life.name.escape_debug(), indent = 2 * depth)
        };
        let width = rows.iter().map(|&(depth, life)| label(depth, life).len()).max().unwrap_or(0);
        for (depth, life) in rows {
            let mut bar = [' '; WIDTH];
            let last = column(life.ended) + 1;
            bar[column(life.started)..last].fill('=');
            let mut note = String::new();
            if let Some((at, why)) = life.cancelled {
                bar[column(at)..last].fill('-');
                bar[column(at)] = 'x';
                note = format!(", cancelled at {:.1} ms ({})", millis(at), why.reason().label());
            }
            bar[last] = '|';
            writeln!(
                f,
                "{:width$}  {}  {:.1} ms{note}",
                label(depth, life),
                String::from_iter(bar),
                millis(life.ended)
            )?;
        }
        Ok(())
    }
}
