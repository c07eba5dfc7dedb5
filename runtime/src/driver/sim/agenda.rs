//! What is to happen and when, as the seed decides.

use super::tcp::SocketId;
use crate::driver::clock::VirtualTime;
use crate::driver::{OpId, Tick};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;
use std::time::Duration;

/// The most that the kernel takes to get round to a request. Half the time it takes nothing, so
/// that completions come in batches too.
const LONGEST_DELAY_MICROS: u64 = 20;

/// How the network behaves.
#[derive(Clone, Debug, Default)]
pub(crate) struct Conditions {
    /// The least and the most time that a segment travels.
    pub(crate) latency: (Duration, Duration),
    /// The chance that a write resets its connection.
    pub(crate) resets: f64,
    /// The bytes that one direction of a new connection holds, unless the seed is to decide.
    pub(crate) capacity: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Event {
    /// Try a request, if it is still in flight.
    Attempt(OpId),
    /// The first segment on its way to a socket gets there.
    Arrival(SocketId),
}

pub(super) struct Agenda {
    pub(super) conditions: Conditions,
    pub(super) random: fastrand::Rng,
    time: Rc<VirtualTime>,
    /// The number in the middle shuffles events that are due together.
    events: BinaryHeap<Reverse<(Tick, u32, Event)>>,
}

impl Agenda {
    pub(super) fn new(time: Rc<VirtualTime>, random: fastrand::Rng) -> Agenda {
        Agenda { conditions: Conditions::default(), random, time, events: BinaryHeap::new() }
    }

    pub(super) fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    /// How many of `most` bytes one read or write moves. `most` is not 0.
    pub(super) fn portion(&mut self, most: usize) -> usize {
        if self.one_in(4) { self.random.usize(1..=most) } else { most }
    }

    pub(super) fn latency(&mut self) -> Duration {
        let (least, most) = self.conditions.latency;
        Duration::from_nanos_u128(self.random.u128(least.as_nanos()..=most.as_nanos()))
    }

    pub(super) fn attempt_after(&mut self, wait: Duration, id: OpId) {
        let micros = if self.one_in(2) { 0 } else { self.random.u64(1..=LONGEST_DELAY_MICROS) };
        self.add(wait.saturating_add(Duration::from_micros(micros)), Event::Attempt(id));
    }

    pub(super) fn add(&mut self, wait: Duration, event: Event) {
        self.events.push(Reverse((self.time.now().after(wait), self.random.u32(..), event)));
    }

    pub(super) fn next_due(&self) -> Option<Tick> {
        self.events.peek().map(|&Reverse((due, ..))| due)
    }

    pub(super) fn pop_due(&mut self) -> Option<Event> {
        self.next_due().filter(|&due| due <= self.time.now())?;
        self.events.pop().map(|Reverse((.., event))| event)
    }
}
