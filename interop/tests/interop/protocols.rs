//! Streaming, WebSocket and gRPC.

use crate::fixtures::{Protocol, in_service, shared, until};
use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::routing::{get, post};
use futures_util::{SinkExt, StreamExt, stream};
use http_body_util::BodyExt;
use hyper::client::conn::http2;
use hyper_util::rt::TokioIo;
use ringfence::Local;
use ringfence::time::sleep;
use ringfence_net::http::{Executor, HttpServer};
use ringfence_net::{Adapter, TcpStream};
use ringfence_testkit::{LONG, SHORT, on_every_backend, on_real_backends};
use std::cell::Cell;
use std::io;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Message, Role};
use tokio_tungstenite::{WebSocketStream, client_async};
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus};

#[test]
fn a_hundred_mebibytes_stream_up_and_back_in_bounded_memory() {
    const CHUNK: usize = 1 << 16;
    on_real_backends(async || {
        for protocol in Protocol::PLAIN {
            in_service(async |scope| {
                let server =
                    protocol.serve(scope, Router::new().route("/", post(async |body: Body| body)));
                let made = shared(Cell::new(0));
                let counter = made.clone();
                let chunks = stream::iter(0..1600).map(move |n: usize| {
                    counter.update(|made| made + CHUNK);
                    io::Result::Ok(vec![n as u8; CHUNK])
                });
                let request =
                    Request::post(server.uri("/")).body(Body::from_stream(chunks)).unwrap();
                let client = protocol.client().build(scope);
                let mut body = client.send(request).await.unwrap().into_body();

                // With nobody reading, the source must come to rest long before its end.
                let (mut before, mut received) = (0, 0);
                while std::mem::replace(&mut before, made.get()) != made.get() {
                    for _ in 0..50 {
                        ringfence_testkit::settle().await.unwrap();
                    }
                }
                while let Some(frame) = body.frame().await {
                    // Most of this is the buffers of four sockets in the kernel.
                    assert!(made.get() - received < 32 << 20, "{} ahead", made.get() - received);
                    let data = frame.unwrap().into_data().unwrap();
                    assert!(data.first().is_none_or(|&byte| byte == (received / CHUNK) as u8));
                    received += data.len();
                }
                assert_eq!(received, 100 << 20);
            })
            .await;
        }
    });
}

#[test]
fn a_websocket_outlives_its_request_and_holds_its_connection() {
    on_every_backend(async || {
        in_service(async |scope| {
            let spawner = Local::new(scope.clone());
            let upgrade = async move |mut request: Request| {
                let accept =
                    derive_accept_key(request.headers()[header::SEC_WEBSOCKET_KEY].as_bytes());
                let upgraded = hyper::upgrade::on(&mut request);
                let echo = async {
                    let io = TokioIo::new(upgraded.await.unwrap());
                    let mut socket = WebSocketStream::from_raw_socket(io, Role::Server, None).await;
                    while let Some(Ok(message @ Message::Text(_))) = socket.next().await {
                        socket.send(message).await.unwrap();
                    }
                };
                spawner.spawn("websocket", echo).unwrap();
                let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, "websocket")];
                (StatusCode::SWITCHING_PROTOCOLS, headers, [(header::SEC_WEBSOCKET_ACCEPT, accept)])
            };
            let server = Protocol::Http1.serve(scope, Router::new().route("/", get(upgrade)));
            let io = Adapter::new(TcpStream::connect(server.addr).await.unwrap(), scope);
            let (mut socket, _) = client_async(format!("ws://{}/", server.addr), io).await.unwrap();
            for text in ["one", "two"] {
                socket.send(text.into()).await.unwrap();
                assert_eq!(socket.next().await.unwrap().unwrap(), text.into());
            }
            assert_eq!(server.closed.get(), 0);
            drop(socket);
            until(|| server.closed.get() == 1).await;
        })
        .await;
    });
}

#[test]
fn a_tonic_client_calls_a_tonic_service() {
    on_every_backend(async || {
        in_service(async |scope| {
            let (_reporter, health) = tonic_health::server::health_reporter();
            let server = Protocol::Http2.serve_with(scope, HttpServer::new(), health);
            let client = Protocol::Http2.client().build(scope);
            let mut health = HealthClient::with_origin(client, server.uri(""));
            let mut check = async |service: &str, budget| {
                let mut request =
                    tonic::Request::new(HealthCheckRequest { service: service.into() });
                request.set_timeout(budget);
                let reply = health.check(request).await;
                reply.map(|reply| reply.get_ref().status()).map_err(|status| status.code())
            };
            assert_eq!(check("", LONG).await, Ok(ServingStatus::Serving));
            assert_eq!(check("unknown", LONG).await, Err(tonic::Code::NotFound));
            assert_eq!(
                check("", std::time::Duration::ZERO).await,
                Err(tonic::Code::DeadlineExceeded)
            );
        })
        .await;
    });
}

#[test]
fn hyper_runs_on_the_adapter_and_the_executor_alone() {
    on_every_backend(async || {
        in_service(async |scope| {
            let server = Protocol::Http2.serve(scope, Router::new().route("/", get("hello")));
            let io = Adapter::new(TcpStream::connect(server.addr).await.unwrap(), scope);
            let mut builder = http2::Builder::new(Executor::new(scope));
            builder
                .timer(Executor::new(scope))
                .keep_alive_interval(SHORT)
                .keep_alive_while_idle(true);
            let (mut sender, driver) = builder.handshake(io).await.unwrap();
            scope.spawn("driver", async { driver.await.unwrap() }).unwrap();
            sleep(SHORT * 4).await.unwrap();
            let request = Request::get(server.uri("/")).body(Body::empty()).unwrap();
            let reply = sender.send_request(request).await.unwrap();
            assert_eq!(reply.collect().await.unwrap().to_bytes(), "hello");
        })
        .await;
    });
}
