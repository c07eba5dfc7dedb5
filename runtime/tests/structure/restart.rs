//! `restart`, and the supervision trees that are built from it.

use crate::{Gauge, Log, fail, forever, ms, on_virtual_clock, panic_of, turns};
use ringfence::sync::Event;
use ringfence::time::{now, sleep};
use ringfence::{CancelHandle, Fault, Reason, Restart, Runtime, scope};
use ringfence_testkit::{LONG, on_every_backend};
use std::cell::Cell;
use std::io;
use std::time::Duration;

/// So many restarts in all, with no pause.
fn times(restarts: usize) -> Restart {
    Restart::at_most(restarts, Duration::MAX).backoff(Duration::ZERO, Duration::ZERO)
}

fn count(counter: &Cell<usize>) -> usize {
    counter.replace(counter.get() + 1) + 1
}

#[test]
fn each_attempt_is_joined_and_cleaned_up_before_the_next() {
    on_every_backend(async || {
        let (log, attempts) = (Log::default(), Cell::new(0));
        let retry_if = |error: &_| {
            log.push(format!("{error}"));
            true
        };
        let service = scope("service").restart(times(1), retry_if, async |s| {
            log.push("start");
            if count(&attempts) == 2 {
                return Ok("served");
            }
            s.defer("close", LONG, async {
                turns(3).await?;
                log.push("closed");
                Ok(())
            });
            s.spawn("helper", log.hang::<()>("helper"));
            fail("down")
        });
        assert_eq!(service.await.unwrap(), "served");
        assert_eq!(
            log.take(),
            ["start", "helper stopped", "closed", "`service` failed: down", "start"]
        );
    });
}

#[test]
fn the_last_failure_escalates_when_the_budget_is_spent_or_it_is_permanent() {
    on_every_backend(async || {
        for (budget, permanent, last) in [(0, 9, 1), (3, 9, 4), (3, 2, 2)] {
            let attempts = Cell::new(0);
            let service = scope("service").restart(
                times(budget),
                |error| error.failures()[0].error() != Some(&permanent),
                async |_| Err::<(), _>(count(&attempts)),
            );
            assert_eq!(service.await.unwrap_err().to_string(), format!("`service` failed: {last}"));
        }
    });
}

#[test]
fn a_panic_is_restarted_and_resumes_when_the_budget_is_spent() {
    on_every_backend(async || {
        let (log, attempts) = (Log::default(), Cell::new(0));
        let service = scope("service").restart(
            times(1),
            |error| {
                let Fault::Panic(panic) = error.failures()[0].fault() else { return false };
                log.push(panic.message());
                true
            },
            async |s| -> io::Result<()> {
                s.spawn("helper", log.hang::<()>("helper"));
                s.spawn::<()>("bug", async { panic!("bug {}", count(&attempts)) });
                Ok(())
            },
        );
        assert_eq!(panic_of(service).await, "bug 2");
        assert_eq!(log.take(), ["helper stopped", "bug 1", "helper stopped"]);
    });
}

#[test]
fn cancellation_during_an_attempt_is_not_restarted() {
    on_every_backend(async || {
        let (log, handle) = (Log::default(), CancelHandle::new());
        let service = || {
            let attempt = scope("service").cancel_on(&handle);
            attempt.restart(
                times(9),
                |_| panic!("asked to retry"),
                async |s| {
                    s.defer("close", LONG, async {
                        turns(3).await?;
                        log.push("closed");
                        Ok(())
                    });
                    handle.cancel();
                    forever::<()>().await
                },
            )
        };
        // The second is cancelled before its first attempt.
        for service in [service(), service()] {
            assert_eq!(
                service.await.unwrap_err().to_string(),
                "`service` was cancelled on request"
            );
        }
        assert_eq!(log.take(), ["closed"]);
    });
}

#[test]
fn cancellation_during_a_pause_keeps_the_last_failure() {
    on_every_backend(async || {
        let handle = CancelHandle::new();
        let plan = times(9).backoff(Duration::MAX, Duration::MAX);
        let cancel = |_: &_| {
            handle.cancel_with(Reason::Deadline);
            true
        };
        let service = scope("service").cancel_on(&handle);
        let error = service.restart(plan, cancel, async |_| fail::<()>("down")).await.unwrap_err();
        assert_eq!(error.failures()[0].to_string(), "`service` failed: down");
        assert_eq!(io::Error::from(error).kind(), io::ErrorKind::TimedOut);
    });
}

#[test]
fn restarting_without_a_pause_does_not_starve_the_deadline() {
    on_every_backend(async || {
        let service = scope("service").timeout(ms(5));
        let ended = service.restart(times(usize::MAX), |_| true, async |_| fail::<()>("down"));
        assert_eq!(ended.await.unwrap_err().cancelled().unwrap().reason(), Reason::Deadline);
    });
}

