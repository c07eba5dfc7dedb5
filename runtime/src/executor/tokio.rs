//! Hosting a tokio runtime, the *guest*, on a core.
//!
//! Stable tokio shows neither its next deadline nor whether it has work, so a core that hosts it
//! sleeps inside it. The core's loop stays outermost, and enters tokio's `block_on` in three ways:
//!
//! - **To poll the root.** That gives ringfence's tasks tokio's budget, which makes a loop of
//!   always-ready tokio calls yield.
//! - **To tick,** while the core is busy. The guest runs a batch of tasks and looks at its descriptors.
//! - **To sleep.** The guest watches the driver's descriptor and a timer for the next deadline, and
//!   runs until one of them fires or one of its tasks gives the core something to do.
//!
//! The driver has a turn after each tick and each sleep. So if it is quiet before a sleep, any
//! readiness that the guest has noted for its descriptor is stale, and news will be a new edge.

use super::Runtime;
use crate::context::{Core, PollTracker};
use crate::driver::Tick;
use crate::error::{Panic, ReportKind};
use crate::time::{now, sleep};
use crate::tree::{Deferred, Tree};
use crate::util::{OnDrop, affinity};
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use std::cell::Cell;
use std::future::poll_fn;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use std::{io, mem, thread};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{EnterGuard, Handle};

/// How long a busy core goes on between two ticks. Each costs a system call.
const TICK: Duration = Duration::from_micros(50);

/// How long the guest's tasks get to end when the runtime is dropped, and then its blocking jobs.
const GRACE: Duration = Duration::from_secs(1);

/// How often a stop looks whether they have. Stable tokio does not say when a task ends.
const LOOK_AGAIN: Duration = Duration::from_millis(1);

pub(super) struct Host {
    driver_events: AsyncFd<OwnedFd>,
    timer_events: AsyncFd<OwnedFd>,
    timer: TimerFd,
    timer_set_for: Cell<Tick>,
    next_tick: Cell<Tick>,
    threads: Arc<Threads>,
    guest: tokio::runtime::Runtime,
}

/// The guest's threads for blocking jobs, counted since its start.
#[derive(Default)]
struct Threads {
    /// This includes one that has yet to start, and one that the system refused.
    asked_for: AtomicUsize,
    started: AtomicUsize,
    stopped: AtomicUsize,
}

impl Threads {
    /// Waits up to the grace period for them all to stop, and says whether one still runs.
    fn outlast_grace(&self) -> bool {
        let (end, read) = (Instant::now() + GRACE, |count| AtomicUsize::load(count, SeqCst));
        while read(&self.stopped) < read(&self.asked_for) && Instant::now() < end {
            thread::sleep(LOOK_AGAIN);
        }
        read(&self.stopped) < read(&self.started)
    }
}

impl Host {
    pub(super) fn start(core: &Core) -> io::Result<Host> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
        let threads = Arc::new(Threads::default());
        let [at_spawn, at_start, at_stop] = [(); 3].map(|()| threads.clone());
        let unpin = affinity::unpinner();
        let guest = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name_fn(move || {
                at_spawn.asked_for.fetch_add(1, SeqCst);
                "tokio-rt-worker".to_owned()
            })
            .on_thread_start(move || {
                at_start.started.fetch_add(1, SeqCst);
                unpin();
            })
            .on_thread_stop(move || _ = at_stop.stopped.fetch_add(1, SeqCst))
            .on_thread_park(|| around_park(PollTracker::leave))
            .on_thread_unpark(|| around_park(PollTracker::enter_guest))
            .build()?;
        let watch = |fd: OwnedFd| {
            let _context = guest.enter();
            // SAFETY: an `OwnedFd` names the same open descriptor until it is dropped.
            Ok::<_, io::Error>(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
        };
        let watched = core
            .driver()
            .duplicate_descriptor()
            .and_then(|driver| Ok((watch(driver)?, watch(timer.as_fd().try_clone_to_owned()?)?)));
        let (driver_events, timer_events) = match watched {
            Ok(watched) => watched,
            Err(error) => {
                // A plain drop would panic inside another tokio runtime.
                guest.shutdown_background();
                return Err(error);
            }
        };
        core.guest.metrics.replace(Some(guest.metrics()));
        let (timer_set_for, next_tick) = (Cell::new(Tick::NEVER), Cell::default());
        Ok(Host { driver_events, timer_events, timer, timer_set_for, next_tick, threads, guest })
    }

