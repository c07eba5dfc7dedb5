use ringfence::observe::stats;
use ringfence::sync::Event;
use ringfence::time::{deadline, sleep, timeout, within};
use ringfence::{Cancelled, Reason, scope};
use ringfence_testkit::{LONG, SHORT, on_every_backend, pair, poll_once};
use std::cell::Cell;
use std::future::pending;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

#[test]
fn a_job_outlives_its_request_under_the_deadline_of_the_service() {
    on_every_backend(async || {
        let (go, seen) = (Rc::new(Event::new()), Rc::new(Cell::new(None)));
        let service = scope("service").timeout(LONG).fail_fast(async |s| {
            let (spawner, job) = (s.spawner(), (go.clone(), seen.clone()));
            let request = timeout(SHORT, async {
                spawner.spawn("job", async move {
                    job.0.wait().await.unwrap();
                    job.1.set(deadline());
                })?;
                sleep(LONG).await
            });
            assert_eq!(request.await.unwrap_err().scope(), "timeout");
            go.set();
            Ok::<_, Cancelled>(deadline())
        });
        assert_eq!(service.await.unwrap(), seen.get());
        assert!(seen.get().is_some());
    });
}

#[test]
fn a_scope_that_is_cancelled_ended_or_dropped_refuses() {
    on_every_backend(async || {
        let kept = Cell::new(None);
        let refusal = || {
            let spawner: ringfence::Spawner = kept.take().unwrap();
            let held = Rc::new(());
            let job = held.clone();
            let refused = spawner.spawn("late", async move { panic!("{job:?} ran") }).unwrap_err();
            assert_eq!(Rc::strong_count(&held), 1);
            (refused.scope(), refused.reason())
        };

        let cancelled = scope("cancelled").timeout(SHORT).fail_fast(async |s| {
            sleep(LONG).await.unwrap_err();
            kept.set(Some(s.spawner()));
            assert_eq!(refusal(), ("cancelled", Reason::Deadline));
            s.spawner().run(async {}).await
        });
        cancelled.await.unwrap_err();

        let ended = scope("ended").fail_fast(async |s| -> Result<_, Cancelled> { Ok(s.spawner()) });
        kept.set(ended.await.ok());
        assert_eq!(refusal(), ("ended", Reason::Request));

        let mut dropped = Box::pin(scope("dropped").fail_fast(async |s| {
            kept.set(Some(s.spawner()));
            sleep(LONG).await
        }));
        assert!(poll_once(dropped.as_mut()).await.is_pending());
        drop(dropped);
        assert_eq!(refusal(), ("dropped", Reason::Request));
    });
}

#[test]
fn a_background_job_does_not_hold_the_scope_open() {
    on_every_backend(async || {
        let service =
            scope("service").fail_fast(async |s| s.spawner().spawn_background("driver", pending()));
        service.await.unwrap();
    });
}

#[test]
fn what_runs_in_the_service_survives_the_timeout_of_its_poller() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let service = scope("service").fail_fast(async |s| -> io::Result<_> {
            let spawner = s.spawner();
            let mut recv = pin!(spawner.run(server.read_exact(spawner.pool(), 5)));
            within(SHORT, recv.as_mut()).await.unwrap_err();
            assert_eq!((stats().operations, server.was_interrupted()), (1, false));
            client.send_all("later").await?;
            Ok(recv.await??.to_vec())
        });
        assert_eq!(service.await.unwrap(), b"later");
    });
}

#[test]
fn the_end_of_the_service_stops_what_still_runs_in_it() {
    on_every_backend(async || {
        let (_client, server) = pair().await;
        let service = scope("service").fail_fast(async |s| -> io::Result<_> {
            let spawner = s.spawner();
            let mut recv = Box::pin(
                s.spawner().run(async move { server.recv(spawner.pool()).await.map(|_| ()) }),
            );
            assert!(poll_once(recv.as_mut()).await.is_pending());
            Ok(recv)
        });
        let mut recv = service.await.unwrap();
        assert_eq!(stats().operations, 0);
        let Poll::Ready(Err(ended)) = poll_once(recv.as_mut()).await else { panic!("it goes on") };
        assert_eq!(ended.scope(), "service");
    });
}
