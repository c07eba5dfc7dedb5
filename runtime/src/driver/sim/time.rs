//! The clocks of hosts, and what computing costs on a core.

use super::Thread;
use crate::driver::Tick;
use std::cell::Cell;
use std::fmt;
use std::time::{Duration, Instant, SystemTime};

const MILLION: u128 = 1_000_000;

/// The date at the start of every run: 2030-01-01.
const START: Duration = Duration::from_secs(1_893_456_000);

const LARGEST_OFFSET: Duration = Duration::from_hours(100 * 8766);

/// How wrong a host's clock is.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ClockSkew {
    /// What is added to the date, in nanoseconds.
    pub(crate) offset: i64,
    /// How many microseconds it gains each second. It is more than -1,000,000.
    pub(crate) drift: i32,
}

impl fmt::Display for ClockSkew {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = if self.offset < 0 { "behind" } else { "ahead" };
        let offset = Duration::from_nanos(self.offset.unsigned_abs());
        let rate = 1.0 + f64::from(self.drift) / 1e6;
        write!(f, "{offset:.1?} {side}, at {rate:.4} times the true rate")
    }
}

#[derive(Default)]
pub(super) struct HostClock {
    /// The true time and this clock's, when its rate last changed.
    anchor: Cell<(Tick, Tick)>,
    skew: Cell<ClockSkew>,
}

impl HostClock {
    fn rate(&self) -> u128 {
        MILLION.saturating_add_signed(self.skew.get().drift.into())
    }

    #[inline]
    fn shows_at(&self, true_time: Tick) -> Tick {
        let (since, shown) = self.anchor.get();
        let passed = true_time.since(since);
        shown.after(match self.rate() {
            MILLION => passed,
            rate => Duration::from_nanos_u128(passed.as_nanos() * rate / MILLION),
        })
    }

    pub(super) fn skew(&self) -> ClockSkew {
        self.skew.get()
    }

    pub(super) fn skew_for(&self, date: SystemTime, true_time: Tick) -> Option<ClockSkew> {
        let unskewed =
            SystemTime::UNIX_EPOCH + START + self.shows_at(true_time).since(Tick::default());
        let (sign, distance) =
            date.duration_since(unskewed).map_or_else(|it| (-1, it.duration()), |it| (1, it));
        let offset = || sign * distance.as_nanos() as i64;
        (distance <= LARGEST_OFFSET).then(|| ClockSkew { offset: offset(), ..self.skew() })
    }

    pub(super) fn set_skew(&self, skew: ClockSkew, true_time: Tick) {
        self.anchor.set((true_time, self.shows_at(true_time)));
        self.skew.set(skew);
    }
}

impl Thread {
    /// The time on its host's clock.
    #[inline]
    fn now(&self) -> Tick {
        self.process.clock.shows_at(self.world.now.get())
    }

    pub(crate) fn instant(&self) -> Instant {
        self.world.epoch + self.now().since(Tick::default())
    }

    pub(crate) fn date(&self) -> SystemTime {
        let date = SystemTime::UNIX_EPOCH + START + self.now().since(Tick::default());
        match self.process.clock.skew.get().offset {
            offset @ 0.. => date + Duration::from_nanos(offset.unsigned_abs()),
            offset => date - Duration::from_nanos(offset.unsigned_abs()),
        }
    }

    /// The true time at which its host's clock gets to `time`.
    pub(super) fn when_clock_shows(&self, time: Tick) -> Tick {
        let clock = &self.process.clock;
        let (since, shown) = clock.anchor.get();
        let left = time.since(shown);
        match clock.rate() {
            _ if time == Tick::NEVER => time,
            MILLION => since.after(left),
            rate => {
                since.after(Duration::from_nanos_u128((left.as_nanos() * MILLION).div_ceil(rate)))
            }
        }
    }
}

/// A core's view of time. That jumps when all threads wait, and creeps when one never does.
pub(in crate::driver) struct VirtualTime {
    pub(in crate::driver) thread: Thread,
    steps: Steps,
    pub(in crate::driver) computed: Cell<Duration>,
    pub(in crate::driver) seed: u64,
}

impl VirtualTime {
    pub(super) fn new(thread: Thread) -> VirtualTime {
        let (steps, computed) = Default::default();
        VirtualTime { seed: thread.random(), thread, steps, computed }
    }

    #[inline]
    pub(in crate::driver) fn now(&self) -> Tick {
        self.thread.now()
    }

    pub(in crate::driver) fn work(&self) {
        self.steps.take(&self.thread);
    }
}

/// The world's count of jumps after a thread's last step of work, and its steps without one.
#[derive(Default)]
struct Steps(Cell<(u64, u32)>);

impl Steps {
    /// Short work is free, so that a test can assert exact times. Endless work is not, so that
    /// deadlines fire and requests complete beside it.
    const FREE: u32 = 256;
    const COST: Duration = Duration::from_micros(10);

    fn take(&self, thread: &Thread) {
        let (jumps, (seen, steps)) = (&thread.world.jumps, self.0.get());
        let steps = if seen == jumps.get() { steps.saturating_add(1) } else { 1 };
        if steps > Steps::FREE {
            thread.spend(Steps::COST);
        }
        self.0.set((jumps.get(), steps));
    }
}

impl Thread {
    /// Says that a thread which is no core computes without waiting.
    pub(crate) fn work(&self) {
        thread_local!(static STEPS: Steps = Steps::default());
        STEPS.with(|steps| steps.take(self));
    }
}
