//! Why a request fails, and what its client is told.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use ringfence::Cancelled;

#[derive(Debug)]
pub(crate) enum Error {
    Invalid(&'static str),
    NotFound,
    Database(sqlx::Error),
    Cancelled,
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Error {
        Error::Database(error)
    }
}

impl From<Cancelled> for Error {
    fn from(_: Cancelled) -> Error {
        Error::Cancelled
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let reply = match self {
            Error::Invalid(remedy) => (StatusCode::UNPROCESSABLE_ENTITY, remedy),
            Error::NotFound => (StatusCode::NOT_FOUND, "there is no such order"),
            Error::Database(error) => {
                log::error!("Postgres: {error}");
                if is_outage(&error) {
                    (StatusCode::SERVICE_UNAVAILABLE, "the database is down or busy; try later")
                } else {
                    (StatusCode::INTERNAL_SERVER_ERROR, "the database refused the query")
                }
            }
            // `DeadlineLayer` replaces this with the reply that fits the reason.
            Error::Cancelled => (StatusCode::SERVICE_UNAVAILABLE, "the request was cancelled"),
        };
        reply.into_response()
    }
}

fn is_outage(error: &sqlx::Error) -> bool {
    // The classes of SQLSTATE for a lost connection, a lack of resources, and a shutdown.
    const CLASSES: [&str; 3] = ["08", "53", "57"];
    match error {
        sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut => true,
        sqlx::Error::Database(error) => {
            error.code().is_some_and(|code| CLASSES.iter().any(|class| code.starts_with(class)))
        }
        _ => false,
    }
}
