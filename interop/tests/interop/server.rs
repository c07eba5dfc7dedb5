//! What the server promises about each request and connection.

use crate::fixtures::{Protocol, in_service, shared, text, until};
use axum::body::Body;
use axum::http::{HeaderMap, Request, Version};
use axum::routing::{get, post};
use axum::{Extension, Router};
use futures_util::future::join;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use ringfence::io::Socket;
use ringfence::observe::{stats, trace_id};
use ringfence::sync::Event;
use ringfence::time::{deadline, now, sleep, within};
use ringfence::{Local, Spawner, scope};
use ringfence_net::TcpStream;
use ringfence_net::http::HttpServer;
use ringfence_testkit::*;
use socket2::SockRef;
use std::cell::Cell;
use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

fn with_header(uri: axum::http::Uri, name: &str, value: &str) -> Request<Body> {
    Request::get(uri).header(name, value).body(Body::empty()).unwrap()
}

#[test]
fn every_protocol_carries_requests_on_one_connection() {
    on_every_backend(async || {
        for protocol in Protocol::ALL {
            in_service(async |scope| {
                let echo = async |Extension(peer): Extension<SocketAddr>, body: String| {
                    format!("{} {body}", peer.ip())
                };
                let router = Router::new().route("/", post(echo));
                let server =
                    protocol.serve_with(scope, HttpServer::new().peer_addr_extension(true), router);
                let client = protocol.client().build(scope);
                for body in ["", "small", &"large".repeat(50_000)] {
                    let request = Request::post(server.uri("")).body(body.to_owned()).unwrap();
                    let reply = client.send(request).await.unwrap();
                    let is_http2 = matches!(protocol, Protocol::Http2 | Protocol::TlsHttp2);
                    assert_eq!(reply.version() == Version::HTTP_2, is_http2);
                    assert!(text(reply).await == format!("127.0.0.1 {body}"));
                }
                assert_eq!(server.accepted.get(), 1, "{protocol:?}");
            })
            .await;
        }
    });
}

#[test]
fn the_deadline_is_the_earlier_of_the_limit_and_the_header() {
    on_every_backend(async || {
        in_service(async |scope| {
            let left = async || (deadline().unwrap() - now()).as_secs().div_ceil(600).to_string();
            let router = Router::new().route("/", get(left)).route("/hang", get(pending::<()>));
            let http = HttpServer::new().timeout(LONG * 60);
            let server = Protocol::Http1.serve_with(scope, http, router);
            let client = Protocol::Http1.client().build(scope);
            let ask = async |path, budget| {
                let request = with_header(server.uri(path), "grpc-timeout", budget);
                let reply = client.send(request).await.unwrap();
                (reply.status().as_u16(), text(reply).await)
            };
            // In tens of minutes.
            assert_eq!(ask("/", "20M").await, (200, "2".into()));
            assert_eq!(ask("/", "99999999H").await, (200, "6".into()));
            assert_eq!(ask("/hang", "5m").await.0, 504);
            assert_eq!(ask("/", "0n").await.0, 504);
            assert_eq!(ask("/", "5s").await.0, 400);
            let passed_on = within(LONG * 30, client.get(server.uri("/"))).await.unwrap();
            assert_eq!(text(passed_on.unwrap()).await, "3");
        })
        .await;
    });
}

#[test]
fn a_valid_trace_crosses_two_services_and_an_invalid_one_is_ignored() {
    on_every_backend(async || {
        in_service(async |scope| {
            let show = async |headers: HeaderMap| {
                format!("{:?} {:?}", trace_id().map(|id| id.get()), headers.get("traceparent"))
            };
            let backend = Protocol::Http1.serve(scope, Router::new().route("/", get(show)));
            let client = Protocol::Http1.client().build(scope);
            let (inner, uri) = (Local::new(client.clone()), backend.uri("/"));
            let relay =
                move || Local::new(async move { text(inner.get(uri).await.unwrap()).await });
            let front = Protocol::Http1.serve(scope, Router::new().route("/", get(relay)));
            let ask = async |header: &str| {
                let request = with_header(front.uri("/"), "traceparent", header);
                text(client.send(request).await.unwrap()).await
            };
            for flags in ["00", "01"] {
                let header = format!("00-{:032x}-{:016x}-{flags}", 7, 9);
                assert_eq!(ask(&header).await, format!("Some(7) Some({header:?})"));
            }
            assert_eq!(ask("00-7-9-01").await, "None None");
        })
        .await;
    });
}

