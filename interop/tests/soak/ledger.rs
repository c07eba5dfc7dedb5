//! What the service did with each request, beside what its client saw.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Requests are told apart by an id in their path. h2load repeats one id, so all of these are counts.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    /// The client got the whole answer, and it was the right one.
    pub(crate) answered: usize,
    /// The client left on purpose.
    pub(crate) abandoned: usize,
    /// The client saw an error from a server that was stopping.
    pub(crate) turned_away: usize,
    /// The steps of the handler: it defers the unlock, and shields the debit and the credit.
    pub(crate) locked: usize,
    pub(crate) debited: usize,
    pub(crate) credited: usize,
    pub(crate) unlocked: usize,
}

impl Tally {
    pub(crate) fn requests(&self) -> usize {
        self.answered + self.abandoned + self.turned_away
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Tally) {
        self.answered += other.answered;
        self.abandoned += other.abandoned;
        self.turned_away += other.turned_away;
        self.locked += other.locked;
        self.debited += other.debited;
        self.credited += other.credited;
        self.unlocked += other.unlocked;
    }
}

#[derive(Default)]
pub(crate) struct Ledger {
    tallies: Mutex<BTreeMap<usize, Tally>>,
    next_id: AtomicUsize,
    begun: AtomicUsize,
}

impl Ledger {
    pub(crate) fn new_ids(&self, count: usize) -> Range<usize> {
        let first = self.next_id.fetch_add(count, Relaxed);
        first..first + count
    }

    pub(crate) fn note(&self, id: usize, change: impl FnOnce(&mut Tally)) {
        change(self.tallies.lock().unwrap().entry(id).or_default());
    }

    pub(crate) fn begin(&self, id: usize) {
        self.begun.fetch_add(1, Relaxed);
        self.note(id, |tally| tally.locked += 1);
    }

    pub(crate) fn begun(&self) -> usize {
        self.begun.load(Relaxed)
    }

    /// Checks every request, and gives the sum.
    pub(crate) fn audit(&self) -> Tally {
        let mut sum = Tally::default();
        for (id, &tally) in self.tallies.lock().unwrap().iter() {
            let Tally { answered, abandoned, locked, debited, credited, unlocked, .. } = tally;
            assert!((locked, debited) == (unlocked, credited), "{id} was cut in half: {tally:?}");
            let due = answered..=answered + abandoned;
            assert!(
                due.contains(&locked) && due.contains(&credited),
                "{id} is lost or doubled: {tally:?}"
            );
            sum += tally;
        }
        sum
    }
}
