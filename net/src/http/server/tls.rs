//! The server's side of TLS: the handshake, and a session that can change its socket.

use super::close::{Close, Ending};
use super::connection::Protocol;
use super::link::Link;
use super::stream::Stream;
use crate::Adapter;
use ringfence::Local;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const NOT_TLS: &str = "this port speaks TLS: use https://";

pub(super) type TlsStream = tokio_rustls::server::TlsStream<Transport>;

/// Gives `link` its stream. If the handshake fails that is the bare one, so that the alert is delivered.
pub(super) async fn accept(
    config: Arc<rustls::ServerConfig>,
    adapter: Adapter,
    first_byte: u8,
    link: &Link,
) -> Result<Protocol, Ending> {
    if first_byte.is_ascii_uppercase() {
        link.attach(Stream::Plain(adapter));
        let head = "HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-type: text/plain";
        let reply = format!("{head}\r\ncontent-length: {}\r\n\r\n{NOT_TLS}", NOT_TLS.len());
        return Err(Ending {
            last_words: reply.into(),
            ..Ending::failed(Close::AfterInput, NOT_TLS)
        });
    }
    let transport = Transport(Some(Local::new(adapter)));
    match tokio_rustls::TlsAcceptor::from(config).accept(transport).into_fallible().await {
        Ok(tls) => {
            let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
            link.attach(Stream::Tls(Box::new(tls)));
            Ok(if is_http2 { Protocol::Http2 } else { Protocol::Http1 })
        }
        Err((error, mut transport)) => {
            link.attach(Stream::Plain(transport.take()));
            Err(Ending { result: Err(error), ..Ending::ok(Close::AfterInput) })
        }
    }
}

/// What a session runs over. It is empty on the way to another core, since tokio-rustls cannot put a
/// stream together again once that has been taken apart.
pub(super) struct Transport(Option<Local<Adapter>>);

const ATTACHED: &str = "a session is used only over a socket";

impl Transport {
    pub(super) fn put(&mut self, adapter: Adapter) {
        self.0 = Some(Local::new(adapter));
    }

    pub(super) fn take(&mut self) -> Adapter {
        Local::into_inner(self.0.take().expect(ATTACHED))
    }

    #[inline]
    pub(super) fn adapter(&mut self) -> &mut Adapter {
        self.0.as_mut().expect(ATTACHED)
    }
}

impl AsyncRead for Transport {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(self.adapter()).poll_read(cx, buf)
    }
}

impl AsyncWrite for Transport {
    super::stream::writes_are_vectored!();

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(self.adapter()).poll_write_vectored(cx, parts)
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.adapter()).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.adapter()).poll_shutdown(cx)
    }
}
