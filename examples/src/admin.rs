//! `--admin`: the task tree and the metrics over HTTP.

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use ringfence::observe::{Observer, Snapshot};
use ringfence::{Cancelled, Local, Spawner};
use ringfence_net::http::HttpServer;
use ringfence_net::{TcpListener, accept_loop};
use std::future::pending;
use std::time::Duration;
use std::{io, net};

/// How long a core may take to answer before it is shown as stalled.
const PATIENCE: Duration = Duration::from_secs(1);

/// Admin connections that each core serves at once.
const CONNECTIONS: usize = 16;

pub(crate) fn observer() -> Observer {
    Observer::builder().histograms(true).stall_threshold(Duration::from_millis(100)).build()
}

/// Serves the pages from a background child of this core's service scope. Every core accepts from
/// the one listener, so that another can answer while one is stalled.
pub(crate) fn start(
    service: &Spawner,
    listener: &net::TcpListener,
    observer: &Observer,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener.try_clone()?)?;
    let page = |kind: &'static str, render: fn(&Snapshot) -> String| {
        get(move |State(observer): State<Observer>| {
            Local::new(async move {
                let snapshot = observer.snapshot(PATIENCE).await;
                let page = snapshot.map(|snapshot| ([(CONTENT_TYPE, kind)], render(&snapshot)));
                page.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
            })
        })
    };
    let pages = Router::new()
        .route("/tasks", page("text/plain; charset=utf-8", Snapshot::to_string))
        .route("/tasks.json", page("application/json", Snapshot::to_json))
        .route(
            "/metrics",
            page("text/plain; version=0.0.4; charset=utf-8", Snapshot::to_prometheus),
        )
        .with_state::<()>(observer.clone());
    let admin = async move {
        let http = HttpServer::new();
        let serve = accept_loop(&listener, CONNECTIONS, async |stream, _| {
            http.serve_connection(stream, pages.clone(), pending::<()>()).await
        });
        let Err(ended) = serve.await;
        if Cancelled::from_io(&ended).is_none() {
            log::error!("the admin pages have stopped: {ended}");
        }
    };
    // It is refused only if the server is stopping already.
    let _ = service.spawn_background("admin", admin);
    Ok(())
}
