//! The simulator: a kernel made of a seed, a virtual clock, and hosts, disks and a network in memory.
//!
//! One [`World`] is one run. Its [threads](Thread) take turns: each runs until it waits, and the
//! test's own thread, when it waits, picks the next and moves the clock on. Each simulated runtime
//! has a [backend](backend) in that world.

mod agenda;
mod backend;
mod disk;
mod faults;
mod fiber;
mod hosts;
mod network;
mod requests;
mod scheduler;
mod session;
mod socket;
mod thread;
mod time;
mod timeline;
mod waits;
mod world;

pub(crate) use disk::{DiskConditions, File};
pub use faults::FaultKind;
pub(crate) use hosts::{HostId, HostSettings};
pub(crate) use network::{Conditions, Passage};
pub(crate) use scheduler::{Bell, ThreadId};
pub(crate) use session::Session;
pub(super) use socket::Socket;
pub(crate) use thread::{Scoped, Thread};
pub(crate) use time::ClockSkew;
pub(super) use time::VirtualTime;
pub(crate) use timeline::Detail;
pub(crate) use waits::Waits;
use world::World;

use hosts::TEST_HOST;
use scheduler::CoreId;

type Errno = i32;
