//! The pool, its timeouts, and requests that are given up.

mod heads;
mod nginx;
mod overload;
mod repeats;
mod scripted;
mod sharing;
mod tls_files;
mod uploads;

use crate::fixtures::{Protocol, in_service, shared, text, until};
use axum::Router;
use axum::body::Body;
use axum::extract::Path;
use axum::http::Request;
use axum::routing::{get, post};
use futures_util::future::{join, join_all};
use futures_util::{StreamExt, stream};
use ringfence::sync::Event;
use ringfence::task::yield_now;
use ringfence::time::{sleep, timeout};
use ringfence::{Local, scope};
use ringfence_net::TcpListener;
use ringfence_net::http::{Client, ClientError, HttpServer};
use ringfence_testkit::{ANY_PORT, SHORT, on_every_backend, with_simulator};
use std::future::pending;
use std::io;

/// `/hang` never answers, `/stall` never ends its body, and `/echo/N` answers `N`.
fn backend() -> Router {
    let stall = async || {
        Body::from_stream(stream::iter([io::Result::Ok("begun")]).chain(stream::pending()))
    };
    let echo = |Path(number): Path<u32>| {
        Local::new(async move {
            for _ in 0..number % 4 {
                let _ = yield_now().await;
            }
            number.to_string()
        })
    };
    Router::new()
        .route("/hang", get(pending::<()>))
        .route("/stall", get(stall))
        .route("/echo/{number}", get(echo))
}

#[test]
fn each_timeout_is_named_in_its_error() {
    on_every_backend(async || {
        in_service(async |scope| {
            let (server, settings) =
                (Protocol::Http1.serve(scope, backend()), Protocol::Http1.client());
            let named = |error: ClientError, name| {
                assert!(error.is_timeout() && error.to_string().starts_with(name), "{error}");
            };

            let silent = TcpListener::bind(ANY_PORT).unwrap();
            let uri = format!("https://{}", silent.local_addr().unwrap()).parse().unwrap();
            let client = settings.clone().connect_timeout(SHORT).build(scope);
            named(client.get(uri).await.unwrap_err(), "connect timeout");

            let client = settings.clone().max_requests(1).pool_timeout(SHORT).build(scope);
            let _held = client.get(server.uri("/stall")).await.unwrap();
            named(client.get(server.uri("/echo/1")).await.unwrap_err(), "pool timeout");

            let client = settings.clone().read_timeout(SHORT * 4).build(scope);
            for path in ["/hang", "/stall"] {
                let whole =
                    async { client.get(server.uri(path)).await?.into_body().bytes(99).await };
                named(whole.await.unwrap_err(), "read timeout");
            }

            let client = settings.build(scope);
            named(timeout(SHORT, client.get(server.uri("/hang"))).await.unwrap_err(), "`timeout`");
        })
        .await;
    });
}

#[test]
fn an_upload_that_makes_progress_outlasts_the_read_timeout() {
    with_simulator(|builder| {
        let test = in_service(async |scope| {
            let router = Router::new().route("/", post(async |body: String| body));
            let server = Protocol::Http1.serve(scope, router);
            let pause = SHORT * 100;
            let drip = stream::iter(0..5).then(move |n| {
                Local::new(async move { sleep(pause).await.map(|()| n.to_string()) })
            });
            let request = Request::post(server.uri("/")).body(Body::from_stream(drip)).unwrap();
            let client = Protocol::Http1.client().read_timeout(pause * 2).build(scope);
            assert_eq!(text(client.send(request).await.unwrap()).await, "01234");
        });
        ringfence_testkit::run(&builder, test);
    });
}

#[test]
fn after_a_cancelled_request_the_next_gets_its_own_reply() {
    on_every_backend(async || {
        for protocol in Protocol::ALL {
            in_service(async |scope| {
                let server = protocol.serve(scope, backend());
                let client = protocol.client().max_requests(1).build(scope);
                let own = async |n| {
                    let reply = client.get(server.uri(&format!("/echo/{n}"))).await.unwrap();
                    assert_eq!(text(reply).await, format!("{n}"));
                };
                own(1).await;
                timeout(SHORT, client.get(server.uri("/hang"))).await.unwrap_err();
                own(2).await;
                let body = client.get(server.uri("/stall")).await.unwrap().into_body();
                timeout(SHORT, body.bytes(99)).await.unwrap_err();
                own(3).await;
                until(|| server.accepted.get() - server.closed.get() == 1).await;
            })
            .await;
        }
    });
}

