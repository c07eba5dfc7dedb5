//! The `/hello` route of the `gateway` example, served by hyper-util's own connection builder.

use axum::Router;
use axum::routing::get;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use lab::server::Flags;

pub async fn serve(flags: Flags) -> anyhow::Result<()> {
    // `with_state` turns the handlers into routes once, instead of for each request.
    let router: Router =
        Router::new().route("/hello", get(async || "Hello, World!")).with_state(());
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(flags.idle_timeout);
    let listener = crate::listen(flags.listen)?;
    loop {
        let (stream, _) = listener.accept().await?;
        let service = TowerToHyperService::new(router.clone());
        let connection = builder.serve_connection_with_upgrades(TokioIo::new(stream), service);
        tokio::spawn(connection.into_owned());
    }
}
