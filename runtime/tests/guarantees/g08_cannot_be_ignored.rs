//! G8: cancellation cannot be ignored, and cleanup gets only the grace that it names.

use crate::support::*;
use futures_util::StreamExt;
use futures_util::future::{join, join_all, select};
use futures_util::stream::FuturesUnordered;
use ringfence::observe::stats;
use ringfence::task::{cancellable, check_cancelled, yield_now};
use ringfence::time::{deadline, interval, now, sleep, timeout, within};
use ringfence::{Fault, Reason, ReportKind, scope, shield};
use ringfence_net::TcpListener;
use ringfence_testkit::*;
use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

/// Far more rounds than the runtime allows. A test that gets here fails, and does not hang.
const RUNAWAY: u32 = 20_000;

async fn swallow(rounds: &Cell<u32>, wait: impl AsyncFn()) -> Outcome {
    loop {
        wait().await;
        rounds.update(|count| count + 1);
        assert!(rounds.get() < RUNAWAY, "the task ignored its cancellation");
    }
}

#[test]
fn tasks_that_wait_only_for_foreign_futures_are_dropped_innermost_first() {
    reporting(&[], async || {
        let log = Log::default();
        let inner = job(async |s, _| {
            s.spawn("leaf", holding(log.on_drop("leaf"), foreign()));
            holding(log.on_drop("inner body"), foreign()).await
        });
        let outer = scope("outer").timeout(SHORT).fail_fast(async |s| {
            s.spawn("middle", holding(log.on_drop("middle"), async { Ok(inner.await?) }));
            holding(log.on_drop("outer body"), foreign()).await
        });
        assert_eq!(cancellation(outer.await), (Reason::Deadline, "outer"));
        assert_eq!(log.events(), ["leaf", "inner body", "middle", "outer body"]);
    });
}

#[test]
fn a_foreign_future_that_keeps_waking_itself_is_dropped() {
    on_real_backends(async || {
        let restless = poll_fn(|cx| {
            cx.waker().wake_by_ref();
            Poll::<()>::Pending
        });
        assert_eq!(cancellation(within(SHORT, restless).await).0, Reason::Deadline);
    });
}

#[test]
fn a_task_that_was_told_and_then_waits_elsewhere_is_dropped() {
    reporting(&[], async || {
        let (log, listener) = (Log::default(), TcpListener::bind(ANY_PORT).unwrap());
        let stubborn = timeout(SHORT, async {
            listener.accept().await.unwrap_err();
            cancellable("elsewhere", foreign()).await.unwrap_err();
            log.note("told");
            holding(log.on_drop("dropped"), foreign()).await
        });
        stubborn.await.unwrap_err();
        assert_eq!(log.events(), ["told", "dropped"]);
    });
}

#[test]
fn a_task_that_swallows_cancelled_yields_after_64_refusals_and_is_dropped_after_64_polls() {
    reporting(&[(ReportKind::IgnoredCancellation, "job/stubborn")], async || {
        let (refusals, polls) = (Cell::new(0), Cell::new(0));
        let cancelled = job(async |s, cancel| {
            s.spawn("stubborn", async {
                let mut stubborn = pin!(swallow(&refusals, async || _ = yield_now().await));
                poll_fn(|cx| {
                    assert_eq!(refusals.get(), 64 * polls.replace(polls.get() + 1));
                    stubborn.as_mut().poll(cx)
                })
                .await
            });
            Ok(cancel())
        });
        cancelled.await.unwrap_err();
        assert_eq!(polls.get(), 64);
    });
}

#[test]
fn a_timeout_drops_a_future_that_swallows_cancelled() {
    reporting(&[(ReportKind::IgnoredCancellation, "timeout")], async || {
        let (listener, rounds) = (TcpListener::bind(ANY_PORT).unwrap(), Cell::new(0));
        let stubborn = timeout(SHORT, swallow(&rounds, async || drop(listener.accept().await)));
        assert_eq!(cancellation(stubborn.await).0, Reason::Deadline);
    });
}

#[test]
fn a_loop_that_respawns_a_refused_child_is_dropped() {
    reporting(&[(ReportKind::IgnoredCancellation, "restarts")], async || {
        let rounds = Cell::new(0);
        let restarts = scope("restarts").timeout(SHORT).fail_fast(async |s| {
            swallow(&rounds, async || _ = s.spawn("worker", forever()).await).await
        });
        assert_eq!(cancellation(restarts.await), (Reason::Deadline, "restarts"));
    });
}

