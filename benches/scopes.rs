//! What spawning, timeouts, scopes and cancelling cost, for comparing one commit with another.

use std::cell::Cell;
use std::fmt::Debug;
use std::hint::black_box;
use std::io;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput};
use ringfence::buf::Pool;
use ringfence::observe::Observer;
use ringfence::task::yield_now;
use ringfence::time::{sleep, timeout};
use ringfence::{Cancelled, Runtime, ScopeError, scope};
use ringfence_net::UdpSocket;

/// No timeout here fires.
const BUDGET: Duration = Duration::from_secs(3600);

fn main() -> io::Result<()> {
    let runtime = Runtime::new()?;
    let mut criterion = Criterion::default().configure_from_args();
    spawn(&mut criterion, &runtime);
    repeat(&mut criterion, &runtime, "yield", yield_now);
    repeat(&mut criterion, &runtime, "timeout around a yield", async || {
        timeout(BUDGET, yield_now()).await
    });
    repeat(&mut criterion, &runtime, "scope with a deadline and three children", three_children);
    observed(&mut criterion)?;
    cancel(&mut criterion, &runtime, "cancel sleeps", &[1_000, 10_000, 100_000], async |_| {
        Ok(sleep(BUDGET).await?)
    });
    // These sizes fit the usual limit of 1,024 descriptors. `benches/run stop` goes further.
    cancel(&mut criterion, &runtime, "cancel reads", &[90, 900], async |pool| {
        let socket = UdpSocket::bind(([127, 0, 0, 1], 0).into())?;
        socket.recv_from(pool, 64).await.map(drop)
    });
    criterion.final_summary();
    Ok(())
}

async fn three_children() -> Result<(), ScopeError<Cancelled>> {
    let children = scope("three").timeout(BUDGET).fail_fast(async |s| {
        for _ in 0..3 {
            s.spawn("child", yield_now());
        }
        Ok(())
    });
    children.await
}

/// The scope of three children under each thing that can be switched on.
fn observed(criterion: &mut Criterion) -> io::Result<()> {
    let settings = [
        ("observed: nothing switched on", Observer::builder()),
        ("observed: histograms", Observer::builder().histograms(true)),
        ("observed: timeline", Observer::builder().timeline(10_000)),
        ("observed: stall detector", Observer::builder().stall_threshold(Duration::from_secs(1))),
    ];
    for (name, settings) in settings {
        let runtime = Runtime::builder().observer(&settings.build()).build()?;
        repeat(criterion, &runtime, name, three_children);
    }
    if cfg!(feature = "tracing") {
        let _subscribed = tracing::subscriber::set_default(tracing_subscriber::registry());
        repeat(criterion, &Runtime::new()?, "observed: spans in a bare registry", three_children);
    }
    Ok(())
}

async fn time<E: Debug>(iterations: u64, operation: impl AsyncFn() -> Result<(), E>) -> Duration {
    let start = Instant::now();
    for _ in 0..iterations {
        operation().await.expect("nothing fails or times out");
    }
    start.elapsed()
}

fn repeat<E: Debug>(
    criterion: &mut Criterion,
    runtime: &Runtime,
    name: &str,
    operation: impl AsyncFn() -> Result<(), E>,
) {
    criterion.bench_function(name, |bencher| {
        bencher.iter_custom(|iterations| runtime.block_on(time(iterations, &operation)));
    });
}

fn spawn(criterion: &mut Criterion, runtime: &Runtime) {
    criterion.bench_function("spawn and join", |bencher| {
        bencher.iter_custom(|iterations| {
            let parent = scope("parent").fail_fast(async |s| -> Result<_, Cancelled> {
                Ok(time(iterations, async || s.spawn("child", async { black_box(Ok(())) }).await)
                    .await)
            });
            runtime.block_on(parent).expect("no child fails")
        });
    });
}

/// Times from cancelling children that each `wait` until their scope has returned.
fn cancel(
    criterion: &mut Criterion,
    runtime: &Runtime,
    name: &str,
    sizes: &[usize],
    wait: impl AsyncFn(Pool<'_>) -> io::Result<()>,
) {
    let once = |children| {
        let started = Cell::new(0);
        let parent = scope("parent").fail_fast(async |s| {
            for _ in 0..children {
                s.spawn("child", async {
                    started.update(|count| count + 1);
                    wait(s.pool()).await
                });
            }
            while started.get() < children {
                yield_now().await?;
            }
            // Sleeping submits whatever is still queued.
            sleep(Duration::from_micros(100)).await?;
            let start = Instant::now();
            s.cancel_children();
            Ok(start)
        });
        runtime.block_on(parent).expect("no child fails").elapsed()
    };
    let mut group = criterion.benchmark_group(name);
    group.sample_size(10);
    for &children in sizes {
        group.throughput(Throughput::Elements(children as u64));
        group.bench_function(BenchmarkId::from_parameter(children), |bencher| {
            bencher.iter_custom(|iterations| (0..iterations).map(|_| once(children)).sum());
        });
    }
    group.finish();
}
