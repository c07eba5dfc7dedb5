//! What is sent again, and what is not.

use super::scripted::{Peer, Scripted, is_http2};
use crate::fixtures::{Protocol, in_service};
use axum::body::Body;
use axum::http::Request;
use bytes::Bytes;
use futures_util::future::{join, select};
use futures_util::stream;
use ringfence::time::now;
use ringfence_net::http::ClientError;
use ringfence_testkit::{on_every_backend, patterned, run, with_simulator};
use std::cell::{Cell, RefCell};
use std::future::pending;
use std::io;
use std::pin::pin;
use std::time::Duration;

const REFUSED_STREAM: u32 = 7;

/// What a server does when it has read a request.
#[derive(Clone, Copy, Debug)]
enum Act {
    Answer(u16),
    Close,
    CloseInTheHead,
    GoAwayBefore,
    GoAwayAfterAndClose,
    ResetStream(u32),
}

use Act::*;

impl Act {
    /// Gives the connection back if it can carry another request.
    async fn on(self, mut peer: Peer) -> Option<Peer> {
        match self {
            Answer(408) => peer.answer(408).await,
            Answer(status) => return Some((peer.answer(status).await, peer).1),
            ResetStream(code) => return Some((peer.reset_stream(code).await, peer).1),
            Close => {}
            CloseInTheHead => peer.write(b"HTTP/1.1 2").await,
            GoAwayBefore => {
                (peer.go_away(peer.id.saturating_sub(2), 0).await, peer.closed().await).1
            }
            GoAwayAfterAndClose => peer.go_away(peer.id, 0).await,
        }
        None
    }
}

/// Sends `request` on a connection that has been used, to a server that does `acts` in turn and then
/// answers 200. Gives the status, if a reply came, and the body of each attempt.
async fn outcome(
    protocol: Protocol,
    acts: &[Act],
    request: Request<Body>,
) -> (Option<u16>, Vec<Vec<u8>>) {
    let (status, bodies) = (Cell::new(None), RefCell::new(Vec::new()));
    in_service(async |scope| {
        let (server, client) = (Scripted::new(protocol, scope), protocol.client().build(scope));
        let serve = async {
            let mut open = None;
            for act in [&[Answer(200)], acts, &[Answer(200)]].concat() {
                let mut peer = if let Some(peer) = open { peer } else { server.accept().await };
                let body = peer.read_request().await;
                bodies.borrow_mut().push(body);
                open = act.on(peer).await;
            }
            // A client that had not yet seen its upload go out asks whether the server has read it.
            if let Some(peer) = &mut open {
                peer.read_head().await;
            }
            pending::<()>().await;
        };
        let call = async {
            client.get(server.uri()).await.unwrap();
            let mut request = request;
            *request.uri_mut() = server.uri();
            match client.send(request).await {
                Ok(reply) => status.set(Some(reply.status().as_u16())),
                Err(error) => assert!(matches!(error, ClientError::Exchange(_)), "{error}"),
            }
        };
        select(pin!(serve), pin!(call)).await;
    })
    .await;
    (status.get(), bodies.take().split_off(1))
}

fn request(method: &str, body: impl Into<Body>) -> Request<Body> {
    Request::builder().method(method).body(body.into()).unwrap()
}

/// `bytes` in frames of 64 KiB, under a `Content-Length`.
fn streamed(method: &str, bytes: &[u8]) -> Request<Body> {
    let frames: Vec<_> = bytes.chunks(1 << 16).map(|it| io::Result::Ok(it.to_vec())).collect();
    let request = Request::builder().method(method).header("content-length", bytes.len());
    request.body(Body::from_stream(stream::iter(frames))).unwrap()
}

#[test]
fn only_an_idempotent_request_is_sent_again_after_crossing_a_close() {
    on_every_backend(async || {
        for protocol in Protocol::ALL {
            let other_close = if is_http2(protocol) { GoAwayAfterAndClose } else { Close };
            for act in [Close, other_close] {
                for (method, body) in [("GET", ""), ("DELETE", ""), ("PUT", "text")] {
                    let got = outcome(protocol, &[act], request(method, body)).await;
                    assert_eq!(got, (Some(200), vec![body.into(); 2]), "{protocol:?} {method}");
                }
                for (method, body) in [("POST", ""), ("POST", "text"), ("PATCH", "text")] {
                    let got = outcome(protocol, &[act], request(method, body)).await;
                    assert_eq!(got, (None, vec![body.into()]), "{protocol:?} {method}");
                }
            }
            let keyed = Request::post("/").header("idempotency-key", "7").body("text".into());
            assert_eq!(outcome(protocol, &[Close], keyed.unwrap()).await.0, Some(200));
        }
    });
}

