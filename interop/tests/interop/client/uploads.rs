//! Request bodies that are slow, refused, answered early or faulty.

use super::scripted::{Scripted, is_http2};
use crate::fixtures::{Protocol, in_service, shared, text, until};
use axum::Router;
use axum::body::Body;
use axum::http::Request;
use axum::routing::{any, put};
use bytes::Bytes;
use futures_util::future::{join, join_all};
use futures_util::{StreamExt, stream};
use ringfence::sync::oneshot;
use ringfence::time::{now, sleep};
use ringfence::{Local, Spawner};
use ringfence_net::http::ClientError;
use ringfence_testkit::{LONG, SHORT, on_every_backend, on_real_backends, run, with_simulator};
use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

/// Reads a body, with a `pause` for each 64 KiB of its first `slow` MiB. Gives how much came.
async fn read_steadily(body: Body, slow: usize, pause: Duration) -> usize {
    let (mut frames, mut count) = (body.into_data_stream(), 0);
    while let Some(Ok(frame)) = frames.next().await {
        let (before, len) = (count, frame.len());
        count += len;
        if count < slow << 20 {
            sleep(pause * ((count >> 16) - (before >> 16)) as u32).await.unwrap();
        }
    }
    count
}

/// `/slow` takes 9.6 s over the first 24 MiB of a body, and then answers with its length.
pub(super) fn slow_reader() -> Router {
    let read = |body| Local::new(async { read_steadily(body, 24, SHORT * 5).await.to_string() });
    Router::new().route("/slow", put(read))
}

/// Under half of that. It must also cover the time that the server takes over what its kernel has
/// acknowledged already, which is seconds on a busy machine.
pub(super) const SLOW_READ_TIMEOUT: Duration = Duration::from_millis(4500);

pub(super) fn mebibytes(count: usize) -> Body {
    vec![0; count << 20].into()
}

#[test]
fn one_large_frame_outlasts_the_read_timeout_while_the_server_reads_it() {
    on_real_backends(async || {
        let upload = |protocol: Protocol| {
            in_service(async move |scope| {
                let server = protocol.serve(scope, slow_reader());
                let client = protocol.client().read_timeout(SLOW_READ_TIMEOUT).build(scope);
                let request = Request::put(server.uri("/slow")).body(mebibytes(32)).unwrap();
                assert_eq!(text(client.send(request).await.unwrap()).await, (32 << 20).to_string());
            })
        };
        join_all(Protocol::ALL.map(upload)).await;
    });
}

#[test]
fn an_upload_that_the_server_stops_reading_times_out() {
    with_simulator(|builder| {
        let test = in_service(async |scope| {
            for (protocol, is_answered) in
                Protocol::ALL.into_iter().flat_map(|it| [(it, false), (it, true)])
            {
                let (server, limit) = (Scripted::new(protocol, scope), Duration::from_secs(30));
                let client = protocol.client().read_timeout(limit).build(scope);
                let serve = async {
                    let mut peer = server.accept().await;
                    peer.read_head().await;
                    if is_answered {
                        peer.answer(200).await;
                    }
                    peer
                };
                let (request, start) = (Request::put(server.uri()).body(mebibytes(8)), now());
                let (_peer, reply) = join(serve, client.send(request.unwrap())).await;
                assert!(matches!(reply, Err(ClientError::ReadTimeout(_))), "{reply:?}");
                assert!((limit..limit * 3 / 2).contains(&(now() - start)));
            }
        });
        run(&builder, test);
    });
}

/// Answers 200 at once, with a short body at `/short` and one of no stated length at `/streamed`.
/// It goes on reading, and puts the length of what it read in `read`.
fn early_answerer(scope: &Spawner, read: &Local<Rc<Cell<Option<usize>>>>) -> Router {
    let (scope, read) = (Local::new(scope.clone()), read.clone());
    let answer = async move |request: Request<Body>| {
        let is_short = request.uri().path() == "/short";
        let job = async move { read.set(Some(read_steadily(request.into_body(), 2, SHORT).await)) };
        scope.spawn("read", job).unwrap();
        if is_short { "ok".into() } else { Body::from_stream(stream::iter([io::Result::Ok("ok")])) }
    };
    Router::new().fallback(answer)
}

#[test]
fn an_upload_arrives_whole_after_an_early_success_though_its_client_ends_at_once() {
    on_real_backends(async || {
        for protocol in Protocol::ALL {
            in_service(async |scope| {
                let read = shared(Cell::new(None));
                let server = protocol.serve(scope, early_answerer(scope, &read));
                for path in ["/short", "/streamed"] {
                    in_service(async |brief| {
                        let request = Request::put(server.uri(path)).body(mebibytes(25)).unwrap();
                        let reply = protocol.client().build(brief).send(request).await.unwrap();
                        assert_eq!(reply.status(), 200);
                        if path == "/streamed" {
                            assert_eq!(text(reply).await, "ok");
                        }
                    })
                    .await;
                    until(|| read.get().is_some()).await;
                    assert_eq!(read.take(), Some(25 << 20), "{protocol:?} {path}");
                }
            })
            .await;
        }
    });
}

