//! Opening a connection, and starting the task that drives it.

use super::body::Upload;
use super::{ClientBuilder, ClientError};
use crate::http::transport::{Stream, Transport};
use crate::http::{Executor, for_hyper, unless};
use crate::{Adapter, TcpStream};
use hyper::client::conn::{http1, http2};
use hyper::http::uri::{Authority, Scheme};
use ringfence::sync::{OneshotSender, oneshot};
use ringfence::{Cancelled, Spawner};
use std::io;
use std::pin::pin;
use std::time::Duration;

pub(super) enum Connection {
    Http1 {
        sender: http1::SendRequest<Upload>,
        /// Dropping this ends the driver, even if a server that does not read has it stuck.
        _wanted: OneshotSender<()>,
    },
    Http2(http2::SendRequest<Upload>),
}

/// Connects in the caller's scope, and leaves the connection to `scope`.
pub(super) async fn connect(
    settings: &ClientBuilder,
    scope: &Spawner,
    (scheme, authority): &(Scheme, Authority),
) -> Result<Connection, ClientError> {
    let opened = open(settings, scope, *scheme == Scheme::HTTPS, authority).await;
    let (stream, is_http2) = opened.map_err(|error| {
        Cancelled::from_io(&error).map_or(ClientError::Connect(error), ClientError::Cancelled)
    })?;
    let transport = Transport::new(stream, None);
    if is_http2 {
        let mut builder = http2::Builder::new(Background(scope.clone()));
        // Without pings, a connection to a server that has vanished would be shared for ever.
        let patience = for_hyper(settings.read_timeout);
        builder
            .timer(Executor::new(scope))
            .keep_alive_interval(patience)
            .keep_alive_timeout(patience);
        let (sender, driver) = builder.handshake(transport).await.map_err(ClientError::Exchange)?;
        scope.spawn_background("http2", async { _ = driver.await })?;
        return Ok(Connection::Http2(sender));
    }
    let (sender, driver) = http1::handshake(transport).await.map_err(ClientError::Exchange)?;
    let (_wanted, unwanted) = oneshot();
    scope.spawn_background(
        "http1",
        async move { _ = unless(pin!(driver), unwanted.recv()).await },
    )?;
    Ok(Connection::Http1 { sender, _wanted })
}

/// The stream, and whether it speaks HTTP/2.
async fn open(
    settings: &ClientBuilder,
    scope: &Spawner,
    is_secure: bool,
    authority: &Authority,
) -> io::Result<(Stream, bool)> {
    let host = authority.host().trim_matches(['[', ']']);
    let port = authority.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
    let tcp = TcpStream::connect((host, port)).await?;
    tcp.set_nodelay(true)?;
    let adapter = Adapter::new(tcp, scope).linger(Duration::ZERO);
    let adapter = adapter.send_timeout(settings.read_timeout).without_flush();
    #[cfg(feature = "tls")]
    if let Some(config) = settings.tls.clone().filter(|_| is_secure) {
        let name = host.to_owned().try_into().map_err(io::Error::other)?;
        let handshake = tokio_rustls::TlsConnector::from(config).connect(name, adapter);
        let tls = ringfence::task::cancellable("tls", handshake).await??;
        let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
        return Ok((Stream::Tls(Box::new(tls.into())), is_http2));
    }
    Ok((Stream::Plain(adapter), settings.plain_http2))
}

/// Runs hyper's tasks in the background, so that an idle connection holds no scope open.
#[derive(Clone)]
struct Background(Spawner);

impl<F: Future + 'static> hyper::rt::Executor<F> for Background {
    fn execute(&self, future: F) {
        let _ = self.0.spawn_background("http2", async { _ = future.await });
    }
}
