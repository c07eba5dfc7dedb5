//! Requests that share an HTTP/2 connection do not hold each other up.

use super::backend;
use super::scripted::{RST_STREAM, SETTINGS, Scripted};
use super::uploads::mebibytes;
use crate::fixtures::{Protocol, in_service, text};
use axum::body::Body;
use axum::http::Request;
use axum::routing::get;
use futures_util::future::{join, select};
use futures_util::stream;
use ringfence::time::{now, sleep, timeout};
use ringfence_net::http::ClientError;
use ringfence_testkit::{on_every_backend, on_real_backends, run, with_simulator};
use std::io;
use std::pin::pin;
use std::time::Duration;

const HTTP2: [Protocol; 2] = [Protocol::Http2, Protocol::TlsHttp2];

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn unread_replies_hold_up_no_other() {
    on_real_backends(async || {
        for protocol in Protocol::ALL {
            in_service(async |scope| {
                let server =
                    protocol.serve(scope, backend().route("/large", get(async || mebibytes(4))));
                let (client, mut held) = (protocol.client().build(scope), Vec::new());
                for _ in 0..6 {
                    held.push(client.get(server.uri("/large")).await.unwrap());
                }
                // Taking turns with the six, this would find the window used up long before its end.
                held.push(client.get(server.uri("/large")).await.unwrap());
                assert_eq!(
                    held.pop().unwrap().into_body().bytes(4 << 20).await.unwrap().len(),
                    4 << 20
                );
                assert_eq!(text(client.get(server.uri("/echo/1")).await.unwrap()).await, "1");
                for reply in held {
                    assert_eq!(reply.into_body().bytes(4 << 20).await.unwrap().len(), 4 << 20);
                }
                assert_eq!(server.accepted.get(), if HTTP2.contains(&protocol) { 1 } else { 7 });
            })
            .await;
        }
    });
}

#[test]
fn a_call_that_is_dropped_after_its_reply_head_resets_its_stream() {
    const CANCEL: [u8; 4] = [0, 0, 0, 8];
    on_every_backend(async || {
        for protocol in HTTP2 {
            in_service(async |scope| {
                let (server, client) =
                    (Scripted::new(protocol, scope), protocol.client().build(scope));
                let (seen, resets) = ringfence::sync::channel(1);
                let serve = async {
                    let mut peer = server.accept().await;
                    for _ in 0..200 {
                        peer.read_head().await;
                        peer.write_status(200, 0).await;
                        let (_, id, code) = peer.read_frame(RST_STREAM).await;
                        assert_eq!((id, &code[..]), (peer.id, &CANCEL[..]));
                        seen.send(()).await.unwrap();
                    }
                };
                let calls = async {
                    for round in 0..200 {
                        // One waits for its next frame, and the other for window.
                        let open = Body::from_stream(stream::pending::<io::Result<String>>());
                        let body = if round % 2 == 0 { open } else { vec![0; 70_000].into() };
                        drop(
                            client
                                .send(Request::post(server.uri()).body(body).unwrap())
                                .await
                                .unwrap(),
                        );
                        timeout(ringfence_testkit::LONG, resets.recv()).await.unwrap();
                    }
                };
                join(serve, calls).await;
            })
            .await;
        }
    });
}

#[test]
fn a_request_past_the_servers_limit_of_streams_gets_another_connection() {
    on_every_backend(async || {
        for protocol in HTTP2 {
            in_service(async |scope| {
                let (server, client) =
                    (Scripted::new(protocol, scope), protocol.client().build(scope));
                let begin_one_reply = async || {
                    let mut peer = server.accept().await;
                    // MAX_CONCURRENT_STREAMS is 1.
                    peer.write_frame(SETTINGS, 0, 0, &[0, 3, 0, 0, 0, 1]).await;
                    peer.read_head().await;
                    peer.write_status(200, 0).await;
                    peer
                };
                let mut open = Vec::new();
                for _ in 0..3 {
                    let (peer, reply) = join(begin_one_reply(), client.get(server.uri())).await;
                    open.push((peer, reply.unwrap()));
                }
            })
            .await;
        }
    });
}

#[test]
fn traffic_of_other_streams_does_not_keep_a_silent_one_waiting() {
    with_simulator(|builder| {
        let test = in_service(async |scope| {
            let server = Protocol::Http2.serve(scope, backend());
            let (client, start) =
                (Protocol::Http2.client().read_timeout(SECOND * 8).build(scope), now());
            let chatter = async {
                loop {
                    client.get(server.uri("/echo/1")).await.unwrap();
                    sleep(SECOND / 4).await.unwrap();
                }
            };
            let hang = async { client.get(server.uri("/hang")).await.unwrap_err() };
            let error = select(pin!(chatter), pin!(hang)).await.factor_first().0;
            assert!(matches!(error, ClientError::ReadTimeout(_)), "{error}");
            assert!((8..12).contains(&(now() - start).as_secs()));
        });
        run(&builder, test);
    });
}

#[test]
fn a_connection_that_has_gone_silent_is_replaced_though_only_deadlines_end_its_requests() {
    with_simulator(|builder| {
        let test = in_service(async |scope| {
            let server = Scripted::new(Protocol::Http2, scope);
            let client = Protocol::Http2.client().read_timeout(Duration::MAX).build(scope);
            let serve = async {
                let (_silent, mut next) = (server.accept().await, server.accept().await);
                next.read_head().await;
                next.answer(200).await;
            };
            let call = async {
                let mut failures = 0;
                while timeout(SECOND * 2, client.get(server.uri())).await.is_err() {
                    failures += 1;
                    assert!(failures < 8);
                }
            };
            join(serve, call).await;
        });
        run(&builder, test);
    });
}
