//! Each metric, driven to a known value on the simulator.

use crate::{look, ms, simulate};
use ringfence::observe::{Distribution, Metrics, Observer};
use ringfence::sync::{Semaphore, channel};
use ringfence::time::{sleep, timeout, within};
use ringfence::{CancelHandle, Cancelled, Reason, Runtime, scope, shield};
use ringfence_testkit::*;
use std::future::pending;
use std::io::{self, Write};
use std::pin::pin;
use std::process::{Command, Stdio};

fn observer() -> Observer {
    Observer::builder().histograms(true).build()
}

/// The metrics after `test` has run.
fn after(test: impl Future) -> Metrics {
    let observer = observer();
    simulate(&observer, test);
    observer.snapshot_blocking(LONG).cores.remove(0).metrics
}

/// The metrics 15 ms into `test`, and after it.
fn during_and_after(test: impl Future) -> (Metrics, Metrics) {
    let observer = observer();
    let both = scope("test").fail_fast(async |s| {
        s.spawn("subject", async {
            test.await;
            Ok(())
        });
        sleep(ms(15)).await?;
        Ok::<_, Cancelled>(look(&observer).await.metrics)
    });
    (simulate(&observer, both).unwrap(), observer.snapshot_blocking(LONG).cores.remove(0).metrics)
}

/// The count, and the sum in thousandths.
fn totals(values: &Distribution) -> (u64, i64) {
    (values.count, (values.sum * 1000.0).round() as i64)
}

#[test]
fn active_children_and_fan_out() {
    let (during, after) =
        during_and_after(scope("page").fail_fast(async |s| -> Result<_, Cancelled> {
            [10, 20, 30].into_iter().for_each(|millis| drop(s.spawn("child", sleep(ms(millis)))));
            Ok(())
        }));
    assert_eq!(
        (during.scopes["page"].active_children, after.scopes["page"].active_children),
        (2, 0)
    );
    let fan_out = &after.scopes["page"].fan_out;
    assert_eq!(
        (fan_out.count, fan_out.sum, &fan_out.buckets[..3]),
        (1, 3.0, &[(1.0, 0), (2.0, 0), (4.0, 1)][..])
    );
}

#[test]
fn duration_cancel_to_join_and_tasks_running_after_cancellation() {
    let (during, after) = during_and_after(scope("page").timeout(ms(10)).fail_fast(async |s| {
        s.spawn("prompt", sleep(LONG));
        s.spawn("slow", shield("flush", LONG, sleep(ms(40)))).await
    }));
    assert_eq!(
        (during.scopes["page"].cancelled_children, after.scopes["page"].cancelled_children),
        (1, 0)
    );
    assert_eq!(totals(&after.scopes["page"].duration), (1, 40));
    assert_eq!(totals(&after.scopes["page"].cancel_to_join), (1, 30));
}

#[test]
fn the_budget_that_each_layer_got_and_used() {
    let metrics = after(scope("page").timeout(ms(100)).fail_fast(async |_| {
        sleep(ms(20)).await?;
        scope("query")
            .timeout(LONG)
            .fail_fast(async |_| sleep(ms(20)).await)
            .await
            .map_err(|error| error.into_cause())
    }));
    let (page, query) = (&metrics.scopes["page"], &metrics.scopes["query"]);
    assert_eq!([&page.budget, &page.budget_used].map(totals), [(1, 100), (1, 400)]);
    assert_eq!([&query.budget, &query.budget_used].map(totals), [(1, 80), (1, 250)]);
}

#[test]
fn error_group_size_and_first_cause() {
    let metrics = after(async {
        let fails = async || Err::<(), _>(io::Error::other("down"));
        let _ = scope("page")
            .fail_fast(async |s| {
                s.spawn("a", fails());
                s.spawn("b", fails());
                Ok(())
            })
            .await;
        let _ = scope("page").timeout(ms(1)).fail_fast(async |_| sleep(LONG).await).await;
        let _ = timeout(ms(1), sleep(LONG)).await;
    });
    let page = &metrics.scopes["page"];
    assert_eq!(page.errors, [("deadline", 1), ("failure", 1)].into());
    assert_eq!((page.error_size.count, page.error_size.sum), (2, 2.0));
    assert_eq!(metrics.scopes["timeout"].errors, [("deadline", 1)].into());
}

