//! Starting hosts, and doing things to them.

use super::{Disk, caller};
use crate::context::simulation;
use crate::driver::sim::{ClockSkew, HostId, HostSettings, Thread};
use crate::executor::Runtime;
use crate::signal::{Signal, SimulatedSignals};
use crate::task::cancellable;
use std::future::poll_fn;
use std::net::IpAddr;
use std::task::Poll;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

/// Describes a host. Others find it by looking up `name`.
///
/// ```
/// use ringfence::{fs, sim};
///
/// sim::run(0..10, async || {
///     let db = sim::host("db").start(async || fs::write("/state", "ready").await);
///     db.wait().await.unwrap();
///     assert!(fs::read("/state").await.is_err()); // each host has its own disk
/// });
/// ```
///
/// # Panics
/// Unless `name` is made of ASCII letters, digits, `-`, `_` and `.`, and is no address.
#[track_caller]
pub fn host(name: impl Into<String>) -> HostBuilder {
    let name = name.into();
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
    assert!(
        name.chars().all(is_allowed) && name.contains(char::is_alphabetic) && !name.ends_with('.'),
        "{name:?} cannot be looked up: give the host a name such as `db-1`"
    );
    HostBuilder(HostSettings::new(name))
}

/// The host that the caller runs on.
///
/// # Panics
/// Outside the simulator.
#[must_use]
#[track_caller]
pub fn this_host() -> Host {
    let thread = caller();
    Host { world: thread.world.serial, id: thread.host() }
}

/// The settings of a host, from [`host`].
#[derive(Clone, Debug)]
#[must_use = "a host does nothing until it is started"]
pub struct HostBuilder(HostSettings);

impl HostBuilder {
    /// Gives it an address. Call it again for more. By default it has one in `10.77.0.0/16`.
    ///
    /// # Panics
    /// For a loopback, unspecified or multicast address.
    #[track_caller]
    pub fn address(mut self, address: impl Into<IpAddr>) -> Self {
        let ip = address.into().to_canonical();
        assert!(
            !(ip.is_loopback() || ip.is_unspecified() || ip.is_multicast()),
            "no other host could reach {ip}: use an address such as 10.0.0.1"
        );
        self.0.addresses.push(ip);
        self
    }

    /// What [`Cores::allowed`](crate::Cores::allowed) answers there, and so how many cores a server
    /// starts. The default is 1.
    ///
    /// # Panics
    /// Unless it is from 1 to 256.
    #[track_caller]
    pub fn cores(mut self, count: usize) -> Self {
        assert!((1..=256).contains(&count), "a host cannot have {count} cores: choose 1 to 256");
        self.0.cores = count;
        self
    }

    /// Starts its program again `delay` after it has ended or been killed, as a supervisor would. An
    /// error of the program then does not fail the test.
    ///
    /// # Panics
    /// If `delay` is zero, since a program that fails at once would then stop the clock.
    #[track_caller]
    pub fn restart_after(mut self, delay: Duration) -> Self {
        assert!(!delay.is_zero(), "a restart cannot take no time: use 1 ms or more");
        self.0.restart_after = Some(delay);
        self
    }

    /// Powers the host on. Each start runs `main` anew, on a thread and a runtime of its own.
    ///
    /// A panic there fails the test. So does an error, at the end of the run, unless
    /// [`Host::wait`] has returned it.
    ///
    /// # Panics
    /// Outside the simulator, and if another host has its name or one of its addresses.
    #[track_caller]
    pub fn start(self, main: impl AsyncFn() -> io::Result<()> + Send + Sync + 'static) -> Host {
        self.start_blocking(move || Runtime::new()?.block_on(main()))
    }

    /// Like [`start`](Self::start), for a `main` that starts its own runtimes: with
    /// `#[ringfence::main]`, [`Cores`](crate::Cores) or a server.
    ///
    /// ```
    /// use ringfence::{Cores, sim};
    ///
    /// sim::run(0..10, async || {
    ///     let worker = sim::host("worker").cores(4).start_blocking(|| {
    ///         assert_eq!(Cores::new().run(async |_| std::io::Result::Ok(()))?.len(), 4);
    ///         Ok(())
    ///     });
    ///     worker.wait().await.unwrap();
    /// });
    /// ```
    ///
    /// # Panics
    /// As for `start`.
    #[track_caller]
    pub fn start_blocking(self, main: impl Fn() -> io::Result<()> + Send + Sync + 'static) -> Host {
        let world = caller().world;
        match world.add_host(self.0, main) {
            Ok(id) => Host { world: world.serial, id },
            Err(why) => panic!("{why}"),
        }
    }
}

/// A simulated machine, with its program and its disk. Any host's code may use this handle.
///
/// # Panics
/// Each method panics outside the run that the host belongs to. Those that stop, start, pause or wait
/// for the program panic on the test's own host.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Host {
    world: u64,
    id: HostId,
}

impl Host {
    #[track_caller]
    pub(super) fn id(self, caller: &Thread) -> HostId {
        assert!(self.world == caller.world.serial, "this host is of another run: start a new one");
        self.id
    }