#[test]
fn a_client_that_leaves_cancels_the_backend_reads_and_not_the_job() {
    on_every_backend(async || {
        for protocol in Protocol::PLAIN {
            in_service(async |service| {
                let backends = shared([pair().await, pair().await, pair().await]);
                let [reading, go, done] = [(); 3].map(|()| shared(Event::new()));
                let held = (backends.clone(), reading.clone(), go.clone(), done.clone());
                let spawner = Local::new(service.clone());
                let handler = move || {
                    Local::new(async move {
                        let (backends, reading, go, done) = held;
                        spawner
                            .spawn(
                                "job",
                                async move { go.wait().await.map(|()| done.set()).unwrap() },
                            )
                            .unwrap();
                        let page = scope("page").fail_fast(async |s| {
                            for (backend, _) in backends.iter() {
                                s.spawn("read", async { backend.recv(s.pool()).await.map(drop) });
                            }
                            sleep(SHORT).await?;
                            reading.set();
                            io::Result::Ok(())
                        });
                        page.await.unwrap();
                    })
                };
                let server = protocol.serve(service, Router::new().route("/", get(handler)));
                let leaver = scope("leaver").fail_fast(async |s| {
                    let (client, uri) = (protocol.client().build(&s.spawner()), server.uri("/"));
                    s.spawn_background("get", async move { Ok(client.get(uri).await) });
                    io::Result::Ok(reading.wait().await?)
                });
                leaver.await.unwrap();
                // Only the listener's accept is left in the kernel.
                until(|| server.closed.get() == 1 && stats().operations == 1).await;
                assert!(backends.iter().all(|(backend, _)| backend.was_interrupted()));
                go.set();
                done.wait().await.unwrap();
            })
            .await;
        }
    });
}

#[test]
fn a_connection_that_brings_no_request_is_closed() {
    let preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    let settings = &format!("{preface}\0\0\0\x04\0\0\0\0\0");
    let starts = [
        "",
        "PRI * HT",
        "GET / HTTP/1.1\r\nHo",
        "GET / HTTP/1.1\r\nhost: a\r\n\r\n",
        preface,
        settings,
    ];
    on_every_backend(async || {
        let cases = starts.iter().map(|start| (Protocol::Http1, *start));
        for (protocol, start) in
            cases.chain([(Protocol::TlsHttp1, ""), (Protocol::TlsHttp1, "\x16")])
        {
            in_service(async |scope| {
                let http = HttpServer::new().header_timeout(SHORT * 4);
                let server = protocol.serve_with(scope, http, Router::new());
                let client = TcpStream::connect(server.addr).await.unwrap();
                let _ = client.send_all(start.to_owned()).await;
                until(|| server.closed.get() == 1).await;
            })
            .await;
        }
    });
}

#[test]
fn a_head_may_take_64_kibibytes_and_not_a_byte_more() {
    on_every_backend(async || {
        in_service(async |scope| {
            let server = Protocol::Http1.serve(scope, Router::new().route("/", get(())));
            let head = |len: usize| {
                format!("GET / HTTP/1.1\r\nhost: a\r\nx: {}\r\n\r\n", "x".repeat(len - 32))
            };
            // What came before a head decides how much of it hyper reads at once.
            for before in [100, 5_000, 40_000] {
                for (len, status) in [(64 << 10, "200"), ((64 << 10) + 1, "431")] {
                    let client = TcpStream::connect(server.addr).await.unwrap();
                    client.send_all(head(before) + &head(len)).await.unwrap();
                    let mut replies = String::new();
                    while replies.matches("\r\n\r\n").count() < 2 {
                        let bytes = client.recv(scope.pool()).await.unwrap().unwrap();
                        replies += str::from_utf8(&bytes).unwrap();
                    }
                    let second = replies.rsplit("HTTP/1.1 ").next().unwrap();
                    assert!(second.starts_with(status), "{len} after {before}: {second}");
                }
            }
        })
        .await;
    });
}

#[test]
fn each_request_starts_the_header_timeout_again() {
    let test = async |scope: &ringfence::Spawner| {
        let slow = || Local::new(async { sleep(LONG * 2).await.unwrap() });
        let router = Router::new().route("/", get(())).route("/slow", get(slow));
        let http = HttpServer::new().timeout(LONG * 10).header_timeout(LONG);
        let server = Protocol::Http1.serve_with(scope, http, router);
        let client = Protocol::Http1.client().read_timeout(LONG * 10).build(scope);
        for path in ["/", "/", "/", "/slow"] {
            assert_eq!(client.get(server.uri(path)).await.unwrap().status(), 200);
            sleep(LONG * 3 / 4).await.unwrap();
            assert_eq!(server.closed.get(), 0);
        }
        sleep(LONG / 2).await.unwrap();
        assert_eq!((server.accepted.get(), server.closed.get()), (1, 1));
    };
    with_simulator(|builder| run(&builder, in_service(&test)));
}

