//! A server whose own core is the bottleneck, on a simulated host.

use crate::fixtures::{Protocol, in_service};
use axum::Router;
use axum::http::header::RETRY_AFTER;
use axum::http::{Request, StatusCode, Uri};
use axum::routing::get;
use http_body_util::Empty;
use ringfence::observe::Observer;
use ringfence::task::yield_now;
use ringfence::time::{sleep, within};
use ringfence::{Cancelled, Cores, Local, Runtime, scope, sim};
use ringfence_net::http::HttpServer;
use ringfence_net::{Server, SharedPort};
use ringfence_testkit::{LONG, Patience, Tally, Verdict, offer, seeds};
use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// The core's time for one request, which makes a capacity of 100 a second.
const COST: Duration = Duration::from_millis(10);
const CAPACITY: f64 = 100.0;
const PATIENCE: Duration = Duration::from_millis(500);

async fn yielding() -> Result<(), Cancelled> {
    for _ in 0..5 {
        sim::compute(COST / 5);
        yield_now().await?;
    }
    Ok(())
}

async fn later() -> Result<(), Cancelled> {
    sleep(5 * COST).await.map(|()| sim::compute(COST))
}

/// Keeps the core for a long time, well after it was let in.
async fn batch() -> Result<(), Cancelled> {
    sleep(Duration::from_secs(7)).await.map(|()| sim::compute(Duration::from_secs(15)))
}

/// Starts a server on the host `name`.
async fn start(name: &str, observer: &Observer) {
    let observer = observer.clone();
    sim::host(name).start_blocking(move || {
        let router: Router = Router::new()
            .route("/at-once/{id}", get(async || sim::compute(COST)))
            .route("/cheap/{id}", get(async || sim::compute(COST / 10)))
            .route("/batch/{id}", get(|| Local::new(async { _ = batch().await })))
            .route("/yielding/{id}", get(|| Local::new(async { _ = yielding().await })))
            .route("/later/{id}", get(|| Local::new(async { _ = later().await })))
            .route("/idle/{id}", get(|| Local::new(async { _ = sleep(LONG).await })));
        let server = Server::new(SharedPort::bind(([0, 0, 0, 0], 80).into())?);
        let server = server.cores(Cores::new().runtime(Runtime::builder().observer(&observer)));
        HttpServer::new().serve(server, |_| Ok(router.clone())).map(drop)
    });
    sleep(COST).await.unwrap();
}

/// Many clients ask for `url`, so none has enough requests to limit them by itself.
async fn load(protocol: Protocol, url: &str, patience: Patience, phases: &[(f64, f64)]) -> Tally {
    let tally = RefCell::new(None);
    in_service(async |scope| {
        let clients = [(); 256].map(|()| protocol.client().build(scope));
        let request = async || {
            let request = Request::get(format!("{url}/1")).body(Empty::new()).unwrap();
            let client = &clients[sim::random() as usize % clients.len()];
            let Ok(reply) = client.send(request).await else { return false };
            let status = reply.status();
            assert_eq!(
                status == StatusCode::SERVICE_UNAVAILABLE,
                reply.headers().contains_key(RETRY_AFTER)
            );
            reply.into_body().bytes(99).await.is_ok() && status.is_success()
        };
        tally.replace(Some(offer(phases, patience, request).await));
    })
    .await;
    tally.take().unwrap()
}

async fn refusals(observer: &Observer) -> u64 {
    let cores = observer.snapshot(LONG).await.unwrap().cores;
    let scopes = cores.iter().flat_map(|core| core.metrics.scopes.values());
    scopes.filter_map(|scope| scope.refusals.get("core_overloaded")).sum()
}

/// Nine tenths of capacity stay useful, and nothing fails before the surge or two seconds after it.
fn survives(protocol: Protocol, route: &str, patience: Patience, times: f64) {
    sim::run(seeds(1), async || {
        let observer = Observer::new();
        start("server", &observer).await;
        let phases = [(0.6 * CAPACITY, 1.0), (times * CAPACITY, 9.0), (0.6 * CAPACITY, 3.0)];
        let tally = load(protocol, &format!("http://server/{route}"), patience, &phases).await;
        let share = tally.share_of(CAPACITY, 5.0..10.0);
        let case = format!("at {times} times: {route}, {protocol:?}, {patience:?}");
        let seconds = Vec::from_iter(
            (0..13).map(|it| tally.count(Verdict::Useful, it as f64..it as f64 + 1.0)),
        );
        println!("{share:.2} {case}; useful in each second: {seconds:?}");
        assert!(share >= 0.9, "{share} {case}");
        for calm in [0.0..1.0, 12.0..13.0] {
            let failed = [Verdict::Refused, Verdict::Late].map(|it| tally.count(it, calm.clone()));
            assert_eq!(failed, [0, 0], "in {calm:?} {case}");
        }
        assert!(refusals(&observer).await > 20);
    });
}

