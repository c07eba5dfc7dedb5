//! G9: deadlines only shrink, and never fire early.

use crate::support::*;
use ringfence::task::yield_now;
use ringfence::time::{deadline, idle_timeout, interval, now, sleep, sleep_until, timeout, within};
use ringfence::{Reason, scope, shield};
use ringfence_testkit::*;
use std::io::ErrorKind;
use std::time::Duration;

#[test]
fn the_effective_deadline_is_the_earliest_around() {
    on_every_backend(async || {
        assert_eq!(deadline(), None);
        let (early, late) = (now() + LONG, now() + LONG * 2);
        for (outer, inner) in [(early, late), (late, early)] {
            let nested = scope("outer").deadline(outer).fail_fast(async |s| {
                let inner = scope("inner").deadline(inner).timeout(LONG * 3);
                let inner = inner.fail_fast(async |_| within(LONG * 3, async { deadline() }).await);
                let seen = s.spawn("child", async { Outcome::Ok(inner.await.unwrap()) }).await?;
                Ok((seen, deadline()))
            });
            assert_eq!(nested.await.unwrap(), (Some(early), Some(outer)));
        }
    });
}

#[test]
fn the_earlier_deadline_fires_whether_it_is_inside_or_outside() {
    on_every_backend(async || {
        let outer = timeout(SHORT, within(LONG, foreign())).await;
        assert_eq!(cancellation(outer), (Reason::Deadline, "timeout"));
        let inner = timeout(LONG, within(SHORT, foreign())).await;
        assert_eq!(cancellation(inner), (Reason::Deadline, "within"));
    });
}

#[test]
fn nothing_fires_early_among_many_timers_that_reuse_slots() {
    on_every_backend(async || {
        let timers = job(async |s, _| {
            for seed in 0..100 {
                s.spawn("timer", async move {
                    let mut random = fastrand::Rng::with_seed(seed);
                    for _ in 0..10 {
                        let (budget, start) = (Duration::from_micros(random.u64(1..3_000)), now());
                        // Leaves a stale alarm in the slot that the next one takes.
                        within(budget / 2 + Duration::from_nanos(1), async {}).await?;
                        match random.u8(..3) {
                            0 => sleep(budget).await?,
                            1 => sleep_until(start + budget).await?,
                            _ => drop(timeout(budget, forever()).await.unwrap_err()),
                        }
                        assert!(now() - start >= budget);
                    }
                    Ok(())
                });
            }
            Ok(())
        });
        timers.await.unwrap();
    });
}

#[test]
fn a_budget_of_zero_or_a_past_instant_fails_before_the_body_starts() {
    on_every_backend(async || {
        let (log, zero) = (Log::default(), Duration::ZERO);
        let body = || log.run("body");
        let past = now() - Duration::from_secs(1);
        for builder in
            [scope("s").timeout(zero), scope("s").deadline(past), scope("s").deadline(now())]
        {
            let result = builder.fail_fast(async |_| body().await).await;
            assert_eq!(cancellation(result), (Reason::Deadline, "s"));
        }
        assert_eq!(cancellation(timeout(zero, body()).await).0, Reason::Deadline);
        assert_eq!(cancellation(within(zero, body()).await).0, Reason::Deadline);
        assert_eq!(
            cancellation(idle_timeout(zero, async |_| body().await).await).0,
            Reason::Deadline
        );
        assert!(log.events().is_empty());
        sleep(zero).await.unwrap();
        sleep_until(past).await.unwrap();
        assert_eq!(interval(zero).unwrap_err().kind(), ErrorKind::InvalidInput);
        job(async |s, _| Ok(s.defer("no grace", zero, body()))).await.unwrap();
    });
}

#[test]
fn the_longest_duration_means_no_limit() {
    on_every_backend(async || {
        let max = Duration::MAX;
        let unlimited = async || {
            sleep(SHORT).await?;
            assert_eq!(deadline(), None);
            Outcome::Ok(())
        };
        let far = now() + Duration::from_secs(1 << 40);
        let all = scope("s").timeout(max).deadline(far).fail_fast(async |s| {
            s.defer("cleanup", max, unlimited());
            timeout(max, unlimited()).await?;
            timeout(max - Duration::from_nanos(1), unlimited()).await?;
            within(max, unlimited()).await??;
            shield("shield", max, unlimited()).await?;
            idle_timeout(max, async |idle| unlimited().await.map(|()| idle.reset())).await
        });
        all.await.unwrap();
        timeout(SHORT, sleep(max)).await.unwrap_err();
        timeout(SHORT, sleep_until(far)).await.unwrap_err();
        let mut never_again = interval(max).unwrap();
        never_again.tick().await.unwrap();
        timeout(SHORT, never_again.tick()).await.unwrap_err();
    });
}

