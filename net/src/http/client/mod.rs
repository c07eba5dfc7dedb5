//! A core's pooled HTTP client.

mod body;
mod connect;
mod error;
mod pool;

pub use body::ReplyBody;
pub use error::ClientError;

use super::{BoxError, deadline, trace};
use body::Upload;
use bytes::Bytes;
use connect::Connection;
use http_body_util::Empty;
use hyper::body::{Body, Incoming};
use hyper::client::conn::TrySendError;
use hyper::header::{HOST, HeaderValue};
use hyper::http::uri::{Authority, Scheme};
use hyper::{Method, Request, Response, Uri, Version};
use pool::Pool;
use ringfence::task::{cancellable, check_cancelled};
use ringfence::time::{now, within};
use ringfence::{Local, Reason, Spawner};
use std::fmt;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;
use tower_service::Service;

/// An HTTP client for one core. Clones share its pool of connections, which belong to a service
/// scope and close with it.
///
/// It passes the caller's deadline on as `grpc-timeout`, and its trace as `traceparent`. It does
/// not follow redirects, upgrade connections, use proxies or repeat a request that it has sent.
#[derive(Clone)]
pub struct Client(Rc<Pool>);

/// The settings of a [`Client`]. They are `Send + Sync`, so that each core can build its own.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    connect_timeout: Duration,
    pool_timeout: Duration,
    read_timeout: Duration,
    idle_timeout: Duration,
    max_requests: usize,
    max_origins: usize,
    plain_http2: bool,
    #[cfg(feature = "tls")]
    tls: Option<std::sync::Arc<rustls::ClientConfig>>,
}

impl ClientBuilder {
    /// The limit on a name lookup, connecting and the TLS handshake together. The default is 10 s.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// The limit on waiting for a slot under [`max_requests`](Self::max_requests). The default is 10 s.
    pub fn pool_timeout(self, pool_timeout: Duration) -> Self {
        Self { pool_timeout, ..self }
    }

    /// The limit on waiting for the reply's head, counted from the last progress of the request's
    /// body, and then on waiting for each piece of the reply's body. The default is 30 s.
    pub fn read_timeout(self, read_timeout: Duration) -> Self {
        Self { read_timeout, ..self }
    }

    /// How long an unused connection is kept, or up to a quarter longer. The default is 20 s.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// How many requests to one origin may be in progress, and so how many connections it may
    /// have. The default is 256.
    ///
    /// # Panics
    /// If it is zero.
    #[track_caller]
    pub fn max_requests(self, max_requests: usize) -> Self {
        assert!(max_requests > 0, "no request could be sent under a limit of 0: use 1 or more");
        Self { max_requests, ..self }
    }

    /// How many origins the pool holds. A further one replaces an unused one, or is refused. The
    /// default is 256.
    pub fn max_origins(self, max_origins: usize) -> Self {
        Self { max_origins, ..self }
    }

    /// Speaks HTTP/2 to `http` URLs, as gRPC does. Over TLS the server chooses.
    pub fn plain_http2(self, plain_http2: bool) -> Self {
        Self { plain_http2, ..self }
    }

    /// Allows `https` URLs. Unless `config` names protocols, HTTP/2 and HTTP/1.1 are offered.
    #[cfg(feature = "tls")]
    pub fn tls(self, mut config: rustls::ClientConfig) -> Self {
        super::offer_protocols(&mut config.alpn_protocols);
        Self { tls: Some(config.into()), ..self }
    }

    /// A client whose connections are background children of `scope`.
    #[must_use]
    pub fn build(&self, scope: &Spawner) -> Client {
        Client(Pool::new(self.clone(), scope.clone()))
    }

    /// Checks that a client with these settings can send to `uri`, for use at start-up.
    ///
    /// # Errors
    /// [`ClientError::Invalid`], with the reason.
    pub fn check(&self, uri: &Uri) -> Result<(), ClientError> {
        self.origin(uri).map(drop)
    }

    fn origin(&self, uri: &Uri) -> Result<(Scheme, Authority), ClientError> {
        #[cfg(feature = "tls")]
        let has_tls = self.tls.is_some();
        #[cfg(not(feature = "tls"))]
        let has_tls = false;
        let why = match (uri.scheme(), uri.authority().filter(|found| !found.host().is_empty())) {
            (Some(scheme), Some(authority)) => {
                let port = authority.as_str().strip_prefix(authority.host());
                if port.is_none() || authority.as_str().contains('@') {
                    "the URL holds credentials: put them in an `Authorization` header"
                } else if port != Some("") && authority.port_u16().is_none() {
                    "the URL's port is not valid: give a number up to 65535"
                } else if *scheme == Scheme::HTTP || (*scheme == Scheme::HTTPS && has_tls) {
                    return Ok((scheme.clone(), authority.clone()));
                } else if *scheme == Scheme::HTTPS {
                    "an `https` URL needs TLS settings: see `ClientBuilder::tls`"
                } else {
                    "the URL's scheme is not supported: use `http` or `https`"
                }
            }
            _ => "the URL is not absolute: write it like `http://host:port/path`",
        };
        Err(ClientError::Invalid(why))
    }
}

