//! What the server answers to requests that are out of the ordinary.

use crate::fixtures::{Protocol, TLS, in_service};
use crate::raw::{DATA, HEADERS, PREFACE, Raw, frame, frames, handshake, in_every_protocol};
use axum::Router;
use axum::body::Body;
use axum::http::{HeaderMap, Request, StatusCode};
use axum::routing::{any, get};
use http_body_util::Full;
use hyper::Response;
use ringfence_net::TcpStream;
use ringfence_net::http::HttpServer;
use ringfence_net::tls::rustls::{self, AlertDescription};
use ringfence_testkit::*;
use std::convert::Infallible;
use std::future::{Ready, pending, ready};
use std::task::{Context, Poll};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

fn show_host() -> Router {
    let host = async |headers: HeaderMap| format!("{:?}", headers.get("host"));
    Router::new().route("/", any(host))
}

#[test]
fn a_bad_host_or_coding_is_refused_and_ends_the_connection() {
    on_every_backend(async || {
        for protocol in [Protocol::Http1, Protocol::TlsHttp1] {
            in_service(async |scope| {
                let server = protocol.serve(scope, show_host());
                for (head, status, shown) in [
                    ("GET / HTTP/1.1", "400", "host"),
                    ("GET http://a/ HTTP/1.1", "400", "host"),
                    ("GET / HTTP/1.1\r\nhost: a\r\nhost: a", "400", "host"),
                    (
                        "GET / HTTP/1.0\r\nhost: a\r\nhost: b\r\nconnection: keep-alive",
                        "400",
                        "host",
                    ),
                    ("GET / HTTP/1.1\r\nhost: a b", "400", "host"),
                    ("GET / HTTP/1.1\r\nhost: a/b", "400", "host"),
                    ("GET http://user@a/ HTTP/1.1\r\nhost: a", "400", "host"),
                    (
                        "POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: gzip, chunked",
                        "501",
                        "coding",
                    ),
                    ("GET / HTTP/1.0", "200", "None"),
                    ("GET / HTTP/1.1\r\nhost: [::1]:80\r\nconnection: close", "200", "[::1]:80"),
                    ("GET http://b/ HTTP/1.1\r\nhost: a\r\nconnection: close", "200", "\"b\""),
                ] {
                    let mut client = Raw::connect(protocol, server.addr, scope).await;
                    client.send(format!("{head}\r\n\r\n")).await;
                    client.read_to_end().await.unwrap();
                    let reply = client.text();
                    assert!(&reply[9..12] == status && reply.contains(shown), "{head}: {reply}");
                    assert!(!reply.contains("keep-alive"), "{head}: {reply}");
                }
            })
            .await;
        }
    });
}

#[test]
fn an_http2_request_with_no_host_or_two_is_refused() {
    on_every_backend(async || {
        in_service(async |scope| {
            let server = Protocol::Http2.serve(scope, show_host());
            // `GET` and `/` over `http`; then `:authority: a` and `host: b`.
            for more in [&[][..], &[1, 1, b'a', 15, 23, 1, b'b']] {
                let mut client = Raw::connect(Protocol::Http2, server.addr, scope).await;
                let headers = frame(HEADERS, 5, 1, &[&[0x82, 0x84, 0x86], more].concat());
                let greeting = client.greeting();
                client.send([greeting, headers].concat()).await;
                client.read_until("the host is missing").await;
            }
        })
        .await;
    });
}

#[test]
fn http2_trailers_that_would_be_cut_short_end_the_connection() {
    on_every_backend(async || {
        in_service(async |scope| {
            let router = Router::new().route("/", any(async |_: String| "whole"));
            let server = Protocol::Http2.serve(scope, router);
            // A field `x` with a value of 10,000 bytes.
            let field = [&[0, 1, b'x', 0x7f, 0x91, 0x4d][..], &[b'v'; 10_000]].concat();
            for fields in [3, 7] {
                let mut client = Raw::connect(Protocol::Http2, server.addr, scope).await;
                let head = client.head("POST", "/", 1);
                let mut request = [head, frame(HEADERS, 1, 1, &[])].concat();
                for n in 1..=fields {
                    request.extend(frame(9, if n == fields { 4 } else { 0 }, 1, &field));
                }
                client.send(request).await;
                if fields == 3 {
                    client.read_until("whole").await;
                } else {
                    client.read_to_end().await.unwrap();
                    assert_eq!((client.farewell(), client.text()), ((1, 1), String::new()));
                }
            }
        })
        .await;
    });
}