#[test]
fn a_streamed_body_has_no_deadline_and_ends_when_its_client_leaves() {
    let test = async |protocol: Protocol, scope: &ringfence::Spawner| {
        let held = shared(());
        let weak = Local::new(Rc::downgrade(&held));
        let endless = async move || {
            let late = async { sleep(LONG * 2).await.map(|()| deadline().map_or("-", |_| "+")) };
            let held = Local::new(weak.upgrade());
            let frames = stream::once(Local::new(late)).chain(stream::pending());
            Body::from_stream(frames.inspect(move |_| assert!(held.is_some())))
        };
        let http = HttpServer::new().timeout(LONG).header_timeout(LONG).send_timeout(LONG);
        let server = protocol.serve_with(scope, http, Router::new().route("/", get(endless)));
        let client = protocol.client().read_timeout(LONG * 10).build(scope);
        let mut body = client.get(server.uri("/")).await.unwrap().into_body();
        assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "-");
        sleep(LONG * 3).await.unwrap();
        assert_eq!(Rc::strong_count(&held), 2);
        drop(body);
        until(|| Rc::strong_count(&held) == 1).await;
    };
    with_simulator(|builder| {
        for protocol in Protocol::PLAIN {
            run(&builder, in_service(async |scope| test(protocol, scope).await));
        }
    });
}

#[test]
fn a_client_that_never_reads_is_closed() {
    on_every_backend(async || {
        in_service(async |scope| {
            let chunks = || stream::repeat_with(|| io::Result::Ok(vec![0; 1 << 16]));
            let router =
                Router::new().route("/", get(move || async move { Body::from_stream(chunks()) }));
            let server =
                Protocol::Http1.serve_with(scope, HttpServer::new().send_timeout(SHORT), router);
            let client = TcpStream::connect(server.addr).await.unwrap();
            client.send_all("GET / HTTP/1.1\r\nhost: a\r\n\r\n").await.unwrap();
            until(|| server.closed.get() == 1).await;
        })
        .await;
    });
}

#[test]
fn an_http2_client_that_grants_no_more_window_is_closed() {
    // A preface, `SETTINGS` with a stream window, and `HEADERS` for `GET http://a/`.
    let request = |window: u8| {
        let settings = [0, 0, 6, 4, 0, 0, 0, 0, 0, 0, 4, 0, 0, 0, window];
        let headers = [0, 0, 6, 1, 5, 0, 0, 0, 1, 0x82, 0x86, 0x84, 1, 1, b'a'];
        [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &settings, &headers].concat()
    };
    let chunks = || stream::repeat_with(|| io::Result::Ok(vec![0; 1000]));
    let routes =
        [get(async || vec![0; 1000]), get(move || async move { Body::from_stream(chunks()) })];
    let test = async |scope: &ringfence::Spawner| {
        for (window, route) in [0, 100].into_iter().flat_map(|n| routes.clone().map(|it| (n, it))) {
            let http = HttpServer::new().header_timeout(LONG * 10).send_timeout(LONG);
            let server = Protocol::Http2.serve_with(scope, http, Router::new().route("/", route));
            let client = TcpStream::connect(server.addr).await.unwrap();
            client.send_all(request(window)).await.unwrap();
            sleep(LONG - SHORT).await.unwrap();
            assert_eq!(server.closed.get(), 0);
            sleep(LONG * 9 / 8).await.unwrap();
            assert_eq!(server.closed.get(), 1);
        }
    };
    with_simulator(|builder| run(&builder, in_service(&test)));
}

#[test]
fn send_timeout_spares_a_slow_http2_download_and_a_stream_with_nothing_to_send() {
    const SIZE: usize = 8 << 20;
    let test = async |scope: &ringfence::Spawner| {
        let late = || stream::once(Local::new(async { sleep(LONG * 5).await.map(|()| "late") }));
        let router = Router::new()
            .route("/large", get(async || vec![7u8; SIZE]))
            .route("/quiet", get(move || async move { Body::from_stream(late()) }));
        let http = HttpServer::new().header_timeout(LONG * 10).send_timeout(LONG);
        let server = Protocol::Http2.serve_with(scope, http, router);
        let client = Protocol::Http2.client().read_timeout(LONG * 10).build(scope);
        assert_eq!(text(client.get(server.uri("/quiet")).await.unwrap()).await, "late");

        let (mut body, mut read) = (client.get(server.uri("/large")).await.unwrap().into_body(), 0);
        while let Some(frame) = body.frame().await {
            let count = frame.unwrap().into_data().unwrap().len();
            sleep(LONG.mul_f64(count as f64 * 5.0 / SIZE as f64)).await.unwrap();
            read += count;
        }
        assert_eq!((read, server.accepted.get(), server.closed.get()), (SIZE, 1, 0));
    };
    with_simulator(|builder| run(&builder, in_service(&test)));
}

