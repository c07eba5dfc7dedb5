//! Driving an HTTP/2 connection until it ends, idles or stalls.

use super::activity::{Activity, Streams};
use super::{HttpServer, MAX_HEAD};
use crate::http::transport::Transport;
use crate::http::{BoxError, unless};
use bytes::Bytes;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http2::Builder;
use hyper::service::{Service, service_fn};
use hyper::{Request, Response};
use ringfence::Spawner;
use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::rc::Rc;

/// The requests that one connection may have in progress.
const MAX_STREAMS: u32 = 200;

const STALLED: &str = "the client took none of its responses for a whole `send_timeout`";

/// Each stream is a child of `scope`.
pub(super) async fn serve<B: Body<Data = Bytes, Error: Into<BoxError>> + 'static>(
    settings: &HttpServer,
    scope: Spawner,
    transport: Transport,
    service: impl Service<
        Request<Incoming>,
        Response = Response<B>,
        Error = Infallible,
        Future: 'static,
    >,
    stopping: impl Future,
) -> io::Result<()> {
    let activity = Rc::new(Activity::default());
    let service = service_fn(|request| activity.follow(service.call(request)));
    let mut hyper = pin!(
        Builder::new(Streams { scope, activity: activity.clone() })
            .max_header_list_size(MAX_HEAD)
            .max_concurrent_streams(MAX_STREAMS)
            .serve_connection(transport, service)
    );
    let idle = || activity.idle(settings.header_timeout);
    let served = pin!(async {
        if let Some(ended) = unless(hyper.as_mut(), unless(pin!(idle()), stopping)).await {
            return ended;
        }
        hyper.as_mut().graceful_shutdown();
        // hyper waits for the answer to a ping, which a client may never give.
        unless(hyper.as_mut(), idle()).await.unwrap_or(Ok(()))
    });
    match unless(served, activity.stalled(settings.send_timeout)).await {
        Some(ended) => ended.map_err(io::Error::other),
        None => Err(io::Error::new(io::ErrorKind::TimedOut, STALLED)),
    }
}
