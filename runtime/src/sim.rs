//! Deterministic tests: a virtual clock, TCP in memory, and a seed that decides every race.
//!
//! Code that uses only tasks, time and TCP runs here unchanged. The clock jumps when all tasks
//! wait, one seed always gives one run, and a deadlock is a panic that names the waiting tasks.
//! Whatever needs a real descriptor, thread or signal fails with `Unsupported`.
//!
//! ```
//! use ringfence::{scope, sim, time::timeout};
//! use ringfence_net::{TcpListener, TcpStream};
//! use std::{io, time::Duration};
//!
//! sim::run(0..100, async || {
//!     let test = scope("test").fail_fast(async |s| -> io::Result<()> {
//!         let silent = TcpListener::bind(([10, 0, 0, 1], 80).into())?;
//!         let stream = TcpStream::connect(silent.local_addr()?).await?;
//!         let answer = timeout(Duration::from_secs(3600), stream.recv(s.pool())).await;
//!         assert_eq!(answer.unwrap_err().kind(), io::ErrorKind::TimedOut);
//!         Ok(())
//!     });
//!     test.await.unwrap();
//! });
//! ```

use crate::context::Core;
use crate::driver::Conditions;
use crate::executor::Runtime;
use crate::util::OnDrop;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;
use std::{env, thread};

const SEED_VARIABLE: &str = "RINGFENCE_SEED";

/// Runs `test` on a new simulated runtime for each seed, as [`for_each_seed`] does.
///
/// # Panics
/// As `for_each_seed`, and if a run deadlocks.
#[track_caller]
pub fn run(seeds: impl IntoIterator<Item = u64>, mut test: impl AsyncFnMut()) {
    for_each_seed(seeds, |seed| {
        let runtime = Runtime::builder().simulate(seed).build();
        runtime.expect("a simulated runtime could not be made").block_on(test());
    });
}

/// Calls `test` with each seed, to pass to [`Builder::simulate`](crate::Builder::simulate). If it
/// panics, the seed is printed. If the environment variable `RINGFENCE_SEED` is set and not
/// empty, that seed is run instead of `seeds`.
///
/// # Panics
/// If `test` does, if there are no seeds, or if `RINGFENCE_SEED` is not a number.
#[track_caller]
pub fn for_each_seed(seeds: impl IntoIterator<Item = u64>, mut test: impl FnMut(u64)) {
    let mut run = |seed| {
        let _blame = OnDrop(|| {
            if thread::panicking() {
                eprintln!("seed {seed} failed: run it alone with {SEED_VARIABLE}={seed}");
            }
        });
        test(seed);
    };
    if let Some(text) = env::var_os(SEED_VARIABLE).filter(|text| !text.is_empty()) {
        let Some(seed) = text.to_str().and_then(|text| text.parse().ok()) else {
            panic!("{SEED_VARIABLE} is {text:?}: give a whole number, or unset it")
        };
        return run(seed);
    }
    let mut seeds = seeds.into_iter().peekable();
    assert!(seeds.peek().is_some(), "nothing would be tested: give at least one seed");
    seeds.for_each(run);
}

/// 64 bits that the seed decides, for a test's own choices or to seed its own generator.
///
/// # Panics
/// Outside a simulated runtime.
#[must_use]
#[track_caller]
pub fn random() -> u64 {
    simulated_core().random()
}

/// Stands for a computation that takes `duration`: the clock moves on, and nothing else on the
/// core runs meanwhile. Use it to see how a service behaves when its core is busy.
///
/// # Panics
/// Outside a simulated runtime.
#[track_caller]
pub fn compute(duration: Duration) {
    simulated_core().clock.compute(duration);
}

/// Changes the network from now on. A test can call it again, to heal what it broke.
///
/// # Panics
/// Outside a simulated runtime.
#[track_caller]
pub fn set_network(network: Network) {
    simulated_core().driver().set_conditions(network.0);
}

#[track_caller]
fn simulated_core() -> Rc<Core> {
    Core::try_current()
        .filter(|core| core.clock.is_simulated())
        .expect("no simulated runtime is running on this thread: use `sim::run`")
}

/// How the simulated network behaves, for [`set_network`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Network(Conditions);

impl Network {
    /// The network that every run starts with: like loopback, it is instant and breaks nothing.
    pub fn new() -> Network {
        Network::default()
    }

    /// How long bytes, an end of stream or a reset take to reach the peer. The seed picks from the
    /// range each time. Order is kept, and connecting takes two trips.
    ///
    /// # Panics
    /// If the range is empty.
    #[track_caller]
    pub fn latency(mut self, range: RangeInclusive<Duration>) -> Self {
        assert!(!range.is_empty(), "the latency {range:?} is empty: put the least first");
        self.0.latency = range.into_inner();
        self
    }

    /// The chance that a write resets its connection instead. A large send is many writes.
    ///
    /// # Panics
    /// Unless it is from 0 to 1.
    #[track_caller]
    pub fn resets(mut self, chance: f64) -> Self {
        assert!((0.0..=1.0).contains(&chance), "the chance is {chance}: choose from 0 to 1");
        self.0.resets = chance;
        self
    }

    /// How many unread bytes each direction of a new connection holds before sends wait. By
    /// default the seed picks 64, 128 or 256 KiB.
    ///
    /// # Panics
    /// Unless it is from 1 byte to 1 GiB.
    #[track_caller]
    pub fn capacity(mut self, bytes: usize) -> Self {
        assert!((1..=1 << 30).contains(&bytes), "the capacity is {bytes}: choose 1 byte to 1 GiB");
        self.0.capacity = Some(bytes);
        self
    }
}
