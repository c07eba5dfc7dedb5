//! A connection as hyper sees it, with or without TLS.

use crate::Adapter;
use hyper::rt::{Read, ReadBufCursor, Write};
use ringfence::Local;
use ringfence::sync::OneshotSender;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncBufRead, AsyncWrite};

pub(super) enum Stream {
    Plain(Adapter),
    #[cfg(feature = "tls")]
    Tls(Box<tokio_rustls::TlsStream<Adapter>>),
}

/// A stream that is `Send`, as upgrades demand.
pub(super) struct Transport(Local<(Stream, Option<OneshotSender<()>>)>);

impl Transport {
    /// `open` is dropped with the stream, whoever has that by then.
    pub(super) fn new(stream: Stream, open: Option<OneshotSender<()>>) -> Transport {
        Transport(Local::new((stream, open)))
    }
}

/// Evaluates `$call` with `$stream` bound to whichever kind of stream it is.
macro_rules! on_stream {
    ($transport:ident, $stream:ident => $call:expr) => {
        match &mut (*$transport.get_mut().0).0 {
            Stream::Plain($stream) => $call,
            #[cfg(feature = "tls")]
            Stream::Tls($stream) => $call,
        }
    };
}

impl Read for Transport {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        on_stream!(self, stream => {
            let bytes = ready!(Pin::new(&mut *stream).poll_fill_buf(cx))?;
            let count = bytes.len().min(buf.remaining());
            buf.put_slice(&bytes[..count]);
            Pin::new(stream).consume(count);
        });
        Poll::Ready(Ok(()))
    }
}

impl Write for Transport {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        on_stream!(self, stream => AsyncWrite::poll_write_vectored(Pin::new(stream), cx, parts))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_stream!(self, stream => AsyncWrite::poll_flush(Pin::new(stream), cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_stream!(self, stream => AsyncWrite::poll_shutdown(Pin::new(stream), cx))
    }
}