#[test]
fn a_connection_is_not_idle_while_a_slow_client_reads_a_body_of_one_frame() {
    // More than the window of an HTTP/2 client, so that the rest waits in the server.
    const SIZE: usize = 3 << 20;
    let test = async |protocol: Protocol, scope: &ringfence::Spawner| {
        let router = Router::new().route("/", get(async || vec![7u8; SIZE]));
        let server = protocol.serve_with(scope, HttpServer::new().header_timeout(LONG / 8), router);
        let client = protocol.client().build(scope);
        let reply = client.get(server.uri("/")).await.unwrap();
        assert_eq!(reply.headers()["content-length"], SIZE.to_string());
        sleep(LONG * 3 / 4).await.unwrap();
        assert_eq!(reply.into_body().bytes(SIZE).await.unwrap().len(), SIZE);
        sleep(LONG * 3 / 4).await.unwrap();
        assert_eq!(server.closed.get(), 1);
    };
    with_simulator(|builder| {
        for protocol in Protocol::PLAIN {
            run(&builder, in_service(async |scope| test(protocol, scope).await));
        }
    });
}

#[test]
fn stopping_finishes_the_request_in_progress_and_then_closes() {
    on_every_backend(async || {
        for protocol in Protocol::ALL {
            in_service(async |scope| {
                let [begun, go] = [(); 2].map(|()| shared(Event::new()));
                let held = (begun.clone(), go.clone());
                let slow = move || {
                    Local::new(async move {
                        held.0.set();
                        held.1.wait().await.map(|()| "finished").unwrap()
                    })
                };
                let server = protocol.serve(scope, Router::new().route("/", get(slow)));
                let client = protocol.client().build(scope);
                let stop = async {
                    begun.wait().await.unwrap();
                    server.stopping.set();
                    sleep(SHORT).await.unwrap();
                    go.set();
                };
                let (reply, ()) = join(client.get(server.uri("/")), stop).await;
                assert_eq!(text(reply.unwrap()).await, "finished");
                until(|| server.closed.get() == 1).await;
            })
            .await;
        }
    });
}

#[test]
fn a_last_response_arrives_whole_though_the_client_sends_more() {
    // More than the client's kernel holds, and less than the server's, which doubles its setting.
    const BODY: usize = 200_000;
    let test = async |scope: &Spawner, reads: bool| {
        let ((server, client), ended) = (narrow_pair().await, Event::new());
        SockRef::from(&server.as_ref().fd().unwrap()).set_send_buffer_size(BODY).unwrap();
        let watcher = server.as_ref().fd().unwrap().try_clone_to_owned().unwrap();
        let watcher = Socket::from_fd(watcher).unwrap();
        let http = HttpServer::new().send_timeout(if reads { LONG } else { SHORT * 10 });
        let router = Router::new().route("/", get(async || "x".repeat(BODY)));
        let serving = async {
            let served = http.serve_connection(server, router, pending::<()>()).await;
            ended.set();
            served
        };
        let asking = async {
            client
                .send_all("GET / HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n")
                .await
                .unwrap();
            until(|| watcher.send_backlog() > Some(0)).await;
            drop(watcher);
            // Time for a server that does not wait to have closed.
            sleep(SHORT).await.unwrap();
            client.send_all("more").await.unwrap();
            if !reads {
                return ended.wait().await.unwrap();
            }
            let reply = recv_to_end(&client, scope.pool()).await.unwrap();
            assert!(reply.ends_with("x".repeat(BODY).as_bytes()));
        };
        join(serving, asking).await.0.map_err(|error| error.kind())
    };
    on_real_backends(async || {
        in_service(async |scope| {
            assert_eq!(test(scope, true).await, Ok(()));
            assert_eq!(test(scope, false).await, Err(io::ErrorKind::TimedOut));
        })
        .await;
    });
}

#[test]
fn a_panic_is_a_500_for_its_own_request_alone() {
    on_every_backend(async || {
        for protocol in Protocol::PLAIN {
            in_service(async |scope| {
                let calls = shared(Cell::new(0));
                let flaky = async move || assert!(calls.replace(1) == 1, "the first call panics");
                let server = protocol.serve(scope, Router::new().route("/", get(flaky)));
                let client = protocol.client().build(scope);
                let reply = client.get(server.uri("/")).await.unwrap();
                assert_eq!(reply.status(), 500);
                assert_eq!(text(reply).await, "the service failed");
                assert_eq!(client.get(server.uri("/")).await.unwrap().status(), 200);
                assert_eq!(server.accepted.get(), 1);
            })
            .await;
        }
    });
}
