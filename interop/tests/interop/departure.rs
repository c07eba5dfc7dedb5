//! Clients that leave, half-close or vanish.

use crate::fixtures::{Protocol, in_service, shared, text, until};
use crate::raw::{RST_STREAM, Raw, frame, in_every_protocol};
use axum::Router;
use axum::body::Body;
use axum::routing::get;
use futures_util::{FutureExt, StreamExt, stream};
use ringfence::sync::Event;
use ringfence::time::sleep;
use ringfence::{Cancelled, Local, scope, shield};
use ringfence_net::TcpStream;
use ringfence_net::http::HttpServer;
use ringfence_testkit::*;
use socket2::{SockFilter, SockRef};
use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;
use tokio::io::AsyncWriteExt;

/// A transfer whose steps are written down.
#[derive(Default)]
struct Ledger {
    steps: RefCell<Vec<&'static str>>,
    cancelled: Event,
}

impl Ledger {
    /// The credit waits until the cancellation has been seen.
    async fn transfer(&self) -> &'static str {
        let note = |step| self.steps.borrow_mut().push(step);
        let transfer = scope("transfer").fail_fast(async |s| {
            s.defer("unlock", LONG, async { sleep(SHORT).await.map(|()| note("unlock")) });
            s.spawn("witness", async {
                sleep(Duration::MAX).await.inspect_err(|_| self.cancelled.set())
            });
            let both = async {
                note("debit");
                self.cancelled.wait().await.map(|()| note("credit"))
            };
            shield("both", LONG, both).await
        });
        let _: Result<(), ringfence::ScopeError<Cancelled>> = transfer.await;
        "done"
    }

    fn router(ledger: &Local<Rc<Ledger>>) -> Router {
        let ledger = ledger.clone();
        let transfer = move || Local::new(async move { ledger.transfer().await });
        let in_body = transfer.clone();
        let body = async move || Body::from_stream(stream::once(in_body().map(io::Result::Ok)));
        Router::new().route("/", get(transfer)).route("/body", get(body))
    }

    fn has(&self, steps: usize) -> bool {
        self.steps.borrow().len() == steps
    }
}

#[test]
fn a_client_that_leaves_lets_the_shield_and_the_cleanup_of_a_handler_or_a_body_finish() {
    on_every_backend(async || {
        in_every_protocol(async |protocol, scope| {
            for path in ["/", "/body"] {
                let ledger = shared(Ledger::default());
                let server = protocol.serve(scope, Ledger::router(&ledger));
                let mut client = Raw::connect(protocol, server.addr, scope).await;
                client.get(path).await;
                until(|| ledger.has(1)).await;
                // With nothing left unread, its close is no reset.
                while ringfence::time::within(SHORT, client.read(4096)).await.is_ok() {}
                drop(client);
                until(|| server.closed.get() == 1).await;
                assert_eq!(*ledger.steps.borrow(), ["debit", "credit", "unlock"]);
            }
        })
        .await;
    });
}

#[test]
fn a_stream_that_is_reset_lets_its_cleanup_finish_and_the_connection_goes_on() {
    on_every_backend(async || {
        in_service(async |scope| {
            for path in ["/", "/body"] {
                let ledger = shared(Ledger::default());
                let server = Protocol::Http2
                    .serve(scope, Ledger::router(&ledger).route("/next", get("next")));
                let mut client = Raw::connect(Protocol::Http2, server.addr, scope).await;
                client.get(path).await;
                until(|| ledger.has(1)).await;
                client.send(frame(RST_STREAM, 0, 1, &[0, 0, 0, 8])).await;
                until(|| ledger.has(3)).await;
                client.get("/next").await;
                client.read_until("next").await;
            }
        })
        .await;
    });
}

#[test]
fn a_client_that_leaves_behind_a_pipelined_request_is_seen_to() {
    on_real_backends(async || {
        in_service(async |scope| {
            let ledger = shared(Ledger::default());
            let server = Protocol::Http1.serve(scope, Ledger::router(&ledger));
            let mut client = Raw::connect(Protocol::Http1, server.addr, scope).await;
            client.get("/").await;
            until(|| ledger.has(1)).await;
            client.get("/next").await;
            drop(client);
            until(|| ledger.has(3)).await;
        })
        .await;
    });
}

#[test]
fn resetting_streams_starts_no_more_handlers_than_a_connection_may_have() {
    with_simulator(|builder| {
        let test = in_service(async |scope| {
            let (begun, go) = (shared(std::cell::Cell::new(0)), shared(Event::new()));
            let held = (begun.clone(), go.clone());
            let slow = move || {
                held.0.update(|count| count + 1);
                Local::new(async move { _ = shield("slow", LONG, held.1.wait()).await })
            };
            let server = Protocol::Http2.serve(scope, Router::new().route("/", get(slow)));
            let mut client = Raw::connect(Protocol::Http2, server.addr, scope).await;
            for stream in (1..600).step_by(2) {
                client.get("/").await;
                sleep(SHORT * 10).await.unwrap();
                client.send(frame(RST_STREAM, 0, stream, &[0, 0, 0, 8])).await;
            }
            assert_eq!(begun.get(), 200);
            go.set();
        });
        run(&builder, test);
    });
}

