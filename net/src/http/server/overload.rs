//! Refusing requests early, while the core itself is why they are late.
//!
//! It begins only on evidence: requests that were given up after waiting for the core. Requests then start
//! evenly spaced, at the pace at which the core finishes them, because handlers that started in a bunch
//! would also compute in a bunch. One whose start would be too far off is refused, and so is one that has
//! already waited too long for the core, as in CoDel. When few have to be refused it relaxes, and when none
//! are it ends.

use ringfence::observe::count_refusal;
use ringfence::task::{core_busy_time, core_delay};
use ringfence::time::now;
use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

/// A shorter wait for the core is never blamed.
const NOTICEABLE: Duration = Duration::from_millis(2);

/// A client that leaves sooner than this is taken to have lost interest, as after a race, and not patience.
/// One that states a shorter deadline is not believed either, or it could have all others refused.
pub(super) const LEAST_PATIENCE: Duration = Duration::from_millis(20);

/// A late request outweighs this many others, and this score is that of eight in a row.
const WEIGHT: u32 = 3;
const SUSTAINED: u32 = 8 * WEIGHT;

/// Late requests must keep coming for as long as they waited, within these bounds. Many at one instant, as
/// when a client with many connections exits, are no evidence.
const SHORTEST_RUN: Duration = Duration::from_millis(20);
const LONGEST_RUN: Duration = Duration::from_millis(250);

/// A queue of this many requests is enough to keep the core busy, and no target need be below the time.
const QUEUE: u32 = 12;
const SHORT_ENOUGH: Duration = Duration::from_millis(5);

/// The cost of a request is measured over this time and this many requests, or for a whole review.
const MEASURING: Duration = Duration::from_millis(50);
const MEASURED: u32 = 32;

/// After this long with no more than one request in ten refused, the target is relaxed. After three times as long
/// with none refused, refusing ends.
const REVIEW: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Overload {
    score: Cell<u32>,
    run: Cell<Option<Run>>,
    refusing: RefCell<Option<Box<Refusing>>>,
}

/// Late requests, one soon after another.
#[derive(Clone, Copy)]
struct Run {
    began: Instant,
    latest: Instant,
    /// What the latest had waited, and the longest that any had within its budget.
    waited: Duration,
    longest: Duration,
}

/// What one request has waited for the core.
pub(super) struct Delays {
    pub(super) before_start: Duration,
    after_start: Duration,
    /// How long its start was put off.
    pub(super) held_back: Duration,
    /// Set when it first has to wait, so that most requests read no clock.
    paused_at: Option<Instant>,
    /// Its client is known to have given up, on it or on another request.
    pub(super) is_given_up: bool,
}

struct Refusing {
    /// The longest wait that clients put up with, and the longest that has lately made nobody late.
    patience: Duration,
    ceiling: Duration,
    /// The core's time for each request that it finishes.
    cost: Duration,
    /// What the latest requests waited in all.
    waited: Duration,
    /// When the core will have finished the requests that were let in.
    booked_until: Instant,
    /// When measuring began, the core's busy time then, and the requests that have ended since.
    measuring: (Instant, Duration, u32),
    /// When the review began, and the requests that were let in and refused since.
    review: (Instant, u32, u32),
    /// Set while it is relaxed: since when nothing has been refused.
    calm_since: Option<Instant>,
}

impl Delays {
    #[inline]
    pub(super) fn start() -> Delays {
        let (before_start, after_start) = (core_delay(), Duration::ZERO);
        Delays {
            before_start,
            after_start,
            held_back: Duration::ZERO,
            paused_at: None,
            is_given_up: false,
        }
    }

    #[inline]
    pub(super) fn note_poll(&mut self) {
        if self.paused_at.is_some() {
            self.after_start += core_delay();
        }
    }

    #[inline]
    pub(super) fn note_pause(&mut self) {
        self.paused_at.get_or_insert_with(now);
    }
}

impl Overload {
    #[inline]
    pub(super) fn is_refusing(&self) -> bool {
        self.refusing.borrow().is_some()
    }

    /// How long a request that has just got the core must pause before it runs, or `None` to refuse it.
    /// A refusal is counted.
    pub(super) fn admit(&self, delays: &Delays) -> Option<Duration> {
        let (now, mut slot) = (now(), self.refusing.borrow_mut());
        slot.take_if(|refusing| refusing.is_over(delays.before_start, now));
        let pause =
            slot.as_mut().map_or(Some(Duration::ZERO), |it| it.admit(delays.before_start, now));
        if pause.is_none() {
            count_refusal("core_overloaded");
        }
        pause
    }

    /// Whether a wait could be why a client has left.
    #[inline]
    pub(super) fn is_long(&self, wait: Duration) -> bool {
        wait >= NOTICEABLE && (wait >= LEAST_PATIENCE || self.is_refusing())
    }

