//! HTTP/1.1 connections that are taken apart between their requests, and that move to another core.

use crate::fixtures::{Protocol, TLS, in_service, until};
use crate::raw::Raw;
use axum::Router;
use axum::extract::Extension;
use axum::routing::{get, post};
use futures_util::future::join_all;
use ringfence::time::{now, sleep};
use ringfence::{Builder, Cores, Spawner, core_index};
use ringfence_net::http::HttpServer;
use ringfence_net::{Server, SharedPort, TcpStream};
use ringfence_testkit::*;
use std::cell::Cell;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

const HTTP1: [Protocol; 2] = [Protocol::Http1, Protocol::TlsHttp1];

#[test]
fn requests_are_all_answered_wherever_their_bytes_are_cut_and_however_long_they_pause() {
    let test = async |protocol: Protocol, scope: &Spawner| {
        let router = Router::new().route("/", post(async |body: String| format!("<{body}>")));
        let server = protocol.serve(scope, router);
        for seed in 0..6 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut client = Raw::connect(protocol, server.addr, scope).await;
            let bodies = Vec::from_iter((0..12).map(|at| at.to_string().repeat(random.usize(..9))));
            let mut bytes = Vec::new();
            for body in &bodies {
                bytes.extend(client.head("POST", "/", body.len()));
                bytes.extend([body, ["", "\r\n"][random.usize(..2)]].concat().bytes());
            }
            let mut rest = &bytes[..];
            while let Some(piece) = rest.split_off(..random.usize(1..120).min(rest.len()))
                && !piece.is_empty()
            {
                client.send(piece).await;
                sleep(Duration::from_millis([0, 20, 500][random.usize(..3)])).await.unwrap();
            }
            while client.text().matches('>').count() < bodies.len() {
                assert!(client.read(4096).await.unwrap() > 0, "{}", client.text());
            }
            let text = client.text();
            let answered = text.split('<').skip(1).map(|reply| reply.split('>').next().unwrap());
            assert_eq!(Vec::from_iter(answered), bodies);
        }
    };
    on_virtual_clock(async || {
        for protocol in HTTP1 {
            in_service(async |scope| test(protocol, scope).await).await;
        }
    });
}

#[test]
fn half_a_head_behind_a_request_gets_408_at_the_header_timeout() {
    on_virtual_clock(async || {
        in_service(async |scope| {
            let router = Router::new().route("/", get("first"));
            let server = Protocol::Http1.serve(scope, router);
            let mut client = Raw::connect(Protocol::Http1, server.addr, scope).await;
            client.send("GET / HTTP/1.1\r\nhost: a\r\n\r\nGET / HT").await;
            client.read_to_end().await.unwrap();
            assert!(client.text().contains("firstHTTP/1.1 408 "), "{}", client.text());
        })
        .await;
    });
}

/// A client that asks for work, and checks each reply.
struct Heavy {
    raw: Raw,
    addr: SocketAddr,
    asked: usize,
    core: usize,
}

impl Heavy {
    async fn connect(protocol: Protocol, server: SocketAddr, scope: &Spawner) -> Heavy {
        let stream = TcpStream::connect(server).await.unwrap();
        let addr = stream.local_addr().unwrap();
        let raw = Raw::over(protocol, stream, scope).await;
        let mut client = Heavy { raw, addr, asked: 0, core: 0 };
        client.ask("/light").await;
        client
    }

    async fn ask(&mut self, path: &str) {
        self.asked += 1;
        let body = format!("{},", self.asked).repeat(self.asked % 7 * 500 + 1);
        let request = [self.raw.head("POST", path, body.len()), body.clone().into()].concat();
        self.raw.send(request).await;
        self.raw.received.clear();
        self.raw.read_until("!").await;
        let text = self.raw.text();
        let (rest, core) = text.strip_suffix('!').unwrap().rsplit_once(" on ").unwrap();
        assert!(rest.ends_with(&format!("\r\n\r\n{body} for {}", self.addr)));
        self.core = core.parse().unwrap();
    }
}

/// Runs `test` with eight clients on the first of two cores.
fn with_skewed_clients(
    builder: &Builder,
    protocol: Protocol,
    http: HttpServer,
    test: impl AsyncFnOnce(Vec<Heavy>),
) {
    let reply = |peer: SocketAddr, body| format!("{body} for {peer} on {}!", core_index().unwrap());
    let light = async move |Extension(peer), body: String| reply(peer, body);
    // It holds up its core whatever share of a CPU that gets.
    let work = async move |Extension(peer), body: String| {
        thread::sleep(Duration::from_millis(6));
        reply(peer, body)
    };
    let router = Router::new().route("/light", post(light)).route("/work", post(work));
    let server = Server::new(SharedPort::bind(ANY_PORT).unwrap());
    let server = server.cores(Cores::new().count(2).runtime(builder.clone()));
    let (addr, stop) = (server.local_addr(), server.stop_handle());
    let http = http.peer_addr_extension(true);
    let http = if protocol.is_tls() { http.tls(TLS.0.clone()) } else { http };
    let serving = thread::spawn(move || http.serve(server, |_| Ok(router.clone())));
    let clients = in_service(async |scope| {
        let (mut on_first, mut others) = (Vec::new(), Vec::new());
        while on_first.len() < 8 {
            let client = Heavy::connect(protocol, addr, scope).await;
            if client.core == 0 { on_first.push(client) } else { others.push(client) }
        }
        test(on_first).await;
        stop.stop();
        until(|| serving.is_finished()).await;
    });
    run(builder, clients);
    let stopped = serving.join().unwrap().unwrap();
    assert!(stopped.is_clean(), "{stopped}");
}

#[test]
fn heavy_clients_leave_a_hot_core_and_lose_no_byte() {
    let test = async |clients: Vec<Heavy>| {
        let (moved, is_even, start) = (Cell::new(0), Cell::new(false), now());
        let work = async |mut client: Heavy| {
            while !is_even.get() {
                let before = client.core;
                client.ask("/work").await;
                moved.set(moved.get() + client.core - before);
                is_even.update(|is_even| is_even || (3..=5).contains(&moved.get()));
                assert!(now() - start < LONG, "{} have moved", moved.get());
            }
            client.ask("/light").await;
        };
        join_all(clients.into_iter().map(work)).await;
    };
    with_real_backends(|builder| {
        for protocol in HTTP1 {
            with_skewed_clients(&builder, protocol, HttpServer::new(), test);
        }
    });
}

#[test]
fn no_connection_moves_if_that_is_turned_off() {
    let test = async |clients: Vec<Heavy>| {
        // Together they keep the core busy for over a second.
        let work = async |mut client: Heavy| {
            for _ in 0..25 {
                client.ask("/work").await;
                assert_eq!(client.core, 0);
            }
        };
        join_all(clients.into_iter().map(work)).await;
    };
    let http = || HttpServer::new().move_connections(false);
    with_epoll(|builder| with_skewed_clients(&builder, Protocol::Http1, http(), test));
}
