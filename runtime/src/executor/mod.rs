//! The loop of one core: poll what is ready, give the driver a turn, repeat.

mod builder;
mod cores;
mod mail_watch;
mod selection;
#[cfg(feature = "sim")]
mod simulated;
#[cfg(feature = "tokio")]
mod tokio;

pub use builder::Builder;
pub use cores::Cores;
pub(crate) use selection::Agreement;

use crate::context::Core;
use crate::context::pace::TURN;
use crate::context::shares::Dividing;
use crate::driver::Completion;
use crate::driver::choice::DriverChoice;
use crate::error::{Panic, ReportKind};
use crate::observe::CoreObserver;
use crate::tree::{Tree, Waiting};
use crate::util::OnDrop;
use mail_watch::MailWatch;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{fmt, io};

/// One core's executor and driver, on the thread that made it. [`Cores`](crate::Cores) runs one on
/// each CPU.
///
/// Dropping it cancels every operation and job that is still under way, and waits for those.
///
/// ```
/// let runtime = ringfence::Runtime::new()?;
/// println!("{}", runtime.driver());
/// assert_eq!(runtime.block_on(async { 1 + 1 }), 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Runtime {
    core: Rc<Core>,
    spin: Duration,
    mail_watch: MailWatch,
    core_observer: Option<Rc<CoreObserver>>,
    #[cfg(feature = "tokio")]
    host: Option<Box<tokio::Host>>,
}

impl Runtime {
    /// A runtime with the default settings.
    ///
    /// # Errors
    /// As for [`Builder::build`].
    pub fn new() -> io::Result<Runtime> {
        Runtime::builder().build()
    }

    /// The default settings, to change.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Which driver it uses, and why.
    #[must_use]
    pub fn driver(&self) -> DriverChoice {
        self.core.driver().choice().clone()
    }

