//! The jobs of `lab::micro`, with scopes where the peers have a global `spawn`.

use std::hint::black_box;
use std::io;
use std::time::Instant;

use anyhow::Result;
use lab::micro::{self, BUDGET, Job, OPERATIONS, Parked, Sample, yield_once};
use ringfence::time::{sleep, within};
use ringfence::{Cancelled, Scope, ScopeError, scope};
use ringfence_net::UdpSocket;

use crate::allocations;

pub async fn serve() -> Result<()> {
    for job in micro::jobs() {
        let sample = match job? {
            Job::SpawnJoin { tasks } => {
                repeat(tasks, async |s| s.spawn("child", async { Ok(black_box(1)) }).await).await?
            }
            Job::Yield { tasks } => {
                repeat(tasks, async |_| {
                    yield_once().await;
                    Ok(())
                })
                .await?
            }
            Job::Timeout { tasks } => {
                repeat(tasks, async |_| within(BUDGET, yield_once()).await).await?
            }
            Job::Scope { tasks } => {
                repeat(tasks, async |_| three_children().await.map_err(ScopeError::into_cause))
                    .await?
            }
            Job::Stop { reads } => stop(reads).await?,
        };
        lab::report(&sample)?;
    }
    Ok(())
}

async fn repeat<'env, T>(
    tasks: usize,
    operation: impl for<'s> AsyncFn(&'s Scope<'s, 'env, Cancelled>) -> Result<T, Cancelled>
    + Copy
    + 'env,
) -> Result<Sample> {
    let run = async |repeats: usize| {
        let before = allocations::count();
        let workers = scope("sample").fail_fast(async |s| {
            for _ in 0..tasks {
                s.spawn("worker", async move {
                    for _ in 0..repeats {
                        black_box(operation(s).await?);
                    }
                    Ok(())
                });
            }
            Ok(())
        });
        workers.await.map(|()| allocations::count() - before)
    };
    let for_the_workers = run(0).await?;
    let start = Instant::now();
    let in_all = run(OPERATIONS / tasks).await?;
    let allocations = in_all.saturating_sub(for_the_workers) as f64 / OPERATIONS as f64;
    Ok(Sample { allocations: Some(allocations), ..Sample::since(start, OPERATIONS) })
}

pub fn three_children() -> impl Future<Output = Result<(u32, u32, u32), ScopeError<Cancelled>>> {
    scope("three").timeout(BUDGET).fail_fast(async |s| {
        let [a, b, c] =
            [1, 2, 3].map(|value| s.spawn("child", async move { Ok(micro::child(value).await) }));
        Ok((a.await?, b.await?, c.await?))
    })
}

async fn stop(reads: usize) -> Result<Sample> {
    let parked = Parked::new()?;
    let readers = scope("readers").fail_fast(async |s| {
        for _ in 0..reads {
            let (socket, pool) = (UdpSocket::bind(([127, 0, 0, 1], 0).into())?, s.pool());
            s.spawn(
                "read",
                parked.track(async move { socket.recv_from(pool, 64).await.map(drop) }),
            );
        }
        parked.settle(reads, sleep).await.map_err(io::Error::other)?;
        let start = Instant::now();
        s.cancel_children();
        Ok(start)
    });
    let start = readers.await?;
    parked.drain(ringfence::task::yield_now).await?;
    Ok(Sample::since(start, reads))
}
