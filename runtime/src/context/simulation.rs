//! What code above the driver asks the simulator. Without the feature `sim`, each answer is a constant.

use crate::driver::SharedFd;
use socket2::Type;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
#[cfg(feature = "sim")]
use {
    super::Core,
    crate::driver::sim::{Thread, Waits},
    crate::tree::{Kind, Life, NodePtr},
    std::rc::Rc,
};

/// The calling thread, if the simulator has started it or it runs a simulated runtime.
#[cfg(feature = "sim")]
pub(crate) fn thread() -> Option<Thread> {
    Core::with_current(|core| core.map_or_else(Thread::current, |it| it.clock.thread().cloned()))
}

#[cfg(feature = "sim")]
impl Core {
    pub(crate) fn show_waits_to_simulator(self: &Rc<Self>) {
        self.clock.thread().inspect(|thread| thread.add_runtime(Rc::<Core>::downgrade(self)));
    }
}

#[cfg(feature = "sim")]
impl Waits for Core {
    fn waits(&self) -> Vec<Vec<&'static str>> {
        // A standing receive is armed, but nobody waits for it.
        let waits = |node: &NodePtr| node.kind() != Kind::Op || node.life() == Life::Awaited;
        let innermost = |node: &NodePtr| waits(node) && !node.children().any(|child| waits(&child));
        self.tree.nodes().filter(innermost).map(NodePtr::path).collect()
    }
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

/// The simulated socket of the caller's host that `fd` stands in for, if it is of this kind.
#[inline]
#[cfg_attr(not(feature = "sim"), expect(unused_variables))]
pub(crate) fn exchange(fd: &OwnedFd, kind: Type) -> Option<SharedFd> {
    #[cfg(feature = "sim")]
    return thread()?.exchange(fd, kind);
    #[cfg(not(feature = "sim"))]
    None
}
