//! The simulator: a kernel made of a seed, a virtual clock and a network in memory.
//!
//! A request is tried a seeded moment after it starts, and again whenever its socket changes. It
//! behaves as io_uring does at its worst, so that the layers above meet every odd outcome often.

mod agenda;
mod requests;
mod socket;
mod tcp;

pub(crate) use agenda::Conditions;
pub(super) use socket::Socket;

use super::clock::VirtualTime;
use super::table::Table;
use super::{Backend, Clock, Config, Dispatcher, OpId, Request, SharedFd, Tick};
use crate::memory::Arena;
use agenda::{Agenda, Event};
use socket2::{Domain, Type};
use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;
use tcp::Network;

/// One cancel in this many misses a target that goes on waiting.
const MISS_ODDS: u32 = 8;

/// What the simulator knows of a request in flight.
#[derive(Clone, Copy, Default)]
struct Flight {
    /// A cancel has found it.
    stopping: bool,
    /// A connect cannot have its answer before this.
    earliest: Tick,
    /// Bytes that it has received so far.
    received: usize,
}

struct Simulator {
    /// Shared with the sockets, whose set-up calls do not pass through the driver.
    network: Rc<RefCell<Network>>,
    time: Rc<VirtualTime>,
    arena: Rc<Arena>,
    config: Config,
    flights: BTreeMap<OpId, Flight>,
    /// Whether this seed's kernel has multishot receives.
    multishot: bool,
    /// What is left of the submission queue and of the buffer ring in this turn.
    entries_left: u32,
    buffers_left: usize,
    overflows: u64,
}

impl Dispatcher {
    pub(crate) fn simulated(config: &Config, seed: u64) -> Dispatcher {
        let mut random = fastrand::Rng::with_seed(seed);
        let time = Rc::new(VirtualTime::new(random.u64(..)));
        let arena = Arena::new(config.buffer_size, config.buffers);
        let simulator = Simulator {
            multishot: random.u32(..4) > 0,
            network: Rc::new(RefCell::new(Network::new(Agenda::new(time.clone(), random)))),
            time: time.clone(),
            arena: arena.clone(),
            config: config.clone(),
            flights: BTreeMap::new(),
            entries_left: config.queues.unwrap_or_default().submissions,
            buffers_left: 0,
            overflows: 0,
        };
        Dispatcher::with_backend(Box::new(simulator), arena, Clock::new(Some(time)), None)
    }

    /// Changes the network from now on, if it is simulated.
    pub(crate) fn set_conditions(&mut self, conditions: Conditions) {
        if let Some(simulator) = (&*self.backend as &dyn Any).downcast_ref::<Simulator>() {
            simulator.network.borrow_mut().agenda.conditions = conditions;
        }
    }
}

impl Simulator {
    fn take_entry(&mut self) -> bool {
        let has_room = self.entries_left > 0;
        self.entries_left -= u32::from(has_room);
        self.overflows += u64::from(!has_room);
        has_room
    }

    fn run_due_events(&mut self, table: &mut Table) {
        let network = self.network.clone();
        let network = &mut *network.borrow_mut();
        while let Some(event) = network.agenda.pop_due() {
            match event {
                Event::Attempt(id) => self.attempt(id, network, table),
                Event::Arrival(socket) => network.arrive(socket),
            }
        }
    }
}

impl Backend for Simulator {
    fn start(&mut self, id: OpId, table: &mut Table) -> bool {
        if !self.take_entry() {
            return false;
        }
        let agenda = &mut self.network.borrow_mut().agenda;
        let handshake = match table.request(id) {
            Request::Connect { .. } => agenda.latency().saturating_add(agenda.latency()),
            _ => Duration::ZERO,
        };
        agenda.attempt_after(handshake, id);
        self.flights
            .insert(id, Flight { earliest: self.time.now().after(handshake), ..Flight::default() });
        true
    }

    fn cancel(&mut self, id: OpId, _: &mut Table) -> bool {
        if !self.take_entry() {
            return false;
        }
        let agenda = &mut self.network.borrow_mut().agenda;
        if let Some(flight) = self.flights.get_mut(&id).filter(|_| !agenda.one_in(MISS_ODDS)) {
            flight.stopping = true;
            agenda.attempt_after(Duration::ZERO, id);
        }
        true
    }

    fn wait(&mut self, table: &mut Table, timeout: Option<Duration>) -> io::Result<()> {
        (self.entries_left, self.buffers_left) =
            (self.config.queues.unwrap_or_default().submissions, self.config.buffers);
        let limit = timeout.map(|timeout| self.time.now().after(timeout));
        self.time.work();
        loop {
            self.run_due_events(table);
            if !table.events.is_empty() || limit.is_some_and(|limit| limit <= self.time.now()) {
                return Ok(());
            }
            let next = [limit, self.network.borrow().agenda.next_due()].into_iter().flatten().min();
            self.time.jump_to(next.ok_or(io::ErrorKind::Deadlock)?);
        }
    }

    fn socket(&mut self, domain: Domain, kind: Type) -> io::Result<SharedFd> {
        Socket::open(&self.network, domain, kind).map(SharedFd::simulated)
    }

    fn overflows(&self) -> u64 {
        self.overflows
    }
}
