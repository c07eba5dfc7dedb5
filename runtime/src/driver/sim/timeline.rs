//! What happened on each host, in order. Recording a step formats nothing.

use super::{CoreId, Errno, HostId};
use crate::driver::Tick;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt::{self, Write};
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

/// How much of a run a timeline keeps.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Detail {
    /// Enough to see how it ended.
    #[default]
    Brief,
    Long,
    /// All, even each turn of a core, so that two runs can be compared.
    Complete,
}

impl Detail {
    /// How many notes are kept, and how many of the last other steps.
    fn limits(self) -> (usize, usize) {
        match self {
            Detail::Brief => (100, 30),
            Detail::Long => (10_000, 10_000),
            Detail::Complete => (usize::MAX, usize::MAX),
        }
    }
}

#[derive(Clone, PartialEq)]
pub(super) enum Step {
    /// A start, an end, a fault, or a line of the user's.
    Note(Rc<str>),
    /// Stands for notes that there was no room for.
    LeftOut,
    /// A core's wait has ended.
    Turn(CoreId),
    /// A call such as "sends to", with its count of bytes if it has one.
    Call { verb: &'static str, on: Object, result: Result<Option<usize>, Errno> },
}

#[derive(Clone, PartialEq)]
pub(super) enum Object {
    Address(SocketAddr),
    Path(Arc<Path>),
}

#[derive(Clone, PartialEq)]
struct Entry {
    number: u64,
    at: Tick,
    host: HostId,
    step: Step,
}

pub(crate) struct Timeline {
    now: Rc<Cell<Tick>>,
    detail: Detail,
    is_closed: Cell<bool>,
    count: Cell<u64>,
    hosts: RefCell<Vec<String>>,
    notes: RefCell<VecDeque<Entry>>,
    others: RefCell<VecDeque<Entry>>,
}

impl Timeline {
    pub(super) fn new(now: Rc<Cell<Tick>>, detail: Detail) -> Timeline {
        let (is_closed, count, hosts, notes, others) = Default::default();
        Timeline { now, detail, is_closed, count, hosts, notes, others }
    }

    pub(super) fn add_host(&self, name: &str) {
        self.hosts.borrow_mut().push(name.to_owned());
    }

    /// Leaves out what follows, which is only the freeing of memory.
    pub(super) fn close(&self) {
        self.is_closed.set(true);
    }

    pub(super) fn record(&self, host: HostId, step: Step) {
        if self.is_closed.get() {
            return;
        }
        let ((most_notes, most_others), is_note) =
            (self.detail.limits(), matches!(step, Step::Note(_)));
        if matches!(step, Step::Turn(_)) && self.detail != Detail::Complete {
            return;
        }
        let mut list = if is_note { &self.notes } else { &self.others }.borrow_mut();
        if !is_note && list.len() == most_others {
            list.pop_front();
        } else if is_note && list.len() == most_notes {
            // The first ones stay, or a program that keeps failing would push out the cause.
            let gap = most_notes * 3 / 4;
            list.remove(gap + 1);
            list[gap].step = Step::LeftOut;
        }
        self.count.update(|count| count + 1);
        list.push_back(Entry { number: self.count.get(), at: self.now.get(), host, step });
    }

    pub(super) fn call(
        &self,
        host: HostId,
        verb: &'static str,
        on: impl Into<Object>,
        result: Result<Option<usize>, Errno>,
    ) {
        self.record(host, Step::Call { verb, on: on.into(), result });
    }

    fn entries(&self) -> Vec<Entry> {
        let (notes, others) = (self.notes.borrow(), self.others.borrow());
        let mut entries = Vec::from_iter(notes.iter().chain(&*others).cloned());
        entries.sort_by_key(|entry| entry.number);
        entries
    }

    fn line(&self, Entry { at, host, step, .. }: &Entry) -> String {
        let hosts = self.hosts.borrow();
        let width = hosts.iter().map(String::len).max().unwrap_or(0);
        let at = at.since(Tick::default()).as_secs_f64();
        format!("{at:>12.6} s  {:width$}  {step}\n", hosts[host.index()])
    }

    /// A line for each step. `None` with no note, as in a run that has only the test's host.
    pub(crate) fn print(&self) -> Option<String> {
        let lines = || self.entries().iter().map(|entry| self.line(entry)).collect();
        (!self.notes.borrow().is_empty()).then(lines)
    }

    /// Describes the first step at which two runs differ, after the few that they last shared.
    pub(crate) fn first_difference(&self, other: &Timeline) -> Option<String> {
        let (first, second) = (self.entries(), other.entries());
        let at = (0..first.len().max(second.len())).find(|&at| first.get(at) != second.get(at))?;
        let mut text = format!("at step {}, after\n", at + 1);
        text.extend(first[at.saturating_sub(5)..at].iter().map(|entry| self.line(entry)));
        for (name, timeline, entries) in [("first", self, first), ("second", other, second)] {
            let line = entries.get(at).map_or("  nothing more\n".into(), |it| timeline.line(it));
            write!(text, "the {name} run has\n{line}").expect("a string takes all");
        }
        Some(text)
    }
}

impl From<SocketAddr> for Object {
    fn from(address: SocketAddr) -> Object {
        Object::Address(address)
    }
}

impl From<Arc<Path>> for Object {
    fn from(path: Arc<Path>) -> Object {
        Object::Path(path)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, on, result) = match self {
            // A line break must not pass for the next step.
            Step::Note(text) => return f.write_str(&text.replace(char::is_control, " ")),
            Step::LeftOut => return f.write_str("(here, notes of all hosts are left out)"),
            Step::Turn(core) => return write!(f, "runs (runtime {})", core.0),
            Step::Call { verb, on, result } => (verb, on, result),
        };
        match on {
            Object::Address(address) => write!(f, "{verb} {address}")?,
            Object::Path(path) => write!(f, "{verb} {path:?}")?,
        }
        match result {
            Ok(None) => Ok(()),
            Ok(Some(count)) => write!(f, ": {count} bytes"),
            Err(number) => write!(f, ": {}", io::Error::from_raw_os_error(*number)),
        }
    }
}
