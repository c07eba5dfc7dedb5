//! A runtime's settings.

use super::Runtime;
use crate::context::Core;
use crate::context::inbox::InboxReceiver;
use crate::driver::choice::{self, DriverChoice};
use crate::driver::{Config, Dispatcher, Queues};
use crate::error::{Hook, Report};
use crate::observe::{CoreObserver, Observer};
use crate::remote::group::core_index;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

/// The settings of a [`Runtime`]. It is `Send`, so one builder can serve every core.
///
/// ```
/// use ringfence::{Driver, Runtime};
///
/// let settings = Runtime::builder().driver(Driver::Epoll).on_report(|report| eprintln!("{report}"));
/// settings.build()?.block_on(ringfence::task::yield_now())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    config: Config,
    spin: Duration,
    pub(crate) hook: Option<Hook>,
    observer: Option<Observer>,
    #[cfg(feature = "sim")]
    seed: Option<u64>,
}

impl Builder {
    /// Chooses the driver, whatever `RINGFENCE_DRIVER` says. With neither it is
    /// [`Auto`](crate::Driver::Auto).
    pub fn driver(self, driver: choice::Driver) -> Self {
        self.choice(DriverChoice::new(driver, "set by the program"))
    }

    pub(super) fn choice(mut self, choice: DriverChoice) -> Self {
        self.config.driver = Some(choice);
        self
    }

