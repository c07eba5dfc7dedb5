//! A core's time.

use std::cell::Cell;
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
    pub(crate) fn after(self, duration: Duration) -> Tick {
        let nanos = duration.as_secs().saturating_mul(1_000_000_000);
        Tick(self.0.saturating_add(nanos).saturating_add(duration.subsec_nanos().into()))
    }

    #[inline]
    pub(crate) fn since(self, earlier: Tick) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[derive(Clone)]
pub(crate) struct Clock {
    epoch: Instant,
    /// Set when a backend moves time itself.
    simulated: Option<Rc<Cell<Tick>>>,
}

impl Clock {
    pub(crate) fn new(simulated: Option<Rc<Cell<Tick>>>) -> Clock {
        Clock { epoch: Instant::now(), simulated }
    }

    pub(crate) fn is_simulated(&self) -> bool {
        self.simulated.is_some()
    }

    /// Where the core's randomness starts.
    pub(crate) fn seed(&self) -> u64 {
        RandomState::new().hash_one(self.epoch)
    }

    #[inline]
    pub(crate) fn now(&self) -> Tick {
        match &self.simulated {
            None => self.tick(Instant::now()),
            Some(now) => now.get(),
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
