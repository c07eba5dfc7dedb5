//! Clients that are slow, and clients that stall.

use crate::fixtures::{Protocol, in_service, shared, until};
use crate::raw::{DATA, Raw, frame, in_every_protocol};
use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::routing::{get, post};
use futures_util::future::join_all;
use http_body_util::BodyExt;
use ringfence::time::{now, sleep};
use ringfence::{Local, Spawner};
use ringfence_net::TcpOptions;
use ringfence_net::http::HttpServer;
use ringfence_testkit::*;
use std::cell::Cell;
use std::io;
use std::time::Duration;
use tokio::io::AsyncWriteExt;

/// The kernel takes the whole reply at once, and only its acknowledgements show the reader's progress.
#[test]
fn a_steady_slow_reader_gets_all_of_a_reply_that_takes_longer_than_every_timeout() {
    const LIMIT: Duration = Duration::from_millis(1500);
    const SIZE: usize = 400_000;
    let test = async |protocol: Protocol| {
        in_service(async |scope| {
            let router = Router::new()
                .route("/", get(async || "x".repeat(SIZE)))
                .route("/next", get("next"));
            let http = HttpServer::new().header_timeout(LIMIT).send_timeout(LIMIT);
            let server = protocol.serve_with(scope, http, router);
            let stream = TcpOptions::new().recv_buffer_size(8_192).connect(server.addr).await;
            let mut client = Raw::over(protocol, stream.unwrap(), scope).await;
            client.get("/").await;
            while client.received.len() < SIZE {
                let count = client.read(4_096).await.unwrap();
                assert!(count > 0);
                sleep(LIMIT.mul_f64(2.0 * count as f64 / SIZE as f64)).await.unwrap();
            }
            client.get("/next").await;
            client.read_until("next").await;
            assert!(client.text().contains(&"x".repeat(SIZE)));
        })
        .await;
    };
    on_real_backends(async || _ = join_all(Protocol::ALL.map(test)).await);
}

fn uploads() -> Router {
    let late = || Local::new(async { sleep(LONG * 5).await.map(|()| "late").unwrap() });
    Router::new()
        .route("/back", post(async |body: Body| Body::from_stream(body.into_data_stream())))
        .route("/whole", post(async |body: Bytes| body))
        .route("/unread", post(async move |_kept: Body| late().await))
        .route("/dropped", post(late))
}

fn limited() -> HttpServer {
    HttpServer::new().timeout(LONG * 100).header_timeout(LONG / 2).send_timeout(LONG)
}

