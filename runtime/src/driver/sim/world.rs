//! All that one run consists of.

use super::agenda::{Agenda, Event, Waiter};
use super::faults::Fault;
use super::hosts::Host;
use super::network::Network;
use super::scheduler::Scheduler;
use super::timeline::{Step, Timeline};
use super::{HostId, Session, Thread};
use crate::driver::Tick;
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Instant;

/// No user code runs while one of its cells is borrowed, and no thread suspends.
pub(crate) struct World {
    /// Tells the runs of one process apart.
    pub(crate) serial: u64,
    pub(super) seed: u64,
    pub(super) epoch: Instant,
    /// The true time. Each host has a clock of its own that follows it.
    pub(super) now: Rc<Cell<Tick>>,
    /// How often it has moved on because every thread waited.
    pub(super) jumps: Cell<u64>,
    pub(super) network: RefCell<Network>,
    pub(super) scheduler: RefCell<Scheduler>,
    pub(super) hosts: RefCell<Vec<Host>>,
    /// The faults that the seed has chosen, and where its choices come from. That is apart from all
    /// other randomness, so that leaving one fault out changes no other.
    pub(super) faults: RefCell<(Vec<Fault>, fastrand::Rng)>,
    /// The panic of a host, on its way to the test's thread.
    pub(super) failure: RefCell<Option<Box<dyn Any + Send>>>,
    pub(super) is_deadlocked: Cell<bool>,
    /// It has said that the run may hang.
    pub(super) has_warned: Cell<bool>,
    pub(super) session: Rc<Session>,
    pub(super) timeline: Rc<Timeline>,
}

impl World {
    /// Makes a world, and returns the caller as its first thread.
    pub(super) fn create(seed: u64) -> Thread {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let (mut random, now) = (fastrand::Rng::with_seed(seed), Rc::<Cell<Tick>>::default());
        let session = Session::current().unwrap_or_default();
        let timeline = session.new_timeline(now.clone());
        let world = Rc::new(World {
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            epoch: Instant::now(),
            jumps: Cell::new(0),
            faults: RefCell::new((Vec::new(), random.fork())),
            scheduler: RefCell::new(Scheduler::new(random.fork())),
            network: RefCell::new(Network::new(Agenda::new(now.clone(), random), timeline.clone())),
            hosts: RefCell::default(),
            failure: RefCell::default(),
            is_deadlocked: Cell::new(false),
            has_warned: Cell::new(false),
            seed,
            now,
            session,
            timeline,
        });
        world.add_first_thread(world.add_test_host())
    }

    /// Adds a line to the timeline that is always shown.
    pub(crate) fn note(&self, host: HostId, text: &str) {
        self.timeline.record(host, Step::Note(text.into()));
    }

    /// Only the test's thread calls this.
    pub(super) fn run_due_events(self: &Rc<Self>) {
        loop {
            let Some(event) = self.network.borrow_mut().agenda.pop_due() else { return };
            match event {
                Event::Attempt(Waiter(core, id)) => self.scheduler.borrow_mut().post(core, id),
                Event::Arrival(socket) => self.network.borrow_mut().arrive(socket),
                Event::Datagram(number) => self.network.borrow_mut().datagram_arrives(number),
                Event::GiveUp(socket) => self.network.borrow_mut().give_up(socket),
                Event::Alarm(thread) => self.ring_alarm(thread),
                Event::Restart(host, ends) => self.restart_if_due(host, ends),
                Event::Begin(fault) => self.begin_fault(fault),
                Event::End(fault) => self.end_fault(fault),
            }
        }
    }

    /// Ends every program and frees it. Returns an error of a host that nobody has waited for.
    pub(super) fn end(self: &Rc<Self>) -> Option<String> {
        self.timeline.close();
        if thread::panicking() {
            self.keep_waits();
        }
        let hosts = self.hosts.borrow().len();
        let processes: Vec<_> = (0..hosts).map(|host| self.retire(HostId::at(host))).collect();
        self.reclaim();
        drop(processes);
        self.hosts.borrow_mut().iter_mut().find_map(Host::take_unclaimed)
    }
}