#[test]
fn a_budget_starts_at_the_first_poll_and_needs_no_runtime_before() {
    with_every_backend(|builder| {
        let read = || async { Outcome::Ok(deadline().unwrap()) };
        let in_a_scope = scope("built early").timeout(LONG).fail_fast(async |_| read().await);
        let (in_a_timeout, sleeping) = (timeout(LONG, read()), sleep(SHORT));
        run(&builder, async {
            sleep(SHORT).await.unwrap();
            let start = now();
            assert!(in_a_scope.await.unwrap() >= start + LONG);
            assert!(in_a_timeout.await.unwrap() >= start + LONG);
            sleeping.await.unwrap();
            assert!(now() >= start + SHORT);
        });
    });
}

#[test]
fn a_read_after_an_abandoned_one_has_its_whole_budget() {
    on_every_backend(async || {
        let (_client, server) = pair().await;
        with_pool(async |pool| {
            assert!(
                poll_once(std::pin::pin!(timeout(SHORT, server.recv(pool)))).await.is_pending()
            );
            sleep(SHORT * 2).await?;
            let start = now();
            timeout(SHORT * 4, server.recv(pool)).await.unwrap_err();
            assert!(now() - start >= SHORT * 4);
            Ok(())
        })
        .await;
    });
}

#[test]
fn a_deadline_fires_beside_tasks_that_are_always_ready() {
    on_real_backends(async || {
        let busy = scope("busy").timeout(SHORT).fail_fast(async |s| {
            s.spawn::<()>("yields", async {
                loop {
                    yield_now().await?
                }
            });
            s.spawn::<()>("never waits", async {
                loop {
                    s.pool().alloc().await?;
                }
            });
            s.spawn::<()>("spawns", async {
                loop {
                    s.spawn("child", async { Ok(()) }).await?
                }
            });
            Outcome::Ok(())
        });
        assert_eq!(cancellation(busy.await), (Reason::Deadline, "busy"));
    });
}

#[test]
fn an_idle_timeout_runs_from_the_last_reset_and_is_not_inherited() {
    on_every_backend(async || {
        let mut last_reset = now();
        let idle = idle_timeout(SHORT * 4, async |idle| {
            assert_eq!(deadline(), None);
            for _ in 0..6 {
                sleep(SHORT).await?;
                // On a stalled machine the limit has run out by now, and a reset comes too late.
                ringfence::task::check_cancelled()?;
                last_reset = now();
                idle.reset();
            }
            forever().await
        });
        assert_eq!(cancellation(idle.await), (Reason::Deadline, "idle_timeout"));
        assert!(now() - last_reset >= SHORT * 4);
    });
}

#[test]
fn a_reset_stands_though_the_old_limit_runs_out_in_the_same_poll() {
    // Around the number of resets that share a reading of the clock.
    for resets in [1, 256, 257] {
        on_every_backend(async || {
            let mut last_reset = now();
            let idle = idle_timeout(SHORT, async |idle| {
                let old_limit = now() + SHORT;
                while now() <= old_limit {
                    idle.reset();
                    // This fires what is due, and makes the simulator's time pass.
                    ringfence::task::check_cancelled()?;
                }
                last_reset = now();
                (0..resets).for_each(|_| idle.reset());
                forever().await
            });
            assert_eq!(cancellation(idle.await), (Reason::Deadline, "idle_timeout"));
            assert!(now() - last_reset >= SHORT);
        });
    }
}

#[test]
fn a_reset_counts_from_before_the_core_sleeps_and_leaves_a_later_timeout_alone() {
    with_simulator(|builder| {
        run(&builder, async {
            let (start, limit) = (now(), Duration::from_secs(10));
            let idle = idle_timeout(limit, async |idle| {
                sleep(limit / 2).await?;
                idle.reset();
                forever().await
            });
            assert_eq!(cancellation(idle.await).0, Reason::Deadline);
            assert_eq!((now() - start).as_secs(), 15);

            // The next timeout gets this one's place in the tree, while the reset is still pending.
            idle_timeout(SHORT, async |idle| Outcome::Ok(idle.reset())).await.unwrap();
            timeout(limit, sleep(limit / 2)).await.unwrap();
        });
    });
}

#[test]
fn an_interval_keeps_its_beat_skips_what_it_missed_and_loses_no_tick_to_a_cancel() {
    on_every_backend(async || {
        let mut beat = interval(SHORT).unwrap();
        let first = beat.tick().await.unwrap();
        sleep(SHORT * 3).await.unwrap();
        let overdue = beat.tick().await.unwrap();
        let next = beat.tick().await.unwrap();
        assert!(first < overdue && next > first + SHORT * 3 && now() >= next);
        assert_eq!((next - first).as_nanos() % SHORT.as_nanos(), 0);

        let (mut slow, start) = (interval(LONG).unwrap(), now());
        let refused = job(async |_, cancel| {
            cancel();
            Ok(slow.tick().await?)
        });
        refused.await.unwrap_err();
        assert!(slow.tick().await.unwrap() < start + LONG);
    });
}
