//! What handlers and layers can use.

use crate::*;
use axum::extract::{ConnectInfo, Path, Request, WebSocketUpgrade};
use axum::middleware::{Next, from_fn};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::routing::get;
use futures_util::{SinkExt, StreamExt, stream};
use ringfence::time::{sleep, timeout};
use ringfence::{Cancelled, shield};
use ringfence_net::http::{Client, DeadlineLayer};
use ringfence_testkit::SHORT;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio_tungstenite::client_async;

#[test]
fn connect_info_needs_no_layer() {
    as_main(async |cores| {
        let peer = async |ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.to_string();
        serve(cores, Router::new().route("/", get(peer)), async |addr| {
            let stream = asked(addr, "/", "").await;
            let own = stream.local_addr().unwrap().to_string();
            assert_eq!(reply(stream).await, (200, own));
        })
        .await;
    });
}

#[test]
fn one_attribute_lets_a_handler_use_timers_scopes_and_the_client() {
    #[ringfence::local]
    async fn page(Path(addr): Path<SocketAddr>) -> Result<Vec<u8>, String> {
        let (client, uri) = (Client::current(), format!("http://{addr}/part").parse().unwrap());
        let page = scope("page").fail_fast(async |s| {
            let part =
                s.spawn("part", async { client.get(uri).await?.into_body().bytes(99).await });
            timeout(LONG, sleep(SHORT)).await?;
            tokio::time::sleep(SHORT).await;
            Ok(part.await?.to_vec())
        });
        page.await.map_err(|error| error.to_string())
    }
    as_main(async |cores| {
        let router = Router::new().route("/page/{addr}", get(page)).route("/part", get("part"));
        serve(cores, router, async |addr| {
            assert_eq!(fetch(addr, &format!("/page/{addr}")).await, (200, "part".to_owned()));
        })
        .await;
    });
}

#[test]
fn axums_own_websocket_upgrade_works_and_ends_cleanly() {
    let echo = async |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async |mut socket| {
            while let Some(Ok(message)) = socket.recv().await {
                let _ = socket.send(message).await;
            }
        })
    };
    as_main(async |cores| {
        let stopped = serve(cores, Router::new().route("/", get(echo)), async |addr| {
            let stream = TcpStream::connect(addr).await.unwrap();
            let (mut socket, _) = client_async("ws://test/", stream).await.unwrap();
            for len in [1, 1000, 1 << 20, 1] {
                let message = "x".repeat(len);
                socket.send(message.as_str().into()).await.unwrap();
                assert!(socket.next().await.unwrap().unwrap().to_text().unwrap() == message);
            }
            socket.close(None).await.unwrap();
            while let Some(Ok(_)) = socket.next().await {}
        });
        let stopped = stopped.await;
        assert!(stopped.is_clean() && stopped.tokio_tasks_dropped == 0, "{stopped}");
    });
}

#[test]
fn an_event_stream_sends_its_keep_alives() {
    let events = async || {
        let keep_alive = KeepAlive::new().interval(SHORT).text("alive");
        Sse::new(stream::pending::<io::Result<Event>>()).keep_alive(keep_alive)
    };
    as_main(async |cores| {
        serve(cores, Router::new().route("/", get(events)), async |addr| {
            let (mut stream, mut text) = (asked(addr, "/", "").await, Vec::new());
            while String::from_utf8_lossy(&text).matches(": alive").count() < 3 {
                assert_ne!(stream.read_buf(&mut text).await.unwrap(), 0);
            }
        })
        .await;
    });
}

#[test]
fn a_layer_outside_the_deadline_sees_the_504_after_the_handlers_cleanup() {
    as_main(async |cores| {
        let log = Arc::new(Mutex::new(Vec::new()));
        let (handlers, layers) = (log.clone(), log.clone());
        let slow = get(move || {
            ringfence::Local::new(async move {
                sleep(LONG).await.unwrap_err();
                let _: Result<(), Cancelled> = shield("cleanup", LONG, sleep(SHORT)).await;
                handlers.lock().unwrap().push("cleaned up".to_owned());
            })
        });
        let trace = from_fn(move |request: Request, next: Next| {
            let log = layers.clone();
            async move {
                let response = next.run(request).await;
                log.lock().unwrap().push(response.status().as_str().to_owned());
                response
            }
        });
        let router = Router::new()
            .route("/own", slow.clone().layer(DeadlineLayer::new(100 * SHORT)))
            .route("/callers", slow.layer(DeadlineLayer::new(Duration::MAX)))
            .route("/quick", get("quick").layer(DeadlineLayer::new(LONG)))
            .layer(trace);
        serve(cores, router, async |addr| {
            let late = (504, "the deadline passed".to_owned());
            assert_eq!(fetch(addr, "/own").await, late);
            assert_eq!(reply(asked(addr, "/callers", "grpc-timeout: 500m\r\n").await).await, late);
            assert_eq!(fetch(addr, "/quick").await.0, 200);
        })
        .await;
        assert_eq!(*log.lock().unwrap(), ["cleaned up", "504", "cleaned up", "504", "200"]);
    });
}