#[test]
fn an_upload_may_trickle_and_is_cut_when_it_stalls() {
    let test = async |protocol: Protocol, scope: &Spawner| {
        for path in ["/back", "/whole"] {
            let server = protocol.serve_with(scope, limited(), uploads());
            let mut client = Raw::connect(protocol, server.addr, scope).await;
            let head = client.head("POST", path, 100);
            client.send(head).await;
            for _ in 0..5 {
                sleep(LONG * 9 / 10).await.unwrap();
                client.upload(b"x").await;
            }
            let (start, end) = (now(), client.read_to_end().await);
            assert!((LONG..LONG * 13 / 10).contains(&(now() - start)));
            if path == "/whole" && !protocol.is_http2() {
                assert!(end.is_ok() && client.text().starts_with("HTTP/1.1 408 "));
            } else {
                assert_eq!(end.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
            }
        }
    };
    with_simulator(|builder| run(&builder, in_every_protocol(test)));
}

#[test]
fn an_upload_that_the_service_holds_up_has_not_stalled() {
    let test = async |protocol: Protocol, scope: &Spawner| {
        let server = protocol.serve_with(scope, limited(), uploads());
        let mut client = Raw::connect(protocol, server.addr, scope).await;
        let head = client.head("POST", "/unread", 2 << 20);
        client.send(head).await;
        // All that HTTP/2's window allows, or more than hyper reads ahead.
        for _ in 0..if protocol.is_http2() { 1024 } else { 12 } {
            sleep(SHORT * 10).await.unwrap();
            client.upload(&[0; 1024]).await;
        }
        client.read_until("late").await;

        let mut client = Raw::connect(protocol, server.addr, scope).await;
        let head = client.head("POST", "/dropped", 100);
        client.send(head).await;
        if !protocol.is_http2() {
            client.read_until("late").await;
        }
    };
    with_simulator(|builder| run(&builder, in_every_protocol(test)));
}

#[test]
fn a_job_gets_the_whole_of_a_body_that_outlasts_its_reply() {
    let test = async |protocol: Protocol, scope: &Spawner| {
        for (closes, option) in [(false, "keep-alive"), (true, "keep-alive"), (true, "close")] {
            let (read, spawner) = (shared(Cell::new(None)), Local::new(scope.clone()));
            let result = read.clone();
            let early = async move |body: Body| {
                let reading = async move {
                    sleep(SHORT * 400).await.unwrap();
                    result.set(Some(body.collect().await.map(|all| all.to_bytes().len()).ok()));
                };
                spawner.spawn("reading", reading).unwrap();
                ([("connection", option)], "early")
            };
            let server = protocol.serve(scope, Router::new().route("/", post(early)));
            let mut client = Raw::connect(protocol, server.addr, scope).await;
            let head = client.head("POST", "/", 3);
            client.send(head).await;
            client.read_until("early").await;
            for _ in 0..3 {
                client.upload(b"x").await;
                sleep(SHORT * 10).await.unwrap();
            }
            if protocol.is_http2() {
                client.send(frame(DATA, 1, 1, &[])).await;
            }
            if closes {
                client.io.shutdown().await.unwrap();
            }
            until(|| read.get().is_some()).await;
            assert_eq!(read.get(), Some(Some(3)), "{closes} {option}");
        }
    };
    with_simulator(|builder| run(&builder, in_every_protocol(test)));
}

#[test]
fn a_head_that_trickles_gets_408_at_the_header_timeout() {
    let test = async |scope: &Spawner| {
        let server = Protocol::Http1.serve_with(scope, limited(), Router::new());
        let mut client = Raw::connect(Protocol::Http1, server.addr, scope).await;
        client.send("GET / HTTP/1.1\r\nx: ").await;
        for _ in 0..4 {
            sleep(LONG / 10).await.unwrap();
            client.send("x").await;
        }
        sleep(LONG / 4).await.unwrap();
        assert_eq!(server.closed.get(), 1);
        client.read_to_end().await.unwrap();
        assert!(client.text().starts_with("HTTP/1.1 408 "));
    };
    with_simulator(|builder| run(&builder, in_service(&test)));
}

#[test]
fn an_idle_http2_client_is_told_which_requests_were_seen() {
    let test = async |scope: &Spawner| {
        let server = Protocol::Http2.serve_with(scope, limited(), Router::new());
        let mut client = Raw::connect(Protocol::Http2, server.addr, scope).await;
        client.get("/").await;
        client.get("/").await;
        client.read_to_end().await.unwrap();
        assert_eq!(client.farewell(), (3, 0));
    };
    with_simulator(|builder| run(&builder, in_service(&test)));
}

#[test]
fn a_client_that_writes_all_before_it_reads_gets_its_413() {
    const SIZE: usize = 8 << 20;
    let router = Router::new().route("/", post((StatusCode::PAYLOAD_TOO_LARGE, "too large")));
    on_real_backends(async || {
        in_every_protocol(async |protocol, scope| {
            let server = protocol.serve(scope, router.clone());
            let mut client = Raw::connect(protocol, server.addr, scope).await;
            let head = client.head("POST", "/", SIZE);
            client.send(head).await;
            // Flow control lets an HTTP/2 client write no more than this.
            for _ in 0..if protocol.is_http2() { 3 } else { SIZE >> 14 } {
                client.upload(&[0; 1 << 14]).await;
            }
            client.read_until("too large").await;
            drop(client);
            until(|| server.closed.get() == 1).await;
        })
        .await;
    });
}
