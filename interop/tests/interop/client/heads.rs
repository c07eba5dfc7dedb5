//! What goes into a request's head, and what is made of a reply's.

use super::scripted::{Scripted, is_http2};
use crate::fixtures::{Protocol, in_service, text};
use axum::Router;
use axum::body::Body;
use axum::http::{HeaderMap, Request, Uri};
use axum::routing::any;
use futures_util::future::join;
use futures_util::stream;
use http_body_util::BodyExt;
use ringfence::observe::{TraceContext, TraceId};
use ringfence::{Local, scope};
use ringfence_net::TcpListener;
use ringfence_net::http::{Client, ClientError, HttpServer};
use ringfence_testkit::{LONG, on_every_backend, run, with_simulator};
use std::future::pending;
use std::io;
use std::num::NonZeroU64;

/// Answers with the request's target, its sorted headers and its body, one on each line.
fn mirror() -> Router {
    let show = async |uri: Uri, headers: HeaderMap, body: String| {
        let line = |(name, value): (_, &hyper::header::HeaderValue)| {
            format!("{name}: {}", value.to_str().unwrap())
        };
        let mut lines: Vec<_> = headers.iter().map(line).collect();
        lines.sort();
        format!("{uri}\n{}\n{body}", lines.join("\n"))
    };
    Router::new().fallback(show)
}

async fn seen(client: &Client, request: axum::http::request::Builder, body: Body) -> String {
    text(client.send(request.body(body).unwrap()).await.unwrap()).await
}

#[test]
fn a_forwarded_head_takes_the_form_of_the_connections_protocol() {
    on_every_backend(async || {
        for protocol in Protocol::ALL {
            in_service(async |scope| {
                let (server, client) = (protocol.serve(scope, mirror()), protocol.client().build(scope));
                let request = Request::get(server.uri("?a=1"))
                    .header("host", "front.test")
                    .header("connection", "TE, x-hop")
                    .header("te", "gzip, trailers")
                    .header("x-hop", "1");
                let expected = match server.uri("/").scheme().filter(|_| is_http2(protocol)) {
                    Some(scheme) => format!("{scheme}://front.test/?a=1\nte: trailers\n"),
                    None => "/?a=1\nconnection: TE, x-hop\nhost: front.test\nte: gzip, trailers\nx-hop: 1\n".into(),
                };
                assert_eq!(seen(&client, request, Body::empty()).await, expected);
                for host in ["", "a b", "user@front.test", "front.test:x"] {
                    let request = Request::get(server.uri("/")).header("host", host);
                    let refused = client.send(request.body(Body::empty()).unwrap()).await;
                    assert!(matches!(refused, Err(ClientError::Invalid(_))), "{host}");
                }
            })
            .await;
        }
    });
}

#[test]
fn an_empty_post_has_a_length_and_a_streamed_get_keeps_its_body() {
    on_every_backend(async || {
        for protocol in Protocol::ALL {
            in_service(async |scope| {
                let (server, client) =
                    (protocol.serve(scope, mirror()), protocol.client().build(scope));
                let to = |method| Request::builder().method(method).uri(server.uri("/"));
                for (method, has_length) in [("POST", true), ("PUT", true), ("GET", false)] {
                    let head = seen(&client, to(method), Body::empty()).await;
                    assert_eq!(head.contains("\ncontent-length: 0\n"), has_length, "{method}");
                }
                let query = Body::from_stream(stream::iter([io::Result::Ok("query")]));
                assert!(seen(&client, to("GET"), query).await.ends_with("\nquery"));
                let head = client.send(to("HEAD").body(Body::empty()).unwrap()).await.unwrap();
                assert_eq!(head.into_body().bytes(0).await.unwrap(), "");
            })
            .await;
        }
    });
}

