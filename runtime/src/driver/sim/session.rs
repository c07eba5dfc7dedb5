//! What passes between the code that runs a seed and the worlds that the test then builds.

use super::timeline::{Detail, Timeline};
use crate::driver::Tick;
use crate::util::OnDrop;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

thread_local!(static CURRENT: RefCell<Option<Rc<Session>>> = const { RefCell::new(None) });

/// One call of a test.
#[derive(Default)]
pub(crate) struct Session {
    /// The numbers of the faults to keep, from 1. `None` keeps all.
    pub(crate) only_faults: Option<Vec<usize>>,
    pub(crate) detail: Detail,
    /// Panics are not printed, and the place of the first is kept in `panicked_at`.
    pub(crate) is_quiet: bool,
    pub(crate) panicked_at: Cell<Option<String>>,
    /// A line for each fault that was chosen.
    pub(crate) faults: RefCell<Vec<String>>,
    /// What the hosts were waiting for when the test panicked.
    pub(crate) waits: RefCell<String>,
    /// That of the last world, or of each if runs are compared.
    pub(crate) timelines: RefCell<Vec<Rc<Timeline>>>,
}

impl Session {
    pub(crate) fn current() -> Option<Rc<Session>> {
        CURRENT.try_with(|current| current.borrow().clone()).ok()?
    }

    /// Makes it the calling thread's, until the guard is dropped.
    pub(crate) fn enter(self: &Rc<Self>) -> impl Sized + use<> {
        let mut outer = CURRENT.replace(Some(self.clone()));
        OnDrop(move || CURRENT.set(outer.take()))
    }

    pub(crate) fn keeps_fault(&self, number: usize) -> bool {
        self.only_faults.as_ref().is_none_or(|kept| kept.contains(&number))
    }

    /// Lists a fault that the seed has chosen, and says whether it is to happen.
    pub(super) fn admits_fault(&self, begin: Tick, lasts: Duration, what: String) -> bool {
        let mut faults = self.faults.borrow_mut();
        let at = begin.since(Tick::default()).as_secs_f64();
        faults.push(format!("at {at:.6} s for {lasts:.1?}: {what}"));
        self.keeps_fault(faults.len())
    }

    pub(super) fn new_timeline(&self, now: Rc<Cell<Tick>>) -> Rc<Timeline> {
        let timeline = Rc::new(Timeline::new(now, self.detail));
        let mut timelines = self.timelines.borrow_mut();
        timelines.retain(|_| self.detail == Detail::Complete);
        timelines.push(timeline.clone());
        timeline
    }
}
