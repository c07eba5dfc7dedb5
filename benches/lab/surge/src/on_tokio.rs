//! The service on tokio.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, Uri};
use axum::middleware::{Next, from_fn};
use axum::response::IntoResponse;
use axum::routing::get;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use lab::surge::{COST, Flags, STEPS, WORK, WORKERS, compute};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::yield_now;
use tokio::time::sleep;

static WORKER: Semaphore = Semaphore::const_new(WORKERS as usize);

/// tokio rounds a sleep up to the next millisecond, which adds half of one on average.
const SLEEP: Duration = WORK.saturating_sub(Duration::from_micros(500));

async fn semaphore() {
    let _permit = WORKER.acquire().await;
    sleep(SLEEP).await;
}

async fn yielding() {
    for _ in 0..STEPS {
        compute(COST / STEPS);
        yield_now().await;
    }
}

async fn later() {
    sleep(SLEEP).await;
    compute(COST);
}

fn limited(router: Router, limit: usize) -> Router {
    let places = Arc::new(Semaphore::new(limit));
    router.layer(from_fn(move |request: Request, next: Next| {
        let place = places.clone().try_acquire_owned();
        async move {
            let Ok(_place) = place else { return StatusCode::SERVICE_UNAVAILABLE.into_response() };
            // Without this, requests that only compute would never be seen to overlap.
            yield_now().await;
            next.run(request).await
        }
    }))
}

#[tokio::main]
pub async fn serve(flags: Flags, limit: Option<usize>) -> anyhow::Result<()> {
    let uri: Uri = format!("http://{}/", flags.backend).parse()?;
    let client = Client::builder(TokioExecutor::new()).build_http::<Body>();
    let backend = async move || {
        client.get(uri).await.map_or(StatusCode::SERVICE_UNAVAILABLE, |reply| reply.status())
    };
    let mut router = Router::new()
        .route("/semaphore", get(semaphore))
        .route("/backend", get(backend))
        .route("/cpu", get(async || compute(COST)))
        .route("/cpu-yielding", get(yielding))
        .route("/cpu-later", get(later));
    if let Some(limit) = limit {
        router = limited(router, limit);
    }
    let router: Router = router.with_state(());
    let listener = lab::server::listen(flags.listen)?;
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let builder = Builder::new(TokioExecutor::new());
    loop {
        let (stream, _) = listener.accept().await?;
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(builder.serve_connection(TokioIo::new(stream), service).into_owned());
    }
}
