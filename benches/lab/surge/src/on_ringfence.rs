//! The service on ringfence.

use axum::Router;
use axum::http::{StatusCode, Uri};
use axum::routing::get;
use lab::surge::{COST, Flags, STEPS, WORK, WORKERS, compute};
use ringfence::sync::Semaphore;
use ringfence::task::yield_now;
use ringfence::time::sleep;
use ringfence::{Cancelled, Local};
use ringfence_net::http::{Client, HttpServer};
use ringfence_net::{Server, SharedPort};

thread_local! {
    static WORKER: Semaphore = Semaphore::new(WORKERS as usize);
}

async fn status<E>(work: impl Future<Output = Result<(), E>>) -> StatusCode {
    work.await.map_or(StatusCode::SERVICE_UNAVAILABLE, |()| StatusCode::OK)
}

async fn semaphore() -> Result<(), Cancelled> {
    let _permit = WORKER.with(Semaphore::clone).acquire().await?;
    sleep(WORK).await
}

async fn yielding() -> Result<(), Cancelled> {
    for _ in 0..STEPS {
        compute(COST / STEPS);
        yield_now().await?;
    }
    Ok(())
}

async fn later() -> Result<(), Cancelled> {
    sleep(WORK).await.map(|()| compute(COST))
}

async fn backend(uri: Uri) -> anyhow::Result<()> {
    Client::current().get(uri).await?.into_body().bytes(0).await?;
    Ok(())
}

pub fn serve(flags: Flags) -> anyhow::Result<()> {
    let uri: Uri = format!("http://{}/", flags.backend).parse()?;
    let router: Router = Router::new()
        .route("/semaphore", get(|| Local::new(status(semaphore()))))
        .route("/backend", get(move || Local::new(status(backend(uri)))))
        .route("/cpu", get(async || compute(COST)))
        .route("/cpu-yielding", get(|| Local::new(status(yielding()))))
        .route("/cpu-later", get(|| Local::new(status(later()))))
        .with_state(());
    HttpServer::new().serve(Server::new(SharedPort::bind(flags.listen)?), |scope| {
        Client::builder().build(scope).make_current();
        Ok(router.clone())
    })?;
    Ok(())
}
