//! Deterministic tests: hosts, disks, a network and a clock in memory, and a seed that decides every
//! race.
//!
//! Programs run here unchanged. The clock jumps when all tasks wait, one seed always gives one run,
//! and a deadlock is a panic that names the waiting tasks. Whatever needs a real descriptor or
//! process fails with `Unsupported`.
//!
//! ```
//! use ringfence::{scope, sim, time::timeout};
//! use ringfence_net::{TcpListener, TcpStream};
//! use std::{io, time::Duration};
//!
//! sim::run(0..100, async || {
//!     let test = scope("test").fail_fast(async |s| -> io::Result<()> {
//!         let silent = TcpListener::bind(([10, 0, 0, 1], 80).into())?;
//!         let stream = TcpStream::connect(silent.local_addr()?).await?;
//!         let answer = timeout(Duration::from_secs(3600), stream.recv(s.pool())).await;
//!         assert_eq!(answer.unwrap_err().kind(), io::ErrorKind::TimedOut);
//!         Ok(())
//!     });
//!     test.await.unwrap();
//! });
//! ```
//!
//! The test itself runs on a host called `test`. [`host`] adds others, and [`Faults`] lets the seed
//! break them.

mod disk;
mod explain;
mod faults;
mod hosts;
mod network;
mod seeds;

pub use crate::driver::sim::FaultKind;
pub use disk::Disk;
pub use faults::Faults;
pub use hosts::{Host, HostBuilder, host, this_host};
pub use network::{Network, cut, heal, hold, partition, set_link, set_network};
pub use seeds::{check_replay, for_each_seed, run};

use crate::context::{Core, simulation};
use crate::driver::sim::Thread;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

/// 64 bits that the seed decides, for a test's own choices or to seed its own generator.
///
/// # Panics
/// Outside the simulator.
#[must_use]
#[track_caller]
pub fn random() -> u64 {
    let thread = caller();
    Core::try_current().map_or_else(|| thread.random(), |core| core.random())
}

/// Stands for a computation that takes `duration`: the clock moves on, and nothing else on the
/// core runs meanwhile. Other cores go on. Use it to see how a service behaves when its core is busy,
/// or to give a blocking job its length.
///
/// # Panics
/// Outside the simulator.
#[track_caller]
pub fn compute(duration: Duration) {
    let thread = caller();
    Core::try_current().map_or_else(|| thread.spend(duration), |core| core.clock.compute(duration));
}

/// Adds a line to the timeline that a failing seed prints. Outside the simulator it does nothing.
///
/// ```
/// ringfence::sim::run(0..1, async || ringfence::sim::note(format_args!("term {}", 7)));
/// ```
pub fn note(text: impl fmt::Display) {
    if let Some(thread) = simulation::thread() {
        thread.world.note(thread.host(), &text.to_string());
    }
}

#[track_caller]
fn caller() -> Thread {
    simulation::thread().expect("no simulated runtime is running on this thread: use `sim::run`")
}

#[track_caller]
fn checked_chance(chance: f64) -> f64 {
    assert!((0.0..=1.0).contains(&chance), "the chance is {chance}: choose from 0 to 1");
    chance
}

#[track_caller]
fn checked_latency(range: RangeInclusive<Duration>) -> (Duration, Duration) {
    assert!(!range.is_empty(), "the latency {range:?} is empty: put the least first");
    range.into_inner()
}
