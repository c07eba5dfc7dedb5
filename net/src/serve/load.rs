//! How loaded a core is, and how much of that it should pass to another.

use std::time::Duration;

/// A load is judged from this many samples in a row, so that one slow poll moves nothing.
const SAMPLES: usize = 3;

/// A core that keeps a ready task waiting this long counts as wholly busy, whatever CPU time it gets.
const LONG_DELAY: Duration = Duration::from_millis(10);

/// A timer can be this late by itself.
const NOISE: Duration = Duration::from_millis(2);

/// How busy a core must be to give connections away, and to get no new ones.
const HOT: f32 = 0.5;
const SATURATED: f32 = 0.9;

/// How much less busy another core must be for either.
const MARGIN: f32 = 0.25;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Load {
    /// From 0 to 1.
    pub(super) busy: f32,
    /// How long a task that is ready waits for the core.
    pub(super) delay: Duration,
}

impl Load {
    /// That of a core which has stopped reporting.
    pub(super) const STALLED: Load = Load { busy: 1.0, delay: Duration::MAX };

    pub(super) fn measured(cpu_time: Duration, elapsed: Duration, delay: Duration) -> Load {
        let busy = if delay >= LONG_DELAY { 1.0 } else { cpu_time.div_duration_f32(elapsed) };
        Load { busy: busy.min(1.0), delay }
    }
}

/// A core's latest samples.
#[derive(Clone, Copy, Default)]
pub(super) struct History {
    samples: [Load; SAMPLES],
    count: usize,
}

impl History {
    pub(super) fn with(mut self, sample: Load) -> History {
        self.samples.rotate_left(1);
        self.samples[SAMPLES - 1] = sample;
        History { count: SAMPLES.min(self.count + 1), ..self }
    }

    /// The median. `None` until there are enough samples.
    pub(super) fn load(self) -> Option<Load> {
        let (mut busy, mut delay) =
            (self.samples.map(|it| it.busy), self.samples.map(|it| it.delay));
        busy.sort_by(f32::total_cmp);
        delay.sort();
        (self.count == SAMPLES).then(|| Load { busy: busy[SAMPLES / 2], delay: delay[SAMPLES / 2] })
    }

    /// Whether new connections are better off on a core with the load `other`.
    pub(super) fn is_saturated_beside(self, other: Load) -> bool {
        let is_saturated = |it: &Load| it.busy >= SATURATED && it.busy - other.busy >= MARGIN;
        self.count == SAMPLES && self.samples.iter().all(is_saturated)
    }

    /// The part of its work that would even the core out with `other`, if it has stayed hot.
    #[cfg_attr(not(feature = "hyper"), allow(dead_code, reason = "only HTTP moves connections"))]
    pub(super) fn surplus_over(self, other: Load) -> Option<f32> {
        let own = self.load().filter(|_| self.samples.iter().all(|it| it.busy >= HOT))?;
        if own.busy - other.busy >= MARGIN {
            return Some((1.0 - other.busy / own.busy) / 2.0);
        }
        // Both may be busy all the time, and still have queues of different lengths.
        let shortest = self.samples.iter().map(|it| it.delay).min()?;
        let is_longer = shortest >= other.delay.saturating_mul(2).saturating_add(NOISE);
        is_longer.then(|| (1.0 - other.delay.div_duration_f32(own.delay)) / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(busy: f32, delay_ms: u64) -> Load {
        Load { busy, delay: Duration::from_millis(delay_ms) }
    }

    fn surplus(samples: &[Load], other: Load) -> Option<f32> {
        samples.iter().copied().fold(History::default(), History::with).surplus_over(other)
    }

    #[test]
    fn only_a_core_that_stays_hot_beside_a_cooler_one_has_a_surplus() {
        let (idle, full) = (load(0.0, 0), load(1.0, 0));
        assert_eq!(surplus(&[full; 3], idle), Some(0.5));
        assert_eq!(surplus(&[full; 3], load(0.5, 0)), Some(0.25));
        assert_eq!(surplus(&[full; 2], idle), None);
        assert_eq!(surplus(&[full, idle, full], idle), None);
        assert_eq!(surplus(&[load(0.4, 0); 3], idle), None);
        assert_eq!(surplus(&[full; 3], load(0.8, 0)), None);
        assert_eq!(surplus(&[full; 3], Load::STALLED), None);
    }

    #[test]
    fn between_two_busy_cores_the_longer_queue_has_the_surplus() {
        assert_eq!(surplus(&[load(1.0, 16); 3], load(1.0, 4)), Some(0.375));
        assert_eq!(surplus(&[load(1.0, 16); 3], load(1.0, 8)), None);
        assert_eq!(surplus(&[load(1.0, 1); 3], load(1.0, 0)), None);
    }

    #[test]
    fn a_core_that_is_blocked_is_busy_though_it_uses_no_cpu() {
        let second = Duration::from_secs(1);
        assert_eq!(Load::measured(Duration::ZERO, second, second / 10).busy, 1.0);
        assert_eq!(Load::measured(second / 4, second, second / 1000).busy, 0.25);
    }
}
