//! Starting and stopping from an async `main`.

use crate::*;
use axum::routing::get;
use ringfence::{core_index, select};
use ringfence_testkit::{SHORT, poll_once};
use std::collections::BTreeSet;
use std::future::pending;
use std::pin::pin;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};

#[test]
fn handlers_use_a_task_that_main_started_and_endless_tasks_leave_the_stop_clean() {
    as_main(async |cores| {
        let (pool, mut asked) = mpsc::channel::<oneshot::Sender<&str>>(1);
        tokio::spawn(async move { asked.recv().await.unwrap().send("from main") });
        let handler = async move || {
            tokio::spawn(pending::<()>());
            let (answer, answered) = oneshot::channel();
            pool.send(answer).await.unwrap();
            answered.await.unwrap()
        };
        let stopped = serve(cores, Router::new().route("/", get(handler)), async |addr| {
            assert_eq!(fetch(addr, "/").await.1, "from main");
        });
        let stopped = stopped.await;
        assert!(stopped.is_clean() && stopped.tokio_tasks_dropped == 1, "{stopped}");
    });
}

#[test]
fn every_core_awaits_its_own_set_up_and_serves() {
    as_main(async |cores| {
        let (server, http) = (server(cores), HttpServer::new());
        let (addr, stop) = (server.local_addr(), server.stop_handle());
        let serving = http.serve_router_with(server, async |_| {
            tokio::time::sleep(SHORT).await;
            Ok(Router::new().route("/", get(core_index().unwrap().to_string())))
        });
        beside(serving, async {
            let mut seen = BTreeSet::new();
            while seen.len() < 2 {
                seen.insert(fetch(addr, "/").await.1);
            }
            stop.stop();
        })
        .await;
    });
}

#[test]
fn a_set_up_that_fails_on_one_core_is_the_error_of_the_call() {
    as_main(async |cores| {
        let http = HttpServer::new();
        let serving = http.serve_router_with(server(cores), async |_| match core_index() {
            Some(1) => Err(io::Error::other("the database is down")),
            _ => Ok(Router::new()),
        });
        assert!(serving.await.unwrap_err().to_string().contains("the database is down"));
    });
}

#[test]
fn cancelling_the_call_stops_and_joins_the_server() {
    as_main(async |cores| {
        let (server, (entered, mut has_entered)) = (server(cores), mpsc::channel(1));
        let (addr, http) = (server.local_addr(), HttpServer::new());
        let hang = async move || {
            entered.send(()).await.unwrap();
            pending::<()>().await;
        };
        let stream = asked(addr, "/", "").await;
        let first = select! {
            _ = http.serve_router(server, Router::new().route("/", get(hang))) => "server",
            _ = has_entered.recv() => "request",
        };
        assert_eq!(first.unwrap(), "request");
        assert!(std::net::TcpStream::connect(addr).is_err());
        assert_eq!(reply(stream).await.0, 503);
    });
}

#[test]
fn dropping_the_call_leaves_the_server_for_the_scope_to_join() {
    as_main(async |cores| {
        let (server, http) = (server(cores), HttpServer::new());
        let addr = server.local_addr();
        let dropping = scope("dropping").fail_fast(async |_| {
            let serving = pin!(http.serve_router(server, Router::new()));
            assert!(poll_once(serving).await.is_pending());
            io::Result::Ok(fetch(addr, "/").await.0)
        });
        assert_eq!(dropping.await.unwrap(), 404);
        assert!(std::net::TcpStream::connect(addr).is_err());
    });
}

/// As the tests of an axum service do.
#[test]
fn a_server_in_a_task_of_tokios_serves_until_its_runtime_is_dropped() {
    with_real_backends(|builder| {
        let server = server(Cores::new().count(2).runtime(builder.clone()));
        let addr = server.local_addr();
        run(&builder.tokio(true), async {
            tokio::spawn(async { HttpServer::new().serve_router(server, Router::new()).await });
            assert_eq!(fetch(addr, "/").await.0, 404);
        });
        assert!(std::net::TcpStream::connect(addr).is_err());
    });
}

#[test]
fn a_grace_period_that_ends_in_tokios_last_second_forces_nothing() {
    as_main(async |cores| {
        let server = server(cores).grace(Duration::from_millis(900));
        let (stop, http) = (server.stop_handle(), HttpServer::new());
        let serving = http.serve_router_with(server, async move |_| {
            tokio::spawn(pending::<()>());
            stop.stop();
            Ok(Router::new())
        });
        let stopped = serving.await.unwrap();
        assert!(stopped.is_clean() && stopped.tokio_tasks_dropped == 2, "{stopped}");
    });
}