#[test]
fn the_limit_applies_to_the_children_of_an_attempt() {
    on_every_backend(async || {
        let running = Gauge::default();
        let child = async || {
            let _running = running.enter();
            turns(2).await
        };
        let service = scope("service").limit(2).restart(
            times(0),
            |_| true,
            async |s| {
                (0..5).for_each(|_| drop(s.spawn("child", child())));
                Ok(())
            },
        );
        service.await.unwrap();
        assert_eq!(running.peak.get(), 2);
    });
}

/// The pauses, in seconds, between attempts that each fail after so many seconds.
async fn pauses(plan: Restart, lives: &[u64]) -> Vec<f64> {
    let (mut lives, mut ended, mut pauses) = (lives.iter(), None, Vec::new());
    let service = scope("service").restart(
        plan,
        |_| true,
        async |_| {
            pauses.extend(ended.map(|ended: std::time::Instant| (now() - ended).as_secs_f64()));
            let Some(&life) = lives.next() else { return Ok(()) };
            sleep(Duration::from_secs(life)).await?;
            ended = Some(now());
            fail("down")
        },
    );
    let _ = service.await;
    pauses
}

#[test]
fn pauses_double_up_to_the_longest_and_start_over_after_a_healthy_run() {
    on_virtual_clock(async || {
        let plan = times(99).backoff(ms(10_000), ms(50_000));
        let pauses = pauses(plan, &[0, 0, 0, 0, 0, 51, 0]).await;
        let full = [10.0, 20.0, 40.0, 50.0, 50.0, 10.0, 20.0];
        assert_eq!(pauses.len(), full.len());
        for (pause, full) in pauses.into_iter().zip(full) {
            assert!((full / 2.0..full + 0.1).contains(&pause), "{pause} for {full}");
        }
    });
}

#[test]
fn the_seed_decides_the_jitter() {
    let plan = times(99).backoff(ms(100_000), ms(100_000));
    let run = |seed| {
        let runtime = Runtime::builder().simulate(seed).build().unwrap();
        Vec::from_iter(runtime.block_on(pauses(plan, &[0; 8])).into_iter().map(f64::round))
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn only_failures_within_the_window_use_up_the_budget() {
    on_virtual_clock(async || {
        let plan = Restart::at_most(2, ms(100_000)).backoff(Duration::ZERO, Duration::ZERO);
        assert_eq!(pauses(plan, &[60; 10]).await.len(), 10);
        assert_eq!(pauses(plan, &[60, 60, 60, 60, 10, 60]).await.len(), 4);
    });
}

/// Two services. The cache crashes a number of times, and then both end well.
#[derive(Default)]
struct Services {
    crashes: usize,
    cache_starts: Cell<usize>,
    store_starts: Cell<usize>,
    done: Event,
}

impl Services {
    async fn cache(&self) -> io::Result<()> {
        turns(5).await?;
        if count(&self.cache_starts) <= self.crashes {
            return fail("crashed");
        }
        self.done.set();
        Ok(())
    }

    async fn store(&self) -> io::Result<()> {
        count(&self.store_starts);
        Ok(self.done.wait().await?)
    }

    async fn one_for_one(&self) -> io::Result<()> {
        let tree = scope("tree").fail_fast(async |s| -> io::Result<()> {
            s.spawn("cache", async {
                Ok(scope("cache").restart(times(2), |_| true, async |_| self.cache().await).await?)
            });
            s.spawn("store", async {
                Ok(scope("store").restart(times(2), |_| true, async |_| self.store().await).await?)
            });
            Ok(())
        });
        Ok(tree.await?)
    }

    fn starts(&self) -> (usize, usize) {
        (self.cache_starts.get(), self.store_starts.get())
    }
}

#[test]
fn one_for_one_restarts_the_failed_child_alone() {
    on_every_backend(async || {
        let services = Services { crashes: 2, ..Services::default() };
        services.one_for_one().await.unwrap();
        assert_eq!(services.starts(), (3, 1));
    });
}

#[test]
fn one_for_all_restarts_the_siblings_too() {
    on_every_backend(async || {
        let services = Services { crashes: 2, ..Services::default() };
        let tree = scope("tree").restart(
            times(2),
            |_| true,
            async |s| {
                s.spawn("cache", services.cache());
                s.spawn("store", services.store());
                Ok(())
            },
        );
        tree.await.unwrap();
        assert_eq!(services.starts(), (3, 3));
    });
}

#[test]
fn a_spent_budget_escalates_to_the_supervisor_above() {
    on_every_backend(async || {
        let services = Services { crashes: 4, ..Services::default() };
        let root =
            scope("root").restart(times(1), |_| true, async |_| services.one_for_one().await);
        root.await.unwrap();
        assert_eq!(services.starts(), (5, 2));
    });
}
