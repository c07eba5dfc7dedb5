use crate::{look, ms, simulate};
use ringfence::observe::{CoreStatus, EntryState, Observer, TraceId, task_id};
use ringfence::time::{sleep, timeout};
use ringfence::{CancelHandle, Cancelled, Cores, Reason, Runtime, scope, shield};
use ringfence_testkit::*;
use std::io;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

#[test]
fn shows_what_a_request_waits_for_and_who_cancelled_it() {
    let observer = Observer::new();
    let trace = TraceId::new(0xabc).unwrap();
    let core = simulate(&observer, async {
        let (_client, server) = pair().await;
        let test = scope("server").fail_fast(async |s| -> io::Result<_> {
            let page = scope("page").trace(trace).timeout(ms(5000)).limit(2).fail_fast(
                async |s| -> io::Result<()> {
                    let _held = s.pool().alloc().await?;
                    s.spawn("profile", async { server.recv(s.pool()).await.map(drop) });
                    s.spawn(
                        "orders",
                        timeout(
                            ms(10),
                            shield("flush", ms(1000), async { Ok(sleep(ms(500)).await?) }),
                        ),
                    );
                    Ok(s.spawn("later", async { Ok(()) }).await?)
                },
            );
            s.spawn_background("request", async { Ok(page.await?) });
            sleep(ms(100)).await?;
            Ok(look(&observer).await)
        });
        test.await.unwrap()
    });

    let named = |name| core.entries.iter().find(|entry| entry.name == name).unwrap();
    let (page, profile) = (named("page"), named("profile"));
    assert_eq!(
        (page.buffers, page.parent, page.trace),
        (1, Some(named("request").id), Some(trace))
    );
    assert_eq!(
        (profile.parent, profile.trace, profile.state),
        (Some(page.id), Some(trace), EntryState::Waiting)
    );
    assert_eq!(
        (profile.age, profile.time_left, &profile.operations[..]),
        (ms(100), Some(ms(4900)), &["recv"][..])
    );
    assert_eq!((named("request").trace, named("later").state), (None, EntryState::Queued));
    let cancelled = named("timeout").cancelled.unwrap();
    assert_eq!((cancelled.reason(), cancelled.scope()), (Reason::Deadline, "timeout"));
    let flush = named("flush");
    assert_eq!(
        (flush.state, flush.time_left, &flush.waits[..]),
        (EntryState::CleaningUp, Some(ms(910)), &["sleep"][..])
    );

    let text = core.to_string();
    assert!(text.contains("profile: waiting, kernel recv, age 100.0ms, left 4.9s, id "), "{text}");
    assert!(text.contains("cancelled (deadline) by timeout"), "{text}");
}

#[test]
fn a_task_knows_the_id_that_a_snapshot_shows_for_it() {
    assert_eq!(task_id(), None);
    let observer = Observer::new();
    let test = scope("server").fail_fast(async |s| {
        s.spawn("curious", async { Ok((task_id(), look(&observer).await)) }).await
    });
    let (id, core) = simulate(&observer, test).unwrap();
    assert_eq!(id, Some(core.entries.iter().find(|entry| entry.name == "curious").unwrap().id));
}

#[test]
fn ten_thousand_like_siblings_fold_into_one_line_but_all_are_in_the_json() {
    let observer = Observer::new();
    let test = scope("server").fail_fast(async |s| {
        (0..10_000).for_each(|_| {
            drop(s.spawn_background("connection", timeout(LONG, sleep(Duration::MAX))))
        });
        s.spawn_background("odd \"one\"\n", sleep(Duration::MAX));
        sleep(ms(1)).await?;
        observer.snapshot(LONG).await
    });
    let snapshot = simulate(&observer, test).unwrap();

    let text = snapshot.to_string();
    assert!(text.contains("\n      connection x10000: waiting, age 1.0ms\n        timeout x10000: waiting, at sleep,"), "{text}");
    assert_eq!(text.lines().count(), 7, "{text}");
    let json: serde_json::Value = serde_json::from_str(&snapshot.to_json()).unwrap();
    let tasks = json["cores"][0]["tasks"].as_array().unwrap();
    assert_eq!(
        tasks
            .iter()
            .filter(|task| task["name"] == "connection" && task["parent_id"] == tasks[1]["id"])
            .count(),
        10_000
    );
    assert!(tasks.iter().any(|task| task["name"] == "odd \"one\"\n"));
}

#[test]
fn a_plain_thread_sees_every_sleeping_core_and_then_that_they_stopped() {
    with_real_backends(|builder| {
        let (observer, stop) = (Observer::new(), CancelHandle::new());
        let (started, have_started) = mpsc::channel();
        let cores = Cores::new().count(3).pin(false).runtime(builder.observer(&observer));
        thread::scope(|threads| {
            threads.spawn(|| {
                cores.run(async |_| -> io::Result<()> {
                    let idle = scope("idle").cancel_on(&stop).fail_fast(async |_| {
                        started.send(()).unwrap();
                        sleep(Duration::MAX).await
                    });
                    assert!(idle.await.is_err());
                    Ok(())
                })
            });
            assert_eq!(have_started.iter().take(3).count(), 3);
            let snapshot = observer.snapshot_blocking(LONG);
            stop.cancel();
            let seen =
                snapshot.cores.iter().map(|core| (core.core, core.status, core.entries[2].name));
            assert!(seen.eq((0..3).map(|core| (core, CoreStatus::Running, "idle"))), "{snapshot}");
        });
        let last = observer.snapshot_blocking(LONG).cores;
        assert_eq!(last.len(), 3);
        assert!(last.iter().all(|core| core.status == CoreStatus::Stopped
            && core.metrics.scopes["idle"].errors["request"] == 1));
    });
}

#[test]
fn a_snapshot_is_a_wait_like_any_other() {
    let observer = Observer::new();
    let _silent = Runtime::builder().observer(&observer).build().unwrap();
    let cut: Result<_, Cancelled> = simulate(&observer, timeout(ms(1), observer.snapshot(LONG)));
    assert_eq!(cut.unwrap_err().scope(), "timeout");
}