#[test]
fn queue_length_and_wait_at_semaphores_channels_limits_and_pools() {
    let (semaphore, (sender, receiver)) = (Semaphore::new(1), channel::<u8>(1));
    let (during, after) =
        during_and_after(scope("page").limit(4).buffer_limit(1).fail_fast(async |s| {
            let held = (semaphore.acquire().await?, s.pool().alloc().await?);
            s.spawn("permit", async { semaphore.acquire().await.map(drop) });
            s.spawn("permit", async { semaphore.acquire().await.map(drop) });
            s.spawn("buffer", async { s.pool().alloc().await.map(drop) });
            s.spawn("message", async { receiver.recv().await.map(drop) });
            s.spawn("queued", async { Ok(()) });
            sleep(ms(30)).await?;
            drop((held, sender));
            Ok::<_, Cancelled>(())
        }));
    for (wait, waiters) in [("semaphore", 2), ("pool", 1), ("channel recv", 1), ("limit", 1)] {
        assert_eq!(during.scopes["page"].waits[wait].queued, waiters, "{wait}");
        let after = &after.scopes["page"].waits[wait];
        assert_eq!(
            (after.queued, totals(&after.time)),
            (0, (waiters, 30 * waiters as i64)),
            "{wait}"
        );
    }
}

#[test]
fn the_time_that_shutdown_took_to_join() {
    let stop = CancelHandle::new();
    let metrics = after(scope("server").cancel_on(&stop).fail_fast(async |_| {
        sleep(ms(100)).await?;
        stop.cancel_with(Reason::Shutdown);
        shield("flush", LONG, sleep(ms(7))).await
    }));
    assert_eq!((metrics.shutdown_join, after(sleep(ms(1))).shutdown_join), (Some(ms(7)), None));
}

#[test]
fn tasks_handed_to_a_service_scope() {
    let metrics = after(scope("service").fail_fast(async |s| {
        let spawner = s.spawner();
        (0..3).try_for_each(|_| spawner.spawn("job", async {}))
    }));
    let service = &metrics.scopes["service"];
    assert_eq!(service.service_tasks, 3);
    assert!(metrics.scopes.values().all(|scope| scope.dropped == 0), "{metrics:?}");
}

#[test]
fn orphans() {
    let metrics = after(async {
        let waits = |name| scope(name).fail_fast(async |_| sleep(LONG).await);
        assert!(poll_once(pin!(waits("dropped"))).await.is_pending());
        let mut forgotten = Box::pin(waits("forgotten"));
        assert!(poll_once(forgotten.as_mut()).await.is_pending());
        leak(forgotten);
        within(ms(1), pending::<()>()).await.unwrap_err();
    });
    let counts = |name| {
        (
            metrics.scopes[name].dropped,
            metrics.scopes[name].forgotten,
            metrics.scopes[name].forced_drops,
        )
    };
    assert_eq!(["dropped", "forgotten", "within"].map(counts), [(1, 0, 0), (0, 1, 0), (0, 0, 1)]);
}

/// Forgets a value in a way that a leak checker accepts.
fn leak<T>(value: T) {
    static KEPT: std::sync::atomic::AtomicPtr<()> =
        std::sync::atomic::AtomicPtr::new(std::ptr::null_mut());
    KEPT.store(Box::into_raw(Box::new(value)).cast(), std::sync::atomic::Ordering::Relaxed);
}

#[test]
fn operations_in_flight_and_cancels() {
    let (during, after) = during_and_after(scope("reads").fail_fast(async |s| -> io::Result<()> {
        let (_client, server) = pair().await;
        timeout(ms(1000), server.recv(s.pool())).await.map(drop)
    }));
    assert_eq!((during.stats.operations, during.stats.cancels_sent), (1, 0));
    let stats = after.stats;
    assert_eq!(
        (stats.operations, stats.operations_started, stats.cancels_won, stats.cancels_lost),
        (0, 3, 1, 0)
    );
    assert!(stats.cancels_sent >= 1);
}

