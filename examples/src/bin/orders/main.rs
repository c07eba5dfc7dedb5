//! An axum service on crates that are written for tokio: sqlx, redis and tower-http.

mod api;
mod cache;
mod database;
mod error;
mod feed;
mod order;

use api::Shop;
use cache::Cache;
use clap::Parser;
use database::Database;
use feed::Feed;
use ringfence::core_count;
use ringfence_examples::{ServerFlags, duration, finish};
use ringfence_net::Stopped;
use ringfence_net::http::HttpServer;
use std::io;
use std::num::NonZeroU32;
use std::process::ExitCode;
use std::time::Duration;

/// Keeps orders in Postgres, and caches them in Redis. It serves POST /orders, GET /orders/ID and
/// GET /report, and announces new orders on /ws (WebSocket) and /events (server-sent events).
#[derive(Parser)]
#[command(name = "orders")]
#[command(mut_arg("idle_timeout", |timeout| timeout.default_value("60s")))]
struct Flags {
    /// Postgres 14 or later, as postgres://USER@HOST/DATABASE; the password may be in $PGPASSWORD
    #[arg(long, value_name = "URL")]
    postgres: String,

    /// Redis, as redis://HOST
    #[arg(long, value_name = "URL")]
    redis: String,

    /// The most connections to Postgres, split evenly between the cores; each gets at least one
    #[arg(long, value_name = "N", default_value = "32", allow_hyphen_values = true)]
    pool: NonZeroU32,

    /// The deadline of each request; a caller's grpc-timeout header can shorten it
    #[arg(long, value_name = "TIME", default_value = "2s")]
    #[arg(value_parser = duration, allow_hyphen_values = true)]
    timeout: Duration,

    /// How long Redis gets to find an order before Postgres is asked too
    #[arg(long, value_name = "TIME", default_value = "20ms")]
    #[arg(value_parser = duration, allow_hyphen_values = true)]
    hedge: Duration,

    #[command(flatten)]
    server: ServerFlags,
}

#[ringfence::main(tokio)]
async fn main() -> ExitCode {
    finish(serve(Flags::parse()).await)
}

async fn serve(flags: Flags) -> io::Result<Stopped> {
    let Flags { pool, timeout, hedge, .. } = flags;
    let postgres = database::prepare(&flags.postgres).await?;
    let redis = cache::prepare(&flags.redis).await?;

    let (server, idle) = (flags.server.start()?, flags.server.idle_timeout);
    let feed = Feed::new(server.stop_handle(), idle);
    let http = HttpServer::new().timeout(timeout).header_timeout(idle).send_timeout(idle);
    // Each core has its own connections, so that no query wakes another thread.
    let each_core = async move |_: &_| {
        let connections = (pool.get() / core_count().unwrap_or(1) as u32).max(1);
        // Half the time, so that a database that is down gives 503 and not 504.
        let database = Database::new(postgres.clone(), connections, timeout / 2);
        let cache = Cache::new(redis.clone())?;
        Ok(api::router(Shop { database, cache, feed: feed.clone(), hedge }))
    };
    http.serve_router_with(server, each_core).await
}
