//! G7: every failure that a program injects is returned or reported, exactly once.
//!
//! Each failure has a number, which shows as `#7` wherever it is printed. The program prints every
//! error that it does not pass on, and the hook prints every report.

use super::shadow::{Belief, Frame, Kind};
use ringfence::{QuorumError, Report, ReportKind, ScopeError};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::{Arc, LazyLock, Mutex};
use std::{fmt, iter};

/// The error of every scope. The runtime can print it.
pub(super) type Stop = Box<dyn std::error::Error>;

/// A numbered failure, around the error that led to it.
#[derive(Debug)]
struct Numbered(Number, Stop);

struct Number(u32);

impl fmt::Debug for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", self.0)
    }
}

impl fmt::Display for Numbered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:#}", self.0, self.1)
    }
}

impl std::error::Error for Numbered {}

/// A name that nothing else in the program has.
pub(super) fn name(id: u32) -> &'static str {
    static NAMES: LazyLock<Vec<String>> =
        LazyLock::new(|| (0..4096).map(|id| format!("n{id}")).collect());
    &NAMES[id as usize]
}

#[derive(Default)]
pub(super) struct Failures {
    pub reports: Arc<Mutex<Vec<Report>>>,
    /// Those that must surface. The others may, once.
    required: RefCell<BTreeSet<u32>>,
    returned: RefCell<Vec<u32>>,
    /// Bare ones that were handled inside these cancelled frames.
    handled: RefCell<Vec<(u32, Rc<Frame>)>>,
    /// Cleanup that was begun or registered, and did not reach its end.
    unfinished: RefCell<BTreeSet<&'static str>>,
    /// Skipped cleanup that a scope has answered for.
    answered: RefCell<BTreeSet<&'static str>>,
}

fn numbers(text: &str) -> impl Iterator<Item = u32> {
    let digits = |rest: &str| rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok();
    text.split('#').skip(1).filter_map(digits)
}

/// The numbers of an error that no scope's error encloses.
fn bare_numbers(error: &Stop) -> impl Iterator<Item = u32> {
    let chain = iter::successors(error.downcast_ref::<Numbered>(), |it| it.1.downcast_ref());
    chain.map(|it| it.0.0)
}

impl Failures {
    /// Numbers the error with which a task, a `defer` or a shield ends.
    pub(super) fn inject(&self, id: u32, error: Stop, is_certain: bool) -> Stop {
        // Passing a scope's failures on makes no new one, and theirs are required already.
        let mut inner = &error;
        while let Some(Numbered(_, next)) = inner.downcast_ref() {
            inner = next;
        }
        let of_scope = match inner.downcast_ref() {
            Some(QuorumError::NotReached(error)) => Some(error),
            _ => inner.downcast_ref::<ScopeError<Stop>>(),
        };
        let is_new =
            of_scope.is_none_or(|it| it.failures().len() + it.cleanup_failures().len() == 0);
        self.required.borrow_mut().extend((is_certain && is_new).then_some(id));
        Box::new(Numbered(Number(id), error))
    }

    /// The payload of a panic.
    pub(super) fn inject_panic(&self, id: u32) -> String {
        self.required.borrow_mut().insert(id);
        format!("{PLANNED} #{id}")
    }

    /// The program has been given this, and does not pass it on.
    pub(super) fn receive(&self, error: &impl fmt::Debug) {
        self.returned.borrow_mut().extend(numbers(&format!("{error:?}")));
    }

    /// As [`receive`](Self::receive), for an error that steps in `frame` do not pass on.
    pub(super) fn handle(&self, frame: &Rc<Frame>, error: &Stop) {
        let frames = iter::successors(Some(frame.clone()), |it| {
            it.parent.clone().filter(|_| it.kind == Kind::Timeout)
        });
        for frame in frames.filter(|it| it.cancellation() > Belief::No) {
            self.handled.borrow_mut().extend(bare_numbers(error).map(|id| (id, frame.clone())));
        }
        self.receive(error);
    }

    /// The program has been given a bare error, and keeps it across a wait. It has been returned,
    /// and the runtime cannot tell it from any other value. A scope's error inside it still counts.
    pub(super) fn keep(&self, error: &Stop) {
        bare_numbers(error).for_each(|id| _ = self.required.borrow_mut().remove(&id));
    }

    pub(super) fn begin_cleanup(&self, name: &'static str) {
        self.unfinished.borrow_mut().insert(name);
    }

    pub(super) fn end_cleanup(&self, name: &'static str) {
        self.unfinished.borrow_mut().remove(name);
    }

    /// A supervisor has taken this skipped cleanup.
    pub(super) fn answer_for(&self, name: &'static str) {
        self.answered.borrow_mut().insert(name);
    }

    /// The cleanup beneath a scope that was reported as skipped, and that no scope inside has had.
    pub(super) fn answer_for_skipped(&self, scope: &'static str) -> BTreeSet<&'static str> {
        let reports = self.reports.lock().unwrap();
        let skipped = reports.iter().filter(|it| it.kind() == ReportKind::SkippedCleanup);
        let names =
            skipped.filter(|it| it.path().contains(&scope)).map(|it| *it.path().last().unwrap());
        names.filter(|name| self.answered.borrow_mut().insert(name)).collect()
    }

    /// Returns how many of the required failures were returned, and how many reported.
    pub(super) fn audit(&self) -> [u64; 2] {
        let (reports, required) = (self.reports.lock().unwrap(), self.required.borrow());
        let printed = Vec::from_iter(reports.iter().map(Report::to_string));
        let mut counts = BTreeMap::from_iter(required.iter().map(|&id| (id, [0; 2])));
        self.returned.borrow().iter().for_each(|&id| counts.entry(id).or_default()[0] += 1);
        let reported = reports.iter().filter_map(Report::detail).flat_map(numbers);
        reported.for_each(|id| counts.entry(id).or_default()[1] += 1);
        for (id, [returned, reported]) in &counts {
            let is_excused = (*returned, *reported) == (1, 1)
                && self
                    .handled
                    .borrow()
                    .iter()
                    .any(|(it, frame)| it == id && frame.is_opaque.get());
            assert!(
                returned + reported == 1 || is_excused,
                "G7: #{id} was returned {returned} and reported {reported} times in {printed:#?}"
            );
        }
        for name in self.unfinished.borrow().iter() {
            let is_cut = |it: &&Report| {
                matches!(it.kind(), ReportKind::SkippedCleanup | ReportKind::Overrun)
            };
            let named = reports.iter().filter(is_cut).filter(|it| it.path().last() == Some(name));
            assert_eq!(
                named.count(),
                1,
                "G6: the reports of `{name}`, which did not finish: {printed:#?}"
            );
        }
        [0, 1].map(|way| required.iter().map(|id| counts[id][way]).sum())
    }
}

/// How the panics that a program asks for begin.
pub(super) const PLANNED: &str = "a planned panic";
