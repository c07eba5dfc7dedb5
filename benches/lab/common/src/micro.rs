//! Microbenchmarks. A program takes one sample for each [`Job`] on its standard input, so that
//! `benches/run` can interleave the runtimes a few milliseconds at a time.

use std::cell::Cell;
use std::hint::black_box;
use std::io;
use std::net::UdpSocket;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// The budget of every timeout here. None of them fires.
pub const BUDGET: Duration = Duration::from_secs(5);
/// The operations in one sample, shared among its tasks.
pub const OPERATIONS: usize = 20_000;

#[derive(Clone, Copy, Deserialize)]
#[serde(tag = "bench", rename_all = "snake_case")]
pub enum Job {
    /// Spawn a task that returns at once, and join it.
    SpawnJoin { tasks: usize },
    /// Yield once.
    Yield { tasks: usize },
    /// Yield once under a timeout.
    Timeout { tasks: usize },
    /// Under a deadline, spawn and join three children that each yield once.
    Scope { tasks: usize },
    /// Stop tasks that each wait on a UDP socket, until the kernel has freed the sockets.
    Stop { reads: usize },
}

/// The cost of one operation, or of one stopped read.
#[derive(Serialize)]
pub struct Sample {
    pub ns: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocations: Option<f64>,
}

impl Sample {
    pub fn since(start: Instant, operations: usize) -> Self {
        let ns = start.elapsed().as_nanos() as f64 / operations as f64;
        Self { ns, allocations: None }
    }
}

/// The jobs on standard input. Waiting for one blocks the runtime, which has nothing else to do.
pub fn jobs() -> impl Iterator<Item = Result<Job>> {
    io::stdin().lines().map(|line| Ok(serde_json::from_str(&line?)?))
}

/// Wakes itself and is pending once, the same way on every runtime.
#[inline]
pub fn yield_once() -> impl Future<Output = ()> {
    let mut yielded = false;
    std::future::poll_fn(move |cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}

/// A child in [`Job::Scope`].
pub async fn child(value: u32) -> u32 {
    yield_once().await;
    black_box(value)
}

pub fn udp_socket() -> io::Result<UdpSocket> {
    UdpSocket::bind("127.0.0.1:0")
}

/// Watches the tasks and sockets of one [`Job::Stop`].
pub struct Parked {
    tasks: Rc<Cell<usize>>,
    other_sockets: usize,
}

/// Counts a task as alive from its first poll until it is dropped.
struct Alive(Rc<Cell<usize>>);

impl Drop for Alive {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

impl Parked {
    /// How many UDP sockets the rest of the machine may open during a sample.
    const SLACK: usize = 4;
    const PATIENCE: Duration = Duration::from_secs(5);

    /// Call this before opening the sockets.
    pub fn new() -> Result<Self> {
        Ok(Self { tasks: Rc::default(), other_sockets: udp_sockets_in_kernel()? })
    }

    /// Wraps the body of a task, to count it.
    pub fn track<F: Future>(&self, read: F) -> impl Future<Output = F::Output> + use<F> {
        let tasks = Rc::clone(&self.tasks);
        async move {
            tasks.set(tasks.get() + 1);
            let _alive = Alive(tasks);
            read.await
        }
    }

    /// Waits until all the reads are in the kernel.
    pub async fn settle<T>(&self, reads: usize, sleep: impl AsyncFn(Duration) -> T) -> Result<()> {
        let start = Instant::now();
        while self.tasks.get() < reads {
            ensure!(start.elapsed() < Self::PATIENCE, "only {} reads parked", self.tasks.get());
            sleep(Duration::from_millis(1)).await;
        }
        sleep(Duration::from_millis(10)).await;
        Ok(())
    }

    /// Lets the runtime `turn` until every task is dropped and every socket is freed.
    pub async fn drain<T>(&self, turn: impl AsyncFn() -> T) -> Result<()> {
        let start = Instant::now();
        loop {
            let sockets = udp_sockets_in_kernel()?.saturating_sub(self.other_sockets + Self::SLACK);
            let left = self.tasks.get().max(sockets);
            if left == 0 {
                return Ok(());
            }
            ensure!(start.elapsed() < Self::PATIENCE, "{left} reads were left behind");
            turn().await;
        }
    }
}

/// A socket with a pending io_uring request stays in this count after it is closed.
fn udp_sockets_in_kernel() -> Result<usize> {
    let table = std::fs::read_to_string("/proc/net/sockstat")?;
    let count = table.lines().find_map(|line| line.strip_prefix("UDP: inuse ")?.split(' ').next());
    Ok(count.context("no UDP line in /proc/net/sockstat")?.parse()?)
}

/// What the benchmarks need of a runtime that has a global `spawn`.
#[expect(async_fn_in_trait, reason = "everything here stays on one thread")]
pub trait Peer: 'static {
    /// Starts `task` now. Awaiting the result joins it.
    fn spawn<F: Future + 'static>(task: F) -> impl Future + 'static;

    /// Runs `future` under a timeout of [`BUDGET`].
    fn timeout(future: impl Future<Output = ()>) -> impl Future;

    async fn sleep(duration: Duration);

    /// Starts a tracked task for each read. Awaiting the result stops them all.
    fn park(reads: usize, parked: &Parked) -> Result<impl Future<Output = ()>>;

    /// The quickest way to make the runtime visit the kernel.
    async fn turn();
}

/// Answers every job on the runtime `P`.
pub async fn serve<P: Peer>() -> Result<()> {
    for job in jobs() {
        let sample = match job? {
            Job::SpawnJoin { tasks } => {
                repeat::<P, _>(tasks, || P::spawn(async { black_box(1) })).await
            }
            Job::Yield { tasks } => repeat::<P, _>(tasks, yield_once).await,
            Job::Timeout { tasks } => repeat::<P, _>(tasks, || P::timeout(yield_once())).await,
            Job::Scope { tasks } => {
                repeat::<P, _>(tasks, || P::timeout(three_children::<P>())).await
            }
            Job::Stop { reads } => stop::<P>(reads).await?,
        };
        crate::report(&sample)?;
    }
    Ok(())
}

async fn repeat<P: Peer, F: Future>(
    tasks: usize,
    operation: impl Fn() -> F + Copy + 'static,
) -> Sample {
    let start = Instant::now();
    let worker = || async move {
        for _ in 0..OPERATIONS / tasks {
            black_box(operation().await);
        }
    };
    for task in (0..tasks).map(|_| P::spawn(worker())).collect::<Vec<_>>() {
        task.await;
    }
    Sample::since(start, OPERATIONS)
}

async fn three_children<P: Peer>() {
    let [a, b, c] = [1, 2, 3].map(|value| P::spawn(child(value)));
    black_box((a.await, b.await, c.await));
}

async fn stop<P: Peer>(reads: usize) -> Result<Sample> {
    let parked = Parked::new()?;
    let stop = P::park(reads, &parked)?;
    parked.settle(reads, P::sleep).await?;
    let start = Instant::now();
    stop.await;
    parked.drain(P::turn).await?;
    Ok(Sample::since(start, reads))
}
