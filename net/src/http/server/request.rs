//! One request, in a scope of its own.

use crate::http::trace::Trace;
use crate::http::{BoxError, HttpService, deadline};
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Request, Response, StatusCode};
use ringfence::{Reason, scope};
use std::convert::Infallible;
use std::future::poll_fn;
use std::time::Duration;

type Reply<B> = Response<Either<B, Full<Bytes>>>;

/// An answer that the server gives in the service's stead: an HTTP status, gRPC's, and why.
type Refusal = (StatusCode, &'static str, &'static str);

const MALFORMED: Refusal = (
    StatusCode::BAD_REQUEST,
    "3",
    "grpc-timeout is malformed: give it once, as 1 to 8 digits and one of H, M, S, m, u, n",
);
const LATE: Refusal = (StatusCode::GATEWAY_TIMEOUT, "4", "the deadline passed");
const STOPPING: Refusal = (StatusCode::SERVICE_UNAVAILABLE, "14", "the request was cancelled");
const FAILED: Refusal = (StatusCode::INTERNAL_SERVER_ERROR, "13", "the service failed");

#[inline]
pub(super) async fn handle<S: HttpService>(
    mut service: S,
    request: Request<Incoming>,
    limit: Duration,
) -> Result<Reply<S::Body>, Infallible> {
    let headers = request.headers();
    let Some(budget) = deadline::read(headers) else { return Ok(refuse(MALFORMED, false)) };
    let (is_grpc, trace) = (is_grpc(headers), Trace::read(headers));
    let mut settings = scope("request").timeout(limit).timeout(budget);
    if let Some(Trace(id)) = &trace {
        settings = settings.trace(*id);
    }
    // Lent to the body, because what is moved into it is copied at every layer of the scope.
    let mut request = Some(request);
    let served = settings.fail_fast(async |_| -> Result<_, BoxError> {
        poll_fn(|cx| service.poll_ready(cx)).await.map_err(Into::into)?;
        service.call(request.take().expect("the body runs once")).await.map_err(Into::into)
    });
    let error = match served.await {
        Ok(response) => return Ok(response.map(Either::Left)),
        Err(error) => error,
    };
    let refusal = match error.cancelled().map(|cancelled| cancelled.reason()) {
        Some(Reason::Deadline) => LATE,
        Some(_) => STOPPING,
        None => {
            log::warn!(target: "ringfence", "{:?}", error.to_string());
            FAILED
        }
    };
    Ok(refuse(refusal, is_grpc))
}

fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| {
        matches!(kind.as_bytes().strip_prefix(b"application/grpc"), Some([] | [b'+' | b';', ..]))
    })
}

#[cold]
fn refuse<B>((status, grpc_status, why): Refusal, is_grpc: bool) -> Reply<B> {
    let (status, body, kind) = match is_grpc {
        true => (StatusCode::OK, "", "application/grpc"),
        false => (status, why, "text/plain"),
    };
    let mut response = Response::new(Either::Right(body.into()));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    if is_grpc {
        headers.insert("grpc-status", HeaderValue::from_static(grpc_status));
        headers.insert("grpc-message", HeaderValue::from_static(why));
    }
    response
}
