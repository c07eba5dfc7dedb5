//! The routes that both runtimes serve.

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Bytes;
use axum::routing::{get, post};

/// How long `/work` computes.
const WORK: Duration = Duration::from_millis(1);

pub fn router() -> Router {
    let large = Bytes::from(vec![b'x'; 64 * 1024]);
    Router::new()
        .route("/hello", get(async || "Hello, World!"))
        .route("/large", get(async move || large.clone()))
        .route("/upload", post(async |body: Bytes| body.len().to_string()))
        .route("/thread", get(async || thread_number()))
        .route("/work", get(work))
        .with_state(())
}

async fn work() -> [u8; 1] {
    let end = Instant::now() + WORK;
    while Instant::now() < end {}
    thread_number()
}

/// Threads are numbered in the order in which they first ask.
fn thread_number() -> [u8; 1] {
    static NEXT: AtomicU8 = AtomicU8::new(0);
    thread_local!(static NUMBER: u8 = NEXT.fetch_add(1, Ordering::Relaxed));
    [NUMBER.with(|number| *number)]
}
