//! What is to happen and when, as the seed decides.

use super::network::SocketId;
use super::{CoreId, HostId, ThreadId};
use crate::driver::{OpId, Tick};
use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;
use std::time::Duration;

/// The most that the kernel takes to get round to a request. Half the time it takes nothing, so
/// that completions come in batches too.
const LONGEST_DELAY_MICROS: u64 = 20;

/// A request, and the core whose table holds it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Waiter(pub(super) CoreId, pub(super) OpId);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Event {
    /// Try a request, if it is still in flight.
    Attempt(Waiter),
    /// The first segment on its way to a socket gets there.
    Arrival(SocketId),
    /// The datagram with this number gets to its host.
    Datagram(u64),
    /// What is on its way to a socket may have been stuck for too long.
    GiveUp(SocketId),
    /// A thread's sleep may be over.
    Alarm(ThreadId),
    /// A host's program is started again, if it has ended this many times.
    Restart(HostId, u32),
    /// A fault that the seed chose begins, or ends.
    Begin(u32),
    End(u32),
}

pub(super) struct Agenda {
    pub(super) random: fastrand::Rng,
    now: Rc<Cell<Tick>>,
    /// The number in the middle shuffles events that are due together.
    events: BinaryHeap<Reverse<(Tick, u32, Event)>>,
}

impl Agenda {
    pub(super) fn new(now: Rc<Cell<Tick>>, random: fastrand::Rng) -> Agenda {
        Agenda { random, now, events: BinaryHeap::new() }
    }

    pub(super) fn now(&self) -> Tick {
        self.now.get()
    }

    pub(super) fn one_in(&mut self, odds: u32) -> bool {
        self.random.u32(..odds) == 0
    }

    /// How many of `most` bytes one read or write moves. `most` is not 0.
    pub(super) fn portion(&mut self, most: usize) -> usize {
        if self.one_in(4) { self.random.usize(1..=most) } else { most }
    }

    pub(super) fn attempt_after(&mut self, wait: Duration, waiter: Waiter) {
        let micros = if self.one_in(2) { 0 } else { self.random.u64(1..=LONGEST_DELAY_MICROS) };
        self.add(wait.saturating_add(Duration::from_micros(micros)), Event::Attempt(waiter));
    }

    pub(super) fn add(&mut self, wait: Duration, event: Event) {
        self.add_at(self.now().after(wait), event);
    }

    pub(super) fn add_at(&mut self, due: Tick, event: Event) {
        self.events.push(Reverse((due, self.random.u32(..), event)));
    }

    /// Draws nothing from the seed, so that up to `due` the run is the same without it.
    pub(super) fn add_unshuffled(&mut self, due: Tick, event: Event) {
        self.events.push(Reverse((due, 0, event)));
    }

    pub(super) fn next_due(&self) -> Option<Tick> {
        self.events.peek().map(|&Reverse((due, ..))| due)
    }

    pub(super) fn has_due(&self) -> bool {
        self.next_due().is_some_and(|due| due <= self.now())
    }

    pub(super) fn pop_due(&mut self) -> Option<Event> {
        self.has_due().then(|| self.events.pop())?.map(|Reverse((.., event))| event)
    }
}

/// A time from `least` to `most`.
pub(super) fn between(random: &mut fastrand::Rng, (least, most): (Duration, Duration)) -> Duration {
    let nanos = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
    Duration::from_nanos(random.u64(nanos(least)..=nanos(most)))
}
