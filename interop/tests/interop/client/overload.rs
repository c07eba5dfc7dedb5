//! The client's limits and its budget of repeats, on the virtual clock.

use super::scripted::Scripted;
use crate::fixtures::{Protocol, Running, in_service, shared};
use axum::Router;
use axum::routing::get;
use futures_util::future::select;
use ringfence::time::{sleep, within};
use ringfence::{Cancelled, Local, Spawner, scope, sim};
use ringfence_net::http::{Client, ClientError};
use ringfence_testkit::{Backend, Patience, Tally, Verdict, offer, seeds};
use std::cell::Cell;
use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

const WORK: Duration = Duration::from_millis(100);
const PATIENCE: Patience = Patience::Hidden(Duration::from_millis(500));

/// `/work/N` goes to a backend with a capacity of 40 a second, `/quick` answers at once, and `/poll` never.
fn origin(protocol: Protocol, scope: &Spawner) -> (Rc<Running>, Rc<Backend>) {
    let backend = shared(Backend::new(4, WORK));
    let own = Rc::clone(&backend);
    let work = move || Local::new(async move { _ = backend.call().await });
    let router = Router::new()
        .route("/work/{id}", get(work))
        .route("/quick", get(async || ()))
        .route("/poll", get(pending::<()>));
    (protocol.serve(scope, router), own)
}

async fn load(client: &Client, server: &Running, path: &str, phases: &[(f64, f64)]) -> Tally {
    let request = async || {
        let uri = server.uri(&path.replace('N', &sim::random().to_string()));
        match client.get(uri).await {
            Ok(reply) => reply.status().is_success(),
            Err(ClientError::Overloaded | ClientError::Cancelled(_)) => false,
            Err(error) => panic!("{error}"),
        }
    };
    offer(phases, PATIENCE, request).await
}

fn failures(tally: &Tally, from: f64, to: f64) -> usize {
    tally.count(Verdict::Refused, from..to) + tally.count(Verdict::Late, from..to)
}

#[test]
fn an_overloaded_route_stays_useful_and_the_origins_other_routes_notice_nothing() {
    sim::run(seeds(1), async || {
        for (protocol, times) in [(Protocol::Http1, 1.5), (Protocol::Http2, 4.0)] {
            in_service(async |service| {
                let ((server, _), client) =
                    (origin(protocol, service), protocol.client().build(service));
                let tallies = scope("test").fail_fast(async |s| -> Result<_, Cancelled> {
                    let quick = s.spawn("quick", async {
                        Ok(load(&client, &server, "/quick", &[(10.0, 15.0)]).await)
                    });
                    let phases = [(20.0, 1.0), (40.0 * times, 10.0), (20.0, 4.0)];
                    Ok((load(&client, &server, "/work/N", &phases).await, quick.await?))
                });
                let (work, quick) = tallies.await.unwrap();
                let share = work.share_of(40.0, 5.0..11.0);
                assert!(share >= 0.9, "{share} over {protocol:?}");
                assert!(work.count(Verdict::Refused, 5.0..11.0) > 50);
                assert_eq!(failures(&work, 13.0, 15.0), 0);
                assert_eq!(failures(&quick, 0.0, 15.0), 0);
            })
            .await;
        }
    });
}

#[test]
fn requests_that_waited_for_a_slot_as_an_overload_began_do_not_all_reach_the_origin() {
    sim::run(seeds(1), async || {
        in_service(async |service| {
            let (server, _) = origin(Protocol::Http2, service);
            let client = Protocol::Http2.client().max_requests(32).build(service);
            let tally = load(&client, &server, "/work/N", &[(20.0, 1.0), (400.0, 6.0)]).await;
            let share = tally.share_of(40.0, 5.0..7.0);
            assert!(share >= 0.9, "{share}");
        })
        .await;
    });
}

#[test]
fn a_hung_origin_gets_few_connections_and_is_used_again_within_two_seconds() {
    sim::run(seeds(1), async || {
        in_service(async |service| {
            let (server, backend) = origin(Protocol::Http1, service);
            let client = Client::builder().build(service);
            let tally = scope("test").fail_fast(async |s| -> Result<_, Cancelled> {
                s.spawn("hang", async {
                    sleep(Duration::from_secs(1)).await?;
                    backend.hangs.set(true);
                    sleep(Duration::from_secs(2)).await?;
                    let before = server.accepted.get();
                    sleep(Duration::from_secs(4)).await?;
                    assert!(server.accepted.get() - before <= 21, "of about 100 requests");
                    backend.hangs.set(false);
                    Ok(())
                });
                Ok(load(&client, &server, "/work/N", &[(25.0, 11.0)]).await)
            });
            assert_eq!(failures(&tally.await.unwrap(), 9.0, 11.0), 0);
        })
        .await;
    });
}

#[test]
fn long_polls_that_end_at_their_deadlines_all_reach_the_server() {
    sim::run(seeds(1), async || {
        in_service(async |service| {
            let (server, _) = origin(Protocol::Http1, service);
            let client = Client::builder().build(service);
            let polls = scope("polls").fail_fast(async |s| -> Result<_, Cancelled> {
                for _ in 0..40 {
                    s.spawn("poll", async {
                        for _ in 0..5 {
                            within(WORK * 5, client.get(server.uri("/poll"))).await.unwrap_err();
                        }
                        Ok(())
                    });
                    sleep(WORK / 10).await?;
                }
                Ok(())
            });
            polls.await.unwrap();
            assert_eq!(server.accepted.get(), 200);
        })
        .await;
    });
}

#[test]
fn a_server_that_drops_every_second_request_gets_a_fifth_more_at_most_and_fails_none() {
    sim::run(seeds(1), async || {
        in_service(async |service| {
            let server = Scripted::new(Protocol::Http1, service);
            let (client, attempts) = (Client::builder().build(service), Cell::new(0));
            let serve = async {
                loop {
                    let mut peer = server.accept().await;
                    peer.read_request().await;
                    attempts.update(|count| count + 1);
                    peer.answer(200).await;
                    let has_more = peer.has_more().await;
                    attempts.update(|count| count + u32::from(has_more));
                }
            };
            let call = async {
                // The first round uses up what was saved.
                for requests in [400, 200] {
                    attempts.set(0);
                    for _ in 0..requests {
                        client.get(server.uri()).await.unwrap();
                    }
                }
            };
            select(pin!(serve), pin!(call)).await;
            assert!((230..=241).contains(&attempts.get()), "{}", attempts.get());
        })
        .await;
    });
}
