//! What a backend is like while it keeps up. Times are in seconds, and a *load* is the number of calls
//! that were in progress when one began, itself included.

use std::collections::VecDeque;
use std::time::Instant;

/// The answers that it takes to know anything, and those that the averages span.
const FIRST_ANSWERS: usize = 5;
const SPAN: usize = 16;

/// How many answers are kept, to compare a missed call with.
const KEPT: usize = 64;

/// How long the base takes to follow a backend that has become slower.
const DRIFT: f64 = 30.0;

/// Two loads, or two latencies, are alike within this factor.
const ALIKE: f64 = 1.25;

/// With no answers to go by, only a load above this is excessive.
const EXCESSIVE_UNKNOWN: f64 = 256.0;

/// A call that is given up later than this, and later than this many times the base, was a long poll.
const LONG_POLL: f64 = 10.0;
const LONG_POLL_BASES: f64 = 20.0;

/// A call's load and latency, or the averages of recent calls. Their quotient is the throughput (Little's law).
#[derive(Clone, Copy, Default)]
pub(super) struct Sample {
    pub(super) load: f64,
    pub(super) latency: f64,
}

impl Sample {
    pub(super) fn add(&mut self, call: Sample, span: f64) {
        self.load += (call.load - self.load) / span;
        self.latency += (call.latency - self.latency) / span;
    }

    /// The load at which the latency would be `target`, if the backend is busy all the time.
    pub(super) fn load_for(self, target: f64) -> f64 {
        self.load * target / self.latency.max(f64::MIN_POSITIVE)
    }
}

#[derive(Default)]
pub(super) struct History {
    /// With the numbers of their calls.
    answers: VecDeque<(u64, Sample)>,
    last_answer: Option<Instant>,
    pub(super) recent: Sample,
    /// The latency with no queue: the lowest average, or 0 if that is not known yet.
    pub(super) base: f64,
}

impl History {
    pub(super) fn note_answer(&mut self, number: u64, call: Sample, now: Instant) {
        if self.answers.len() == KEPT {
            self.answers.pop_front();
        }
        self.answers.push_back((number, call));
        self.recent.add(call, self.answers.len().min(SPAN) as f64);
        let gap = self.last_answer.replace(now).map_or(0.0, |last| (now - last).as_secs_f64());
        let latency = self.recent.latency;
        if self.answers.len() == FIRST_ANSWERS {
            self.base = latency;
        } else if self.is_known() {
            self.base = latency.min(self.base + (latency - self.base) * (gap / DRIFT).min(1.0));
        }
    }

    pub(super) fn is_known(&self) -> bool {
        self.answers.len() >= FIRST_ANSWERS
    }

    /// Whether a call that was given up after `age` should have been answered by then.
    pub(super) fn was_due(&self, age: f64) -> bool {
        (self.base * 1.1..=LONG_POLL.max(self.base * LONG_POLL_BASES)).contains(&age)
    }

    /// Whether its load could be why call `number` was missed. It is not if calls under such a load are
    /// often answered promptly, as they are for long polls, or where only some calls hang.
    pub(super) fn is_excessive(&self, number: u64, missed: Sample) -> bool {
        if !self.is_known() {
            return missed.load > EXCESSIVE_UNKNOWN;
        }
        let alike = self.answers.iter().filter(|(_, it)| it.load * ALIKE >= missed.load);
        let promptly = (missed.latency / 2.0).max(self.base * ALIKE);
        let prompt = alike.clone().filter(|(_, it)| it.latency <= promptly).map(|it| it.0);

        // Earlier calls have all ended, so they can be compared with each other.
        let prompt_earlier = prompt.clone().filter(|&it| it < number).count();
        let was_fine = 8 * prompt_earlier >= self.answers.len()
            && 4 * prompt_earlier >= alike.filter(|it| it.0 < number).count();
        // Of later ones only the prompt have ended, so they are compared with all that began.
        let begun =
            prompt.clone().max().zip(prompt.clone().min()).map_or(0, |(last, first)| last - first);
        let is_fine = 4 * prompt.count() as u64 > begun.max(SPAN as u64);
        !(was_fine || is_fine)
    }
}
