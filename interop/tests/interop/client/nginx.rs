//! The client against a real nginx.

use super::heads::traced;
use super::scripted::is_secure;
use super::uploads::{SLOW_READ_TIMEOUT, mebibytes, slow_reader};
use crate::fixtures::{Protocol, in_service, text};
use axum::body::Body;
use axum::http::{Request, Uri};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use ringfence::time::sleep;
use ringfence_net::http::{Client, ClientBuilder, ClientError};
use ringfence_net::tls;
use ringfence_testkit::{Nginx, on_real_backends, output_of, run, with_epoll, with_io_uring};
use std::time::Duration;
use std::{env, fs, io};

const SEEN: &str =
    r#"location /seen { return 200 "$host|$http_content_length|$http_tracestate"; }"#;

fn uri(nginx: &Nginx, protocol: Protocol, path: &str) -> Uri {
    let origin = match protocol {
        _ if is_secure(protocol) => format!("https://{}", nginx.secure),
        Protocol::Http2 => format!("http://{}", nginx.plain_http2),
        _ => format!("http://{}", nginx.plain),
    };
    format!("{origin}{path}").parse().unwrap()
}

fn settings(nginx: &Nginx, protocol: Protocol) -> ClientBuilder {
    let mut config = tls::client_config(nginx.file("cert")).unwrap();
    if protocol == Protocol::TlsHttp1 {
        config.alpn_protocols = vec![b"http/1.1".into()];
    }
    protocol.client().tls(config)
}

/// Runs `test` on both drivers, with a client for each protocol.
fn with_each_client(nginx: &Nginx, test: impl AsyncFn(Protocol, &Client)) {
    let on = |builder| {
        for protocol in Protocol::ALL {
            println!("over {protocol:?}");
            let client = settings(nginx, protocol);
            run(&builder, in_service(async |scope| test(protocol, &client.build(scope)).await));
        }
    };
    with_io_uring(on);
    with_epoll(on);
}

#[test]
fn no_request_fails_though_nginx_ends_a_connection_after_each_thousand() {
    let Some(nginx) = Nginx::start(SEEN) else { return };
    with_each_client(&nginx, async |protocol, client| {
        let uri = uri(&nginx, protocol, "/seen");
        let call = async |n: u32| {
            let (method, body, seen) =
                [("GET", "", "127.0.0.1||"), ("POST", "x", "127.0.0.1|1|")][n as usize % 2];
            let request = Request::builder().method(method).uri(&uri).body(Body::from(body));
            assert_eq!(text(client.send(request.unwrap()).await.unwrap()).await, seen);
        };
        stream::iter(0..5000).for_each_concurrent(200, call).await;
    });
}

#[test]
fn no_get_fails_though_nginx_closes_idle_connections_under_it() {
    let Some(nginx) = Nginx::start(&format!("keepalive_timeout 2ms; {SEEN}")) else { return };
    with_each_client(&nginx, async |protocol, client| {
        for round in 0..150 {
            let reply = client.get(uri(&nginx, protocol, "/seen")).await.unwrap();
            assert_eq!(text(reply).await, "127.0.0.1||");
            // The core stands still, so that it has not seen the close when the next request goes out.
            std::thread::sleep(Duration::from_micros(round * 30));
        }
    });
}

#[test]
fn nginx_takes_a_forwarded_host_an_empty_post_and_a_trace() {
    let Some(nginx) = Nginx::start(SEEN) else { return };
    with_each_client(&nginx, async |protocol, client| {
        let request = Request::post(uri(&nginx, protocol, "/seen")).header("host", "front.test");
        let request = request.header("connection", "keep-alive").body(Body::empty()).unwrap();
        assert_eq!(text(traced(client.send(request)).await.unwrap()).await, "front.test|0|a=1");
    });
}

