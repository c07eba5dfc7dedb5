//! The classic failures of concurrent programs, as `docs/failures.md` lists them.

use crate::{Gauge, Log, fail, forever, turns};
use ringfence::observe::stats;
use ringfence::time::{deadline, timeout};
use ringfence::{CancelHandle, Fault, Reason, ReportKind, scope};
use ringfence_testkit::{LONG, SHORT, on_every_backend, pair, poll_once, run, with_every_backend};
use std::pin::pin;
use std::sync::mpsc;
use std::{io, mem};

#[test]
fn a_handle_that_is_never_joined_loses_neither_the_child_nor_its_error() {
    on_every_backend(async || {
        let log = Log::default();
        let child = async |name| {
            turns(3).await?;
            log.push(name);
            io::Result::Ok(())
        };
        let all = scope("all").fail_fast(async |s| {
            drop(s.spawn("dropped", child("dropped")));
            mem::forget(s.spawn("forgotten", child("forgotten")));
            s.spawn("late", async { turns(9).await.map(|()| fail::<()>("unheard"))? });
            Ok(())
        });
        assert_eq!(all.await.unwrap_err().to_string(), "`late` failed: unheard");
        assert_eq!(log.take().len(), 2);
    });
}

#[test]
fn a_timeout_stops_the_work_and_not_only_the_wrapper() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let all = scope("all").fail_fast(async |s| -> io::Result<_> {
            let read = scope("read").fail_fast(async |inner| {
                inner.spawn("reader", async { server.recv(inner.pool()).await.map(drop) });
                Ok(())
            });
            let error = timeout(SHORT, async { io::Result::Ok(read.await?) }).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::TimedOut);
            assert_eq!((stats().tasks, stats().operations), (0, 0));
            // A reader that had been left running would take these.
            client.send_all(&b"next"[..]).await?;
            Ok(server.read_exact(s.pool(), 4).await?.to_vec())
        });
        assert_eq!(all.await.unwrap(), b"next");
    });
}

#[test]
fn a_child_that_swallows_cancellation_is_dropped_and_reported() {
    with_every_backend(|builder| {
        let (hook, reports) = mpsc::channel();
        let builder = builder.on_report(move |report| hook.send(report.clone()).unwrap());
        run(&builder, async {
            let all = scope("all").fail_fast(async |s| {
                s.spawn::<()>("stubborn", async {
                    loop {
                        let _ = forever::<()>().await;
                    }
                });
                turns(2).await?;
                fail::<()>("stop")
            });
            assert_eq!(all.await.unwrap_err().to_string(), "`all` failed: stop");
        });
        let report = reports.try_recv().unwrap();
        assert_eq!(report.kind(), ReportKind::IgnoredCancellation);
        assert!(report.path().ends_with(&["all", "stubborn"]));
    });
}

#[test]
fn fan_out_under_a_limit_takes_on_no_more_than_it_can_run() {
    on_every_backend(async || {
        let alive = Gauge::default();
        let all = scope("all").limit(8).fail_fast(async |s| {
            for _ in 0..100 {
                s.ready().await?;
                let alive = alive.enter();
                s.spawn("child", async move {
                    let _alive = alive;
                    turns(3).await
                });
            }
            Ok(())
        });
        all.await.unwrap();
        assert_eq!(alive.peak.get(), 8);
    });
}

#[test]
fn fail_fast_stops_the_sibling_and_collect_all_does_not() {
    on_every_backend(async || {
        let log = Log::default();
        let job = async |name| {
            if name == "bad" {
                return fail(name);
            }
            turns(5).await?;
            log.push(name);
            Ok(())
        };
        let fail_fast = scope("all").fail_fast(async |s| {
            s.spawn("good", job("good"));
            s.spawn("bad", job("bad"));
            Ok(())
        });
        assert_eq!(fail_fast.await.unwrap_err().failures().len(), 1);
        assert!(log.take().is_empty());

        let outcomes = scope("all").collect_all(["good", "bad"].map(job)).await.unwrap();
        assert!(matches!(outcomes[..], [Ok(()), Err(_)]));
        assert_eq!(log.take(), ["good"]);
    });
}

#[test]
fn endless_cleanup_is_stopped_with_all_that_it_started() {
    on_every_backend(async || {
        let all = scope("all").fail_fast(async |s| {
            s.defer("flush", SHORT, async {
                let retries = scope("retries").fail_fast(async |inner| {
                    inner.spawn("retry", forever::<()>());
                    Ok(())
                });
                Ok(retries.await?)
            });
            fail::<()>("first cause")
        });
        let error = all.await.unwrap_err();
        assert_eq!(stats().tasks, 0);
        assert_eq!(error.failures()[0].to_string(), "`all` failed: first cause");
        let [overrun] = error.cleanup_failures() else { panic!("{error:?}") };
        assert!(matches!((overrun.task(), overrun.fault()), ("flush", Fault::Overrun(_))));
    });
}

#[test]
fn shutdown_returns_only_after_release() {
    on_every_backend(async || {
        let ((client, server), log, stop) = (pair().await, Log::default(), CancelHandle::new());
        let mut service = pin!(scope("service").cancel_on(&stop).fail_fast(async |s| {
            let server = s.own(server);
            s.defer("goodbye", LONG, server.send_all(&b"bye"[..]));
            s.spawn("handler", log.hang::<()>("handler"));
            server.recv(s.pool()).await.map(drop)
        }));
        assert!(poll_once(service.as_mut()).await.is_pending());
        stop.cancel_with(Reason::Shutdown);
        assert_eq!(service.await.unwrap_err().cancelled().unwrap().reason(), Reason::Shutdown);

        assert_eq!(log.take(), ["handler stopped"]);
        assert_eq!((stats().tasks, stats().operations, stats().buffers), (0, 0, 0));
        let peer = scope("peer").timeout(LONG).fail_fast(async |s| -> io::Result<_> {
            assert_eq!(&*client.read_exact(s.pool(), 3).await?, b"bye");
            Ok(client.recv(s.pool()).await?.is_none())
        });
        assert!(peer.await.unwrap(), "the connection is still open");
    });
}

#[test]
fn no_layer_can_reset_the_deadline() {
    on_every_backend(async || {
        let request = scope("request").timeout(SHORT).fail_fast(async |_| -> io::Result<()> {
            let outer = deadline().unwrap();
            let client = scope("client").timeout(LONG).fail_fast(async |_| {
                timeout(LONG, async {
                    assert_eq!(deadline(), Some(outer));
                    forever().await
                })
                .await
            });
            Ok(client.await?)
        });
        assert_eq!(request.await.unwrap_err().to_string(), "`request` ran out of time");
    });
}

#[test]
fn the_manual_names_only_tests_that_are_here() {
    let table = include_str!("../../../docs/failures.md").lines();
    let last_cells = table.filter_map(|row| row.strip_suffix(" |")?.rsplit("| ").next());
    let names = Vec::from_iter(last_cells.filter_map(|cell| cell.split('`').nth(1)));
    assert_eq!(names.len(), 8);
    for name in names {
        assert!(include_str!("classic.rs").contains(&format!("#[test]\nfn {name}()")), "{name}");
    }
}
