//! One request, in a scope of its own.

use crate::http::trace::Trace;
use crate::http::{BoxError, HttpService, deadline};
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Request, Response, StatusCode};
use ringfence::{Reason, ScopeBuilder, ScopeError, scope};
use std::convert::Infallible;
use std::future::poll_fn;
use std::time::Duration;

type Reply<B> = Response<Either<B, Full<Bytes>>>;

const MALFORMED: &str =
    "grpc-timeout is malformed: give it once, as 1 to 8 digits and one of H, M, S, m, u, n";

/// An answer that the server gives in the service's stead: an HTTP status, gRPC's, and why.
type Refusal = (StatusCode, &'static str, &'static str);

const LATE: Refusal = (StatusCode::GATEWAY_TIMEOUT, "4", "the deadline passed");
const STOPPING: Refusal = (StatusCode::SERVICE_UNAVAILABLE, "14", "the request was cancelled");
const FAILED: Refusal = (StatusCode::INTERNAL_SERVER_ERROR, "13", "the service failed");

/// Not an `async fn`, which would hold the request twice.
#[inline]
pub(super) fn handle<S: HttpService>(
    mut service: S,
    request: Request<Incoming>,
    limit: Duration,
) -> impl Future<Output = Result<Reply<S::Body>, Infallible>> {
    let headers = request.headers();
    let (budget, is_grpc, trace) =
        (deadline::read(headers), is_grpc(headers), Trace::read(headers));
    // Lent to the body, because what is moved into it is copied at every layer of the scope.
    let mut request = Some(request);
    async move {
        let Some(budget) = budget else { return Ok(text(StatusCode::BAD_REQUEST, MALFORMED)) };
        let served = settings(limit.min(budget), trace.as_ref()).fail_fast(async |_| {
            poll_fn(|cx| service.poll_ready(cx)).await.map_err(Into::into)?;
            service.call(request.take().expect("the body runs once")).await.map_err(Into::into)
        });
        Ok(match served.await {
            Ok(response) => response.map(Either::Left),
            Err(error) => refuse(&error, is_grpc),
        })
    }
}

#[inline]
fn settings(budget: Duration, trace: Option<&Trace>) -> ScopeBuilder {
    let settings = scope("request").timeout(budget);
    match trace {
        Some(Trace(id)) => settings.trace(*id),
        None => settings,
    }
}

fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| {
        matches!(kind.as_bytes().strip_prefix(b"application/grpc"), Some([] | [b'+' | b';', ..]))
    })
}

#[cold]
fn refuse<B>(error: &ScopeError<BoxError>, is_grpc: bool) -> Reply<B> {
    let (status, grpc_status, why) = match error.cancelled().map(|cancelled| cancelled.reason()) {
        Some(Reason::Deadline) => LATE,
        Some(_) => STOPPING,
        None => {
            log::warn!(target: "ringfence", "{:?}", error.to_string());
            FAILED
        }
    };
    if !is_grpc {
        return text(status, why);
    }
    let mut response = text(StatusCode::OK, "");
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-status", HeaderValue::from_static(grpc_status));
    headers.insert("grpc-message", HeaderValue::from_static(why));
    response
}

#[cold]
fn text<B>(status: StatusCode, body: &'static str) -> Reply<B> {
    let mut response = Response::new(Either::Right(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}
