//! One core's driver in a simulated world.
//!
//! A request is tried a seeded moment after it starts, and again whenever its socket changes. It
//! behaves as io_uring does at its worst, so that the layers above meet every odd outcome often.

use super::agenda::Waiter;
use super::thread::Stop;
use super::timeline::Step;
use super::{CoreId, Socket, Thread, VirtualTime, World};
use crate::driver::file::FileCall;
use crate::driver::table::Table;
use crate::driver::{Backend, Clock, Config, Dispatcher, Doorbell, OpId, Request, SharedFd, Tick};
use crate::memory::Arena;
use socket2::{Domain, Type};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;
use std::{io, mem, thread};

/// One cancel in this many misses a target that goes on waiting.
const MISS_ODDS: u32 = 8;

/// What the simulator knows of a request in flight.
#[derive(Clone, Copy, Default)]
pub(super) struct Flight {
    /// A cancel has found it.
    pub(super) stopping: bool,
    /// It cannot have its answer before this.
    pub(super) earliest: Tick,
    /// The last change to the disk before it began.
    pub(super) last_change: u64,
    /// Bytes that it has received so far.
    pub(super) received: usize,
}

pub(super) struct Simulator {
    pub(super) thread: Thread,
    pub(super) core: CoreId,
    time: Rc<VirtualTime>,
    pub(super) arena: Rc<Arena>,
    config: Config,
    pub(super) flights: BTreeMap<OpId, Flight>,
    /// Kept for its memory.
    due: Vec<OpId>,
    /// Whether this seed's kernel has multishot receives.
    pub(super) multishot: bool,
    /// What is left of the submission queue and of the buffer ring in this turn.
    entries_left: u32,
    pub(super) buffers_left: usize,
    overflows: u64,
}

impl Dispatcher {
    /// The driver of the calling thread if that is simulated, or else of a new world from `seed`.
    pub(crate) fn simulated(config: &Config, seed: u64) -> Dispatcher {
        let thread = Thread::current().unwrap_or_else(|| World::create(seed));
        let (core, bell) = thread.world.add_core(thread.id);
        let time = Rc::new(VirtualTime::new(thread.clone()));
        let arena = Arena::new(config.buffer_size, config.buffers);
        let clock = Clock::simulated(thread.world.epoch, time.clone());
        let simulator = Simulator {
            multishot: !thread.random().is_multiple_of(4),
            thread,
            core,
            time,
            arena: arena.clone(),
            config: config.clone(),
            flights: BTreeMap::new(),
            due: Vec::new(),
            entries_left: config.queues.unwrap_or_default().submissions,
            buffers_left: 0,
            overflows: 0,
        };
        let doorbell = Doorbell::Simulated(bell);
        Dispatcher::with_backend(Box::new(simulator), arena, clock, doorbell)
    }
}

impl Simulator {
    fn take_entry(&mut self) -> bool {
        let has_room = self.entries_left > 0;
        self.entries_left -= u32::from(has_room);
        self.overflows += u64::from(!has_room);
        has_room
    }

    /// Tries the requests whose time has come. Returns whether the doorbell has rung.
    fn attempt_due(&mut self, table: &mut Table) -> bool {
        let (world, mut due) = (self.thread.world.clone(), mem::take(&mut self.due));
        let has_rung = world.take_news(self.core, &mut due);
        let network = &mut *world.network.borrow_mut();
        due.drain(..).for_each(|id| self.attempt(id, network, table));
        self.due = due;
        has_rung
    }

    /// A thread of a program that has ended runs only to free its memory.
    fn wind_up(&mut self, table: &mut Table) -> io::Result<()> {
        for id in mem::take(&mut self.flights).into_keys() {
            table.end(id, -libc::ECANCELED);
        }
        Thread::unwind();
        // It unwinds already, and waits for what another thread of its program must first drop.
        if table.events.is_empty() && self.thread.park(Tick::NEVER) == Err(Stop::Deadlock) {
            return Err(io::ErrorKind::Deadlock.into());
        }
        Ok(())
    }
}

impl Backend for Simulator {
    fn start(&mut self, id: OpId, table: &mut Table) -> bool {
        if !self.take_entry() {
            return false;
        }
        let network = &mut *self.thread.world.network.borrow_mut();
        let (delay, last_change) = self.begin(table.request(id), network);
        network.agenda.attempt_after(delay, Waiter(self.core, id));
        let earliest = network.agenda.now().after(delay);
        self.flights.insert(id, Flight { earliest, last_change, ..Flight::default() });
        true
    }

    fn cancel(&mut self, id: OpId, table: &mut Table) -> bool {
        if !self.take_entry() {
            return false;
        }
        let agenda = &mut self.thread.world.network.borrow_mut().agenda;
        // A disk cannot be interrupted.
        let misses = matches!(table.request(id), Request::File(_)) || agenda.one_in(MISS_ODDS);
        if let Some(flight) = self.flights.get_mut(&id).filter(|_| !misses) {
            flight.stopping = true;
            agenda.attempt_after(Duration::ZERO, Waiter(self.core, id));
        }
        true
    }

    fn wait(&mut self, table: &mut Table, timeout: Option<Duration>) -> io::Result<()> {
        (self.entries_left, self.buffers_left) =
            (self.config.queues.unwrap_or_default().submissions, self.config.buffers);
        let limit = timeout.map_or(Tick::NEVER, |timeout| self.time.now().after(timeout));
        if self.thread.is_dead() {
            return self.wind_up(table);
        }
        self.time.work();
        // Others get a turn even if this core has more to do.
        let mut is_over = self.attempt_due(table) || !table.events.is_empty();
        loop {
            let until = if is_over { Tick::default() } else { self.thread.when_clock_shows(limit) };
            match self.thread.park(until) {
                Ok(()) => {}
                Err(Stop::Killed) => return self.wind_up(table),
                Err(Stop::Deadlock) => return Err(io::ErrorKind::Deadlock.into()),
            }
            self.thread.resume_failure();
            is_over |= self.attempt_due(table);
            is_over |= !table.events.is_empty() || limit <= self.time.now();
            let network = self.thread.world.network.borrow();
            if is_over && !network.agenda.has_due() {
                network.timeline.record(self.thread.host(), Step::Turn(self.core));
                return Ok(());
            }
        }
    }

    fn socket(&mut self, domain: Domain, kind: Type) -> io::Result<SharedFd> {
        self.thread.socket(domain, kind)
    }

    fn runs_file_call(&self, _: &FileCall) -> bool {
        true
    }

    fn overflows(&self) -> u64 {
        self.overflows
    }
}

impl Thread {
    pub(in crate::driver) fn socket(&self, domain: Domain, kind: Type) -> io::Result<SharedFd> {
        Socket::open(self, domain, kind).map(SharedFd::simulated)
    }
}

/// A run ends with the runtime that began it.
impl Drop for Simulator {
    fn drop(&mut self) {
        if self.thread.is_the_tests() {
            let unclaimed = self.thread.world.end();
            self.thread.resume_failure();
            if let Some(error) = unclaimed.filter(|_| !thread::panicking()) {
                panic!("{error}");
            }
        }
    }
}