#[test]
fn a_request_that_may_have_been_processed_is_sent_at_most_twice() {
    on_every_backend(async || {
        for protocol in Protocol::ALL {
            let (status, attempts) = outcome(protocol, &[Close, Close], request("GET", "")).await;
            assert_eq!((status, attempts.len()), (None, 2), "{protocol:?}");
        }
    });
}

#[test]
fn a_request_whose_reply_has_begun_or_whose_stream_failed_is_not_sent_again() {
    on_every_backend(async || {
        for protocol in Protocol::ALL {
            let act = if is_http2(protocol) { ResetStream(2) } else { CloseInTheHead };
            let (status, attempts) = outcome(protocol, &[act], request("GET", "")).await;
            assert_eq!((status, attempts.len()), (None, 1), "{protocol:?}");
        }
    });
}

#[test]
fn a_408_from_a_closing_connection_counts_as_its_close() {
    on_every_backend(async || {
        for protocol in [Protocol::Http1, Protocol::TlsHttp1] {
            for (method, status) in [("GET", 200), ("POST", 408)] {
                let got = outcome(protocol, &[Answer(408)], request(method, "")).await;
                assert_eq!(got.0, Some(status));
            }
        }
    });
}

#[test]
fn any_request_that_was_not_processed_is_sent_again_whole() {
    on_every_backend(async || {
        let acts = [GoAwayBefore, GoAwayBefore, ResetStream(REFUSED_STREAM), GoAwayBefore];
        for protocol in [Protocol::Http2, Protocol::TlsHttp2] {
            let bytes = patterned(150_000);
            for request in [request("POST", bytes.clone()), streamed("POST", &bytes)] {
                assert!(
                    outcome(protocol, &acts, request).await == (Some(200), vec![bytes.clone(); 5])
                );
            }
        }
    });
}

#[test]
fn a_large_body_is_replayed_only_if_it_is_one_frame() {
    ringfence_testkit::on_real_backends(async || {
        let bytes = patterned(2 << 20);
        for protocol in Protocol::ALL {
            let got = outcome(protocol, &[Close], request("PUT", Bytes::from(bytes.clone()))).await;
            assert!(got == (Some(200), vec![bytes.clone(); 2]), "{protocol:?}");
            let got = outcome(protocol, &[Close], streamed("PUT", &bytes)).await;
            assert!(got == (None, vec![bytes.clone()]), "{protocol:?}");
        }
    });
}

#[test]
fn a_server_that_refuses_every_stream_is_asked_at_a_slow_pace_until_the_connect_timeout() {
    with_simulator(|builder| {
        let test = in_service(async |scope| {
            let (server, limit) = (Scripted::new(Protocol::Http2, scope), Duration::from_secs(10));
            let client = Protocol::Http2.client().connect_timeout(limit).build(scope);
            let (attempts, start) = (Cell::new(0), now());
            let refuse = async {
                let mut peer = server.accept().await;
                loop {
                    peer.read_head().await;
                    attempts.update(|count| count + 1);
                    peer.reset_stream(REFUSED_STREAM).await;
                }
            };
            let call = async { client.get(server.uri()).await.unwrap_err().to_string() };
            let why = select(pin!(refuse), pin!(call)).await.factor_first().0;
            assert!(why.contains("refused stream"), "{why}");
            assert!((limit..limit * 2).contains(&(now() - start)));
            assert!((50..120).contains(&attempts.get()), "{attempts:?}");
        });
        run(&builder, test);
    });
}

#[test]
fn a_new_connection_that_fails_is_not_tried_again() {
    on_every_backend(async || {
        for protocol in Protocol::ALL {
            in_service(async |scope| {
                let server = Scripted::new(protocol, scope);
                let serve = async {
                    let mut peer = server.accept().await;
                    peer.read_head().await;
                    if is_http2(protocol) {
                        // INADEQUATE_SECURITY
                        peer.go_away(0, 12).await;
                    }
                };
                let client = protocol.client().build(scope);
                let ((), reply) = join(serve, client.get(server.uri())).await;
                assert!(matches!(reply, Err(ClientError::Exchange(_))), "{reply:?}");
            })
            .await;
        }
    });
}
