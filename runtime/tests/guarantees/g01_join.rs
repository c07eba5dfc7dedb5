//! G1: a scope returns only after its children have ended and its operations have been reaped.

use crate::support::*;
use futures_util::future::{Either, select};
use ringfence::observe::stats;
use ringfence::task::yield_now;
use ringfence::time::{sleep, timeout, within};
use ringfence::{Reason, scope};
use ringfence_net::{TcpListener, TcpStream};
use ringfence_testkit::*;
use std::pin::pin;

#[test]
fn a_scope_waits_for_children_that_nobody_awaits_and_for_theirs() {
    on_every_backend(async || {
        let log = Log::default();
        let joined = job(async |s, _| {
            s.spawn("child", async {
                sleep(SHORT).await?;
                s.spawn("sibling", async {
                    sleep(SHORT).await.map(|()| log.note("sibling"))?;
                    Ok(())
                });
                log.run("child").await
            });
            log.run("body").await
        });
        joined.await.unwrap();
        assert_eq!(log.events(), ["body", "child", "sibling"]);
    });
}

/// Starts `operation`, lets it reach the kernel, and drops it as the loser of a `select`.
async fn lose_a_select(operation: impl Future) -> Outcome {
    assert!(matches!(select(pin!(operation), pin!(yield_now())).await, Either::Right(_)));
    assert_eq!(stats().operations, 1);
    Ok(())
}

#[test]
fn every_kind_of_scope_awaits_an_operation_whose_future_was_dropped() {
    on_every_backend(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let dropped = || lose_a_select(listener.accept());
        job(async |_, _| dropped().await).await.unwrap();
        assert_eq!(stats().operations, 0, "a body");
        job(async |s, _| Ok(drop(s.spawn("child", dropped())))).await.unwrap();
        assert_eq!(stats().operations, 0, "a child");
        job(async |s, _| Ok(s.defer("cleanup", LONG, dropped()))).await.unwrap();
        assert_eq!(stats().operations, 0, "a defer");
        timeout(LONG, dropped()).await.unwrap();
        assert_eq!(stats().operations, 0, "timeout");
        within(LONG, dropped()).await.unwrap().unwrap();
        assert_eq!(stats().operations, 0, "within");
        ringfence::shield("shield", LONG, dropped()).await.unwrap();
        assert_eq!(stats().operations, 0, "shield");
    });
}

#[test]
fn a_failed_scope_has_reaped_the_operations_of_the_siblings() {
    on_every_backend(async || {
        let (client, server) = narrow_pair().await;
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let failed = job(async |s, _| {
            s.spawn("accept", listener.accept());
            s.spawn("recv", client.recv(s.pool()));
            s.spawn("send", client.send_all(patterned(TOO_MUCH)));
            wait_until(|| client.bytes_sent() > 0).await;
            assert_eq!(stats().operations, 3);
            fail("enough").await
        });
        assert_eq!(names(failed.await.unwrap_err().failures()), ["job"]);
        assert_eq!((stats().tasks, stats().operations), (0, 0));
        drop(server);
    });
}

#[test]
fn an_operation_belongs_to_the_scope_that_first_polled_it() {
    on_every_backend(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let mut made_outside = pin!(listener.accept());
        assert_eq!(cancellation(timeout(SHORT, &mut made_outside).await).0, Reason::Deadline);
        assert_eq!(stats().operations, 0);

        let mut started_outside = pin!(listener.accept());
        assert!(poll_once(started_outside.as_mut()).await.is_pending());
        assert_eq!(cancellation(timeout(SHORT, &mut started_outside).await).0, Reason::Deadline);
        assert_eq!(stats().operations, 1);
        let _client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        started_outside.await.unwrap();
    });
}

#[test]
fn an_operation_that_lives_on_sheds_the_old_deadline() {
    on_every_backend(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let mut accept = pin!(listener.accept());
        assert!(within(SHORT, poll_once(accept.as_mut())).await.unwrap().is_pending());
        sleep(SHORT * 2).await.unwrap();
        assert_eq!(stats().operations, 1);
        let _client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        accept.await.unwrap();
    });
}

#[test]
fn an_operation_that_lives_on_is_cancelled_with_the_parent() {
    on_every_backend(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let parent = job(async |_, cancel| {
            let mut accept = pin!(listener.accept());
            assert!(within(LONG, poll_once(accept.as_mut())).await?.is_pending());
            cancel();
            assert_eq!(cancellation(accept.await), (Reason::Request, "job"));
            Ok(())
        });
        parent.await.unwrap_err();
    });
}

#[test]
fn a_standing_receive_ends_with_the_scope_of_its_pool() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        for _ in 0..2 {
            client.send_all("x").await.unwrap();
            with_pool(async |pool| timeout(LONG, server.recv(pool)).await.map(drop)).await;
            assert_eq!(stats().operations, 0);
        }
    });
}

#[test]
fn a_timeout_that_cancels_a_standing_receive_awaits_its_end() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        with_pool(async |pool| {
            client.send_all("x").await?;
            server.recv(pool).await?;
            timeout(SHORT, server.recv(pool)).await.unwrap_err();
            assert_eq!(stats().operations, 0);
            Ok(())
        })
        .await;
    });
}

#[test]
fn a_standing_receive_stays_armed_across_timeouts_that_succeed() {
    with_io_uring(|builder| {
        run(&builder, async {
            let (mut client, server) = pair_with_std().await;
            let before = stats().operations_started;
            let standing = with_pool(async |pool| {
                for _ in 0..10 {
                    std::io::Write::write_all(&mut client, b"x")?;
                    timeout(LONG, server.recv(pool)).await?;
                }
                Ok(stats().operations == 1)
            });
            // Before Linux 6.17 nothing stands, and each call is one operation.
            let expected = if standing.await { 1 } else { 10 };
            assert_eq!(stats().operations_started - before, expected);
        })
    });
}

#[test]
fn a_background_child_is_cancelled_and_joined_after_the_others() {
    on_every_backend(async || {
        let (log, listener) = (Log::default(), TcpListener::bind(ANY_PORT).unwrap());
        let served = scope("served").limit(1).fail_fast(async |s| {
            s.spawn_background("accept", holding(log.on_drop("background"), listener.accept()));
            s.spawn("work", holding(log.on_drop("work"), async { Ok(sleep(SHORT).await?) }));
            Ok(7)
        });
        assert_eq!(served.await.unwrap(), 7);
        assert_eq!((log.events(), stats().operations), (vec!["work", "background"], 0));
    });
}

#[test]
fn block_on_awaits_what_its_future_left_cancelled() {
    on_every_backend(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        lose_a_select(listener.accept()).await.unwrap();
    });
}
