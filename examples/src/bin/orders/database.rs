//! The orders in Postgres. A query ends with the request that made it.

use crate::error::Error;
use crate::order::{NewOrder, Order, Total};
use ringfence::task::cancellable;
use ringfence::time::within;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{ConnectOptions, Connection, PgConnection, PgPool, query_as};
use std::io;
use std::time::Duration;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The lock is for servers that start together.
const SCHEMA: &str = "select pg_advisory_xact_lock(hashtext('orders'));
    create table if not exists orders (
        id bigint generated always as identity primary key,
        item text not null,
        quantity integer not null
    )";

/// Checks that Postgres is there, and makes the table. No error shows the URL's password.
pub(crate) async fn prepare(url: &str) -> io::Result<PgConnectOptions> {
    let options: PgConnectOptions = url.parse().map_err(|error| {
        io::Error::other(format!("bad --postgres ({error}): use postgres://USER@HOST/DATABASE"))
    })?;
    // Without this, Postgres notices a closed connection only when the query has ended.
    let options = options.options([("client_connection_check_interval", "100ms")]);
    let prepared = within(CONNECT_TIMEOUT, async {
        let mut connection = options.connect().await?;
        sqlx::raw_sql(SCHEMA).execute(&mut connection).await?;
        connection.close().await
    });
    let why = match prepared.await {
        Ok(Ok(())) => return Ok(options),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer in {CONNECT_TIMEOUT:?}"),
    };
    let (host, port) = (options.get_host(), options.get_port());
    let message =
        format!("cannot use Postgres at {host}:{port}: {why}; start it, or fix --postgres");
    Err(io::Error::other(message))
}

pub(crate) struct Database(PgPool);

impl Database {
    /// A pool that connects on demand. A request waits for a connection for at most `patience`.
    pub(crate) fn new(options: PgConnectOptions, connections: u32, patience: Duration) -> Database {
        // sqlx adds it to the time, which must not overflow.
        let patience = patience.min(Duration::from_hours(24));
        let pool = PgPoolOptions::new().max_connections(connections).acquire_timeout(patience);
        Database(pool.connect_lazy_with(options))
    }

    pub(crate) async fn insert(&self, new: NewOrder) -> Result<Order, Error> {
        let query = query_as("insert into orders (item, quantity) values ($1, $2) returning id");
        let query = query.bind(&new.item).bind(new.quantity);
        let (id,) = self.run(async |connection| query.fetch_one(connection).await).await?;
        Ok(Order { id, item: new.item, quantity: new.quantity })
    }

    pub(crate) async fn find(&self, id: i64) -> Result<Option<Order>, Error> {
        let query = query_as("select item, quantity from orders where id = $1").bind(id);
        let row = self.run(async |connection| query.fetch_optional(connection).await).await?;
        Ok(row.map(|(item, quantity)| Order { id, item, quantity }))
    }

    /// The ten items that are ordered most. It reads every order, so it can be slow.
    pub(crate) async fn best_sellers(&self) -> Result<Vec<Total>, Error> {
        let query = query_as(
            "select item, sum(quantity) from orders group by item order by 2 desc, 1 limit 10",
        );
        let rows = self.run(async |connection| query.fetch_all(connection).await).await?;
        Ok(rows.into_iter().map(|(item, quantity)| Total { item, quantity }).collect())
    }

    /// Runs `query`. If it is cancelled, its connection is closed, which stops it in Postgres too.
    /// Back in the pool, that connection would be busy until the query had run to its end.
    async fn run<T>(
        &self,
        query: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
    ) -> Result<T, Error> {
        let mut connection = cancellable("pool", self.0.acquire()).await??;
        let ended = cancellable("query", query(&mut connection)).await;
        if ended.is_err() {
            drop(connection.detach());
        }
        Ok(ended??)
    }
}
