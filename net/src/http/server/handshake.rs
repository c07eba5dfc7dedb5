//! The server's side of a TLS handshake.

use super::close::{Close, Ending};
use super::connection::Protocol;
use super::link::Link;
use super::stream::Stream;
use crate::Adapter;
use std::sync::Arc;

const NOT_TLS: &str = "this port speaks TLS: use https://";

/// Gives `link` its stream. If the handshake fails that is the bare one, so that the alert is delivered.
/// `start` is a copy of the client's first bytes.
pub(super) async fn accept(
    config: Arc<rustls::ServerConfig>,
    adapter: Adapter,
    start: &[u8],
    link: &Link,
) -> Result<Protocol, Ending> {
    if start.first().is_some_and(u8::is_ascii_uppercase) {
        link.attach(Stream::Plain(adapter));
        let head = "HTTP/1.1 400 Bad Request\r\nconnection: close\r\ncontent-type: text/plain";
        let reply = format!("{head}\r\ncontent-length: {}\r\n\r\n{NOT_TLS}", NOT_TLS.len());
        return Err(Ending {
            last_words: reply.into(),
            ..Ending::failed(Close::AfterInput, NOT_TLS)
        });
    }
    match tokio_rustls::TlsAcceptor::from(config).accept(adapter).into_fallible().await {
        Ok(tls) => {
            let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
            link.attach(Stream::Tls(Box::new(tls.into())));
            Ok(if is_http2 { Protocol::Http2 } else { Protocol::Http1 })
        }
        Err((error, adapter)) => {
            link.attach(Stream::Plain(adapter));
            Err(Ending { result: Err(error), ..Ending::ok(Close::AfterInput) })
        }
    }
}