/// Which side wins a race, and when the ring is empty, is the seed's choice.
#[test]
fn lost_cancels_are_the_sends_that_went_out_and_some_seed_empties_the_ring() {
    let (mut lost, mut empty_rings) = (0, 0);
    for seed in 0..300 {
        let race = scope("race").fail_fast(async |s| -> io::Result<_> {
            let (client, server) = s.own(pair().await);
            let send = s.spawn_optional("send", client.send_all("x"));
            for _ in 0..2 {
                ringfence::task::yield_now().await?;
            }
            let was_in_flight = ringfence::observe::stats().operations == 1;
            send.cancel();
            let sent = send.await?.is_ok();
            let stats = ringfence::observe::stats();
            assert_eq!(
                (stats.cancels_lost, stats.cancels_won),
                ((was_in_flight && sent).into(), (!sent).into()),
                "seed {seed}"
            );
            if sent {
                server.recv(s.pool()).await?;
            }
            Ok((stats.cancels_lost, ringfence::observe::stats().empty_buffer_rings))
        });
        let counts = Runtime::builder().simulate(seed).build().unwrap().block_on(race).unwrap();
        (lost, empty_rings) = (lost + counts.0, empty_rings + counts.1);
    }
    assert!(lost > 0 && empty_rings > 0, "{lost} lost cancels, {empty_rings} empty rings");
}

/// The simulator has no queues to overflow.
#[test]
fn queue_overflows() {
    with_io_uring(|builder| {
        let sends = scope("sends").fail_fast(async |s| -> io::Result<_> {
            let mut streams = Vec::new();
            for _ in 0..9 {
                streams.push(s.own(pair().await));
            }
            let before = ringfence::observe::stats().queue_overflows;
            // All in one poll, so that one turn gets them.
            let mut sends = Vec::from_iter(streams.iter().map(|it| Box::pin(it.0.send_all("x"))));
            let mut unheard = std::task::Context::from_waker(std::task::Waker::noop());
            assert!(sends.iter_mut().all(|send| send.as_mut().poll(&mut unheard).is_pending()));
            for send in sends {
                send.await?;
            }
            Ok(ringfence::observe::stats().queue_overflows - before)
        });
        assert_eq!(builder.queue_sizes(4, 64).build().unwrap().block_on(sends).unwrap(), 2);
    });
}

#[test]
fn histograms_stay_empty_unless_asked_for() {
    let observer = Observer::new();
    simulate(&observer, timeout(ms(1), sleep(LONG))).unwrap_err();
    let timeouts = &observer.snapshot_blocking(LONG).cores[0].metrics.scopes["timeout"];
    assert_eq!((timeouts.errors["deadline"], timeouts.duration.count), (1, 0));
}

#[test]
fn promtool_accepts_every_metric() {
    let (observer, stop) = (observer(), CancelHandle::new());
    let server =
        scope("a \"scope\"\\\n").cancel_on(&stop).timeout(LONG).limit(1).fail_fast(async |s| {
            (0..2).for_each(|_| drop(s.spawn("child", sleep(LONG))));
            stop.cancel_with(Reason::Shutdown);
            sleep(LONG).await
        });
    simulate(&observer, server).unwrap_err();
    let text = observer.snapshot_blocking(LONG).to_prometheus();
    assert!(
        text.contains(
            r#"ringfence_scope_errors_total{core="0",scope="a \"scope\"\\\n",cause="shutdown"} 1"#
        ),
        "{text}"
    );
    assert_eq!(text.matches("# TYPE ringfence_").count(), 26, "{text}");

    let promtool = Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let Ok(mut promtool) = promtool else { return skip("promtool is not installed") };
    promtool.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    let verdict = promtool.wait_with_output().unwrap();
    assert!(verdict.status.success(), "{}", String::from_utf8_lossy(&verdict.stderr));
}
