//! G10: resources outlive children. What must not compile is in `tests/compile_fail`.

use crate::support::*;
use ringfence::observe::stats;
use ringfence::time::sleep;
use ringfence::{ReportKind, Scope, scope};
use ringfence_testkit::*;
use std::io;

/// Gives a scope one of everything, in an order unlike that in which they must go.
fn furnish<'s, 'env>(s: &'s Scope<'s, 'env, io::Error>, log: &'env Log) {
    s.defer("first", LONG, holding(log.on_drop("first defer"), async { Ok(sleep(SHORT).await?) }));
    s.own(log.on_drop("first owned"));
    s.spawn("unclaimed", async { Ok(log.on_drop("result")) });
    s.own(log.on_drop("second owned"));
    s.defer("second", LONG, holding(log.on_drop("second defer"), async { Ok(()) }));
}

const ORDER: [&str; 6] =
    ["result", "child", "second defer", "first defer", "second owned", "first owned"];

#[test]
fn results_then_defers_then_owned_values_however_the_scope_ends() {
    on_every_backend(async || {
        for ending in ["success", "failure", "cancel", "panic"] {
            let log = Log::default();
            let ended = job(async |s, cancel| {
                furnish(s, &log);
                settle().await?;
                s.spawn("child", holding(log.on_drop("child"), async { Ok(sleep(SHORT).await?) }));
                match ending {
                    "failure" => fail("no").await,
                    "cancel" => Ok(cancel()),
                    "panic" => panics("boom").await,
                    _ => Ok(()),
                }
            });
            match ending {
                "panic" => assert_eq!(panic_of(ended).await, "boom"),
                _ => assert_eq!(ended.await.is_ok(), ending == "success"),
            }
            assert_eq!(log.events(), ORDER, "{ending}");
        }
    });
}

#[test]
fn a_dropped_scope_keeps_the_order_though_a_destructor_panics() {
    let skipped = ["job/second", "job/first"].map(|path| (ReportKind::SkippedCleanup, path));
    for bomb in [false, true] {
        reporting(&skipped, async || {
            let log = Log::default();
            let mut dropped = Box::pin(job(async |s, _| {
                furnish(s, &log);
                let held = (OnDrop(move || assert!(!bomb, "boom")), log.on_drop("child"));
                Ok(drop(s.spawn("child", holding(held, forever()))))
            }));
            assert!(poll_once(dropped.as_mut()).await.is_pending());
            match bomb {
                true => assert_eq!(panic_of(async { drop(dropped) }).await, "boom"),
                false => drop(dropped),
            }
            assert_eq!(log.events(), ORDER);
        });
    }
}

#[test]
fn a_panic_in_a_defer_or_an_owned_value_keeps_the_order() {
    reporting(&[(ReportKind::Panic, "job")], async || {
        let log = Log::default();
        let ended = job(async |s, _| {
            furnish(s, &log);
            s.own(OnDrop(|| panic!("owned")));
            s.defer("panicking", LONG, panics("defer"));
            settle().await?;
            log.run("child").await
        });
        assert_eq!(panic_of(ended).await, "defer");
        assert_eq!(log.events(), ORDER);
    });
}

#[test]
fn a_defer_can_use_a_value_that_was_owned_after_it_and_the_pool() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let goodbye = job(async |s, _| {
            let (give, take) = futures_channel::oneshot::channel();
            s.defer("goodbye", LONG, async {
                let stream: &ringfence_net::TcpStream = take.await.unwrap();
                let mut buf = s.pool().alloc().await?;
                assert_eq!(buf.append(b"bye"), 3);
                stream.send_all(buf).await
            });
            Ok(give.send(s.own(client)).unwrap())
        });
        goodbye.await.unwrap();
        assert_eq!(with_pool(async |pool| recv_to_end(&server, pool).await).await, b"bye");
    });
}

#[test]
fn a_pool_closes_after_the_owned_values() {
    on_every_backend(async || {
        let outer = scope("outer").buffer_limit(4).fail_fast(async |outer| {
            let pool = outer.pool();
            let inner = scope("inner").reserve_buffers(3).fail_fast(async |s| {
                s.own(OnDrop(move || assert_eq!(pool.held(), 3)));
                Outcome::Ok(())
            });
            inner.await?;
            Outcome::Ok(pool.held())
        });
        assert_eq!(outer.await.unwrap(), 0);
    });
}

#[test]
fn the_buffer_of_a_dropped_scope_stays_until_its_send_is_reaped() {
    on_every_backend(async || {
        let (client, _server) = pair().await;
        let mut dropped = Box::pin(job(async |s, _| {
            let mut buf = s.pool().alloc().await?;
            buf.append_zeros(100);
            client.send_all(buf).await
        }));
        assert!(poll_once(dropped.as_mut()).await.is_pending());
        drop(dropped);
        assert_eq!((stats().operations, stats().buffers), (1, 1));
    });
}

#[test]
fn a_defer_from_cleanup_cannot_run_and_fails_the_scope() {
    reporting(&[(ReportKind::SkippedCleanup, "job/late")], async || {
        let late = job(async |s, _| {
            Ok(s.defer("cleanup", LONG, async { Ok(s.defer("late", LONG, panics("it ran"))) }))
        });
        assert_eq!(names(late.await.unwrap_err().cleanup_failures()), ["late"]);
    });
}
