//! G3: in a cancelled scope every wait fails at once, and says why.

use crate::support::*;
use ringfence::observe::stats;
use ringfence::task::{cancellable, check_cancelled, yield_now};
use ringfence::time::{idle_timeout, interval, now, sleep, sleep_until, timeout, within};
use ringfence::{CancelHandle, Cancelled, Reason, scope};
use ringfence_net::{TcpListener, TcpStream};
use ringfence_testkit::*;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

async fn refused<T>(what: &str, wait: impl Future<Output = Result<T, impl Into<io::Error>>>) {
    let before = stats().operations_started;
    let Poll::Ready(result) = poll_once(pin!(wait)).await else { panic!("{what} waited") };
    assert_eq!(cancellation(result), (Reason::Request, "job"), "{what}");
    assert_eq!(stats().operations_started, before, "{what} started something");
}

#[test]
fn every_wait_fails_at_once_and_starts_nothing() {
    on_every_backend(async || {
        let (log, (client, _server)) = (Log::default(), pair().await);
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        client.unread(b"even these are not handed out");
        let cancelled = job(async |s, cancel| {
            let running = s.spawn("running", forever());
            cancel();
            refused("sleep", sleep(Duration::ZERO)).await;
            refused("sleep_until", sleep_until(now())).await;
            refused("tick", interval(SHORT)?.tick()).await;
            refused("yield_now", yield_now()).await;
            refused("check_cancelled", async { check_cancelled() }).await;
            refused("cancellable", cancellable("wait", log.run("cancellable"))).await;
            refused("timeout", timeout(LONG, log.run("timeout"))).await;
            refused("within", within(LONG, log.run("within"))).await;
            refused("idle_timeout", idle_timeout(LONG, async |_| log.run("idle").await)).await;
            refused("scope", job(async |_, _| log.run("scope").await)).await;
            refused("task", running).await;
            refused("ready", s.ready()).await;
            refused("alloc", s.pool().alloc()).await;
            refused("accept", listener.accept()).await;
            refused("connect", TcpStream::connect(listener.local_addr()?)).await;
            refused("recv", client.recv(s.pool())).await;
            refused("read_exact", client.read_exact(s.pool(), 1)).await;
            refused("send_all", client.send_all("x")).await;
            refused("send_vectored", client.send_vectored(["x"])).await;
            log.run("the end").await
        });
        cancelled.await.unwrap_err();
        assert_eq!(log.events(), ["the end"]);
    });
}

#[test]
fn a_wait_deep_inside_learns_the_reason_and_the_scope() {
    on_every_backend(async || {
        for reason in [Reason::Deadline, Reason::Failure, Reason::Request, Reason::Shutdown] {
            let (handle, mut seen) = (CancelHandle::new(), None);
            let budget = if reason == Reason::Deadline { SHORT } else { LONG };
            let outer = scope("outer").timeout(budget).cancel_on(&handle).fail_fast(async |s| {
                let mut inner = pin!(job(async |_, _| Ok(seen = sleep(LONG).await.err())));
                assert!(poll_once(inner.as_mut()).await.is_pending());
                match reason {
                    Reason::Deadline => {}
                    Reason::Failure => drop(s.spawn("failing", fail("no"))),
                    _ => handle.cancel_with(reason),
                }
                Ok(inner.await?)
            });
            outer.await.unwrap_err();
            let seen = seen.unwrap();
            assert_eq!((seen.reason(), seen.scope()), (reason, "outer"));
            let error = io::Error::from(seen);
            let kind =
                if reason == Reason::Deadline { ErrorKind::TimedOut } else { ErrorKind::Other };
            assert_eq!((error.kind(), Cancelled::from_io(&error)), (kind, Some(seen)));
        }
    });
}

#[test]
fn a_handle_stays_cancelled_with_its_first_reason() {
    on_every_backend(async || {
        let (handle, log) = (CancelHandle::new(), Log::default());
        handle.cancel_with(Reason::Shutdown);
        handle.clone().cancel();
        let late = scope("late").cancel_on(&handle).fail_fast(async |_| log.run("body").await);
        assert_eq!(cancellation(late.await), (Reason::Shutdown, "late"));
        assert_eq!((handle.reason(), log.events()), (Some(Reason::Shutdown), vec![]));
    });
}

#[test]
fn closing_is_not_refused() {
    on_every_backend(async || {
        for with_a_send_in_flight in [false, true] {
            let ((client, server), mut closed) = (narrow_pair().await, None);
            let cancelled = job(async |s, cancel| {
                if with_a_send_in_flight {
                    s.spawn("send", client.send_all(patterned(TOO_MUCH)));
                    wait_until(|| client.bytes_sent() > 0).await;
                }
                cancel();
                closed = Some(client.shutdown(Shutdown::Write).await);
                forever().await
            });
            cancelled.await.unwrap_err();
            closed.unwrap().unwrap();
            let received = with_pool(async |pool| recv_to_end(&server, pool).await).await;
            assert_eq!(received.len() as u64, client.bytes_sent());
        }
    });
}

#[test]
fn a_finished_task_yields_its_value() {
    on_every_backend(async || {
        let value = job(async |s, cancel| {
            let task = s.spawn("quick", async { Ok(7) });
            wait_until(|| task.is_finished()).await;
            cancel();
            task.cancel();
            Ok(task.await?)
        });
        assert_eq!(value.await.unwrap(), 7);
    });
}

#[test]
fn a_loop_that_never_waits_sees_a_deadline_and_a_handle() {
    on_real_backends(async || {
        let compute = async || -> Outcome {
            loop {
                check_cancelled()?;
                std::thread::yield_now();
            }
        };
        assert_eq!(cancellation(timeout(SHORT, compute()).await).0, Reason::Deadline);
        let handle = CancelHandle::new();
        let computing = scope("computing").cancel_on(&handle).fail_fast(async |_| {
            let handle = handle.clone();
            std::thread::spawn(move || handle.cancel());
            compute().await
        });
        assert_eq!(cancellation(computing.await), (Reason::Request, "computing"));
    });
}
