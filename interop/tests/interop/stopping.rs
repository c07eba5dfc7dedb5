//! A whole server that stops, or is full.

use crate::fixtures::{Protocol, TLS, text, until};
use crate::raw::{Raw, in_every_protocol};
use axum::Router;
use axum::body::Body;
use axum::routing::get;
use futures_util::future::{join, join_all};
use futures_util::{StreamExt, stream};
use ringfence::time::sleep;
use ringfence::{Builder, Cores, Local, Spawner, shield};
use ringfence_net::http::HttpServer;
use ringfence_net::{Server, SharedPort, StopHandle, Stopped};
use ringfence_testkit::*;
use std::cell::Cell;
use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// A server on two cores, whose timeouts and grace period never run out.
struct Serving {
    protocol: Protocol,
    addr: SocketAddr,
    stop: StopHandle,
    /// How many handlers are waiting.
    waiting: Arc<AtomicUsize>,
    thread: JoinHandle<io::Result<Stopped>>,
}

impl Serving {
    fn start(builder: &Builder, protocol: Protocol, max_connections: usize) -> Serving {
        let server = Server::new(SharedPort::bind(ANY_PORT).unwrap()).grace(LONG * 60);
        let cores = Cores::new().count(2).runtime(builder.clone());
        let server = server.cores(cores).max_connections(max_connections);
        let (addr, stop, waiting) =
            (server.local_addr(), server.stop_handle(), Arc::<AtomicUsize>::default());
        let (count, handle) = (waiting.clone(), stop.clone());
        let hang = async move || {
            count.fetch_add(1, SeqCst);
            Local::new(async { _ = shield("hanging", LONG, sleep(SHORT * 10)).await }).await;
            pending::<()>().await;
        };
        let first = || stream::iter([io::Result::Ok("first")]).chain(stream::pending());
        let events = async move || {
            Body::from_stream(
                first().take_until(handle.stopping()).chain(stream::iter([Ok("last")])),
            )
        };
        let router = Router::new()
            .route("/", get("hello"))
            .route("/hang", get(hang))
            .route("/endless", get(move || async move { Body::from_stream(first()) }))
            .route("/events", get(events));
        let mut http = HttpServer::new().timeout(LONG * 60).header_timeout(LONG * 60);
        if protocol.is_tls() {
            http = http.tls(TLS.0.clone());
        }
        let thread = thread::spawn(move || http.serve(server, |_| Ok(router.clone())));
        Serving { protocol, addr, stop, waiting, thread }
    }

    fn uri(&self, path: &str) -> hyper::Uri {
        let scheme = if self.protocol.is_tls() { "https" } else { "http" };
        format!("{scheme}://{}{path}", self.addr).parse().unwrap()
    }

    /// A connection that has had a reply.
    async fn used(&self, scope: &Spawner) -> Raw {
        let mut client = Raw::connect(self.protocol, self.addr, scope).await;
        client.get("/").await;
        client.read_until("hello").await;
        client
    }

    async fn stopped(self) -> Stopped {
        until(|| self.thread.is_finished()).await;
        self.thread.join().unwrap().unwrap()
    }
}

fn with_servers(max_connections: usize, test: impl AsyncFn(Serving, &Spawner)) {
    with_real_backends(|builder| {
        let test = in_every_protocol(async |protocol, scope| {
            test(Serving::start(&builder, protocol, max_connections), scope).await;
        });
        run(&builder, test);
    });
}

#[test]
fn busy_clients_lose_no_request_at_the_stop() {
    with_servers(100, async |server, scope| {
        let answered = Cell::new(0);
        let clients = join_all((0..8).map(|_| server.used(scope))).await;
        let busy = async |mut client: Raw| {
            let is_told = |client: &Raw| match server.protocol.is_http2() {
                true => {
                    crate::raw::frames(&client.received).iter().any(|it| it.0 == crate::raw::GOAWAY)
                }
                false => client.text().contains("connection: close"),
            };
            let mut asked = 1;
            while !is_told(&client) {
                client.get("/").await;
                asked += 1;
                while client.text().matches("hello").count() < asked {
                    assert!(client.read(4096).await.unwrap() > 0, "a request was lost");
                }
                answered.set(answered.get() + 1);
            }
            client.read_to_end().await.unwrap();
        };
        let stop = async {
            until(|| answered.get() > 40).await;
            server.stop.stop();
        };
        join(join_all(clients.into_iter().map(busy)), stop).await;
        assert!(server.stopped().await.is_clean());
    });
}

/// The clients answer no ping, and the server has closed the idle one before the others go on.
#[test]
fn at_the_stop_an_idle_client_is_closed_and_a_new_one_and_half_a_head_are_served() {
    with_servers(100, async |server, scope| {
        let mut new = Raw::connect(server.protocol, server.addr, scope).await;
        let (mut idle, mut halfway) = (server.used(scope).await, server.used(scope).await);
        let head = halfway.head("GET", "/events", 0);
        halfway.send(&head[..12]).await;
        server.stop.stop();
        idle.read_to_end().await.unwrap();
        if server.protocol.is_http2() {
            assert_eq!(idle.farewell(), (1, 0));
        }
        new.get("/").await;
        new.read_until("hello").await;
        sleep(Duration::from_millis(200)).await.unwrap();
        halfway.send(&head[12..]).await;
        halfway.read_until("last").await;
        assert!(server.stopped().await.is_clean());
    });
}

#[test]
fn an_event_stream_learns_of_the_stop_and_ends_cleanly() {
    with_servers(100, async |server, scope| {
        let client = server.protocol.client().build(scope);
        let reply = client.get(server.uri("/events")).await.unwrap();
        assert!(!server.stop.is_stopping());
        server.stop.stop();
        assert!(text(reply).await.ends_with("last"));
        assert!(server.stopped().await.is_clean());
    });
}

#[test]
fn after_the_grace_period_a_request_gets_503_and_a_reply_that_has_begun_is_cut_visibly() {
    with_servers(100, async |server, scope| {
        let client = server.protocol.client().build(scope);
        let endless = client.get(server.uri("/endless")).await.unwrap();
        let force = async {
            until(|| server.waiting.load(SeqCst) == 1).await;
            server.stop.stop_now();
        };
        let (reply, ()) = join(client.get(server.uri("/hang")), force).await;
        assert_eq!(reply.unwrap().status(), 503);
        endless.into_body().bytes(100).await.unwrap_err();
        let stopped = server.stopped().await;
        assert!(stopped.forced > 0 && stopped.reports.is_empty(), "{stopped}");
    });
}

#[test]
fn at_the_limit_an_idle_connection_makes_room_and_a_busy_one_stays() {
    with_servers(2, async |server, scope| {
        let mut busy = server.used(scope).await;
        busy.get("/events").await;
        busy.read_until("first").await;
        // Several, so that some come to the other core than their predecessor.
        let mut idle = server.used(scope).await;
        for _ in 0..3 {
            let newcomer = server.used(scope).await;
            std::mem::replace(&mut idle, newcomer).read_to_end().await.unwrap();
        }
        server.stop.stop();
        busy.read_until("last").await;
        assert!(server.stopped().await.is_clean());
    });
}
