//! What code above the driver asks the simulator. Without the feature `sim`, each answer is a constant.

use crate::driver::SharedFd;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
#[cfg(feature = "sim")]
use {super::Core, crate::driver::sim::Thread};

/// The calling thread, if the simulator has started it or it runs a simulated runtime.
#[cfg(feature = "sim")]
pub(crate) fn thread() -> Option<Thread> {
    Core::with_current(|core| core.map_or_else(Thread::current, |it| it.clock.thread().cloned()))
}

/// Whether the caller runs in the simulator. A library can ask before it reaches past ringfence, as
/// to `/proc`.
///
/// ```
/// assert!(!ringfence::is_simulated());
/// ```
#[inline]
#[must_use]
pub fn is_simulated() -> bool {
    #[cfg(feature = "sim")]
    return thread().is_some();
    #[cfg(not(feature = "sim"))]
    false
}

/// In the simulator, the addresses of the host with this name, which are none if there is no such
/// host. `None` anywhere else. A resolver should ask this first.
///
/// ```
/// assert_eq!(ringfence::io::simulated_addresses("localhost"), None);
/// ```
#[inline]
#[must_use]
#[cfg_attr(not(feature = "sim"), expect(unused_variables))]
pub fn simulated_addresses(name: &str) -> Option<Vec<IpAddr>> {
    #[cfg(feature = "sim")]
    return thread().map(|thread| thread.world.look_up(name));
    #[cfg(not(feature = "sim"))]
    None
}

/// The simulated socket of the caller's host that `fd` stands in for.
#[inline]
#[cfg_attr(not(feature = "sim"), expect(unused_variables))]
pub(crate) fn exchange(fd: &OwnedFd) -> Option<SharedFd> {
    #[cfg(feature = "sim")]
    return thread()?.exchange(fd);
    #[cfg(not(feature = "sim"))]
    None
}
