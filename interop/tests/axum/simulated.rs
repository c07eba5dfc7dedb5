//! A router on simulated hosts, whose cores go without tokio.

use axum::Router;
use axum::http::{StatusCode, Uri};
use axum::routing::get;
use ringfence::time::sleep;
use ringfence::{scope, sim};
use ringfence_net::http::{Client, HttpServer};
use ringfence_net::{Server, SharedPort};
use std::io;
use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

#[ringfence::local]
async fn ask_the_back() -> StatusCode {
    let reply = Client::current().get(Uri::from_static("http://back/")).await;
    reply.map_or(StatusCode::BAD_GATEWAY, |reply| reply.status())
}

async fn serve(router: Router) -> io::Result<()> {
    let server = Server::new(SharedPort::bind(([0; 4], 80).into())?);
    HttpServer::new().timeout(SECOND).serve_router(server, router).await.map(drop)
}

#[test]
fn a_router_and_its_client_meet_a_partition_and_a_crash() {
    sim::check_replay(0..8, async || {
        let back =
            sim::host("back").start(async || serve(Router::new().route("/", get("ok"))).await);
        let front = sim::host("front").cores(2);
        let front = front.start(async || serve(Router::new().route("/", get(ask_the_back))).await);
        let test = scope("test").fail_fast(async |s| {
            let client = Client::builder().build(&s.spawner());
            let ask = async || -> io::Result<_> {
                sleep(SECOND).await?;
                Ok(client.get(Uri::from_static("http://front/")).await?.status())
            };
            assert_eq!(ask().await?, 200);
            sim::partition(&[front], &[back]);
            assert_eq!(ask().await?, 504);
            sim::heal();
            front.restart();
            assert_eq!(ask().await?, 200);
            io::Result::Ok(())
        });
        test.await.unwrap();
    });
}