    /// A request that was let in has ended. It had `budget`.
    #[inline]
    pub(super) fn note_end(&self, delays: &Delays, budget: Duration) {
        let waited = delays.before_start + delays.after_start;
        if let Some(refusing) = &mut *self.refusing.borrow_mut() {
            refusing.note_end(waited);
        }
        let waited = waited + delays.held_back;
        if waited < NOTICEABLE || !self.note_if_late(delays, waited, budget) {
            self.score.update(|score| score.saturating_sub(1));
        }
    }

    /// Returns whether the request was late, or may have been, and waiting for the core had a real part in that.
    #[cold]
    fn note_if_late(&self, delays: &Delays, waited: Duration, budget: Duration) -> bool {
        let now = now();
        let age = delays.before_start + delays.paused_at.map_or(Duration::ZERO, |at| now - at);
        let is_current =
            |run: &Run| self.score.get() > 0 && now - run.latest < REVIEW.max(2 * waited);
        let run = self.run.get().filter(is_current);
        let is_late = age >= budget || (delays.is_given_up && self.is_long(waited));
        if !is_late || waited < age / 3 {
            // A client that leaves while its reply is being made goes unnoticed.
            return run.is_some_and(|run| waited >= run.waited * 3 / 4);
        }
        let (began, longest) = run.map_or((now, Duration::ZERO), |run| (run.began, run.longest));
        let longest = longest.max(waited.min(budget));
        self.score.update(|score| SUSTAINED.min(run.map_or(0, |_| score) + WEIGHT));
        self.run.set(Some(Run { began, latest: now, waited, longest }));
        if self.score.get() == SUSTAINED && now - began >= waited.clamp(SHORTEST_RUN, LONGEST_RUN) {
            self.score.set(0);
            match &mut *self.refusing.borrow_mut() {
                // Requests also wait where it cannot be seen, as in the listener's backlog.
                Some(refusing) if refusing.calm_since.is_none() => {
                    refusing.ceiling = refusing.target() / 2
                }
                Some(refusing) => refusing.calm_since = None,
                none => *none = Some(Box::new(Refusing::new(longest, now))),
            }
        }
        true
    }
}

impl Refusing {
    fn new(patience: Duration, now: Instant) -> Refusing {
        Refusing {
            patience,
            ceiling: patience / 4,
            cost: Duration::ZERO,
            waited: Duration::ZERO,
            booked_until: now,
            measuring: (now, core_busy_time(), 0),
            review: (now, 0, 0),
            calm_since: None,
        }
    }

    /// The wait to aim for. A request that has waited twice as long is refused.
    fn target(&self) -> Duration {
        if self.calm_since.is_some() {
            self.strict_target().max(self.patience / 3)
        } else {
            self.strict_target()
        }
    }

    fn strict_target(&self) -> Duration {
        let least = (self.cost * 2).min(self.patience / 4).max(NOTICEABLE / 2);
        (self.cost * QUEUE).max(SHORT_ENOUGH).min(self.ceiling).max(least)
    }

    fn is_over(&mut self, delay: Duration, now: Instant) -> bool {
        let (began, admitted, refused) = self.review;
        if now - began < REVIEW {
            return false;
        }
        // No request has come for three reviews, so what the core did meanwhile is not their cost.
        if now - began >= 4 * REVIEW + delay {
            return true;
        }
        self.review = (now, 0, 0);
        self.ceiling = (self.ceiling * 2).min(self.patience / 4);
        self.calm_since = match refused {
            0 => self.calm_since.or(Some(began)),
            _ => (refused <= (admitted + refused) / 10).then_some(now),
        };
        self.calm_since.is_some_and(|since| now - since >= 3 * REVIEW)
    }

    fn admit(&mut self, delay: Duration, now: Instant) -> Option<Duration> {
        self.measure(now);
        let pause = self.booked_until.saturating_duration_since(now);
        if pause > self.target() || delay > 2 * self.target() {
            self.review.2 += 1;
            return None;
        }
        self.review.1 += 1;
        // The pace is the core's own when requests wait as long as the target for it, and slower above that.
        let pressure = 0.9 + 0.1 * self.waited.div_duration_f64(self.strict_target());
        self.booked_until = now + pause + self.cost.mul_f64(pressure.min(3.0));
        Some(pause)
    }

    fn measure(&mut self, now: Instant) {
        let (began, busy_then, ended) = self.measuring;
        if now - began >= if ended >= MEASURED { MEASURING } else { REVIEW } {
            let busy = core_busy_time();
            self.cost = busy.saturating_sub(busy_then) / ended.max(1);
            self.measuring = (now, busy, 0);
            if ended == 0 {
                self.waited /= 2;
            }
        }
    }

    fn note_end(&mut self, waited: Duration) {
        self.measuring.2 += 1;
        self.waited = self.waited - self.waited / 8 + waited.min(self.patience) / 8;
    }
}
