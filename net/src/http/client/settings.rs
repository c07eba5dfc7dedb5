//! What a client's user can set.

use super::error::ClientError;
use super::origin::Origin;
use hyper::Uri;
use std::time::Duration;

/// The settings of a [`Client`](super::Client). They are `Send + Sync`, so that each core can build its own.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    pub(super) connect_timeout: Duration,
    pub(super) pool_timeout: Duration,
    pub(super) read_timeout: Duration,
    pub(super) idle_timeout: Duration,
    pub(super) max_requests: usize,
    pub(super) max_origins: usize,
    pub(super) plain_http2: bool,
    pub(super) propagate_to: Vec<Origin>,
    /// `None` trusts the system's roots.
    #[cfg(feature = "tls")]
    pub(super) tls: Option<std::sync::Arc<rustls::ClientConfig>>,
}

impl ClientBuilder {
    pub(super) fn new() -> ClientBuilder {
        ClientBuilder {
            connect_timeout: Duration::from_secs(10),
            pool_timeout: Duration::from_secs(10),
            read_timeout: Duration::from_secs(30),
            idle_timeout: Duration::from_secs(20),
            max_requests: 256,
            max_origins: 256,
            plain_http2: false,
            propagate_to: Vec::new(),
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    /// The limit on a name lookup, connecting and the TLS handshake together. It also limits for how
    /// long a request that servers leave unprocessed is sent again. The default is 10 s.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// The limit on waiting for a slot under [`max_requests`](Self::max_requests). The default is 10 s.
    pub fn pool_timeout(self, pool_timeout: Duration) -> Self {
        Self { pool_timeout, ..self }
    }

    /// How long a caller waits while the server neither acknowledges any of the request nor sends
    /// any of the reply, or about a third longer. The default is 30 s.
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

    /// Passes deadlines and traces on to the scheme, host and port of `origin`, although its address
    /// is public. Call it once for each such origin.
    ///
    /// # Panics
    /// If [`check`](Self::check) would refuse `origin`.
    #[track_caller]
    pub fn propagate_to(mut self, origin: &Uri) -> Self {
        match Origin::of(origin) {
            Ok(origin) => self.propagate_to.push(origin),
            Err(why) => panic!("cannot propagate to this origin: {why}"),
        }
        self
    }

    /// The settings for `https` URLs, in place of [`system_client_config`](crate::tls::system_client_config).
    /// Unless `config` names protocols, HTTP/2 and HTTP/1.1 are offered.
    #[cfg(feature = "tls")]
    pub fn tls(self, mut config: rustls::ClientConfig) -> Self {
        crate::http::offer_protocols(&mut config.alpn_protocols);
        Self { tls: Some(config.into()), ..self }
    }

    /// Checks that a client with these settings can send to `uri`, for use at start-up.
    ///
    /// # Errors
    /// [`ClientError::Invalid`], with the reason.
    pub fn check(&self, uri: &Uri) -> Result<(), ClientError> {
        Origin::of(uri).map(drop)
    }
}
