//! A request that is cancelled stops its query, as a real Postgres sees it.

use crate::*;
use axum::extract::State;
use axum::routing::{MethodRouter, get};
use ringfence::{on_cancel, time::within};
use ringfence_net::http::DeadlineLayer;
use ringfence_testkit::{Postgres, SHORT};
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use tokio_postgres::{Client, NoTls};

const SLOW: &str = "select pg_sleep(600)";

async fn connect(postgres: &Postgres) -> Arc<Client> {
    let (client, connection) = tokio_postgres::connect(&postgres.url(), NoTls).await.unwrap();
    tokio::spawn(connection);
    Arc::new(client)
}

async fn slow_queries(db: &Client) -> i64 {
    let count = "select count(*) from pg_stat_activity where state = 'active' and query = $1";
    db.query_one(count, &[&SLOW]).await.unwrap().get(0)
}

async fn until_slow_queries(db: &Client, count: i64) {
    while slow_queries(db).await != count {
        tokio::time::sleep(SHORT).await;
    }
}

#[ringfence::local]
async fn stopped_on_cancel(State(db): State<Arc<Client>>) {
    let query = on_cancel("query", LONG, db.batch_execute(SLOW), async |mut query| {
        loop {
            db.cancel_token().cancel_query(NoTls).await?;
            if within(20 * SHORT, &mut query).await.is_ok() {
                return Ok::<_, Box<dyn Error>>(());
            }
        }
    });
    query.await.unwrap_err();
}

async fn only_dropped(State(db): State<Arc<Client>>) {
    db.batch_execute(SLOW).await.unwrap();
}

#[test]
fn a_deadline_and_a_client_that_leaves_stop_the_query() {
    let Some(postgres) = Postgres::start() else { return };
    as_main(async |cores| {
        let watcher = connect(&postgres).await;
        // A cancel request can land late, so each query has a connection of its own.
        let own = async |route: MethodRouter<_>| route.with_state(connect(&postgres).await);
        let deadline = DeadlineLayer::new(Duration::from_secs(1));
        let router = Router::new()
            .route("/patient", own(get(stopped_on_cancel)).await)
            .route("/late", own(get(stopped_on_cancel).layer(deadline)).await)
            .route("/dropped", own(get(only_dropped).layer(deadline)).await);
        serve(cores, router, async |addr| {
            assert_eq!(fetch(addr, "/late").await.0, 504);
            until_slow_queries(&watcher, 0).await;

            let leaving = asked(addr, "/patient", "").await;
            until_slow_queries(&watcher, 1).await;
            drop(leaving);
            until_slow_queries(&watcher, 0).await;

            // Without the action, the query outlives its request.
            assert_eq!(fetch(addr, "/dropped").await.0, 504);
            until_slow_queries(&watcher, 1).await;
            let end = "select pg_cancel_backend(pid) from pg_stat_activity where query = $1";
            watcher.execute(end, &[&SLOW]).await.unwrap();
            until_slow_queries(&watcher, 0).await;
        })
        .await;
    });
}