#[test]
fn a_reply_may_have_folded_lines_and_hundreds_of_headers_and_a_cut_one_never_ends_cleanly() {
    on_every_backend(async || {
        in_service(async |scope| {
            let server = Scripted::new(Protocol::Http1, scope);
            let serve = async {
                let mut peer = server.accept().await;
                peer.read_head().await;
                let many = "set-cookie: a=1\r\n".repeat(300);
                let head =
                    format!("HTTP/1.1 200 OK\r\n{many}old : one\r\n two\r\ncontent-length: 9");
                peer.write(format!("HTTP/1.1 103 Early Hints\r\n\r\n{head}\r\n\r\n").as_bytes())
                    .await;
            };
            let client = Protocol::Http1.client().build(scope);
            let mut reply = join(serve, client.get(server.uri())).await.1.unwrap();
            assert_eq!(reply.headers()["old"], "one two");
            for _ in 0..2 {
                assert!(reply.frame().await.unwrap().is_err());
            }
        })
        .await;
    });
}

#[test]
fn a_trace_goes_on_with_its_state_and_without_reserved_flags() {
    on_every_backend(async || {
        for protocol in Protocol::ALL {
            in_service(async |scope| {
                let (backend, client) =
                    (protocol.serve(scope, mirror()), protocol.client().build(scope));
                let (inner, uri) = (Local::new(client.clone()), backend.uri("/"));
                let relay =
                    move || Local::new(async move { text(inner.get(uri).await.unwrap()).await });
                let front = protocol.serve(scope, Router::new().route("/", any(relay)));
                // Two callers in one trace, at the same time.
                let ask = async |parent: u8| {
                    let request = Request::get(front.uri("/"))
                        .header("traceparent", format!("00-{:032x}-{parent:016x}-ff", 7))
                        .header("tracestate", format!("a={parent}, BAD"))
                        .header("tracestate", "b=2");
                    let passed = seen(&client, request, Body::empty()).await;
                    let parent = format!("-{parent:016x}-03\ntracestate: a={parent},b=2\n");
                    assert!(passed.ends_with(&parent), "{passed}");
                };
                join(ask(1), ask(2)).await;
            })
            .await;
        }
    });
}

/// Runs `call` under a deadline and a trace.
pub(super) async fn traced<T>(call: impl Future<Output = T>) -> T {
    let trace = TraceContext::new(TraceId::new(7).unwrap(), NonZeroU64::MIN, 0xff, "a=1");
    let calling = scope("call").trace(trace).timeout(LONG);
    calling.fail_fast(async |_| io::Result::Ok(call.await)).await.unwrap()
}

/// The simulator's one host has every address, so nothing here touches a network.
#[test]
fn deadlines_and_traces_go_only_to_private_addresses_and_named_origins() {
    with_simulator(|builder| {
        let test = in_service(async |scope| {
            let serve = |addr: &str| {
                let listener = TcpListener::bind(addr.parse().unwrap()).unwrap();
                let connections = scope.clone();
                let accept = async move {
                    while let Ok((stream, _)) = listener.accept().await {
                        let serve = async move {
                            _ = HttpServer::new()
                                .serve_connection(stream, mirror(), pending::<()>())
                                .await;
                        };
                        connections.spawn_background("connection", serve).unwrap();
                    }
                };
                scope.spawn_background("server", accept).unwrap();
            };
            ["100.64.0.1:80", "[fd00::1]:80", "203.0.113.1:80", "203.0.113.2:80"]
                .into_iter()
                .for_each(serve);
            for protocol in Protocol::PLAIN {
                let named = Uri::from_static("http://203.0.113.2:80");
                let client = protocol.client().propagate_to(&named).build(scope);
                let told = async |request| {
                    let head = traced(seen(&client, request, Body::empty())).await;
                    ["grpc-timeout", "traceparent", "tracestate"].map(|name| head.contains(name))
                };
                for url in ["http://100.64.0.1:/", "http://[fd00::1]/", "http://203.0.113.2/"] {
                    assert_eq!(told(Request::get(url)).await, [true; 3], "{url}");
                }
                let public = || Request::post("http://203.0.113.1/");
                assert_eq!(told(public()).await, [false; 3]);
                let grpc = public().header("content-type", "application/grpc+proto");
                assert_eq!(told(grpc).await, [true, false, false]);
                for request in [public(), Request::get("http://100.64.0.1/")] {
                    let own = request.header("grpc-timeout", "5S").header("traceparent", "mine");
                    let head = traced(seen(&client, own, Body::empty())).await;
                    assert!(
                        head.contains("grpc-timeout: 5S\n")
                            && head.ends_with("traceparent: mine\n")
                    );
                }
            }
        });
        run(&builder, test);
    });
}
