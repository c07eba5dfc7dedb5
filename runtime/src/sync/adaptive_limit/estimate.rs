//! The control loop: whether a backend needs a limit, and which. It does no waiting itself.
//!
//! ```text
//!            sustained misses              a probe is answered
//! no limit ───────────────────► stalled ◄──────────────────────► limited
//!     ▲                                     most calls miss
//!     └── from either: nobody has been turned away for a while
//! ```
//!
//! A backend may still be working on calls that were given up, so at first it gets only probes. Then the
//! limit holds its latency at a target between its base and the callers' patience. That keeps a short
//! queue in the backend, so that it is never idle, and leaves every call time to spare.

use super::history::{History, Sample};
use crate::sync::give_ups::{Arrival, GiveUps};
use std::time::{Duration, Instant};

/// The longest pause between two probes, unless the backend is slower than that anyway.
const PROBE_PAUSE: f64 = 0.5;

/// The limit ends when it has turned nobody away for a second, and for this many times its size in calls.
/// A mild overload takes that long to fill the queue. If calls are rare, it ends after the longer time.
const CALM: Duration = Duration::from_secs(1);
const CALM_ROUNDS: f64 = 32.0;
const LONGEST_CALM: Duration = Duration::from_secs(30);

/// The fewest calls that the averages span.
const FEWEST: f64 = 8.0;

/// It is a stall if this part of recent calls were missed.
const STALLED: f64 = 0.8;

/// A call that was let through.
#[derive(Clone, Copy)]
pub(super) struct Call {
    arrival: Arrival,
    began: Instant,
    load: usize,
    is_probe: bool,
    number: u64,
}

#[derive(Default)]
pub(super) struct Estimate {
    history: History,
    give_ups: GiveUps,
    limit: Option<Limit>,
    calls: u64,
    /// Calls up to this one began before the latest stall. They neither count nor tell anything.
    last_stale: u64,
    in_progress: usize,
}

struct Limit {
    size: f64,
    recent: Sample,
    /// Set while stalled.
    next_probe: Option<Instant>,
    /// When the stall ended, until the first call after that is answered.
    resumed: Option<Instant>,
    /// The part of recent calls that were missed.
    missed: f64,
    /// While the latency is above the target: how things stood at its worst.
    worst: Option<Sample>,
    calls_alone: f64,
    /// When somebody was last turned away, and the count of calls then.
    last_turned_away: (Instant, u64),
}

impl Estimate {
    /// How many calls may be in progress, probes apart.
    pub(super) fn limit(&self) -> Option<usize> {
        self.limit.as_ref().map(|it| if it.next_probe.is_some() { 0 } else { it.size as usize })
    }

    /// How many more may begin under the limit.
    pub(super) fn room(&self, now: Instant) -> usize {
        let Some(limit @ Limit { next_probe: None, .. }) = &self.limit else { return 0 };
        // Calls that began together would go on ending together, and some would wait for a whole round.
        let part = limit.resumed.map_or(1.0, |at| (now - at).as_secs_f64() / self.target());
        ((limit.size * part.min(1.0)).max(1.0) as usize).saturating_sub(self.in_progress)
    }

    /// Only for a caller that finds nobody waiting.
    pub(super) fn lift_if_calm(&mut self, now: Instant) {
        self.limit.take_if(|&mut Limit { size, last_turned_away: (then, calls), .. }| {
            let has_seen_enough = (self.calls - calls) as f64 >= CALM_ROUNDS * size;
            now - then >= if has_seen_enough { CALM } else { LONGEST_CALM }
        });
    }

    pub(super) fn note_turned_away(&mut self, now: Instant) {
        self.limit.iter_mut().for_each(|limit| limit.last_turned_away = (now, self.calls));
    }

    pub(super) fn is_patient(&self, arrival: Arrival) -> bool {
        self.give_ups.is_patient(arrival)
    }

    /// When a waiter is refused: once it has used half the time that it can spare.
    pub(super) fn latest_start(&self, arrival: Arrival) -> Option<Instant> {
        let mut patience = arrival.budget?;
        if !self.is_patient(arrival) {
            patience = patience.min(self.give_ups.patience());
        }
        arrival.at.checked_add(patience.saturating_sub(seconds(self.target())) / 2)
    }

    /// How long a waiter may go without asking for a probe.
    pub(super) fn probe_pause(&self) -> Duration {
        let quarter = self.give_ups.patience().as_secs_f64() / 4.0;
        seconds(quarter.clamp(0.001, PROBE_PAUSE).max(2.0 * self.history.base))
    }

