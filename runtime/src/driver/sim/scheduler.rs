//! Whose turn it is. The test's thread does this work whenever it waits itself.

use super::agenda::Event;
use super::fiber::Fiber;
use super::hosts::Process;
use super::thread::Stop;
use super::{Thread, World};
use crate::driver::{OpId, Tick};
use crate::util::{affinity, lock};
use std::mem;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

/// Threads of programs that have ended are left as they are, so that a test never sees their
/// destructors run. Past this many, they are unwound before the end of the run.
const MOST_DEAD: usize = 128;

/// Dead threads are leaked once they have each had this many turns, and none has ended.
const IDLE_ROUNDS: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ThreadId(u32);

pub(super) const TEST_THREAD: ThreadId = ThreadId(0);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CoreId(pub(super) u32);

enum Body {
    /// The test's own thread, and any other during its turn.
    Running,
    New(String, Box<dyn FnOnce()>),
    Suspended(Fiber),
    Ended,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Waiting,
    /// It is listed in `ready`, or in `paused`.
    Ready,
    /// It runs only to be unwound.
    Dead,
}

struct Slot {
    /// `None` once it has ended.
    process: Option<Rc<Process>>,
    body: Body,
    state: State,
    /// When its sleep ends, and when its earliest alarm rings. A later end needs no new alarm.
    until: Tick,
    alarm: Tick,
}

/// What a core has yet to look at.
struct News {
    thread: ThreadId,
    due: Vec<OpId>,
    has_rung: bool,
}

/// The cores that other threads have written to.
#[derive(Default)]
struct Rung {
    any: AtomicBool,
    cores: Mutex<Vec<CoreId>>,
}

/// Ends a simulated core's wait.
#[derive(Clone)]
pub(crate) struct Bell(Arc<Rung>, CoreId);

impl Bell {
    pub(crate) fn ring(&self) {
        lock(&self.0.cores).push(self.1);
        self.0.any.store(true, Ordering::Release);
    }
}

pub(super) struct Scheduler {
    threads: Vec<Slot>,
    cores: Vec<News>,
    ready: Vec<ThreadId>,
    paused: Vec<ThreadId>,
    dead: Vec<ThreadId>,
    rung: Arc<Rung>,
    random: fastrand::Rng,
}

impl Scheduler {
    pub(super) fn new(random: fastrand::Rng) -> Scheduler {
        let (threads, cores, ready, paused, dead, rung) = Default::default();
        Scheduler { threads, cores, ready, paused, dead, rung, random }
    }

    fn slot(&mut self, id: ThreadId) -> &mut Slot {
        &mut self.threads[id.0 as usize]
    }

    fn add(&mut self, process: Rc<Process>, body: Body) -> ThreadId {
        let (process, until, alarm) = (Some(process), Tick::NEVER, Tick::NEVER);
        self.threads.push(Slot { process, body, state: State::Waiting, until, alarm });
        ThreadId(self.threads.len() as u32 - 1)
    }

    pub(super) fn wake(&mut self, id: ThreadId) {
        if self.slot(id).state == State::Waiting {
            self.slot(id).state = State::Ready;
            self.ready.push(id);
        }
    }

    pub(super) fn post(&mut self, core: CoreId, request: OpId) {
        let news = &mut self.cores[core.0 as usize];
        news.due.push(request);
        let thread = news.thread;
        self.wake(thread);
    }

    pub(super) fn ring(&mut self, core: CoreId) {
        let news = &mut self.cores[core.0 as usize];
        news.has_rung = true;
        let thread = news.thread;
        self.wake(thread);
    }

    /// Has every thread look again at whether its host is paused, and at its clock.
    pub(super) fn review(&mut self) {
        self.ready.append(&mut self.paused);
        (0..self.threads.len() as u32).for_each(|id| self.wake(ThreadId(id)));
    }

    pub(super) fn is_dead(&self, id: ThreadId) -> bool {
        self.threads[id.0 as usize].state == State::Dead
    }

    pub(super) fn has_ended(&self, id: ThreadId) -> bool {
        matches!(self.threads[id.0 as usize].body, Body::Ended)
    }

    pub(super) fn kill(&mut self, id: ThreadId) {
        if id != TEST_THREAD && mem::replace(&mut self.slot(id).state, State::Dead) != State::Dead {
            self.dead.push(id);
        }
    }

    pub(super) fn kill_all_of(&mut self, process: &Rc<Process>) {
        for id in (0..self.threads.len() as u32).map(ThreadId) {
            if self.slot(id).process.as_ref().is_some_and(|its| Rc::ptr_eq(its, process)) {
                self.kill(id);
            }
        }
    }

    fn pick(&mut self) -> Option<ThreadId> {
        if self.rung.any.load(Ordering::Relaxed) && self.rung.any.swap(false, Ordering::Acquire) {
            let cores = mem::take(&mut *lock(&self.rung.cores));
            cores.into_iter().for_each(|core| self.ring(core));
        }
        while !self.ready.is_empty() {
            let id = self.ready.swap_remove(self.random.usize(..self.ready.len()));
            let slot = self.slot(id);
            match slot.process.as_ref().filter(|_| slot.state == State::Ready) {
                Some(process) if process.is_paused.get() => self.paused.push(id),
                Some(_) => {
                    (slot.state, slot.until) = (State::Waiting, Tick::NEVER);
                    return Some(id);
                }
                None => {}
            }
        }
        None
    }
}