#[test]
fn a_reply_stands_though_other_code_dropped_a_scope_with_cleanup() {
    on_every_backend(async || {
        in_service(async |scope| {
            let hasty = || {
                Local::new(async {
                    let inner = shield("dropped", LONG, sleep(LONG));
                    assert!(poll_once(std::pin::pin!(inner)).await.is_pending());
                    "kept"
                })
            };
            let server = Protocol::Http1.serve(scope, Router::new().route("/", get(hasty)));
            let reply = Protocol::Http1.client().build(scope).get(server.uri("/")).await;
            assert_eq!(text(reply.unwrap()).await, "kept");
        })
        .await;
    });
}

/// Half-closes after each request, whose reply comes at once or has pauses of `pause`.
async fn half_close(pause: Duration) {
    let late = move || Local::new(async move { sleep(pause).await.map(|()| "late").unwrap() });
    let parts = move || stream::iter([0, 1]).then(move |_| late()).map(io::Result::Ok);
    let router = Router::new()
        .route("/", get("soon"))
        .route("/late", get(late))
        .route("/parts", get(move || async move { Body::from_stream(parts()) }));
    in_every_protocol(async |protocol, scope| {
        let server = protocol.serve(scope, router.clone());
        for (path, body) in [("/", "soon"), ("/late", "late"), ("/parts", "latelate")] {
            let mut client = Raw::connect(protocol, server.addr, scope).await;
            client.get(path).await;
            client.io.shutdown().await.unwrap();
            client.read_to_end().await.unwrap();
            let text = if protocol.is_http2() { client.text() } else { body_of(&client.text()) };
            assert_eq!(text, body);
        }
    })
    .await;
}

#[test]
fn a_client_that_half_closes_gets_its_whole_reply() {
    on_every_backend(async || half_close(SHORT * 6).await);
}

#[test]
fn a_client_that_half_closes_outlasts_every_probe_and_gets_its_whole_reply() {
    with_simulator(|builder| run(&builder, half_close(LONG / 2)));
}

/// The body of an HTTP/1.1 reply, which must be a whole 200.
fn body_of(reply: &str) -> String {
    let (head, mut rest) = reply.split_once("\r\n\r\n").unwrap();
    assert!(head.starts_with("HTTP/1.1 200 OK\r\n"), "{head}");
    if !head.contains("chunked") {
        return rest.into();
    }
    let mut body = String::new();
    loop {
        let (size, after) = rest.split_once("\r\n").unwrap();
        let (chunk, after) = after.split_at(usize::from_str_radix(size, 16).unwrap());
        (body, rest) = (body + chunk, after.strip_prefix("\r\n").unwrap());
        if chunk.is_empty() {
            return body + rest;
        }
    }
}

#[test]
fn a_quiet_stream_stays_for_a_live_client_and_ends_for_one_that_has_vanished() {
    let quiet = async || {
        Body::from_stream(stream::iter([io::Result::Ok("first")]).chain(stream::pending()))
    };
    let test = async |protocol: Protocol| {
        in_service(async |scope| {
            let http = HttpServer::new().send_timeout(Duration::from_secs(1));
            let server = protocol.serve_with(scope, http, Router::new().route("/", get(quiet)));
            let stream = TcpStream::connect(server.addr).await.unwrap();
            let socket = stream.as_ref().fd().unwrap().try_clone_to_owned().unwrap();
            let mut live = Raw::connect(protocol, server.addr, scope).await;
            let mut vanishing = Raw::over(protocol, stream, scope).await;
            for client in [&mut live, &mut vanishing] {
                client.get("/").await;
                client.read_until("first").await;
            }
            // Its last acknowledgement goes out, and then a filter drops every packet for it.
            SockRef::from(&socket).set_tcp_quickack(true).unwrap();
            SockRef::from(&socket).attach_filter(&[SockFilter::new(6, 0, 0, 0)]).unwrap();
            until(|| server.closed.get() > 0).await;
            sleep(SHORT * 20).await.unwrap();
            assert_eq!(server.closed.get(), 1);
            drop(live);
            until(|| server.closed.get() == 2).await;
        })
        .await;
    };
    on_real_backends(async || _ = futures_util::future::join_all(Protocol::ALL.map(test)).await);
}

#[test]
fn a_body_that_fails_is_a_reset_after_what_came_before() {
    let parts = || stream::iter([Ok("half"), Err(io::Error::other("the disk failed"))]);
    let router = Router::new().route("/", get(move || async move { Body::from_stream(parts()) }));
    on_every_backend(async || {
        in_every_protocol(async |protocol, scope| {
            let server = protocol.serve(scope, router.clone());
            let reply = protocol.client().build(scope).get(server.uri("/")).await;
            if let Ok(reply) = reply {
                reply.into_body().bytes(100).await.unwrap_err();
            }
            if !protocol.is_http2() {
                // Only the end of its connection ends such a reply.
                let mut client = Raw::connect(protocol, server.addr, scope).await;
                client.send("GET / HTTP/1.0\r\n\r\n").await;
                let end = client.read_to_end().await.unwrap_err();
                assert_eq!(end.kind(), io::ErrorKind::ConnectionReset);
            }
        })
        .await;
    });
}
