//! A request's deadline as a tower layer.

use super::request::cancelled_by;
use crate::http::deadline::is_grpc;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use hyper::Request;
use ringfence::Local;
use ringfence::time::within;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
use tower_layer::Layer;
use tower_service::Service;

/// Gives the routes inside it a deadline, and turns their cancellation into the reply that the server
/// gives for it: 504 at a deadline, and otherwise 503. The layers around it see that reply, so a
/// `TraceLayer` logs it.
///
/// Unlike tower's timeouts, it cancels and joins the handler, whose cleanup therefore runs. The
/// server's [`timeout`](super::HttpServer::timeout) and the caller's `grpc-timeout` still hold, and
/// are seen in the same way.
///
/// ```
/// use axum::{Router, routing::get};
/// use ringfence_net::http::DeadlineLayer;
/// use std::time::Duration;
///
/// let search = get(async || "results").layer(DeadlineLayer::new(Duration::from_millis(300)));
/// let app: Router = Router::new().route("/search", search);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct DeadlineLayer(Duration);

impl DeadlineLayer {
    /// Allows `timeout` for the head of each response. `Duration::MAX` adds no deadline of its own.
    #[must_use]
    pub fn new(timeout: Duration) -> DeadlineLayer {
        DeadlineLayer(timeout)
    }
}

impl<S> Layer<S> for DeadlineLayer {
    type Service = DeadlineService<S>;

    fn layer(&self, inner: S) -> DeadlineService<S> {
        DeadlineService { inner, timeout: self.0 }
    }
}

/// The service of a [`DeadlineLayer`].
#[derive(Clone, Debug)]
pub struct DeadlineService<S> {
    inner: S,
    timeout: Duration,
}

impl<S, B> Service<Request<B>> for DeadlineService<S>
where
    S: Service<Request<B>, Response: IntoResponse, Future: 'static>,
{
    type Response = Response;
    type Error = S::Error;
    type Future = Local<Pin<Box<dyn Future<Output = Result<Response, S::Error>>>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (is_grpc, timeout) = (is_grpc(request.headers()), self.timeout);
        let called = self.inner.call(request);
        Local::new(Box::pin(async move {
            match within(timeout, called).await {
                Ok(answered) => answered.map(IntoResponse::into_response),
                Err(cancelled) => Ok(cancelled_by(&cancelled).response(is_grpc).map(Body::from)),
            }
        }))
    }
}