    /// Makes the guest the thread's tokio runtime, also for the destructors that run between polls.
    pub(super) fn enter(&self) -> EnterGuard<'_> {
        self.guest.enter()
    }

    /// Runs `poll`, which polls the core's tasks. None of the guest's run meanwhile.
    pub(super) fn poll<T>(&self, core: &Core, mut poll: impl FnMut() -> T) -> T {
        self.guest.block_on(poll_fn(|_| Poll::Ready(core.guest.share_budget(&mut poll))))
    }

    /// Gives the guest its part of a turn. The driver's must follow, and must not wait.
    pub(super) fn turn(&self, core: &Core, is_woken: bool) {
        if !is_woken && core.is_quiet() && self.set_timer(core) && core.inbox_receiver().try_sleep()
        {
            self.run_guest(core, |cx| {
                watch_for_edge(&self.driver_events, cx);
                watch_for_edge(&self.timer_events, cx);
            });
        } else if core.clock.now() >= self.next_tick.get() {
            self.tick(core);
        }
    }

    pub(super) fn tick(&self, core: &Core) {
        self.run_guest(core, |cx| cx.waker().wake_by_ref());
    }

    /// Runs the guest until the waker that `register` is given has been woken.
    fn run_guest(&self, core: &Core, register: impl FnOnce(&mut Context<'_>)) {
        core.renew_budget();
        core.tracker.get().inspect(|tracker| tracker.enter_guest());
        let ended = OnDrop(|| {
            core.guest.way_back.take();
            core.tracker.get().inspect(|tracker| tracker.leave());
        });
        let mut register = Some(register);
        self.guest.block_on(poll_fn(|cx| {
            let Some(register) = register.take() else { return Poll::Ready(()) };
            register(cx);
            core.guest.way_back.set(Some(cx.waker().clone()));
            // A flush follows every wake, cancel and new deadline, so the first of them runs this.
            core.tree.defer(Deferred::Wake(cx.waker().clone()));
            Poll::Pending
        }));
        drop(ended);
        core.flush();
        self.next_tick.set(core.clock.now().after(TICK));
    }

    /// Has the timer fire no later than the core needs it. Returns false if that time has come.
    fn set_timer(&self, core: &Core) -> bool {
        let retry = core.driver().next_retry();
        let Some(due) = core.with_tree(Tree::next_wake).into_iter().chain(retry).min() else {
            return true;
        };
        let now = core.clock.now();
        // A timer that is early is left alone: deadlines move with every request, and seldom fire.
        if due > now && (self.timer_set_for.get() <= now || due < self.timer_set_for.get()) {
            let expiration = Expiration::OneShot(TimeSpec::from_duration(due.since(now)));
            let set = self.timer.set(expiration, TimerSetTimeFlags::empty());
            set.expect("the descriptor is a timer, and the time is valid");
            self.timer_set_for.set(due);
        }
        due > now
    }

    /// Drops the guest's tasks, and waits for its blocking jobs if `may_wait`.
    fn shut_down(self, core: &Core, may_wait: bool) {
        let Host { driver_events, timer_events, threads, guest, .. } = self;
        let (dropped, _) = core.guest.tasks();
        core.guest.dropped.set(dropped);
        drop((driver_events, timer_events, core.guest.metrics.take()));
        // `shutdown_timeout` would wait for the jobs first, and a job may be waiting for a task to go.
        guest.shutdown_background();
        let report = |kind| core.report(kind, core.root(), Some(PollTracker::GUEST), None);
        if dropped > 0 {
            report(ReportKind::TokioTasksDropped(dropped));
        }
        if may_wait && threads.outlast_grace() {
            report(ReportKind::Abandoned);
        }
    }
}

/// Has `cx` woken when `fd` next becomes readable.
fn watch_for_edge(fd: &AsyncFd<OwnedFd>, cx: &mut Context<'_>) {
    while let Poll::Ready(stale) = fd.poll_read_ready(cx) {
        stale.expect("the guest is running").clear_ready();
    }
}

/// Runs before and after the guest waits in the kernel. A completion can end that wait with `EINTR`
/// and no event, so this looks at the driver too.
fn around_park(note: impl FnOnce(&PollTracker)) {
    let Some(core) = Core::try_current() else { return };
    if let Some(tracker) = core.tracker.get() {
        note(tracker)
    }
    if !core.is_quiet() {
        core.guest.recall();
    }
}

impl Core {
    /// Whether the driver needs no turn until its descriptor becomes readable.
    fn is_quiet(&self) -> bool {
        self.tree.stops.borrow().is_empty() && self.driver().is_quiet()
    }
}

impl Runtime {
    /// Gives the guest's tasks their time to end, and shuts it down.
    pub(super) fn stop_hosting(&mut self) {
        let core = self.core.clone();
        if self.host.is_none() {
            return;
        }
        if core.driver().check_process().is_err() {
            // Its descriptors and threads are the parent's.
            return mem::forget(self.host.take());
        }
        // Neither runtime can run inside another of its kind.
        let can_run = Core::try_current().is_none()
            && Handle::try_current().is_err_and(|error| error.is_missing_context());
        if can_run && !thread::panicking() && core.guest.tasks().0 > 0 {
            // A hook may panic, and the guest must still go first.
            Panic::contain(|| self.block_on(tasks_end(&core)));
        }
        let Some(host) = self.host.take() else { return };
        if can_run {
            core.enter(|| host.shut_down(&core, true));
        } else {
            host.shut_down(&core, false);
        }
        self.report_forgotten();
    }
}

/// Waits until the guest has no task, for at most the grace period.
async fn tasks_end(core: &Core) {
    let end = now() + GRACE;
    while core.guest.tasks().0 > 0 && now() < end {
        let _ = sleep(LOOK_AGAIN).await;
    }
}