#[test]
fn an_endless_loop_of_shields_ends_with_the_grace_and_the_refused_one_is_named() {
    let reports =
        [(ReportKind::SkippedCleanup, "job/pause"), (ReportKind::IgnoredCancellation, "job")];
    for (chains, waits) in [(1, true), (2, true), (1, false)] {
        reporting_on(Backends::Simulator, &reports, async || {
            let start = now();
            let chain = async || loop {
                let pause = async { if waits { yield_now().await } else { Ok(()) } };
                let _ = shield("pause", SHORT * 40, pause).await;
            };
            let chained = job(async |_, cancel| {
                cancel();
                Ok(join_all((0..chains).map(|_| chain())).await.len())
            });
            assert_eq!(names(chained.await.unwrap_err().cleanup_failures()), ["pause"]);
            assert!(now() - start >= SHORT * 40, "a shield was refused within the grace");
        });
    }
}

#[test]
fn a_cancelled_task_flushes_any_number_of_records_with_a_shield_each() {
    reporting(&[], async || {
        let flushed = Cell::new(0);
        let flushing = job(async |_, cancel| {
            cancel();
            forever().await.unwrap_err();
            for record in 0..5000 {
                let write = async { if record % 10 == 0 { yield_now().await } else { Ok(()) } };
                shield("flush", LONG, write).await?;
                flushed.update(|count| count + 1);
            }
            Ok(())
        });
        assert_eq!(cancellation(flushing.await), (Reason::Request, "job"));
        assert_eq!(flushed.get(), 5000);
    });
}

#[test]
fn every_member_of_a_cancelled_futures_unordered_cleans_up_whether_it_had_started_or_not() {
    for has_started in [true, false] {
        reporting(&[], async || {
            let (started, cleaned) = (Cell::new(0), Cell::new(0));
            let member = async || {
                started.update(|count| count + 1);
                forever().await.unwrap_err();
                shield("clean", LONG, sleep(SHORT)).await.unwrap();
                cleaned.update(|count| count + 1);
            };
            let members = job(async |s, cancel| {
                s.spawn("members", async {
                    FuturesUnordered::from_iter((0..10_000).map(|_| member())).count().await;
                    Ok(())
                });
                while has_started && started.get() < 10_000 {
                    yield_now().await?;
                }
                Ok(cancel())
            });
            members.await.unwrap_err();
            assert_eq!(cleaned.get(), 10_000);
        });
    }
}

#[test]
fn a_first_shield_is_granted_however_long_ago_the_cancellation_was() {
    with_simulator(|builder| {
        run(&builder, async {
            let log = Log::default();
            let slow = job(async |s, _| {
                s.defer("slow", LONG, async { Ok(sleep(LONG / 2).await?) });
                forever().await
            });
            let late = timeout(SHORT, async {
                slow.await.unwrap_err();
                shield("first", SHORT, log.run("first")).await?;
                shield("second", SHORT, async { Outcome::Ok(sleep(SHORT / 2).await?) }).await?;
                shield("third", SHORT, async { Outcome::Ok(sleep(SHORT * 3 / 4).await?) }).await?;
                shield("fourth", SHORT, log.run("fourth")).await
            });
            late.await.unwrap_err();
            assert_eq!(log.events(), ["first", "fourth"]);
        });
    });
}

#[test]
fn a_shield_gets_its_whole_grace_beside_a_loop_that_swallows_cancelled() {
    reporting(&[(ReportKind::IgnoredCancellation, "job")], async || {
        let (log, rounds) = (Log::default(), Cell::new(0));
        let mixed = job(async |_, cancel| {
            cancel();
            let flush = shield("flush", LONG, async {
                wait_until(|| rounds.get() >= 64 * 64).await;
                sleep(SHORT).await?;
                log.run("flushed").await
            });
            join(flush, swallow(&rounds, async || _ = yield_now().await)).await.0
        });
        mixed.await.unwrap_err();
        assert_eq!(log.events(), ["flushed"]);
    });
}

#[test]
fn a_cancelled_heartbeat_beats_at_most_once() {
    for (is_interval, was_waiting) in [(true, true), (true, false), (false, true), (false, false)] {
        reporting(&[(ReportKind::IgnoredCancellation, "job/heart")], async || {
            let (beats, mut hourly) = (Cell::new(0), interval(LONG * 60).unwrap());
            hourly.tick().await.unwrap();
            let beating = job(async |s, cancel| {
                s.spawn::<()>("heart", async {
                    loop {
                        match is_interval {
                            true => drop(select(pin!(hourly.tick()), pin!(foreign())).await),
                            false => {
                                drop(select(Box::pin(sleep(LONG * 60)), pin!(foreign())).await)
                            }
                        }
                        beats.update(|count| count + 1);
                    }
                });
                if was_waiting {
                    settle().await?;
                }
                Ok(cancel())
            });
            beating.await.unwrap_err();
            assert_eq!(beats.get(), 1);
        });
    }
}

