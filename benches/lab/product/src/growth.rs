//! How cost grows with size. Each measurement has a fresh process, so no memory is reused.

use std::cell::Cell;
use std::hint::black_box;
use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;
use lab::micro::yield_once;
use lab::process::Process;
use ringfence::time::sleep;
use ringfence::{Cancelled, Cores, Runtime, ScopeError, scope};
use serde_json::json;

use crate::micro::three_children;

const WAKES: u32 = 20_000;
const SCOPES_PER_CORE: u32 = 200_000;
const HOUR: Duration = Duration::from_secs(3600);

#[derive(clap::ValueEnum, Clone, Copy)]
pub enum Work {
    /// This many children of one scope each yield once.
    Tasks,
    /// This many children each sleep for up to 50 ms.
    Timers,
    /// This many sleeping children are cancelled.
    Cancel,
    /// One child wakes among this many that sleep.
    Wake,
    /// One child wakes beneath this many scopes. The cost is given for each level.
    Depth,
    /// This many cores each run scopes of three children.
    Cores,
}

type Outcome<T> = Result<T, ScopeError<Cancelled>>;

pub fn run(work: Work, size: usize) -> Result<()> {
    let each = match work {
        Work::Tasks => return per_child(size, tasks(size)),
        Work::Timers => return per_child(size, timers(size)),
        Work::Cancel => return per_child(size, among_sleepers(size, async { Ok(()) })),
        Work::Wake => Runtime::new()?.block_on(among_sleepers(size, wakes()))?,
        Work::Depth => Runtime::new()?.block_on(beneath(size))? / size as f64,
        Work::Cores => on_cores(size)?,
    };
    lab::report(&json!({ "ns": each }))
}

/// CPU time leaves out the sleeping, and includes the page faults for new memory.
fn per_child(children: usize, work: impl Future<Output = Outcome<()>>) -> Result<()> {
    let (process, runtime) = (Process::this()?, Runtime::new()?);
    let (bytes_before, cpu_before) = (process.resident_bytes()?, process.cpu_time()?);
    runtime.block_on(work)?;
    let cpu = process.cpu_time()? - cpu_before;
    let bytes = process.peak_resident_bytes()?.saturating_sub(bytes_before);
    lab::report(&json!({
        "ns": cpu.as_nanos() as f64 / children as f64,
        "bytes": bytes as f64 / children as f64,
    }))
}

async fn tasks(count: usize) -> Outcome<()> {
    let all = scope("tasks").fail_fast(async |s| {
        for _ in 0..count {
            s.spawn("task", async {
                yield_once().await;
                Ok(())
            });
        }
        Ok(())
    });
    all.await
}

async fn timers(count: usize) -> Outcome<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let all = scope("timers").fail_fast(async |s| {
        for _ in 0..count {
            s.spawn("timer", sleep(Duration::from_micros(random.u64(1_000..50_000))));
        }
        Ok(())
    });
    all.await
}

/// Runs `child` once all its siblings sleep, and then cancels them.
async fn among_sleepers<T>(
    siblings: usize,
    child: impl Future<Output = Result<T, Cancelled>>,
) -> Outcome<T> {
    let mut random = fastrand::Rng::with_seed(1);
    let asleep = &Cell::new(0);
    let all = scope("sleepers").fail_fast(async |s| {
        for _ in 0..siblings {
            let duration = HOUR + Duration::from_micros(random.u64(..1_000_000_000));
            s.spawn("sleeper", async move {
                asleep.update(|count| count + 1);
                sleep(duration).await
            });
        }
        while asleep.get() < siblings {
            yield_once().await;
        }
        let value = s.spawn("child", child).await?;
        s.cancel_children();
        Ok(value)
    });
    all.await
}

/// The nanoseconds that one wake of the calling task takes.
async fn wakes() -> Result<f64, Cancelled> {
    let start = Instant::now();
    for _ in 0..WAKES {
        yield_once().await;
    }
    Ok(start.elapsed().as_nanos() as f64 / f64::from(WAKES))
}

async fn beneath(scopes: usize) -> Result<f64, Cancelled> {
    if scopes == 0 {
        return wakes().await;
    }
    let level =
        scope("level").fail_fast(async |s| s.spawn("child", Box::pin(beneath(scopes - 1))).await);
    level.await.map_err(ScopeError::into_cause)
}

/// The nanoseconds per scope, from the first core's start to the last one's end.
fn on_cores(cores: usize) -> Result<f64> {
    let spans = Cores::new().count(cores).pin(true).run(async |_| -> io::Result<_> {
        let start = Instant::now();
        for _ in 0..SCOPES_PER_CORE {
            black_box(three_children().await.map_err(ScopeError::into_cause)?);
        }
        Ok(start..Instant::now())
    })?;
    let whole = spans.into_iter().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
    let whole = whole.expect("there is at least one core");
    Ok((whole.end - whole.start).as_nanos() as f64 / f64::from(SCOPES_PER_CORE) / cores as f64)
}
