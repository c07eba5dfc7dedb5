//! A thread of a simulated program, as it sees itself.

use super::hosts::Process;
use super::scheduler::TEST_THREAD;
use super::{HostId, ThreadId, World, fiber};
use crate::driver::Tick;
use crate::error::{Panic, silence_reports};
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::time::Duration;
use std::{mem, process, thread};

// The test's own thread does not set it, since it may hold several runtimes.
thread_local!(static CURRENT: RefCell<Option<Thread>> = const { RefCell::new(None) });

/// The name and the code of a thread that borrows from its parent.
pub(crate) type Scoped<'a> = (String, Box<dyn FnOnce() + Send + 'a>);

/// Why a wait cannot go on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    /// The thread's program has ended.
    Killed,
    Deadlock,
}

/// What a dead thread unwinds with.
struct Killed;

/// Only the thread itself uses this.
#[derive(Clone)]
pub(crate) struct Thread {
    pub(crate) world: Rc<World>,
    pub(crate) id: ThreadId,
    pub(super) process: Rc<Process>,
}

impl Thread {
    /// The calling thread, if the simulator has started it.
    pub(crate) fn current() -> Option<Thread> {
        CURRENT.try_with(|current| current.borrow().clone()).ok()?
    }

    /// Runs a new thread's code, unless its program has ended meanwhile.
    pub(super) fn enter(self, main: impl FnOnce(&Thread)) {
        CURRENT.set(Some(self.clone()));
        let _session = self.world.session.enter();
        let run = AssertUnwindSafe(|| self.wake_up().map(|()| main(&self)));
        if let Err(payload) = panic::catch_unwind(run) {
            if self.is_dead() {
                return Panic::contain(|| drop(payload));
            }
            self.world.note(self.host(), "panics");
            self.world.failure.borrow_mut().get_or_insert(payload);
            self.world.scheduler.borrow_mut().wake(TEST_THREAD);
        }
    }

    pub(crate) fn host(&self) -> HostId {
        self.process.host
    }

    pub(super) fn is_the_tests(&self) -> bool {
        self.id == TEST_THREAD
    }

    /// Whether its program has ended. It then runs only to be unwound, and has no effect on the world.
    pub(crate) fn is_dead(&self) -> bool {
        self.world.scheduler.borrow().is_dead(self.id)
    }

    /// 64 bits that the seed decides.
    pub(crate) fn random(&self) -> u64 {
        self.world.network.borrow_mut().agenda.random.u64(..)
    }

    /// What a `static` would be in a real program: there is one `T` for each start of a host.
    pub(crate) fn global<T: Default + 'static>(&self) -> Rc<T> {
        self.process.global()
    }

    /// Lets others run until this is woken, or until the true time `until`. It may return early.
    pub(super) fn park(&self, until: Tick) -> Result<(), Stop> {
        self.world.wake_at(self.id, until);
        if self.is_the_tests() {
            return self.world.run_others();
        }
        if fiber::suspend() { self.wake_up() } else { Err(Stop::Deadlock) }
    }

    /// Begins a turn. Nobody is to hear of the cleanup that a dead thread skips.
    fn wake_up(&self) -> Result<(), Stop> {
        if self.is_dead() {
            silence_reports();
            return Err(Stop::Killed);
        }
        Ok(())
    }

    /// Waits for a [`wake`](Self::wake), or returns for no reason. False once its program has ended.
    pub(crate) fn idle(&self) -> bool {
        !self.is_dead() && self.park(Tick::NEVER).is_ok()
    }

    pub(crate) fn wake(&self, other: ThreadId) {
        self.world.scheduler.borrow_mut().wake(other);
    }

    /// Unwinds a dead thread, unless it does so already.
    pub(super) fn unwind() {
        if !thread::panicking() {
            panic::resume_unwind(Box::new(Killed));
        }
    }

    /// Stops here for good if the caller has just ended its own program.
    pub(crate) fn stop_if_dead(&self) {
        if self.is_dead() {
            let _ = self.park(Tick::NEVER);
            Thread::unwind();
        }
    }

    /// On the test's thread, goes on with the panic of a host.
    pub(super) fn resume_failure(&self) {
        if self.is_the_tests()
            && !thread::panicking()
            && let Some(payload) = self.world.failure.take()
        {
            panic::resume_unwind(payload);
        }
    }

    /// Keeps this thread busy for `duration`, while the others go on.
    pub(crate) fn spend(&self, duration: Duration) {
        let until = self.world.now.get().after(duration).min(Tick::LAST);
        while self.park(until).is_ok() && self.world.now.get() < until {}
        if self.is_dead() {
            Thread::unwind();
        }
    }

    /// Starts a thread of the same program. If it panics, the test fails.
    pub(crate) fn spawn(&self, name: &str, main: impl FnOnce(&Thread) + 'static) -> ThreadId {
        let id = self.world.add_thread(self.process.clone(), name.to_owned(), main);
        if self.is_dead() {
            self.world.scheduler.borrow_mut().kill(id);
        }
        id
    }

    /// Runs each of `others` on a thread of its own and `meanwhile` on this one, and waits for all.
    /// Then a panic of any of them resumes.
    pub(crate) fn run_scoped(&self, others: Vec<Scoped<'_>>, meanwhile: impl FnOnce()) {
        let panicked = Rc::new(Cell::new(None::<Box<dyn Any + Send>>));
        let spawn = |(name, main): Scoped<'_>| {
            // SAFETY: only the lifetime changes. `join` returns after the thread has ended, and
            // nothing before it unwinds.
            let main: Box<dyn FnOnce() + Send> = unsafe { mem::transmute(main) };
            let (parent, panicked) = (self.id, panicked.clone());
            self.spawn(&name, move |thread| {
                let panic = panic::catch_unwind(AssertUnwindSafe(main)).err();
                panicked.set(panicked.take().or(panic));
                thread.wake(parent);
            })
        };
        let others: Vec<_> = others.into_iter().map(spawn).collect();
        let own = panic::catch_unwind(AssertUnwindSafe(meanwhile)).err();
        let joined = panic::catch_unwind(AssertUnwindSafe(|| self.join(&others)));
        if !self.have_ended(&others) {
            others.iter().for_each(|&id| self.world.scheduler.borrow_mut().kill(id));
            if self.is_the_tests() {
                self.world.reclaim();
            }
            if !self.have_ended(&others) {
                eprintln!("ringfence: a simulated core cannot be stopped, and borrows its caller");
                process::abort();
            }
        }
        if let Some(payload) = own.or(joined.err()).or(panicked.take()) {
            panic::resume_unwind(payload);
        }
        if self.is_dead() {
            Thread::unwind();
        }
    }

    fn have_ended(&self, threads: &[ThreadId]) -> bool {
        threads.iter().all(|&id| self.world.scheduler.borrow().has_ended(id))
    }

    fn join(&self, threads: &[ThreadId]) {
        while !self.have_ended(threads) {
            if self.park(Tick::NEVER) == Err(Stop::Deadlock) {
                self.world.deadlock();
            }
            self.resume_failure();
        }
    }
}