#[test]
fn a_timer_that_has_refused_still_works_in_a_shield_and_others_still_refuse() {
    reporting(&[], async || {
        let mut ticks = interval(SHORT).unwrap();
        let cancelled = job(async |_, cancel| {
            cancel();
            ticks.tick().await.unwrap_err();
            sleep(LONG).await.unwrap_err();
            sleep(LONG).await.unwrap_err();
            shield("tick", LONG, ticks.tick()).await.unwrap();
            Ok(())
        });
        cancelled.await.unwrap_err();
        ticks.tick().await.unwrap();
    });
}

#[test]
fn many_shields_at_once_all_run() {
    reporting(&[], async || {
        let flushed = job(async |_, cancel| {
            cancel();
            Ok(join_all((0..500).map(|_| shield("flush", LONG, sleep(SHORT)))).await)
        });
        assert!(flushed.await.unwrap().iter().all(Result::is_ok));
    });
}

#[test]
fn a_flush_within_its_grace_arrives_and_one_that_never_ends_is_stopped_and_named() {
    reporting(&[(ReportKind::Overrun, "job/b/stuck")], async || {
        let ((client, server), listener) = (pair().await, TcpListener::bind(ANY_PORT).unwrap());
        let start = now();
        let stopping = job(async |s, cancel| {
            s.spawn("a", async {
                forever().await.unwrap_err();
                let flush = async {
                    sleep(SHORT).await?;
                    client.send_all("flushed").await
                };
                shield("flush", LONG, flush).await
            });
            s.spawn("b", shield("stuck", SHORT * 2, listener.accept()));
            sleep(SHORT).await?;
            Ok(cancel())
        });
        let error = stopping.await.unwrap_err();
        assert!(now() - start >= SHORT * 3, "the grace began before the cancellation");
        assert_eq!((names(error.failures()), stats().operations), (vec!["b"], 0));
        drop(client);
        assert_eq!(with_pool(async |pool| recv_to_end(&server, pool).await).await, b"flushed");
    });
}

#[test]
fn a_shield_keeps_its_operation_and_the_cancellation_is_back_after_it() {
    reporting(&[], async || {
        let ((client, server), log) = (pair().await, Log::default());
        let cancelled = job(async |s, cancel| {
            let recv = shield("recv", LONG, server.read_exact(s.pool(), 1));
            let send = shield("send", LONG, async {
                cancel();
                check_cancelled()?;
                settle().await?;
                client.send_all("x").await
            });
            let (received, sent) = join(recv, send).await;
            sent.and(received)?;
            log.note("exchanged");
            forever().await
        });
        assert_eq!(cancellation(cancelled.await), (Reason::Request, "job"));
        assert_eq!(log.events(), ["exchanged"]);
    });
}

#[test]
fn a_shield_that_nothing_cancels_has_no_limit() {
    reporting(&[], async || shield("work", Duration::ZERO, sleep(SHORT)).await.unwrap());
}

#[test]
fn a_defer_runs_after_the_deadline_with_a_deadline_of_its_own() {
    reporting(&[], async || {
        let log = Log::default();
        let late = scope("late").timeout(SHORT).fail_fast(async |s| {
            s.defer("cleanup", LONG, async {
                assert!(deadline().unwrap() > now() + LONG / 2);
                sleep(SHORT).await?;
                log.run("cleaned").await
            });
            forever().await
        });
        assert!(late.await.unwrap_err().cleanup_failures().is_empty());
        assert_eq!(log.events(), ["cleaned"]);
    });
}

#[test]
fn a_defer_that_overruns_is_stopped_and_the_next_still_runs() {
    let overruns = [(ReportKind::Overrun, "job/foreign"), (ReportKind::Overrun, "job/ours")];
    reporting(&overruns, async || {
        let log = Log::default();
        let overrun = job(async |s, _| {
            s.defer("next", LONG, log.run("next"));
            s.defer("ours", SHORT, forever());
            Ok(s.defer("foreign", SHORT, foreign()))
        });
        let error = overrun.await.unwrap_err();
        assert_eq!(names(error.cleanup_failures()), ["foreign", "ours"]);
        assert!(error.cleanup_failures().iter().all(|f| matches!(f.fault(), Fault::Overrun(_))));
        assert_eq!(log.events(), ["next"]);
    });
}

#[test]
fn a_cancelled_task_is_kept_while_a_scope_inside_it_cleans_up() {
    let ignored = (ReportKind::IgnoredCancellation, "timeout/job/stubborn");
    let overrun = (ReportKind::Overrun, "timeout/job/stubborn");
    reporting(&[ignored, overrun], async || {
        let (log, rounds) = (Log::default(), Cell::new(0));
        let inner = job(async |s, _| {
            s.defer("last", LONG, log.run("last"));
            s.defer("stubborn", SHORT, swallow(&rounds, async || drop(forever().await)));
            forever().await
        });
        timeout(SHORT, async { Outcome::Ok(inner.await?) }).await.unwrap_err();
        assert_eq!(log.events(), ["last"]);
    });
}
