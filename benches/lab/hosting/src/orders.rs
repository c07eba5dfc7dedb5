//! The routes of the `orders` example that read, on plain tokio, with the example's own cache.

#[expect(dead_code, reason = "nothing here takes new orders")]
#[path = "../../../../examples/src/bin/orders/order.rs"]
mod order;

#[path = "../../../../examples/src/bin/orders/cache.rs"]
mod cache;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use cache::Cache;
use clap::Parser;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use order::{Order, Total};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{PgPool, query_as};
use tokio::time::timeout;
use tower_http::timeout::TimeoutLayer;
use tower_http::trace::TraceLayer;

// The example's defaults.
const POOL: u32 = 32;
const TIMEOUT: Duration = Duration::from_secs(2);
const HEDGE: Duration = Duration::from_millis(20);

#[derive(Parser)]
struct Flags {
    #[arg(long)]
    postgres: PgConnectOptions,
    #[arg(long)]
    redis: String,
    #[command(flatten)]
    server: lab::server::Flags,
}

struct Shop {
    pool: PgPool,
    cache: Cache,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let Flags { postgres, redis, server } = Flags::parse();
    ringfence_examples::log_to_stderr();
    let pool = PgPoolOptions::new().max_connections(POOL).acquire_timeout(TIMEOUT / 2);
    let cache = Cache::new(cache::prepare(&redis).await?)?;
    let deadline = TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, TIMEOUT);
    let router: Router = Router::new()
        .route("/orders/{id}", get(show))
        .route("/report", get(report))
        .layer((TraceLayer::new_for_http(), deadline))
        .with_state(Arc::new(Shop { pool: pool.connect_lazy_with(postgres), cache }));

    let mut http = Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(server.idle_timeout);
    let listener = lab::server::listen(server.listen)?;
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let stream = TokioIo::new(listener.accept().await?.0);
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(http.serve_connection_with_upgrades(stream, service).into_owned());
    }
}

async fn show(shop: State<Arc<Shop>>, Path(id): Path<i64>) -> Result<Json<Order>, StatusCode> {
    let mut cached = pin!(shop.cache.find(id));
    let is_slow = match timeout(HEDGE, &mut cached).await {
        Ok(Some(order)) => return Ok(Json(order)),
        missed => missed.is_err(),
    };
    let query = query_as("select item, quantity from orders where id = $1").bind(id);
    let row = tokio::select! {
        Some(order) = cached, if is_slow => return Ok(Json(order)),
        row = Box::pin(query.fetch_optional(&shop.pool)) => row,
    };
    let (item, quantity) = row.map_err(unavailable)?.ok_or(StatusCode::NOT_FOUND)?;
    let order = Order { id, item, quantity };
    let _ = timeout(HEDGE, shop.cache.keep(&order)).await;
    Ok(Json(order))
}

async fn report(shop: State<Arc<Shop>>) -> Result<Json<Vec<Total>>, StatusCode> {
    let sql = "select item, sum(quantity) from orders group by item order by 2 desc, 1 limit 10";
    let rows = query_as(sql).fetch_all(&shop.pool).await.map_err(unavailable)?;
    Ok(Json(rows.into_iter().map(|(item, quantity)| Total { item, quantity }).collect()))
}

fn unavailable(_: sqlx::Error) -> StatusCode {
    StatusCode::SERVICE_UNAVAILABLE
}