#[test]
fn the_timeout_of_the_request_that_opened_a_shared_connection_spares_the_others() {
    on_every_backend(async || {
        for protocol in [Protocol::Http2, Protocol::TlsHttp2] {
            in_service(async |service| {
                let (arrived, go) = (shared(ringfence::sync::channel(4)), shared(Event::new()));
                let held = (arrived.clone(), go.clone());
                let slow = move || {
                    Local::new(async move {
                        held.0.0.send(()).await.unwrap();
                        held.1.wait().await.map_or("cancelled", |()| "finished")
                    })
                };
                let server = protocol.serve(service, Router::new().route("/", get(slow)));
                let client = protocol.client().build(service);
                // It times out once all four have arrived, however long those take.
                let opened = Event::new();
                let first = ringfence::time::idle_timeout(SHORT * 200, async |idle| {
                    let wait = async {
                        for _ in 0..4 {
                            while arrived.1.try_recv().is_none() {
                                idle.reset();
                                sleep(SHORT).await?;
                            }
                            opened.set();
                        }
                        io::Result::Ok(())
                    };
                    join(client.get(server.uri("/")), wait).await.0
                });
                let first = async { (first.await, go.set()).0 };
                let others = async {
                    opened.wait().await.unwrap();
                    join_all([(); 3].map(|()| client.get(server.uri("/")))).await
                };
                let (first, others) = join(first, others).await;
                assert!(first.unwrap_err().is_timeout());
                for reply in others {
                    assert_eq!(text(reply.unwrap()).await, "finished");
                }
                assert_eq!(server.accepted.get(), 1);
            })
            .await;
        }
    });
}

#[test]
fn cancelled_losers_leak_no_slot_and_no_reply() {
    let test = async |rounds: u32| {
        for protocol in Protocol::PLAIN {
            in_service(async |service| {
                let server = protocol.serve(service, backend());
                let client = protocol.client().max_requests(3).build(service);
                let ask = async |n: u32| {
                    let reply = client.get(server.uri(&format!("/echo/{n}"))).await?;
                    assert_eq!(reply.into_body().bytes(99).await?, n.to_string());
                    Ok::<_, ClientError>(())
                };
                for round in 0..rounds {
                    scope("race").race((0..5).map(|n| ask(round * 5 + n))).await.unwrap();
                }
                let all_slots = join_all([(); 3].map(|()| client.get(server.uri("/stall")))).await;
                assert!(all_slots.iter().all(Result::is_ok));
                until(|| server.accepted.get() - server.closed.get() <= 3).await;
            })
            .await;
        }
    };
    ringfence_testkit::on_real_backends(async || test(250).await);
    with_simulator(|builder| ringfence_testkit::run(&builder, test(20)));
}

#[test]
fn idle_connections_are_closed_by_either_side_and_replaced() {
    with_simulator(|builder| {
        let test = in_service(async |scope| {
            let [short, long] = [SHORT * 200, SHORT * 2_000_000];
            for protocol in Protocol::PLAIN {
                for (server_limit, client_limit) in [(short, long), (long, short)] {
                    let http = HttpServer::new().header_timeout(server_limit);
                    let server = protocol.serve_with(scope, http, backend());
                    let client = protocol.client().idle_timeout(client_limit).build(scope);
                    for round in 1..3 {
                        assert_eq!(
                            text(client.get(server.uri("/echo/7")).await.unwrap()).await,
                            "7"
                        );
                        sleep(short * 4).await.unwrap();
                        assert_eq!(server.closed.get(), round);
                    }
                }
            }
        });
        ringfence_testkit::run(&builder, test);
    });
}

#[test]
fn bodies_and_origins_are_bounded() {
    on_every_backend(async || {
        in_service(async |scope| {
            let [one, two] = [(); 2].map(|()| Protocol::Http1.serve(scope, backend()));
            let client = Protocol::Http1.client().max_origins(1).build(scope);
            let body = async |path| client.get(one.uri(path)).await.unwrap().into_body();
            assert_eq!(body("/echo/1234").await.bytes(4).await.unwrap(), "1234");
            for path in ["/echo/12345", "/stall"] {
                assert!(matches!(body(path).await.bytes(4).await, Err(ClientError::TooLarge(4))));
            }
            let busy = body("/stall").await;
            let refused = client.get(two.uri("/echo/1")).await;
            assert!(matches!(refused, Err(ClientError::TooManyOrigins(1))));
            drop(busy);
            client.get(two.uri("/echo/1")).await.unwrap();
        })
        .await;
    });
}

#[test]
fn a_url_that_cannot_work_is_refused() {
    let check = |url: &str| Client::builder().check(&url.parse().unwrap());
    check("http://[::1]:8080/a?b").unwrap();
    for url in [
        "/path",
        "host:80",
        "ftp://h",
        "http://:80",
        "http://u:p@h",
        "http://h@h",
        "http://h:99999",
    ] {
        assert!(matches!(check(url), Err(ClientError::Invalid(_))), "{url}");
    }
    check("https://h:").unwrap();
}