    #[track_caller]
    pub(super) fn id_with_program(self, caller: &Thread) -> HostId {
        assert!(
            !caller.world.is_the_tests(self.id(caller)),
            "that would stop the test itself: run the code on a `sim::host` of its own"
        );
        self.id
    }

    /// Does something that may end the caller's own program. One that has ended does nothing more.
    #[track_caller]
    fn control(self, act: impl FnOnce(&Thread, HostId)) {
        let thread = caller();
        let id = self.id_with_program(&thread);
        if !thread.is_dead() {
            act(&thread, id);
            thread.stop_if_dead();
        }
    }

    /// Its name.
    #[must_use]
    #[track_caller]
    pub fn name(self) -> String {
        let thread = caller();
        thread.world.name(self.id(&thread))
    }

    /// Its first address.
    #[must_use]
    #[track_caller]
    pub fn address(self) -> IpAddr {
        let thread = caller();
        thread.world.address(self.id(&thread))
    }

    /// Whether its program has been started and has not ended. It may be paused.
    #[must_use]
    #[track_caller]
    pub fn is_running(self) -> bool {
        let thread = caller();
        thread.world.is_running(self.id(&thread))
    }

    /// Cuts its power, until [`restart`](Self::restart).
    ///
    /// No `defer` or destructor runs, and peers are told nothing. Its disk keeps what was synced. The
    /// seed decides whether the rest is lost, kept or torn.
    #[track_caller]
    pub fn crash(self) {
        self.control(|thread, id| thread.world.crash(id));
    }

    /// Ends its program as `kill -9` does. Its sockets close, and its disk keeps all that was written.
    #[track_caller]
    pub fn kill(self) {
        self.control(|thread, id| thread.world.kill(id, "is killed"));
    }

    /// Starts its program again, with the same disk. If that still runs, the host
    /// [crashes](Self::crash) first.
    #[track_caller]
    pub fn restart(self) {
        self.control(|thread, id| {
            if thread.world.is_running(id) {
                thread.world.crash(id);
            }
            thread.world.start(id);
        });
    }

    /// Stops its program as `SIGSTOP` does. Its clock goes on, and its kernel still takes connections
    /// and bytes.
    #[track_caller]
    pub fn pause(self) {
        self.control(|thread, id| thread.world.set_paused(id, true));
    }

    /// Ends a [`pause`](Self::pause).
    #[track_caller]
    pub fn resume(self) {
        self.control(|thread, id| thread.world.set_paused(id, false));
    }

    /// Sends its program a signal. One that it has never subscribed to ends it, except for `Child`.
    #[track_caller]
    pub fn signal(self, signal: Signal) {
        let thread = caller();
        let Some(signals) = thread.world.global_of::<SimulatedSignals>(self.id(&thread)) else {
            return;
        };
        thread.world.note(self.id, &format!("gets the signal {signal:?}"));
        if !signals.deliver(signal) && signal != Signal::Child {
            self.control(|thread, id| thread.world.kill(id, "is ended by the signal"));
        }
    }

    /// Waits for its program to end, unless it has.
    ///
    /// # Errors
    /// The program's own, or `Interrupted` if it crashed or was killed.
    ///
    /// # Cancellation
    /// The program goes on.
    pub async fn wait(self) -> io::Result<()> {
        let thread = caller();
        let (world, id) = (&thread.world, self.id_with_program(&thread));
        let ends = world.ends(id);
        let end =
            poll_fn(|cx| world.poll_end(id, ends, cx.waker()).map_or(Poll::Pending, Poll::Ready));
        cancellable("host", end).await?
    }

    /// Changes how its disk behaves from now on. The files stay.
    #[track_caller]
    pub fn set_disk(self, disk: Disk) {
        let thread = caller();
        thread.world.set_disk(self.id(&thread), disk.0);
    }

    /// Steps what [`time::system_now`](crate::time::system_now) shows there to `date`. Timers do not
    /// notice.
    ///
    /// # Panics
    /// If `date` is off by more than 100 years.
    #[track_caller]
    pub fn set_date(self, date: SystemTime) {
        let thread = caller();
        let id = self.id(&thread);
        let Some(skew) = thread.world.skew_for_date(id, date) else {
            panic!("the date {date:?} is too far off: keep within 100 years of 2030");
        };
        thread.world.set_skew(id, skew);
    }

    /// Makes its clock run at `rate` times the true speed, its timers too.
    ///
    /// # Panics
    /// Unless `rate` is from 0.5 to 2.
    #[track_caller]
    pub fn set_clock_rate(self, rate: f64) {
        assert!((0.5..=2.0).contains(&rate), "the clock's rate is {rate}: choose from 0.5 to 2");
        let thread = caller();
        let (id, drift) = (self.id(&thread), ((rate - 1.0) * 1e6).round() as i32);
        thread.world.set_skew(id, ClockSkew { drift, ..thread.world.skew(id) });
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match simulation::thread().filter(|thread| thread.world.serial == self.world) {
            Some(thread) => f.debug_tuple("Host").field(&thread.world.name(self.id)).finish(),
            None => f.debug_tuple("Host").finish_non_exhaustive(),
        }
    }
}
