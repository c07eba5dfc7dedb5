//! The routes.

use crate::cache::Cache;
use crate::database::Database;
use crate::error::Error;
use crate::feed::Feed;
use crate::order::{NewOrder, Order, Total};
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use ringfence::time::within;
use ringfence::{Fault, QuorumError, scope};
use ringfence_net::http::DeadlineLayer;
use std::sync::Arc;
use std::time::Duration;
use tower_http::trace::TraceLayer;

const MAX_BODY: usize = 4096;

/// What the requests of one core share.
pub(crate) struct Shop {
    pub(crate) database: Database,
    pub(crate) cache: Cache,
    pub(crate) feed: Feed,
    pub(crate) hedge: Duration,
}

type Shared = State<Arc<Shop>>;

pub(crate) fn router(shop: Shop) -> Router {
    Router::new()
        .route("/orders", post(create).layer(DefaultBodyLimit::max(MAX_BODY)))
        .route("/orders/{id}", get(show))
        .route("/report", get(report))
        .route("/events", get(async |shop: Shared| shop.feed.events()))
        .route("/ws", get(async |shop: Shared, upgrade| shop.feed.websocket(upgrade)))
        // The server sets the deadline. This turns it into a 504 that `TraceLayer` sees.
        .layer((TraceLayer::new_for_http(), DeadlineLayer::new(Duration::MAX)))
        .with_state(Arc::new(shop))
}

#[ringfence::local]
async fn create(
    shop: Shared,
    Json(new): Json<NewOrder>,
) -> Result<(StatusCode, Json<Order>), Error> {
    new.check().map_err(Error::Invalid)?;
    let order = shop.database.insert(new).await?;
    shop.feed.announce(&order);
    Ok((StatusCode::CREATED, Json(order)))
}

#[ringfence::local]
async fn show(shop: Shared, Path(id): Path<i64>) -> Result<Json<Order>, Error> {
    let (order, source) = shop.find(id).await?.ok_or(Error::NotFound)?;
    if source == Source::Database {
        let _ = within(shop.hedge, shop.cache.keep(&order)).await;
    }
    Ok(Json(order))
}

#[ringfence::local]
async fn report(shop: Shared) -> Result<Json<Vec<Total>>, Error> {
    shop.database.best_sellers().await.map(Json)
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Cache,
    Database,
}

impl Shop {
    /// A hedged call: Postgres is asked as soon as Redis has missed, or is slow. The first answer
    /// wins, and the other call is cancelled.
    async fn find(&self, id: i64) -> Result<Option<(Order, Source)>, Error> {
        let calls = [Source::Cache, Source::Database].map(async |source| {
            let order = match source {
                Source::Cache => Some(self.cache.find(id).await.ok_or(Error::NotFound)?),
                // Boxed, so that a hit in the cache does not pay for this large future.
                Source::Database => Box::pin(self.database.find(id)).await?,
            };
            Ok(order.map(|order| (order, source)))
        });
        scope("find").stagger(self.hedge).expect_failures().race(calls).await.map_err(why_not_found)
    }
}

/// A miss in the cache says nothing about the order, so this is the database's error.
fn why_not_found(error: QuorumError<Error>) -> Error {
    let QuorumError::NotReached(error) = error else { unreachable!("the race has two calls") };
    let errors =
        error.into_failures().into_iter().filter_map(|failure| match failure.into_fault() {
            Fault::Error(Error::NotFound) => None,
            Fault::Error(error) => Some(error),
            _ => None,
        });
    errors.last().unwrap_or(Error::Cancelled)
}