impl World {
    pub(super) fn add_first_thread(self: &Rc<Self>, process: Rc<Process>) -> Thread {
        let id = self.scheduler.borrow_mut().add(process.clone(), Body::Running);
        Thread { world: self.clone(), id, process }
    }

    /// Adds a thread that is ready to run.
    pub(super) fn add_thread(
        self: &Rc<Self>,
        process: Rc<Process>,
        name: String,
        main: impl FnOnce(&Thread) + 'static,
    ) -> ThreadId {
        let scheduler = &mut *self.scheduler.borrow_mut();
        let id = scheduler.add(process.clone(), Body::Running);
        let thread = Thread { world: self.clone(), id, process };
        scheduler.slot(id).body = Body::New(name, Box::new(move || thread.enter(main)));
        scheduler.wake(id);
        id
    }

    pub(super) fn add_core(&self, thread: ThreadId) -> (CoreId, Bell) {
        let scheduler = &mut *self.scheduler.borrow_mut();
        let core = CoreId(scheduler.cores.len() as u32);
        scheduler.cores.push(News { thread, due: Vec::new(), has_rung: false });
        (core, Bell(scheduler.rung.clone(), core))
    }

    /// Moves a core's requests that are due to the empty `due`, and says whether its doorbell has rung.
    pub(super) fn take_news(&self, core: CoreId, due: &mut Vec<OpId>) -> bool {
        let news = &mut self.scheduler.borrow_mut().cores[core.0 as usize];
        mem::swap(&mut news.due, due);
        mem::take(&mut news.has_rung)
    }

    /// Has a thread woken at `until`, in place of any time that was asked for before.
    pub(super) fn wake_at(&self, id: ThreadId, until: Tick) {
        let scheduler = &mut *self.scheduler.borrow_mut();
        if until <= self.now.get() {
            return scheduler.wake(id);
        }
        let slot = scheduler.slot(id);
        slot.until = until;
        if until < slot.alarm {
            slot.alarm = until;
            self.network.borrow_mut().agenda.add_at(until, Event::Alarm(id));
        }
    }

    pub(super) fn ring_alarm(&self, id: ThreadId) {
        let mut scheduler = self.scheduler.borrow_mut();
        let slot = scheduler.slot(id);
        if slot.alarm <= self.now.get() && slot.state != State::Dead {
            slot.alarm = Tick::NEVER;
            let until = slot.until;
            drop(scheduler);
            self.wake_at(id, until);
        }
    }

    /// Runs events and the other threads, until it is the turn of the test's thread.
    pub(super) fn run_others(self: &Rc<Self>) -> Result<(), Stop> {
        loop {
            self.run_due_events();
            let next = self.scheduler.borrow_mut().pick();
            match next {
                Some(TEST_THREAD) => return Ok(()),
                Some(other) => _ = self.give_turn(other),
                None if self.scheduler.borrow().dead.len() > MOST_DEAD => self.reclaim(),
                None => {
                    self.warn_if_long();
                    let network = &mut *self.network.borrow_mut();
                    network.close_dropped_stand_ins();
                    let due = network.agenda.next_due().ok_or(Stop::Deadlock)?;
                    self.now.set(due.max(self.now.get()));
                    self.jumps.update(|jumps| jumps + 1);
                }
            }
        }
    }

    /// Returns whether the thread has ended.
    fn give_turn(&self, id: ThreadId) -> bool {
        let body = mem::replace(&mut self.scheduler.borrow_mut().slot(id).body, Body::Running);
        let fiber = match body {
            Body::New(name, main) => match Fiber::new(name, main) {
                Ok(fiber) => fiber,
                Err(error) => {
                    self.scheduler.borrow_mut().slot(id).body = Body::Ended;
                    // `reclaim` must not unwind: the other dead threads may borrow from its caller.
                    assert!(self.scheduler.borrow().is_dead(id), "{}", affinity::no_thread(error));
                    return true;
                }
            },
            Body::Suspended(fiber) => fiber,
            Body::Running | Body::Ended => {
                self.scheduler.borrow_mut().slot(id).body = body;
                return true;
            }
        };
        if let Some(fiber) = fiber.resume() {
            self.scheduler.borrow_mut().slot(id).body = Body::Suspended(fiber);
            return false;
        }
        let mut scheduler = self.scheduler.borrow_mut();
        let slot = scheduler.slot(id);
        (slot.body, slot.state) = (Body::Ended, State::Dead);
        let process = slot.process.take();
        drop(scheduler);
        drop(process);
        true
    }

    /// Unwinds the dead threads. They may wait for each other as they do, so they take turns.
    pub(super) fn reclaim(&self) {
        let mut idle_rounds = 0;
        loop {
            let mut dead = mem::take(&mut self.scheduler.borrow_mut().dead);
            if dead.is_empty() || idle_rounds == IDLE_ROUNDS || cfg!(panic = "abort") {
                return;
            }
            // The newest first: they tend to be what the others wait for.
            dead.sort_by(|a, b| b.cmp(a));
            let before = dead.len();
            dead.retain(|&id| !self.give_turn(id));
            idle_rounds = if dead.len() < before { 0 } else { idle_rounds + 1 };
            self.scheduler.borrow_mut().dead.append(&mut dead);
        }
    }
}
