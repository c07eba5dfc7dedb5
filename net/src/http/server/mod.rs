//! Serving a tower service.

mod activity;
mod connection;
mod http2;
mod request;

use super::BoxError;
use crate::{Server, Stopped};
use bytes::Bytes;
use hyper::body::{Body, Incoming};
use hyper::{Request, Response};
use ringfence::{ScopeError, Spawner, scope};
use std::io;
use std::time::Duration;
use tower_service::Service;

/// The most that a request's head may take, in either protocol.
const MAX_HEAD: u32 = 64 * 1024;

/// A tower service that answers HTTP requests, such as an axum `Router`. It is cloned for each
/// request, and need not be `Send`.
pub trait HttpService:
    Service<
        Request<Incoming>,
        Response = Response<<Self as HttpService>::Body>,
        Error: Into<BoxError>,
    > + Clone
    + 'static
{
    /// The body of its responses.
    type Body: Body<Data = Bytes, Error: Into<BoxError>> + 'static;
}

impl<S, B> HttpService for S
where
    S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>> + Clone + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + 'static,
{
    type Body = B;
}

/// Serves HTTP/1.1 with upgrades, and HTTP/2, on one port.
///
/// Each request runs in a scope named `request`, until the service has returned the head of its
/// response. The scope's deadline is the earlier of [`timeout`](Self::timeout) and the caller's
/// `grpc-timeout` header, and its trace is that of a valid `traceparent` header. If the client
/// leaves, the scope is dropped, which cancels all that it had started.
#[derive(Clone, Debug)]
#[must_use]
pub struct HttpServer {
    timeout: Duration,
    header_timeout: Duration,
    send_timeout: Duration,
    peer_addr: bool,
    #[cfg(feature = "tls")]
    tls: Option<std::sync::Arc<rustls::ServerConfig>>,
}

impl Default for HttpServer {
    fn default() -> HttpServer {
        HttpServer::new()
    }
}

impl HttpServer {
    /// The default settings, to change.
    pub fn new() -> HttpServer {
        HttpServer {
            timeout: Duration::from_secs(60),
            header_timeout: Duration::from_secs(30),
            send_timeout: Duration::from_secs(60),
            peer_addr: false,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    /// The longest that the service may take to return the head of a response, after which the answer
    /// is 504. The default is 60 s. It does not limit a body that streams after that.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long a connection may take over its TLS handshake or its first bytes, and then to bring
    /// the head of each request, idle time included. The default is 30 s.
    pub fn header_timeout(self, header_timeout: Duration) -> Self {
        Self { header_timeout, ..self }
    }

    /// How long a client may take to make room for one write of up to 128 KiB, and to take what the
    /// kernel still holds when the connection closes. The default is 60 s.
    ///
    /// An HTTP/2 connection is also closed, after one to two of these, if it has data to send and
    /// flow control lets none through on any stream.
    pub fn send_timeout(self, send_timeout: Duration) -> Self {
        Self { send_timeout, ..self }
    }

    /// Puts the client's `SocketAddr` in the extensions of each request, at the cost of an
    /// allocation. axum finds it with `Extension<SocketAddr>`.
    pub fn peer_addr_extension(self, peer_addr: bool) -> Self {
        Self { peer_addr, ..self }
    }

    /// Serves over TLS. Unless `config` names protocols, HTTP/2 and HTTP/1.1 are offered.
    #[cfg(feature = "tls")]
    pub fn tls(self, mut config: rustls::ServerConfig) -> Self {
        super::offer_protocols(&mut config.alpn_protocols);
        Self { tls: Some(config.into()), ..self }
    }

    /// Serves on every core of `server` until that is told to stop. Then requests in progress and
    /// spawned jobs get its grace period, and idle connections are closed after 100 ms.
    ///
    /// Each core calls `service` once, with its service scope: the parent for a [`Client`](super::Client),
    /// for an upgraded connection's task, and for other work that outlives a request. A panic in
    /// such work is logged, and stops nothing else.
    ///
    /// # Errors
    /// If `service` fails on any core, or as for [`Server::serve_with`].
    ///
    /// # Panics
    /// Inside a runtime.
    pub fn serve<S: HttpService>(
        &self,
        server: Server,
        service: impl Fn(&Spawner) -> io::Result<S> + Sync,
    ) -> io::Result<Stopped> {
        server.serve_with(async |acceptor, _| {
            let served = scope("service").supervise(connection::log_panic, async |s| {
                let service = service(&s.spawner())?;
                let connections = acceptor.serve(async |stream, connection| {
                    self.serve_connection(stream, service.clone(), connection.stopping()).await
                });
                connections.await
            });
            served.await.map_err(ScopeError::into_cause)
        })
    }
}