#[test]
fn a_refusal_is_read_though_the_server_closes_under_the_upload() {
    on_real_backends(async || {
        let body = Bytes::from(vec![0; 25 << 20]);
        for protocol in Protocol::ALL {
            in_service(async |scope| {
                let (server, client) =
                    (Scripted::new(protocol, scope), protocol.client().build(scope));
                for _ in 0..25 {
                    let refuse = async {
                        let mut peer = server.accept().await;
                        if is_http2(protocol) {
                            peer.grant_all_window().await;
                        }
                        peer.read_head().await;
                        peer.answer(413).await;
                    };
                    let request = Request::put(server.uri()).body(Body::from(body.clone()));
                    let ((), reply) = join(refuse, client.send(request.unwrap())).await;
                    assert_eq!(reply.unwrap().status(), 413, "{protocol:?}");
                }
            })
            .await;
        }
    });
}

#[test]
fn a_body_that_fails_or_belies_its_length_is_an_error_and_never_passes_for_whole() {
    on_every_backend(async || {
        for protocol in Protocol::ALL {
            in_service(async |scope| {
                let taken = shared(Cell::new(0));
                let counter = taken.clone();
                let take = async move |_: Bytes| counter.update(|count| count + 1);
                let server = protocol.serve(scope, Router::new().route("/", any(take)));
                let client = protocol.client().build(scope);
                let failure = async |length: &str, body| {
                    let request = Request::put(server.uri("/")).header("content-length", length);
                    client.send(request.body(body).unwrap()).await.unwrap_err().to_string()
                };
                let frames = |last: io::Result<&'static str>| {
                    Body::from_stream(stream::iter([Ok("four"), last]))
                };
                for (length, body, why) in [
                    ("8", frames(Err(io::Error::other("disk on fire"))), "disk on fire"),
                    ("9", frames(Ok("more")), "shorter"),
                    ("4", frames(Ok("more")), "longer"),
                    ("6", frames(Ok("more")), "longer"),
                    ("3", "four".into(), "not the length"),
                    ("3", Body::empty(), "not the length"),
                    ("many", frames(Ok("more")), "not the length"),
                ] {
                    let error = failure(length, body).await;
                    assert!(error.contains(why), "{protocol:?} {length}: {error}");
                }
                client.get(server.uri("/")).await.unwrap();
                assert_eq!(taken.get(), 1);
            })
            .await;
        }
    });
}

#[test]
fn a_body_that_fails_after_an_early_success_fails_the_call() {
    with_simulator(|builder| {
        let test = in_service(async |scope| {
            for protocol in Protocol::ALL {
                let server = protocol.serve(scope, early_answerer(scope, &shared(Cell::new(None))));
                for path in ["/short", "/streamed"] {
                    let late = Local::new(async {
                        sleep(Duration::from_secs(5)).await?;
                        io::Result::<Bytes>::Err(io::Error::other("disk on fire"))
                    });
                    let request =
                        Request::put(server.uri(path)).body(Body::from_stream(stream::once(late)));
                    let client = protocol.client().build(scope);
                    let whole =
                        async { client.send(request.unwrap()).await?.into_body().bytes(9).await };
                    assert!(whole.await.unwrap_err().to_string().contains("disk on fire"));
                }
            }
        });
        run(&builder, test);
    });
}

#[test]
fn a_streamed_body_cleans_up_when_its_call_is_given_up() {
    on_every_backend(async || {
        for protocol in Protocol::ALL {
            in_service(async |scope| {
                let (server, client) =
                    (Scripted::new(protocol, scope), protocol.client().build(scope));
                let (is_clean, (begun, has_begun)) = (shared(Cell::new(false)), oneshot());
                let flag = is_clean.clone();
                let export = ringfence::scope("export").fail_fast(async move |s| {
                    let flag = flag.clone();
                    s.defer("close", LONG, async move {
                        Ok(sleep(SHORT).await.map(|()| flag.set(true))?)
                    });
                    begun.send(()).unwrap();
                    sleep(Duration::MAX).await?;
                    io::Result::Ok("never")
                });
                let body = Body::from_stream(stream::once(Local::new(async {
                    io::Result::Ok(export.await?)
                })));
                let refuse = async {
                    let mut peer = server.accept().await;
                    peer.read_head().await;
                    has_begun.recv().await.unwrap();
                    peer.answer(403).await;
                    peer
                };
                let request = Request::post(server.uri()).body(body).unwrap();
                let (_peer, reply) = join(refuse, client.send(request)).await;
                assert_eq!(reply.unwrap().status(), 403);
                until(|| is_clean.get()).await;
            })
            .await;
        }
    });
}
