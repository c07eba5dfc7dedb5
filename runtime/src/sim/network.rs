//! What lies between the hosts.

use super::{Host, caller, checked_chance, checked_latency};
use crate::driver::sim::{Conditions, Passage};
use std::ops::RangeInclusive;
use std::time::Duration;

/// Changes the network from now on, but for the links that have [their own](set_link) settings. A
/// host's connections to itself are not a part of it, unless it is the test's.
///
/// # Panics
/// Outside the simulator.
#[track_caller]
pub fn set_network(network: Network) {
    caller().world.set_conditions(None, network.0);
}

/// Changes the link from one host to another from now on. The other direction stays as it is.
///
/// # Panics
/// Outside the run that the hosts belong to.
#[track_caller]
pub fn set_link(from: Host, to: Host, network: Network) {
    let thread = caller();
    thread.world.set_conditions(Some((from.id(&thread), to.id(&thread))), network.0);
}

/// Lets nothing pass between any of `one` and any of `other`, until [`heal`].
///
/// Datagrams are lost. TCP's bytes arrive after the healing, as its retransmissions would bring them.
/// A connect gives up after 127 s and a stream after 924 s, as on Linux.
///
/// ```
/// use ringfence::{sim, time::timeout};
/// use ringfence_net::{TcpListener, TcpStream};
/// use std::time::Duration;
///
/// sim::run(0..10, async || {
///     let db = sim::host("db").start(async || {
///         let listener = TcpListener::bind(([0; 4], 5432).into())?;
///         listener.accept().await.map(drop)
///     });
///     sim::partition(&[sim::this_host()], &[db]);
///     assert!(timeout(Duration::from_secs(5), TcpStream::connect("db:5432")).await.is_err());
///     sim::heal();
///     TcpStream::connect("db:5432").await.unwrap();
/// });
/// ```
///
/// # Panics
/// Outside the run that the hosts belong to, and if a host is on both sides.
#[track_caller]
pub fn partition(one: &[Host], other: &[Host]) {
    for &here in one {
        for &there in other {
            cut(here, there);
            cut(there, here);
        }
    }
}

/// A [`partition`] in one direction.
///
/// # Panics
/// Outside the run that the hosts belong to, and if they are the same.
#[track_caller]
pub fn cut(from: Host, to: Host) {
    set_passage(from, to, Passage::Cut);
}

/// Like [`cut`], but datagrams are kept too, and all arrive at the [`heal`].
///
/// # Panics
/// As for `cut`.
#[track_caller]
pub fn hold(from: Host, to: Host) {
    set_passage(from, to, Passage::Held);
}

/// Ends every partition, cut and hold at once, those that the seed has begun too.
///
/// # Panics
/// Outside the simulator.
#[track_caller]
pub fn heal() {
    caller().world.heal();
}

#[track_caller]
fn set_passage(from: Host, to: Host, passage: Passage) {
    assert!(from != to, "{from:?} cannot be cut off from itself: name two hosts");
    let thread = caller();
    thread.world.set_passage(from.id(&thread), to.id(&thread), passage);
}

/// How the simulated network behaves, for [`set_network`] and [`set_link`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Network(Conditions);

impl Network {
    /// The network that every run starts with: like loopback, it is instant and breaks nothing.
    pub fn new() -> Network {
        Network::default()
    }

    /// How long anything takes to reach the peer. The seed picks from the range each time, so
    /// datagrams overtake each other. A stream keeps its order, and connecting takes two trips.
    ///
    /// # Panics
    /// If the range is empty.
    #[track_caller]
    pub fn latency(mut self, range: RangeInclusive<Duration>) -> Self {
        self.0.latency = checked_latency(range);
        self
    }

    /// How many bytes a second each direction of a link carries, for all its sockets together. By
    /// default there is no limit.
    ///
    /// # Panics
    /// If it is zero.
    #[track_caller]
    pub fn bandwidth(mut self, bytes_per_second: u64) -> Self {
        assert!(bytes_per_second > 0, "nothing would pass at a bandwidth of 0: use `sim::cut`");
        self.0.bandwidth = Some(bytes_per_second);
        self
    }

    /// The chance that a write resets its connection instead. A large send is many writes.
    ///
    /// # Panics
    /// Unless it is from 0 to 1.
    #[track_caller]
    pub fn resets(mut self, chance: f64) -> Self {
        self.0.resets = checked_chance(chance);
        self
    }

    /// The chance that a datagram is lost.
    ///
    /// # Panics
    /// Unless it is from 0 to 1.
    #[track_caller]
    pub fn loss(mut self, chance: f64) -> Self {
        self.0.loss = checked_chance(chance);
        self
    }

    /// The chance that a datagram arrives twice.
    ///
    /// # Panics
    /// Unless it is from 0 to 1.
    #[track_caller]
    pub fn duplicates(mut self, chance: f64) -> Self {
        self.0.duplicates = checked_chance(chance);
        self
    }

    /// How many unread bytes each direction of a new connection holds before sends wait. By
    /// default the seed picks 64, 128 or 256 KiB.
    ///
    /// # Panics
    /// Unless it is from 1 byte to 1 GiB.
    #[track_caller]
    pub fn capacity(mut self, bytes: usize) -> Self {
        assert!((1..=1 << 30).contains(&bytes), "the capacity is {bytes}: choose 1 byte to 1 GiB");
        self.0.capacity = Some(bytes);
        self
    }
}
