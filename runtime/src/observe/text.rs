//! A snapshot as text.

use super::{CoreSnapshot, Entry, EntryState, Snapshot};
use crate::error::Cancelled;
use std::collections::HashMap;
use std::fmt::{self, Display, Formatter};
use std::time::Duration;

impl Display for Snapshot {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.cores.iter().try_for_each(|core| core.fmt(f))
    }
}

impl Display for CoreSnapshot {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "core {}: {}", self.core, self.status.label())?;
        if !self.blocked_in.is_empty() {
            write!(f, " in {}", self.blocked_in.join("/").escape_debug())?;
        }
        writeln!(f)?;
        write_level(f, subtrees(&self.entries).collect())
    }
}

/// Splits a run of entries into those at its first depth, each with its descendants.
fn subtrees(entries: &[Entry]) -> impl Iterator<Item = &[Entry]> {
    entries.chunk_by(move |_, next| next.depth > entries[0].depth)
}

/// What makes two siblings alike. Their children are pooled, and folded in turn.
#[derive(PartialEq, Eq, Hash)]
struct Likeness<'a>(
    &'static str,
    EntryState,
    Option<Cancelled>,
    Option<u32>,
    &'a [&'static str],
    &'a [&'static str],
);

fn write_level(f: &mut Formatter<'_>, level: Vec<&[Entry]>) -> fmt::Result {
    let (mut groups, mut positions) = (Vec::<Vec<&[Entry]>>::new(), HashMap::new());
    for subtree in level {
        let Entry { name, state, cancelled, weight, operations, waits, .. } = &subtree[0];
        let position = *positions
            .entry(Likeness(name, *state, *cancelled, *weight, operations, waits))
            .or_insert(groups.len());
        groups.resize_with(groups.len().max(position + 1), Vec::new);
        groups[position].push(subtree);
    }
    groups.into_iter().try_for_each(|group| {
        write_line(f, &group.iter().map(|subtree| &subtree[0]).collect::<Vec<_>>())?;
        write_level(f, group.iter().flat_map(|subtree| subtrees(&subtree[1..])).collect())
    })
}

fn write_line(f: &mut Formatter<'_>, alike: &[&Entry]) -> fmt::Result {
    let first = alike[0];
    write!(f, "{:indent$}{}", "", first.name.escape_debug(), indent = 2 * first.depth + 2)?;
    if alike.len() > 1 {
        write!(f, " x{}", alike.len())?;
    }
    write!(f, ": {}", first.state.label())?;
    write_names(f, "kernel", &first.operations)?;
    write_names(f, "at", &first.waits)?;
    write_range(f, "age", alike.iter().map(|entry| entry.age))?;
    write_range(f, "left", alike.iter().filter_map(|entry| entry.time_left))?;
    let buffers: usize = alike.iter().map(|entry| entry.buffers).sum();
    if buffers > 0 {
        write!(f, ", buffers {buffers}")?;
    }
    if let Some(weight) = first.weight {
        let cpu_time: Duration = alike.iter().filter_map(|entry| entry.cpu_time).sum();
        write!(f, ", weight {weight}, cpu {cpu_time:.1?}")?;
    }
    if let Some(cancelled) = first.cancelled {
        write!(
            f,
            ", cancelled ({}) by {}",
            cancelled.reason().label(),
            cancelled.scope().escape_debug()
        )?;
    }
    if let [only] = alike {
        write!(f, ", id {}", only.id)?;
        only.parent.iter().try_for_each(|parent| write!(f, ", parent {parent}"))?;
        only.trace.iter().try_for_each(|trace| write!(f, ", trace {trace}"))?;
    }
    writeln!(f)
}

fn write_names(f: &mut Formatter<'_>, label: &str, names: &[&'static str]) -> fmt::Result {
    let mut names = names.to_vec();
    names.sort_unstable();
    names.chunk_by(PartialEq::eq).try_for_each(|same| {
        write!(f, ", {label} {}", same[0].escape_debug())?;
        if same.len() > 1 { write!(f, " x{}", same.len()) } else { Ok(()) }
    })
}

fn write_range(
    f: &mut Formatter<'_>,
    label: &str,
    times: impl Iterator<Item = Duration> + Clone,
) -> fmt::Result {
    match times.clone().min().zip(times.max()) {
        None => Ok(()),
        Some((least, most)) if least == most => write!(f, ", {label} {least:.1?}"),
        Some((least, most)) => write!(f, ", {label} {least:.1?} to {most:.1?}"),
    }
}
