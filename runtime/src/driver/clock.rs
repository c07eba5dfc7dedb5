//! A core's time.

use nix::time::ClockId;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};
#[cfg(feature = "sim")]
use {
    super::sim::{Thread, VirtualTime},
    std::rc::Rc,
};

/// Nanoseconds since the core's clock started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(u64);

impl Tick {
    /// Where all that is more than 584 years away ends up.
    pub(crate) const NEVER: Tick = Tick(u64::MAX);
    #[cfg(feature = "sim")]
    pub(crate) const LAST: Tick = Tick(u64::MAX - 1);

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
    #[cfg(feature = "sim")]
    simulated: Option<Rc<VirtualTime>>,
}

impl Clock {
    pub(super) fn real() -> Clock {
        Clock {
            epoch: Instant::now(),
            #[cfg(feature = "sim")]
            simulated: None,
        }
    }

    /// Where the core's randomness starts.
    pub(crate) fn seed(&self) -> u64 {
        #[cfg(feature = "sim")]
        if let Some(time) = &self.simulated {
            return time.seed;
        }
        RandomState::new().hash_one(())
    }

    /// Says that a task computes without waiting, which takes time in the simulator too.
    #[inline]
    pub(crate) fn work(&self) {
        #[cfg(feature = "sim")]
        self.simulated.iter().for_each(|time| time.work());
    }

    /// The processor time that the core's thread has used.
    pub(crate) fn cpu_time(&self) -> Duration {
        #[cfg(feature = "sim")]
        if let Some(time) = &self.simulated {
            return time.computed.get();
        }
        ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("Linux has that clock").into()
    }

    #[inline]
    pub(crate) fn now(&self) -> Tick {
        #[cfg(feature = "sim")]
        if let Some(time) = &self.simulated {
            return time.now();
        }
        self.tick(Instant::now())
    }

    #[inline]
    pub(crate) fn tick(&self, instant: Instant) -> Tick {
        Tick(0).after(instant.saturating_duration_since(self.epoch))
    }

    pub(crate) fn instant(&self, tick: Tick) -> Instant {
        self.epoch + tick.since(Tick(0))
    }
}

#[cfg(feature = "sim")]
impl Clock {
    pub(super) fn simulated(epoch: Instant, time: Rc<VirtualTime>) -> Clock {
        Clock { epoch, simulated: Some(time) }
    }

    /// The core's thread, if it is simulated.
    pub(crate) fn thread(&self) -> Option<&Thread> {
        self.simulated.as_ref().map(|time| &time.thread)
    }

    /// Says that a task computes for so long, in the simulator.
    pub(crate) fn compute(&self, duration: Duration) {
        if let Some(time) = self.simulated.as_ref().filter(|_| !duration.is_zero()) {
            time.thread.spend(duration);
            time.computed.update(|total| total.saturating_add(duration));
        }
    }
}
