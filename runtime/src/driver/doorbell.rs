//! How another thread ends a backend's wait.

use nix::sys::eventfd::EventFd;
use std::sync::Arc;

#[derive(Clone)]
pub(crate) enum Doorbell {
    Real(Arc<EventFd>),
    #[cfg(feature = "sim")]
    Simulated(super::sim::Bell),
}

impl Doorbell {
    /// Ends one wait, now or later.
    pub(crate) fn ring(&self) {
        match self {
            // It fails only once the counter has overflowed, after 2^64 rings.
            Doorbell::Real(counter) => _ = counter.write(1),
            #[cfg(feature = "sim")]
            Doorbell::Simulated(bell) => bell.ring(),
        }
    }
}
