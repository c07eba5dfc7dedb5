//! A connection's bytes, with or without TLS.

#[cfg(feature = "tls")]
use super::tls::TlsStream;
use crate::Adapter;
use ringfence::io::Socket;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use tokio::io::{AsyncBufRead, AsyncWrite};

pub(super) enum Stream {
    Plain(Adapter),
    #[cfg(feature = "tls")]
    Tls(Box<TlsStream>),
}

/// All of a stream that moves to another core beside its socket.
pub(super) enum Session {
    Plain,
    #[cfg(feature = "tls")]
    Tls(Box<TlsStream>),
}

impl Session {
    pub(super) fn over(self, adapter: Adapter) -> Stream {
        match self {
            Session::Plain => Stream::Plain(adapter),
            #[cfg(feature = "tls")]
            Session::Tls(mut tls) => {
                tls.get_mut().0.put(adapter);
                Stream::Tls(tls)
            }
        }
    }
}

/// Evaluates `$call` with `$pinned` bound to whichever kind of stream it is.
macro_rules! on_stream {
    ($stream:ident, $pinned:ident => $call:expr) => {
        match $stream {
            Stream::Plain(adapter) => {
                let $pinned = Pin::new(adapter);
                $call
            }
            #[cfg(feature = "tls")]
            Stream::Tls(tls) => {
                let $pinned = Pin::new(&mut **tls);
                $call
            }
        }
    };
}

impl Stream {
    /// What lies beneath TLS.
    pub(super) fn adapter(&mut self) -> &mut Adapter {
        match self {
            Stream::Plain(adapter) => adapter,
            #[cfg(feature = "tls")]
            Stream::Tls(tls) => tls.get_mut().0.adapter(),
        }
    }

    /// All that was written must have been sent.
    pub(super) fn into_parts(self) -> (Socket, Session) {
        match self {
            Stream::Plain(adapter) => (adapter.into_socket(), Session::Plain),
            #[cfg(feature = "tls")]
            Stream::Tls(mut tls) => (tls.get_mut().0.take().into_socket(), Session::Tls(tls)),
        }
    }

    #[inline]
    pub(super) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        on_stream!(self, stream => stream.poll_fill_buf(cx))
    }

    #[inline]
    pub(super) fn consume(&mut self, count: usize) {
        on_stream!(self, stream => stream.consume(count));
    }

    #[inline]
    pub(super) fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        on_stream!(self, stream => AsyncWrite::poll_write_vectored(stream, cx, parts))
    }

    #[inline]
    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_stream!(self, stream => AsyncWrite::poll_flush(stream, cx))
    }

    pub(super) fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_stream!(self, stream => AsyncWrite::poll_shutdown(stream, cx))
    }
}

/// The calls of hyper's `Write` that follow from `poll_write_vectored`.
macro_rules! writes_are_vectored {
    () => {
        #[inline]
        fn poll_write(
            self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
        }

        fn is_write_vectored(&self) -> bool {
            true
        }
    };
}

pub(super) use writes_are_vectored;
