//! When the driver gets its next turn, and whether tasks that yield must make way for others.
//!
//! Reading the clock costs as much as a short poll. So the core reads it only now and then, until it
//! finds that polls are slow. From then on it reads it after each, until they have long been quick.

use crate::driver::{Clock, Tick};
use std::cell::Cell;
use std::time::Duration;

/// How long tasks run between two turns of the driver. The poll in progress always runs to its end.
pub(crate) const TURN: Duration = Duration::from_micros(100);

/// After this many polls the driver gets a turn as soon as the passes under way have ended.
const POLLS_PER_TURN: i64 = 64;

/// Quick polls between two readings of the clock. After a turn in the kernel, which costs far more
/// than a reading, their number starts small and doubles.
const POLLS_PER_READING: i64 = 32;
const POLLS_TO_FIRST_READING: i64 = 6;

/// Polls are slow if some take this long together, and at least [`SLOW_POLL`] each on average.
const SLOW_STRETCH: Duration = Duration::from_micros(25);
const SLOW_POLL: Duration = Duration::from_micros(4);

/// How many quick polls it takes to forget a slow one.
const SLOW_FOR: i64 = 1024;

/// How long tasks that have yielded wait at most, while others keep the core busy.
const MAKING_WAY: Duration = TURN.saturating_mul(4);

#[derive(Default)]
pub(crate) struct Pace {
    /// Polls since the last turn.
    polls: Cell<i64>,
    /// The count at which the clock is next read.
    next_reading: Cell<i64>,
    urgency: Cell<Urgency>,
    /// When the last turn ended.
    began: Cell<Tick>,
    /// The count and the time at the last reading.
    last_reading: Cell<(i64, Tick)>,
    /// Polls to go until they count as quick again.
    slow_for: Cell<i64>,
    /// How long tasks that have yielded have made way.
    made_way: Cell<Duration>,
    /// The time spent spinning with nothing to do.
    pub(crate) spun: Cell<Duration>,
}

/// How soon the driver needs its turn.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    #[default]
    None,
    AfterThisPass,
    AfterThisPoll,
}

/// What was known of the polls when a weighted scope last ran. Others may run for long meanwhile.
#[derive(Clone, Copy)]
pub(super) struct Slowness(i64);

impl Slowness {
    pub(super) const UNKNOWN: Slowness = Slowness(POLLS_TO_FIRST_READING);
}

impl Pace {
    #[inline]
    pub(super) fn count_poll(&self) {
        self.polls.update(|polls| polls + 1);
    }

    /// Gives the driver a turn once the passes under way have ended.
    #[inline]
    pub(super) fn ask_for_turn(&self) {
        self.urgency.update(|urgency| urgency.max(Urgency::AfterThisPass));
    }

    /// Whether a pass must pause, for the driver to have its turn.
    #[inline]
    pub(crate) fn is_time_up(&self, clock: &Clock) -> bool {
        self.polls.get() >= self.next_reading.get() && self.check_time(clock)
    }

    /// Whether the driver gets a turn before the root is polled again.
    #[inline]
    pub(crate) fn is_turn_due(&self, clock: &Clock) -> bool {
        self.urgency.get() != Urgency::None
            || self.polls.get() >= POLLS_PER_TURN
            || self.is_time_up(clock)
    }

    #[inline(never)]
    fn check_time(&self, clock: &Clock) -> bool {
        if self.urgency.get() != Urgency::AfterThisPoll {
            let now = clock.now();
            self.read(now);
            if now < self.began.get().after(TURN) {
                self.plan_reading(self.polls.get().min(POLLS_PER_READING));
                return false;
            }
            self.urgency.set(Urgency::AfterThisPoll);
        }
        true
    }

    /// Judges the polls since the last reading. A turn that may spend time in the kernel begins with
    /// this, so that its time is not taken for theirs.
    #[inline]
    pub(crate) fn read(&self, now: Tick) {
        let (polls_then, then) = self.last_reading.replace((self.polls.get(), now));
        let polls = self.polls.get() - polls_then;
        if now >= then.after(SLOW_STRETCH)
            && polls > 0
            && now.since(then) / polls as u32 >= SLOW_POLL
        {
            self.slow_for.set(SLOW_FOR);
        } else {
            self.slow_for.update(|left| (left - polls).max(0));
        }
    }

    #[inline]
    fn plan_reading(&self, quick_polls: i64) {
        let step = if self.are_polls_slow() { 1 } else { quick_polls };
        self.next_reading.set(self.polls.get() + step);
    }

    /// The driver has had its turn. Returns when the one before ended.
    #[inline]
    pub(crate) fn restart(&self, now: Tick, was_in_kernel: bool) -> Tick {
        self.read(now);
        self.polls.set(0);
        self.last_reading.set((0, now));
        self.urgency.set(Urgency::None);
        self.plan_reading(if was_in_kernel { POLLS_TO_FIRST_READING } else { POLLS_PER_READING });
        self.began.replace(now)
    }

    #[inline]
    pub(crate) fn are_polls_slow(&self) -> bool {
        self.slow_for.get() > 0
    }

    /// Has polls count as slow again, as they did when the scope that is about to run last stopped.
    pub(super) fn recall(&self, Slowness(slow_for): Slowness) {
        self.slow_for.update(|own| own.max(slow_for));
        if self.are_polls_slow() {
            self.next_reading.update(|next| next.min(self.polls.get() + 1));
        }
    }

    pub(super) fn slowness(&self) -> Slowness {
        Slowness(self.slow_for.get())
    }

    /// At least as long as the poll in progress has taken.
    pub(super) fn since_reading(&self, now: Tick) -> Duration {
        now.since(self.last_reading.get().1)
    }

    /// Whether tasks that have yielded run in this turn. The last took `elapsed`.
    pub(crate) fn is_yielders_turn(&self, others_are_ready: bool, elapsed: Duration) -> bool {
        let made_way = self.made_way.get() + elapsed.min(TURN);
        let is_theirs = !others_are_ready || made_way > MAKING_WAY;
        self.made_way.set(if is_theirs { Duration::ZERO } else { made_way });
        is_theirs
    }
}