#[test]
fn an_upload_gets_nginxs_early_answer_whether_that_is_200_or_413() {
    let large = "location /large { client_max_body_size 0; return 200 taken; }";
    let Some(nginx) = Nginx::start(&format!("lingering_close off; {large} {SEEN}")) else { return };
    with_each_client(&nginx, async |protocol, client| {
        for (path, status) in [("/large", 200), ("/seen", 413)].repeat(5) {
            let request = Request::put(uri(&nginx, protocol, path)).body(mebibytes(25)).unwrap();
            assert_eq!(client.send(request).await.unwrap().status(), status);
        }
    });
}

#[test]
fn held_and_dropped_calls_leave_room_for_others() {
    let Some(nginx) = Nginx::start(SEEN) else { return };
    fs::write(nginx.file("large"), vec![0; 8 << 20]).unwrap();
    with_each_client(&nginx, async |protocol, client| {
        let large = uri(&nginx, protocol, "/large");
        let held = join_all([(); 3].map(|()| client.get(large.clone()))).await;
        sleep(Duration::from_millis(50)).await.unwrap();
        // More than the 128 streams that nginx allows.
        for _ in 0..200 {
            let open = Body::from_stream(stream::pending::<io::Result<String>>());
            let request = Request::get(&large).header("range", "bytes=0-99999").body(open).unwrap();
            assert_eq!(client.send(request).await.unwrap().status(), 206);
        }
        let small = client.get(uri(&nginx, protocol, "/seen")).await.unwrap();
        assert_eq!(text(small).await, "127.0.0.1||");
        for reply in held {
            assert_eq!(reply.unwrap().into_body().bytes(8 << 20).await.unwrap().len(), 8 << 20);
        }
    });
}

#[test]
fn one_large_frame_outlasts_the_read_timeout_while_nginx_passes_it_on() {
    on_real_backends(async || {
        in_service(async |scope| {
            let reader = Protocol::Http1.serve(scope, slow_reader());
            let Some(nginx) = Nginx::start(&format!(
                "client_max_body_size 0; proxy_request_buffering off; proxy_http_version 1.1;
                location / {{ proxy_pass http://{}; }}",
                reader.addr
            )) else {
                return;
            };
            let upload = async |protocol| {
                let client =
                    settings(&nginx, protocol).read_timeout(SLOW_READ_TIMEOUT).build(scope);
                let request =
                    Request::put(uri(&nginx, protocol, "/slow")).body(mebibytes(40)).unwrap();
                assert_eq!(text(client.send(request).await.unwrap()).await, (40 << 20).to_string());
            };
            join_all(Protocol::ALL.map(upload)).await;
        })
        .await;
    });
}

/// The roots are read once for a process, so each setting gets its own.
#[test]
fn a_default_client_trusts_the_systems_roots_and_no_others() {
    const URL: &str = "RINGFENCE_TEST_URL";
    if let Ok(url) = env::var(URL) {
        let fetch = in_service(async |scope| {
            match Client::builder().build(scope).get(url.parse().unwrap()).await {
                Ok(reply) => println!("got {:?} {}", reply.version(), reply.status()),
                Err(error @ ClientError::Connect(_)) => println!("{error}"),
                Err(other) => panic!("{other}"),
            }
        });
        return run(&ringfence::Runtime::builder(), fetch);
    }
    let Some((nginx, other)) = Nginx::start(SEEN).zip(Nginx::start(SEEN)) else { return };
    let (test, name) =
        (env::current_exe().unwrap(), std::thread::current().name().unwrap().to_owned());
    for (roots, expected) in [
        (nginx.file("cert"), "got HTTP/2.0 200"),
        (other.file("cert"), "invalid peer certificate"),
        (nginx.file("missing"), "install `ca-certificates`"),
    ] {
        let url = uri(&nginx, Protocol::TlsHttp2, "/seen");
        let printed = output_of(&format!(
            "env -u SSL_CERT_DIR {URL}={url} SSL_CERT_FILE={} {} {name} --exact --nocapture",
            roots.display(),
            test.display()
        ));
        assert!(printed.contains(expected), "{printed}");
    }
}