    /// Begins a call if it is stalled, and a probe is due.
    pub(super) fn probe(&mut self, arrival: Arrival, now: Instant) -> Option<Call> {
        let pause = self.probe_pause();
        *self.limit.as_mut()?.next_probe.as_mut().filter(|due| **due <= now)? = now + pause;
        Some(Call { is_probe: true, ..self.begin(arrival, now) })
    }

    pub(super) fn begin(&mut self, arrival: Arrival, began: Instant) -> Call {
        (self.calls, self.in_progress) = (self.calls + 1, self.in_progress + 1);
        Call { arrival, began, load: self.in_progress, is_probe: false, number: self.calls }
    }

    pub(super) fn end(&mut self, call: Call, is_answered: bool, now: Instant) {
        if call.number <= self.last_stale {
            return;
        }
        self.in_progress -= 1;
        let sample = Sample { load: call.load as f64, latency: (now - call.began).as_secs_f64() };
        if !is_answered && !self.history.was_due(sample.latency) {
            return;
        }
        match &mut self.limit {
            None if is_answered => {
                self.history.note_answer(call.number, sample, now);
                self.give_ups.note_success();
            }
            None if !self.history.is_excessive(call.number, sample) => {}
            None if self.give_ups.note_give_up(call.arrival, now) => {
                let History { recent, .. } = self.history;
                let size =
                    if self.history.is_known() { recent.load_for(self.target()) } else { FEWEST };
                self.stall(size.min(sample.load), now);
            }
            None => {}
            Some(limit) if call.is_probe => {
                let ended_stall = limit.next_probe.take_if(|_| is_answered);
                limit.resumed = ended_stall.map(|_| now).or(limit.resumed);
            }
            Some(limit) => {
                if is_answered && limit.resumed.take().is_some() {
                    // It found no queue, so it shows whether the backend has become slower.
                    self.history.base = self.history.base.max(sample.latency);
                    limit.recent.latency = limit.recent.latency.max(sample.latency);
                }
                let half = limit.size / 2.0;
                limit.recent.add(sample, FEWEST.max(half));
                limit.missed += (f64::from(!is_answered) - limit.missed) / FEWEST.max(half);
                if limit.missed >= STALLED {
                    self.give_ups.note_give_up(call.arrival, now);
                    self.stall(half, now);
                } else {
                    self.adjust(sample);
                }
            }
        }
    }

    /// The latency to aim for: a quarter of the way from the base to the callers' patience.
    fn target(&self) -> f64 {
        let (base, patience) = (self.history.base, self.give_ups.patience().as_secs_f64());
        base + ((patience - base) / 4.0).max(base / 10.0)
    }

    /// Lets only probes through until one is answered, and then `size` calls.
    fn stall(&mut self, size: f64, now: Instant) {
        let size = size.ceil().max(1.0);
        self.limit = Some(Limit {
            size,
            recent: Sample { load: size, latency: self.target() },
            next_probe: Some(now),
            resumed: None,
            missed: 0.0,
            worst: None,
            calls_alone: 0.0,
            last_turned_away: (now, self.calls),
        });
        self.give_ups.start_over();
        (self.last_stale, self.in_progress) = (self.calls, 0);
    }

    fn adjust(&mut self, sample: Sample) {
        let target = self.target();
        let Some(limit) = &mut self.limit else { return };
        let recent = limit.recent;
        self.history.base = self.history.base.min(recent.latency);
        if recent.latency <= target {
            // With next to no queue in the backend, bursts get room too.
            let base = self.history.base;
            let has_no_queue =
                recent.latency - base <= (target - recent.latency) / 2.0 && sample.latency >= base;
            let load = if has_no_queue { recent.load.max(sample.load) } else { recent.load };
            let wanted = Sample { load, ..recent }.load_for(target).min(2.0 * load);
            limit.size = limit.size.max(wanted.ceil());
            (limit.worst, limit.calls_alone) = (None, 0.0);
            return;
        }
        limit.size = recent.load_for(target).floor().max(1.0);
        let worst = limit.worst.filter(|it| recent.latency < it.latency * 1.1).unwrap_or(recent);
        limit.worst = Some(worst);
        limit.calls_alone += f64::from(sample.load == 1.0);
        // If far fewer calls are no quicker, the backend has no queue of ours. It has become slower.
        let is_no_quicker =
            recent.load <= worst.load * 0.6 && recent.latency >= worst.latency * 0.85;
        // Calls that are missed all take as long, whatever the load, so they cannot show that.
        if (is_no_quicker || limit.calls_alone >= 2.0 * FEWEST) && limit.missed < 0.5 {
            (self.history.base, limit.size) = (recent.latency, worst.load.ceil());
        }
    }
}

fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}