#[test]
fn a_bad_http2_preface_gets_a_goaway() {
    on_every_backend(async || {
        for protocol in [Protocol::Http2, Protocol::TlsHttp2] {
            in_service(async |scope| {
                let server = protocol.serve(scope, Router::new());
                let mut client = Raw::connect(protocol, server.addr, scope).await;
                client.send([&PREFACE[..18], b"XX\r\n\r\n"].concat()).await;
                client.read_to_end().await.unwrap();
                assert_eq!(client.farewell(), (0, 1));
            })
            .await;
        }
    });
}

/// Answers with a body whatever the method is, unlike a router.
#[derive(Clone)]
struct Blunt(StatusCode);

impl<B> tower_service::Service<Request<B>> for Blunt {
    type Response = Response<Full<bytes::Bytes>>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<B>) -> Self::Future {
        ready(Ok(Response::builder().status(self.0).body("the body".into()).unwrap()))
    }
}

#[test]
fn a_reply_to_head_and_a_204_or_304_have_no_body() {
    on_every_backend(async || {
        in_every_protocol(async |protocol, scope| {
            let blunt = |status| protocol.serve_with(scope, HttpServer::new(), Blunt(status));
            let hanging = Router::new().route("/", get(pending::<()>));
            let late = protocol.serve_with(scope, HttpServer::new().timeout(SHORT), hanging);
            for (server, method, len) in [
                (blunt(StatusCode::OK), "HEAD", Some("8")),
                (late, "HEAD", Some("19")),
                (blunt(StatusCode::NO_CONTENT), "GET", None),
                (blunt(StatusCode::NOT_MODIFIED), "GET", None),
            ] {
                let mut client = Raw::connect(protocol, server.addr, scope).await;
                let head = client.head(method, "/", 0);
                client.send(head).await;
                client.io.shutdown().await.unwrap();
                client.read_to_end().await.unwrap();
                if protocol.is_http2() {
                    let kinds = Vec::from_iter(frames(&client.received).iter().map(|it| it.0));
                    assert!(kinds.contains(&HEADERS) && !kinds.contains(&DATA), "{kinds:?}");
                } else {
                    assert!(client.text().ends_with("\r\n\r\n"), "{}", client.text());
                }
                let request = Request::builder().method(method).uri(server.uri("/"));
                let client = protocol.client().build(scope);
                let reply = client.send(request.body(Body::empty()).unwrap()).await.unwrap();
                assert_eq!(
                    reply.headers().get("content-length").map(|it| it.to_str().unwrap()),
                    len
                );
            }
        })
        .await;
    });
}

#[test]
fn a_handshake_that_cannot_succeed_gets_its_alert() {
    on_every_backend(async || {
        in_service(async |scope| {
            let server = Protocol::TlsHttp1.serve(scope, Router::new());
            let stream = TcpStream::connect(server.addr).await.unwrap();
            let error = handshake(stream, "imap", scope).await.map(drop).unwrap_err();
            let alert = rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol);
            assert_eq!(error.downcast::<rustls::Error>().unwrap(), alert);

            // A real greeting, but for its cipher suites, which become unassigned ones.
            let name = "127.0.0.1".try_into().unwrap();
            let mut hello = Vec::new();
            rustls::ClientConnection::new(TLS.1.clone().into(), name)
                .unwrap()
                .write_tls(&mut hello)
                .unwrap();
            let suites = 44 + usize::from(hello[43]) + 2;
            let len = usize::from(hello[suites - 1]);
            hello[suites..][..len].fill(0xee);
            let mut client = Raw::connect(Protocol::Http1, server.addr, scope).await;
            client.send(hello).await;
            client.read_to_end().await.unwrap();
            assert_eq!(
                client.received[..],
                [21, 3, 3, 0, 2, 2, AlertDescription::HandshakeFailure.into()]
            );
        })
        .await;
    });
}

#[test]
fn a_tls_port_serves_http_1_0_and_tells_a_plain_client_what_is_wrong() {
    on_every_backend(async || {
        in_service(async |scope| {
            let server = Protocol::TlsHttp1.serve(scope, Router::new().route("/", get("old")));
            let stream = TcpStream::connect(server.addr).await.unwrap();
            let (mut old, mut reply) =
                (handshake(stream, "http/1.0", scope).await.unwrap(), String::new());
            old.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
            old.flush().await.unwrap();
            old.read_to_string(&mut reply).await.unwrap();
            assert!(reply.starts_with("HTTP/1.0 200 ") && reply.ends_with("old"), "{reply}");

            let mut plain = Raw::connect(Protocol::Http1, server.addr, scope).await;
            plain.get("/").await;
            plain.read_to_end().await.unwrap();
            assert!(
                plain.text().starts_with("HTTP/1.1 400 ") && plain.text().ends_with("https://")
            );
        })
        .await;
    });
}