    /// Runs `future` to its end, and then waits for the operations that it left cancelled.
    ///
    /// # Panics
    /// If the thread is already running a ringfence runtime, or if `future` panics. Also in the
    /// child of a `fork` that came after the runtime was built, and inside a tokio runtime if it hosts one.
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let usable = self.core.driver().check_process();
        usable.unwrap_or_else(|error| self.give_up(&error));
        #[cfg(feature = "tokio")]
        let _context = self.host.as_ref().map(|host| host.enter());
        let output = self.core.enter(|| {
            self.core.catch_up();
            self.core.pace.restart(self.core.tree.record.now.get(), true);
            let output = Panic::catch(|| self.run(future));
            self.settle(|tree| tree.settle(tree.root));
            // A task of tokio's may hold a scope, and outlives this call.
            if self.core.guest.tasks().0 == 0 {
                self.report_forgotten();
            }
            output
        });
        output.unwrap_or_else(|panic| panic.resume())
    }

    fn report_forgotten(&self) {
        for name in self.core.tree.count_forgotten() {
            self.core.report(ReportKind::ForgottenScope, self.core.root(), Some(name), None);
        }
    }

    /// Waits until what was stopped has ended, but for the jobs that may be abandoned (G2).
    fn settle(&self, is_settled: impl Fn(&Tree) -> bool) {
        let core = &*self.core;
        core.with_tree(Tree::start_job_graces);
        while !core.with_tree(&is_settled) {
            core.root().take_woken();
            // A scope that has outlived the root's future must not keep the core from sleeping.
            drop(Dividing::root(core, false));
            self.turn();
        }
        for name in core.with_tree(Tree::abandon_jobs) {
            core.report(ReportKind::Abandoned, core.root(), Some(name), None);
        }
    }

    fn run<F: Future>(&self, future: F) -> F::Output {
        let core = &*self.core;
        let mut future = pin!(future);
        let waker = core.waker(core.root());
        loop {
            let dividing =
                core.shares.are_used().then(|| Dividing::root(core, self.is_root_woken()));
            core.root().take_woken();
            let poll = || core.poll_task(core.root(), || waker.lend(|cx| future.as_mut().poll(cx)));
            if let Poll::Ready(output) = self.poll_root(poll) {
                return output;
            }
            drop(dividing);
            if core.pace.is_turn_due(&core.clock)
                || !core.with_tree(|tree| self.is_woken() && tree.stops.borrow().is_empty())
            {
                self.turn();
                while !self.is_woken() {
                    self.turn();
                }
            }
        }
    }

    #[inline]
    fn poll_root<T>(&self, mut poll: impl FnMut() -> T) -> T {
        #[cfg(feature = "tokio")]
        if let Some(host) = &self.host {
            return host.poll(&self.core, poll);
        }
        poll()
    }

    #[inline]
    fn is_root_woken(&self) -> bool {
        self.core.root().waiting() == Waiting::Woken
    }

    /// Whether the root needs a poll.
    #[inline]
    fn is_woken(&self) -> bool {
        self.is_root_woken() || self.core.shares.has_waiting()
    }

    #[inline]
    fn has_work(&self) -> bool {
        self.is_woken() || self.core.tree.has_set_aside()
    }

    /// Gives the driver a turn, and then decides whether tasks that have yielded come next.
    fn turn(&self) {
        let (core, pace) = (&*self.core, &self.core.pace);
        let enters_kernel = !self.is_root_woken() || core.driver().has_unstarted();
        if enters_kernel {
            let now = core.clock.now();
            pace.read(now);
            core.tree.apply_restarts_at(now);
        }
        self.attend_to_driver();
        let now = core.tree.record.now.get();
        let before = pace.restart(now, enters_kernel);
        if core.tree.has_set_aside() {
            if !pace.are_polls_slow() {
                core.with_tree(|tree| tree.bring_back(Duration::MAX));
            } else if pace.is_yielders_turn(self.is_root_woken(), now.since(before)) {
                core.with_tree(|tree| tree.bring_back(TURN));
            }
        }
    }

    /// Submits and reaps, and sleeps until something happens unless there is work.
    #[inline]
    fn attend_to_driver(&self) {
        let core = &*self.core;
        core.tree.apply_restarts();
        if let Some(core_observer) = &self.core_observer {
            core_observer.attend(core);
        }
        core.shrink_after_burst();
        if !self.spin.is_zero() && !self.has_work() {
            self.spin();
        }
        #[cfg(feature = "tokio")]
        if let Some(host) = &self.host {
            host.turn(core, self.has_work());
            return self.drive_or_panic(Some(Duration::ZERO));
        }
        if !self.has_work() {
            self.mail_watch.before_sleep(core);
        }
        let timeout = match (self.has_work(), core.with_tree(Tree::next_wake)) {
            (false, alarm) if core.inbox_receiver().try_sleep() => {
                alarm.map(|at| at.since(core.clock.now()))
            }
            _ => Some(Duration::ZERO),
        };
        self.drive_or_panic(timeout);
    }

    #[cold]
    fn spin(&self) {
        let began = Instant::now();
        let _count = OnDrop(|| self.core.pace.spun.update(|spun| spun + began.elapsed()));
        while !self.is_woken() && began.elapsed() < self.spin {
            #[cfg(feature = "tokio")]
            self.host.iter().for_each(|host| host.tick(&self.core));
            self.drive_or_panic(Some(Duration::ZERO));
        }
    }

    #[inline]
    fn drive_or_panic(&self, timeout: Option<Duration>) {
        if let Err(error) = self.drive(timeout) {
            self.give_up(&error);
        }
        // After the completions, so that one which raced with its deadline is seen first.
        self.core.catch_up();
    }

    #[cold]
    fn give_up(&self, error: &io::Error) -> ! {
        #[cfg(feature = "sim")]
        if let (io::ErrorKind::Deadlock, Some(thread)) = (error.kind(), self.core.clock.thread()) {
            thread.world.deadlock();
        }
        panic!("the ringfence driver cannot go on: {error}")
    }

    /// Passes the tree's cancels to the driver, and the driver's completions to the tree.
    fn drive(&self, timeout: Option<Duration>) -> io::Result<()> {
        let core = &*self.core;
        core.tree.stops.borrow_mut().drain(..).for_each(|op| core.driver().cancel(op));
        core.driver().turn(timeout)?;
        loop {
            let Some(completion) = core.driver().next_completion() else { return Ok(()) };
            match completion {
                Completion::Received { tag, sink, bytes } => {
                    sink.received(bytes);
                    core.tree.wake(core.tree.at(tag));
                }
                Completion::Ended { tag, sink, request, result } => {
                    // Even if a destructor or a waker panics, the operation has ended.
                    let ended = Panic::catch(|| sink.ended(request, result));
                    core.tree.end(core.tree.at(tag), result);
                    ended.unwrap_or_else(|panic| panic.resume());
                }
            }
            core.flush();
        }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        #[cfg(feature = "tokio")]
        Panic::contain(|| self.stop_hosting());
        let core = &*self.core;
        let _close = OnDrop(|| core.close());
        let _leave = OnDrop(|| {
            self.core_observer.iter().for_each(|core_observer| core_observer.close(core))
        });
        if core.driver().check_process().is_err() {
            // What is under way is the parent's.
            return;
        }
        core.with_tree(|tree| tree.nodes().for_each(|node| tree.stop(node)));
        while core.driver().in_flight() > 0 && self.drive(None).is_ok() {}
        self.settle(|tree| !tree.has_stopping_job());
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").finish_non_exhaustive()
    }
}