#[test]
fn a_handler_that_computes_at_once_stays_useful_for_clients_that_leave() {
    survives(Protocol::Http1, "at-once", Patience::Hidden(PATIENCE), 1.3);
    survives(Protocol::Http1, "at-once", Patience::Hidden(PATIENCE), 5.0);
}

#[test]
fn a_handler_that_computes_at_once_stays_useful_over_http2() {
    survives(Protocol::Http2, "at-once", Patience::Hidden(PATIENCE), 3.0);
    survives(Protocol::Http2, "at-once", Patience::Stated(PATIENCE), 1.3);
}

#[test]
fn a_run_over_http2_replays_though_streams_are_reset_and_real_seconds_pass() {
    sim::check_replay(0..1, async || {
        start("server", &Observer::new()).await;
        in_service(async |scope| {
            let client = Protocol::Http2.client().build(scope);
            static WAS_RUN: AtomicBool = AtomicBool::new(false);
            let is_second_run = WAS_RUN.swap(true, Ordering::Relaxed);
            for _ in 0..2 {
                let get = |url| client.get(Uri::from_static(url));
                within(COST, get("http://server/idle/1")).await.unwrap_err();
                get("http://server/at-once/1").await.unwrap();
                std::thread::sleep(Duration::from_millis(if is_second_run { 1100 } else { 0 }));
            }
        })
        .await;
    });
}

#[test]
fn a_handler_that_yields_stays_useful() {
    survives(Protocol::Http1, "yielding", Patience::Stated(PATIENCE), 1.3);
    survives(Protocol::Http2, "yielding", Patience::Hidden(PATIENCE), 5.0);
}

#[test]
fn a_handler_that_waits_and_then_computes_stays_useful() {
    survives(Protocol::Http2, "later", Patience::Stated(PATIENCE), 1.3);
    survives(Protocol::Http1, "later", Patience::Hidden(PATIENCE), 5.0);
}

#[test]
fn requests_that_are_late_on_an_idle_core_or_patient_on_a_busy_one_are_not_refused() {
    sim::run(seeds(1), async || {
        let observer = Observer::new();
        start("server", &observer).await;
        let idle = load(
            Protocol::Http1,
            "http://server/idle",
            Patience::Stated(PATIENCE),
            &[(200.0, 2.0)],
        );
        assert!(idle.await.count(Verdict::Useful, 0.0..2.0) == 0);
        let busy = load(
            Protocol::Http1,
            "http://server/at-once",
            Patience::Stated(LONG / 2),
            &[(300.0, 2.0)],
        );
        assert!(busy.await.count(Verdict::Useful, 0.0..2.0) > 500);
        assert_eq!(refusals(&observer).await, 0);
    });
}

#[test]
fn callers_that_state_tiny_deadlines_do_not_get_others_refused() {
    sim::run(seeds(1), async || {
        let observer = Observer::new();
        start("server", &observer).await;
        in_service(async |service| {
            let client = &Protocol::Http2.client().build(service);
            let ask = async |budget: &str| {
                let request = Request::get("http://server/cheap/1").header("grpc-timeout", budget);
                let reply = client.send(request.body(Empty::new()).unwrap()).await.unwrap();
                reply.status()
            };
            for _ in 0..30 {
                let round = scope("round").fail_fast(async |s| {
                    for _ in 0..5 {
                        s.spawn("hasty", async { Ok(ask("1u").await) });
                        s.spawn("patient", async {
                            assert_eq!(ask("10S").await, StatusCode::OK);
                            Ok(())
                        });
                    }
                    sleep(2 * COST).await
                });
                round.await.unwrap();
            }
        })
        .await;
        assert_eq!(refusals(&observer).await, 0);
    });
}

#[test]
fn what_a_core_did_in_a_lull_after_a_surge_gets_no_later_request_refused() {
    sim::run(seeds(1), async || {
        let observer = Observer::new();
        start("server", &observer).await;
        let (url, patience) = ("http://server/at-once", Patience::Hidden(PATIENCE));
        let both = scope("both").fail_fast(async |s| {
            s.spawn("batch", async {
                in_service(async |service| {
                    let request = Request::get("http://server/batch/1").body(Empty::new()).unwrap();
                    let client = Protocol::Http1.client().build(service);
                    assert_eq!(client.send(request).await.unwrap().status(), StatusCode::OK);
                })
                .await;
                Ok::<_, Cancelled>(())
            });
            Ok(load(Protocol::Http2, url, patience, &[(3.0 * CAPACITY, 5.0)]).await)
        });
        assert!(both.await.unwrap().count(Verdict::Refused, 4.5..5.0) > 20);
        let calm = load(Protocol::Http2, url, patience, &[(0.3 * CAPACITY, 2.0)]).await;
        assert_eq!(calm.count(Verdict::Refused, 0.0..2.0), 0);
        assert!(calm.count(Verdict::Useful, 0.0..2.0) > 30);
    });
}
