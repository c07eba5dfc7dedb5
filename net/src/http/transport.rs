//! A connection as hyper sees it, with or without TLS.

use super::linger::is_delivering;
use crate::Adapter;
use hyper::rt::{Read, ReadBufCursor, Write};
use ringfence::Local;
use ringfence::io::Socket;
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
pub(super) struct Transport(Local<Inner>);

struct Inner {
    stream: Stream,
    open: Option<OneshotSender<Socket>>,
    is_shut_down: bool,
}

impl Transport {
    /// `open` ends with the stream, whoever has that by then. It is sent a duplicate of the socket
    /// if that was shut down and is still delivering.
    pub(super) fn new(stream: Stream, open: Option<OneshotSender<Socket>>) -> Transport {
        Transport(Local::new(Inner { stream, open, is_shut_down: false }))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let socket: &Socket = match &self.stream {
            Stream::Plain(adapter) => adapter.as_ref(),
            #[cfg(feature = "tls")]
            Stream::Tls(tls) => tls.get_ref().0.as_ref(),
        };
        if let Some(open) = self.open.take_if(|_| self.is_shut_down && is_delivering(socket))
            && let Some(Ok(fd)) = socket.fd().map(|fd| fd.try_clone_to_owned())
            && let Ok(duplicate) = Socket::from_fd(fd)
        {
            let _ = open.send(duplicate);
        }
    }
}

/// Evaluates `$call` with `$stream` bound to whichever kind of stream it is.
macro_rules! on_stream {
    ($transport:ident, $stream:ident => $call:expr) => {
        match &mut $transport.get_mut().0.stream {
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

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.as_mut();
        ready!(on_stream!(this, stream => AsyncWrite::poll_shutdown(Pin::new(stream), cx)))?;
        self.0.is_shut_down = true;
        Poll::Ready(Ok(()))
    }
}