    /// Uses the [simulator](crate::sim), whatever driver is chosen. `seed` decides every race.
    ///
    /// On a simulated host, every runtime is a part of that host's run, with or without this.
    #[cfg(feature = "sim")]
    pub fn simulate(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// For ringfence's own tests, and not part of the API: uses io_uring as on Linux 6.1.
    #[doc(hidden)]
    pub fn __without_newer_features(mut self) -> Self {
        self.config.newer_features = false;
        self
    }

    /// The sizes of io_uring's submission queue (1 to 32,768; 256 by default) and completion queue
    /// (at least as large, up to 65,536; 4,096 by default). Neither limits the operations in flight.
    ///
    /// The defaults are smaller where the queues of all [`Cores`](crate::Cores) would not fit
    /// `RLIMIT_MEMLOCK` together.
    pub fn queue_sizes(mut self, submissions: u32, completions: u32) -> Self {
        self.config.queues = Some(Queues { submissions, completions });
        self
    }

    /// Says that `runtimes` are built from these settings together.
    pub(crate) fn one_of(mut self, runtimes: usize) -> Self {
        self.config.runtimes = runtimes;
        self
    }

    /// The most buffers that are offered to the kernel at once, and that are cached when free
    /// (1 to 32,768; 256 by default). Receives that find none use a private buffer.
    pub fn buffers(mut self, count: usize) -> Self {
        self.config.buffers = count;
        self
    }

    /// The size of each buffer, and so the most that one receive returns (1 byte to 1 GiB; 16 KiB
    /// by default).
    pub fn buffer_size(mut self, bytes: usize) -> Self {
        self.config.buffer_size = bytes;
        self
    }

    /// Keeps looking for completions for this long before going to sleep (at most 1 s; none by
    /// default). Tens of microseconds cut the latency of a lightly loaded core, and cost that CPU.
    ///
    /// Without it, a core spins only between messages from other threads, for at most 40 µs. It tries
    /// that once in 1,000 sleeps, and goes on only while they come so soon that sleeping would cost more CPU.
    pub fn spin(mut self, duration: Duration) -> Self {
        self.spin = duration;
        self
    }

    /// Hosts a tokio runtime on the core (off by default), so that crates which call `tokio::spawn`
    /// or use tokio's timers, sockets and files work in any task. The simulator cannot host one:
    /// the cores of a simulated host go without.
    ///
    /// A tokio future that a task awaits is that task's own, and a cancellation drops it. A task from
    /// `tokio::spawn` belongs to the core and to no scope. It runs during [`Runtime::block_on`], and
    /// for up to a second when the runtime is dropped. Then it is dropped and
    /// [counted](crate::ReportKind::TokioTasksDropped), and tokio's blocking jobs get another second.
    ///
    /// ```
    /// let runtime = ringfence::Runtime::builder().tokio(true).build()?;
    /// let answer = runtime.block_on(async { tokio::spawn(async { 7 }).await })?;
    /// assert_eq!(answer, 7);
    /// # std::io::Result::Ok(())
    /// ```
    #[cfg(feature = "tokio")]
    pub fn tokio(mut self, host: bool) -> Self {
        self.config.hosts_tokio = host;
        self
    }

    /// Sends every [`Report`] to `hook` instead of the `log` facade.
    pub fn on_report(mut self, hook: impl Fn(&Report) + Send + Sync + 'static) -> Self {
        self.hook = Some(Arc::new(hook));
        self
    }

    /// Lets `observer` look into the runtime.
    pub fn observer(mut self, observer: &Observer) -> Self {
        self.observer = Some(observer.clone());
        self
    }

    /// Creates a runtime for the calling thread.
    ///
    /// # Errors
    /// If a setting is out of range, `RINGFENCE_DRIVER` names no driver, or the kernel refuses.
    pub fn build(&self) -> io::Result<Runtime> {
        let config = &self.config;
        let Queues { submissions, completions } = config.queues.unwrap_or_default();
        check("the submission queue size", submissions, 1..=32_768)?;
        check("the completion queue size", completions, submissions..=65_536)?;
        check("the number of buffers", config.buffers, 1..=32_768)?;
        check("the buffer size", config.buffer_size, 1..=1 << 30)?;
        check("the spin", self.spin, Duration::ZERO..=Duration::from_secs(1))?;
        #[cfg(feature = "sim")]
        if self.seed.is_some() || crate::driver::sim::Thread::current().is_some() {
            if config.hosts_tokio && self.seed.is_none() {
                return self.clone().without_tokio().build();
            }
            if config.hosts_tokio {
                let message = "the simulator cannot host tokio: test this on a real driver";
                return Err(io::Error::new(io::ErrorKind::Unsupported, message));
            }
            // Spinning goes by the real clock, so it would make runs differ.
            let runtime = self.assemble(
                Dispatcher::simulated(config, self.seed.unwrap_or_default()),
                Duration::ZERO,
            )?;
            let shuffle = fastrand::Rng::with_seed(runtime.core.random());
            runtime.core.with_tree(|tree| _ = tree.shuffle.set(shuffle.into()));
            runtime.core.show_waits_to_simulator();
            return Ok(runtime);
        }
        self.assemble(Dispatcher::new(config)?, self.spin)
    }

    #[cfg(feature = "sim")]
    fn without_tokio(mut self) -> Self {
        self.config.hosts_tokio = false;
        self
    }

    /// Fails with `Unsupported` if these settings are simulated.
    pub(crate) fn require_real(&self) -> io::Result<()> {
        #[cfg(feature = "sim")]
        if self.seed.is_some() {
            let message = "simulated cores need a host: start them inside `sim::host`";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    fn assemble(&self, driver: Dispatcher, spin: Duration) -> io::Result<Runtime> {
        let inbox_receiver = InboxReceiver::open(driver.doorbell().clone())?;
        let core = Core::new(driver, inbox_receiver, self.hook.clone());
        let number = core_index().unwrap_or(0);
        let mut runtime = Runtime {
            #[cfg(feature = "tokio")]
            host: self
                .config
                .hosts_tokio
                .then(|| super::tokio::Host::start(&core).map(Box::new))
                .transpose()?,
            core,
            spin,
            mail_watch: Default::default(),
            core_observer: None,
        };
        runtime.core_observer = self
            .observer
            .as_ref()
            .map(|observer| CoreObserver::open(observer, &runtime.core, number))
            .transpose()?;
        Ok(runtime)
    }
}

fn check<T: PartialOrd + fmt::Debug>(
    what: &str,
    value: T,
    range: RangeInclusive<T>,
) -> io::Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let message =
        format!("{what} is {value:?}: choose from {:?} to {:?}", range.start(), range.end());
    Err(io::Error::new(io::ErrorKind::InvalidInput, message))
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("config", &self.config)
            .field("spin", &self.spin)
            .finish_non_exhaustive()
    }
}
