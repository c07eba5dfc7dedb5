//! A core's time.

use nix::time::ClockId;
use std::cell::Cell;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// Nanoseconds since the core's clock started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(u64);

impl Tick {
    /// Where all that is more than 584 years away ends up.
    pub(crate) const NEVER: Tick = Tick(u64::MAX);

    #[inline]
    pub(crate) fn to_bits(self) -> u64 {
        self.0
    }

    pub(crate) fn from_bits(bits: u64) -> Tick {
        Tick(bits)
    }

    #[inline]
    pub(crate) fn after(self, duration: impl Into<Nanos>) -> Tick {
        Tick(self.0.saturating_add(duration.into().0))
    }

    #[inline]
    pub(crate) fn since(self, earlier: Tick) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// A duration in one word. All that is more than 584 years is [`Nanos::MAX`].
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Nanos(u64);

impl Nanos {
    pub(crate) const MAX: Nanos = Nanos(u64::MAX);
}

impl From<Duration> for Nanos {
    #[inline]
    fn from(duration: Duration) -> Nanos {
        let whole = duration.as_secs().saturating_mul(1_000_000_000);
        Nanos(whole.saturating_add(duration.subsec_nanos().into()))
    }
}

impl fmt::Debug for Nanos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Duration::from_nanos(self.0).fmt(f)
    }
}

#[derive(Clone)]
pub(crate) struct Clock {
    epoch: Instant,
    /// Set when a backend moves time itself.
    simulated: Option<Rc<VirtualTime>>,
}

impl Clock {
    pub(super) fn new(simulated: Option<Rc<VirtualTime>>) -> Clock {
        Clock { epoch: Instant::now(), simulated }
    }

    pub(crate) fn is_simulated(&self) -> bool {
        self.simulated.is_some()
    }

    /// Where the core's randomness starts.
    pub(crate) fn seed(&self) -> u64 {
        self.simulated.as_ref().map_or_else(|| RandomState::new().hash_one(()), |time| time.seed)
    }

    /// Says that a task computes without waiting, which takes time in the simulator too.
    pub(crate) fn work(&self) {
        self.simulated.iter().for_each(|time| time.work());
    }

    /// Says that a task computes for so long, in the simulator.
    #[cfg(feature = "sim")]
    pub(crate) fn compute(&self, duration: Duration) {
        if let Some(time) = self.simulated.as_ref().filter(|_| !duration.is_zero()) {
            time.jump_to(time.now().after(duration));
            time.computed.update(|total| total.saturating_add(duration));
        }
    }

    /// The processor time that the core's thread has used.
    pub(crate) fn cpu_time(&self) -> Duration {
        match &self.simulated {
            Some(time) => time.computed.get(),
            None => ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("Linux has that clock").into(),
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> Tick {
        match &self.simulated {
            None => self.tick(Instant::now()),
            Some(time) => time.now(),
        }
    }

    #[inline]
    pub(crate) fn tick(&self, instant: Instant) -> Tick {
        Tick(0).after(instant.saturating_duration_since(self.epoch))
    }

    pub(crate) fn instant(&self, tick: Tick) -> Instant {
        self.epoch + tick.since(Tick(0))
    }
}

/// The simulator's time. It jumps when all tasks wait, and creeps when they never do.
pub(super) struct VirtualTime {
    now: Cell<Tick>,
    /// Steps of work since the last jump.
    steps: Cell<u32>,
    computed: Cell<Duration>,
    seed: u64,
}

#[cfg_attr(not(feature = "sim"), expect(dead_code))]
impl VirtualTime {
    /// Short work is free, so that a test can assert exact times. Endless work is not, so that
    /// deadlines fire and requests complete beside it.
    const FREE_STEPS: u32 = 256;
    const STEP: Duration = Duration::from_micros(10);

    pub(super) fn new(seed: u64) -> VirtualTime {
        VirtualTime { now: Cell::default(), steps: Cell::new(0), computed: Cell::default(), seed }
    }

    #[inline]
    pub(super) fn now(&self) -> Tick {
        self.now.get()
    }

    pub(super) fn jump_to(&self, later: Tick) {
        self.now.set(later);
        self.steps.set(0);
    }

    pub(super) fn work(&self) {
        match self.steps.get() {
            VirtualTime::FREE_STEPS => self.now.set(self.now().after(VirtualTime::STEP)),
            steps => self.steps.set(steps + 1),
        }
    }
}
