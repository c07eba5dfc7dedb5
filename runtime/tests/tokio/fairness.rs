//! Loops of calls that are always ready.

use crate::*;
use ringfence::sync::Semaphore as OurSemaphore;
use ringfence::time::{sleep, within};
use ringfence::{Cancelled, Local, scope};
use ringfence_testkit::*;
use std::time::Instant;
use tokio::sync::Semaphore;

/// Only tokio's budget makes this yield.
async fn always_ready() {
    let (semaphore, start) = (Semaphore::new(1), Instant::now());
    while start.elapsed() < LONG {
        drop(semaphore.acquire().await);
    }
    panic!("it was never stopped");
}

#[test]
fn a_loop_of_tokios_calls_does_not_outrun_a_deadline() {
    on_hosts(async || {
        within(SHORT, always_ready()).await.unwrap_err();
        tokio::time::timeout(SHORT, always_ready()).await.unwrap_err();
    });
}

#[test]
fn loops_on_both_sides_of_a_task_leave_it_a_budget() {
    on_hosts(async || {
        let tasks = scope("tasks").fail_fast(async |s| {
            let greedy = async || {
                always_ready().await;
                Ok::<_, Cancelled>(())
            };
            s.spawn_background("before", greedy());
            s.spawn("modest", async {
                let semaphore = Semaphore::new(1);
                for _ in 0..1000 {
                    drop(semaphore.acquire().await);
                }
                Ok(())
            });
            s.spawn_background("after", greedy());
            Ok(())
        });
        tasks.await.unwrap();
    });
}

#[test]
fn a_loop_does_not_get_a_new_budget_from_the_scopes_that_it_opens() {
    on_hosts(async || {
        let (semaphore, mut rounds) = (Semaphore::new(1), 0);
        let looping = async {
            while rounds < 1000 {
                drop(semaphore.acquire().await);
                drop(semaphore.acquire().await);
                scope("inner").fail_fast(async |_| Ok::<_, Cancelled>(())).await.unwrap();
                rounds += 1;
            }
        };
        assert!(poll_once(std::pin::pin!(looping)).await.is_pending());
        assert!(rounds <= 64, "{rounds}");
    });
}

#[test]
fn a_loop_of_our_calls_in_a_task_of_tokios_leaves_the_core_its_turn() {
    on_hosts(async || {
        let greedy = tokio::spawn(Local::new(async {
            let semaphore = OurSemaphore::new(1);
            while semaphore.acquire().await.is_ok() {}
        }));
        tokio::spawn(Local::new(sleep(SHORT))).await.unwrap().unwrap();
        greedy.abort();
    });
}
