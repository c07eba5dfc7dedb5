//! Serving a tower service.

mod frames;
mod link;
mod stream;

mod departure;
mod head;
mod overload;
mod refusal;
mod reply;
mod request;
mod send_file;
mod streaming;

mod activity;
mod close;
mod connection;
mod http1;
mod http1_stream;
mod http2;
mod http2_tasks;
#[cfg(feature = "tls")]
mod tls;
mod watch;

#[cfg(feature = "axum")]
mod deadline_layer;
#[cfg(feature = "axum")]
mod router;

#[cfg(feature = "axum")]
pub use deadline_layer::{DeadlineLayer, DeadlineService};

use super::BoxError;
use crate::{Acceptor, Listener, Server, Stopped};
use activity::Activity;
use bytes::Bytes;
use connection::Common;
use hyper::body::{Body, Incoming};
use hyper::http::Extensions;
use hyper::{Request, Response};
use ringfence::{ScopeError, Spawner, scope};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;
use tower_service::Service;

/// The most that a request's head may take, in either protocol.
const MAX_HEAD: u32 = 64 * 1024;

/// Tells a request its client's address.
type AddPeer = fn(&mut Extensions, SocketAddr);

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
/// leaves, the scope is cancelled and joined, so its shields and deferred cleanup run.
///
/// ```
/// use axum::{Router, routing::get};
/// use ringfence_net::{Server, SharedPort, http::HttpServer};
/// use std::time::Duration;
///
/// let server = Server::new(SharedPort::bind(([127, 0, 0, 1], 0).into())?).stop_on_signals()?;
/// # server.stop_handle().stop();
/// let router: Router = Router::new().route("/", get(async || "hello")).with_state(());
/// HttpServer::new().timeout(Duration::from_secs(2)).serve(server, |_| Ok(router.clone()))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct HttpServer {
    timeout: Duration,
    header_timeout: Duration,
    send_timeout: Duration,
    /// How long a connection that is closing waits for a client that is about to send.
    patience: Duration,
    add_peer: Option<AddPeer>,
    moves_connections: bool,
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
            patience: Duration::from_secs(1),
            add_peer: None,
            moves_connections: true,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    /// The longest that the service may take to return the head of a response, after which the answer
    /// is 504. The default is 60 s. It does not limit a body that streams after that.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long a connection may take to bring the head of its first request, the TLS handshake
    /// included, and then that of the next once it has all its replies. The default is 30 s. It is
    /// closed up to a quarter later.
    pub fn header_timeout(self, header_timeout: Duration) -> Self {
        Self { header_timeout, ..self }
    }

    /// How long a client may make no [progress](ringfence::io::Progress) while the server waits for it
    /// to take a reply or to send a request's body. The default is 60 s. It is reset up to a quarter
    /// later. A client that vanishes while all is quiet is found in about this time, by TCP keep-alive.
    pub fn send_timeout(self, send_timeout: Duration) -> Self {
        Self { send_timeout, ..self }
    }

    /// Puts the client's `SocketAddr` in the extensions of each request, at the cost of an
    /// allocation. axum finds it with `Extension<SocketAddr>`.
    pub fn peer_addr_extension(self, peer_addr: bool) -> Self {
        let add: AddPeer = |extensions, peer| _ = extensions.insert(peer);
        Self { add_peer: peer_addr.then_some(add), ..self }
    }

    /// Whether HTTP/1.1 connections move, between two requests, from a core that stays hot to a cooler
    /// one. They do by default, and the new core's service answers from then on. Turn it off if a
    /// service keeps state for a connection on its core.
    pub fn move_connections(self, moves_connections: bool) -> Self {
        Self { moves_connections, ..self }
    }

    /// Serves over TLS. Unless `config` names protocols, HTTP/2, HTTP/1.1 and HTTP/1.0 are offered.
    #[cfg(feature = "tls")]
    pub fn tls(self, mut config: rustls::ServerConfig) -> Self {
        if config.alpn_protocols.is_empty() {
            config.alpn_protocols = ["h2", "http/1.1", "http/1.0"].map(Vec::from).into();
        }
        Self { tls: Some(config.into()), ..self }
    }

    /// Serves on every core of `server` until that is told to stop. Then requests in progress and
    /// spawned jobs get its grace period, and idle connections are closed after 100 ms. Handlers and
    /// bodies can wait for that with [`StopHandle::stopping`](crate::StopHandle::stopping).
    ///
    /// At the server's limit on connections, idle ones are closed to make room for those that wait.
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
        server: Server<impl Listener>,
        service: impl Fn(&Spawner) -> io::Result<S> + Sync,
    ) -> io::Result<Stopped> {
        server
            .serve_with(async |acceptor, _| self.serve_core(acceptor, async |it| service(it)).await)
    }

    async fn serve_core<S: HttpService>(
        &self,
        acceptor: Acceptor<impl Listener>,
        service: impl AsyncFnOnce(&Spawner) -> io::Result<S>,
    ) -> io::Result<()> {
        let settings =
            HttpServer { patience: self.patience.min(acceptor.grace / 2), ..self.clone() };
        let shared = acceptor.balancer.shared.clone();
        let activity = Activity::new(self.moves_connections.then(|| acceptor.balancer.clone()));
        // Its connections inherit that.
        connection::send_at_once(acceptor.listener.as_ref());
        let served = scope("service").supervise(connection::log_panic, async |s| {
            let common = &Common::new(settings, service(&s.spawner()).await?, activity);
            let serving = scope("serving").fail_fast(async |s| {
                let stopping = shared.stop.stopping();
                s.spawn_background("watch", async {
                    Ok(common.watch_until_cancelled(stopping).await?)
                });
                s.spawn_background("eviction", async {
                    Ok(shared.limit.make_room(|count| common.watch.close_idle(count)).await?)
                });
                acceptor.serve_each(common).await
            });
            serving.await.map_err(ScopeError::into_cause)
        });
        served.await.map_err(ScopeError::into_cause)
    }
}
