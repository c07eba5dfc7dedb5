//! A connection of either protocol: opening it, and sending a request on it.

use super::error::ClientError;
use super::head::Head;
use super::http1::Http1;
use super::http2::{Download, Http2};
use super::origin::{Origin, is_private};
use super::repeat::NoReply;
use super::settings::ClientBuilder;
use super::upload::Upload;
use super::wire::{Io, Wire};
use crate::http::{deadline, trace};
use crate::{Adapter, TcpOptions};
use http_body_util::Either;
use hyper::Response;
use hyper::body::Incoming;
use ringfence::{Cancelled, Spawner};
use std::io;
use std::rc::Rc;
use std::time::Duration;

/// After this much silence the kernel probes the server. That keeps a quiet stream's entry in a NAT,
/// and ends the stream if the server has vanished.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// A reply's body, as its protocol's library gives it.
pub(super) type Received = Either<Incoming, Download>;

/// Dropping it closes it.
pub(super) struct Connection {
    protocol: Protocol,
    pub(super) wire: Rc<Wire>,
    /// Whether the server is told of deadlines and traces.
    is_internal: bool,
}

enum Protocol {
    Http1(Http1),
    Http2(Http2),
}

impl Connection {
    /// Connects in the caller's scope, and leaves the connection to `scope`.
    pub(super) async fn open(
        settings: &ClientBuilder,
        scope: &Spawner,
        origin: &Origin,
    ) -> Result<Connection, ClientError> {
        let failed = |error| {
            Cancelled::from_io(&error).map_or(ClientError::Connect(error), ClientError::Cancelled)
        };
        let options = TcpOptions::new().nodelay(true).keepalive(KEEPALIVE);
        let tcp = options.connect((origin.host(), origin.port())).await.map_err(failed)?;
        let is_internal = tcp.peer_addr().is_ok_and(|peer| is_private(peer.ip()))
            || settings.propagate_to.iter().any(|named| named.is_same(origin));
        let adapter = Adapter::new(tcp, scope).linger(Duration::ZERO);
        let (io, is_http2) = negotiate(settings, origin, adapter).await.map_err(failed)?;
        let wire = io.wire.clone();
        let protocol = if is_http2 {
            Protocol::Http2(Http2::start(io, scope).await?)
        } else {
            Protocol::Http1(Http1::start(io, scope).await?)
        };
        Ok(Connection { protocol, wire, is_internal })
    }

    pub(super) fn is_shared(&self) -> bool {
        matches!(self.protocol, Protocol::Http2(_))
    }

    /// How many requests it can carry at once, as of now.
    pub(super) fn capacity(&self) -> usize {
        match &self.protocol {
            _ if self.wire.is_closed() => 0,
            Protocol::Http1(http1) => http1.is_ready().into(),
            Protocol::Http2(http2) => http2.capacity(),
        }
    }

    /// Waits until closing the connection can no longer cost the server what it has acknowledged. In
    /// HTTP/2 it writes as it reads, and gives up the unread rest if such a write fails.
    pub(super) async fn settled(&self) -> Result<(), Cancelled> {
        match &self.protocol {
            Protocol::Http1(_) => Ok(()),
            Protocol::Http2(http2) => http2.round_trip().await,
        }
    }

    /// Sends a request, and waits for the head of its reply.
    pub(super) async fn send(
        &self,
        head: &Head,
        upload: Option<&Rc<Upload>>,
    ) -> Result<Response<Received>, NoReply> {
        let mut request = if self.is_shared() { head.for_http2() } else { head.for_http1() };
        let headers = request.headers_mut();
        if self.is_internal {
            trace::write(headers);
        }
        if self.is_internal || deadline::is_grpc(headers) {
            deadline::write(headers);
        }
        if upload.is_some() {
            self.wire.expect_upload();
        }
        Ok(match &self.protocol {
            Protocol::Http1(http1) => {
                http1.send(&self.wire, request, upload).await?.map(Either::Left)
            }
            Protocol::Http2(http2) => {
                let mut reply = http2.send(&self.wire, request, upload).await?;
                if head.wants_only_a_head() {
                    reply.body_mut().expect_nothing();
                }
                reply.map(Either::Right)
            }
        })
    }
}

/// The stream to speak on, and whether it speaks HTTP/2.
async fn negotiate(
    settings: &ClientBuilder,
    origin: &Origin,
    adapter: Adapter,
) -> io::Result<(Io, bool)> {
    #[cfg(feature = "tls")]
    if origin.is_secure {
        let config = match &settings.tls {
            Some(config) => config.clone(),
            None => system_config().await?,
        };
        let name = origin.host().to_owned().try_into().map_err(io::Error::other)?;
        let handshake = tokio_rustls::TlsConnector::from(config).connect(name, adapter);
        let tls = ringfence::task::cancellable("tls", handshake).await??;
        let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
        return Ok((Io::new(tls, true), is_http2));
    }
    Ok((Io::new(adapter, origin.is_secure), settings.plain_http2))
}

/// The system's roots are read once for the process, off the core, when a connection first needs them.
#[cfg(feature = "tls")]
async fn system_config() -> io::Result<std::sync::Arc<rustls::ClientConfig>> {
    use std::sync::{Arc, OnceLock};
    static CONFIG: OnceLock<Arc<rustls::ClientConfig>> = OnceLock::new();
    if let Some(config) = CONFIG.get() {
        return Ok(config.clone());
    }
    let read = ringfence::blocking("system roots", |_| {
        let mut config = crate::tls::system_client_config()?;
        crate::http::offer_protocols(&mut config.alpn_protocols);
        Ok(CONFIG.get_or_init(|| config.into()).clone())
    });
    read.await?
}