impl Client {
    /// The default settings, to change.
    pub fn builder() -> ClientBuilder {
        ClientBuilder {
            connect_timeout: Duration::from_secs(10),
            pool_timeout: Duration::from_secs(10),
            read_timeout: Duration::from_secs(30),
            idle_timeout: Duration::from_secs(20),
            max_requests: 256,
            max_origins: 256,
            plain_http2: false,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    /// Sends a `GET` for `uri`.
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    ///
    /// # Cancellation
    /// As for [`send`](Self::send).
    pub async fn get(&self, uri: Uri) -> Result<Response<ReplyBody>, ClientError> {
        let mut request = Request::new(Empty::new());
        *request.uri_mut() = uri;
        self.send(request).await
    }

    /// Sends `request`, whose URI must be absolute, and waits for the head of its reply.
    ///
    /// # Errors
    /// If no head came. A reply with any status is not an error.
    ///
    /// # Cancellation
    /// The request's HTTP/1.1 connection is closed, or its HTTP/2 stream reset, by the client's scope
    /// at its next turn. Other requests go on. The server may have acted on it.
    pub async fn send(
        &self,
        request: Request<impl Body<Data = Bytes, Error: Into<BoxError>> + 'static>,
    ) -> Result<Response<ReplyBody>, ClientError> {
        let (settings, uri) = (&self.0.settings, request.uri().clone());
        let origin = settings.origin(&uri)?;
        if request.method() == Method::CONNECT {
            return Err(ClientError::Invalid("this client opens no tunnels: use hyper's own"));
        }
        let mut request = request.map(Upload::new);
        let progress = request.body().progress.clone();
        trace::write(request.headers_mut());
        loop {
            let mut lease = self.0.lease(&origin).await?;
            deadline::write(request.headers_mut());
            progress.set(now());
            let answer = {
                let mut exchange = pin!(exchange(&mut lease.connection, &uri, request));
                loop {
                    let left = settings.read_timeout.saturating_sub(now() - progress.get());
                    let head = cancellable("reply", exchange.as_mut());
                    let expired = |_| ClientError::ReadTimeout(settings.read_timeout);
                    match limited(left, expired, head).await {
                        // The request's body may have made progress meanwhile.
                        Err(ClientError::ReadTimeout(_)) if !left.is_zero() => {}
                        answer => break answer??,
                    }
                }
            };
            let mut error = match answer {
                Ok(reply) => {
                    return Ok(reply.map(|body| ReplyBody::new(body, lease, settings.read_timeout)));
                }
                Err(error) => error,
            };
            // The server closed a pooled connection before any of the request was written.
            let unsent = error.take_message().filter(|_| lease.is_reused);
            request = unsent.ok_or_else(|| ClientError::Exchange(error.into_error()))?;
        }
    }
}

/// For tower's middleware, and as the channel of a tonic client.
impl<B: Body<Data = Bytes, Error: Into<BoxError>> + 'static> Service<Request<B>> for Client {
    type Response = Response<ReplyBody>;
    type Error = ClientError;
    type Future = Local<Pin<Box<dyn Future<Output = Result<Self::Response, ClientError>>>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), ClientError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let client = self.clone();
        Local::new(Box::pin(async move { client.send(request).await }))
    }
}

/// Puts the request in the form of the connection's protocol, and sends it.
async fn exchange(
    connection: &mut Connection,
    uri: &Uri,
    mut request: Request<Upload>,
) -> Result<Response<Incoming>, TrySendError<Request<Upload>>> {
    match connection {
        Connection::Http1 { sender, .. } => {
            if let Some(Ok(host)) = uri.authority().map(|host| HeaderValue::try_from(host.as_str()))
            {
                request.headers_mut().entry(HOST).or_insert(host);
            }
            let target = uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
            (*request.uri_mut(), *request.version_mut()) = (target, Version::HTTP_11);
            sender.try_send_request(request).await
        }
        Connection::Http2(sender) => {
            (*request.uri_mut(), *request.version_mut()) = (uri.clone(), Version::HTTP_2);
            sender.try_send_request(request).await
        }
    }
}

/// Runs `future` under one of the client's timeouts, and tells that from the caller's deadline.
async fn limited<T>(
    limit: Duration,
    expired: impl FnOnce(Duration) -> ClientError,
    future: impl Future<Output = T>,
) -> Result<T, ClientError> {
    within(limit, future).await.map_err(|cancelled| match check_cancelled() {
        Ok(()) if cancelled.reason() == Reason::Deadline => expired(limit),
        outer => outer.err().unwrap_or(cancelled).into(),
    })
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("settings", &self.0.settings).finish_non_exhaustive()
    }
}
