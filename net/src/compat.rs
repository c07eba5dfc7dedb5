//! The I/O traits of other crates, on any stream socket.

use ringfence::Spawner;
use ringfence::io::{PollStream, Socket};
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

/// A stream with the I/O traits of tokio (feature `tokio-io`), futures (`futures-io`) and hyper
/// (`hyper`), so that codecs, TLS and HTTP libraries work on it unchanged.
///
/// It copies through the pool of the scope that it was made for, and its operations belong to that
/// scope, whoever polls it. So one request's deadline cannot break a shared connection or tear a
/// TLS record. Every call fails once that scope is cancelled or has ended.
///
/// It holds at most 128 KiB that the kernel has yet to take, and small writes of one turn of the core
/// share a send. Accepted bytes go out without a flush, and after a drop for the
/// [`linger`](Self::linger). Flushing waits until the kernel has them, except through hyper's trait,
/// where that would only cost a wake for each response.
///
/// # Cancellation
/// A cancelled task that waits only for an adapter of an outer scope is dropped. No byte is lost.
#[derive(Debug)]
pub struct Adapter {
    stream: PollStream,
    waits_at_flush: bool,
}

impl Adapter {
    /// Ties `stream` to `scope`, which comes from [`Scope::spawner`](ringfence::Scope::spawner).
    #[must_use]
    pub fn new(stream: impl Into<Socket>, scope: &Spawner) -> Adapter {
        Adapter { stream: PollStream::new(stream.into(), scope), waits_at_flush: true }
    }

    /// After a drop, how long the scope waits for a peer that acknowledges none of the accepted bytes.
    /// The default is 5 seconds. If they are discarded, the peer gets a reset, and that is reported as
    /// [`PollStream::linger`] says.
    #[must_use]
    pub fn linger(self, linger: Duration) -> Adapter {
        Adapter { stream: self.stream.linger(linger), ..self }
    }

    /// How long a write or a flush waits for a peer that acknowledges nothing. After that, writing
    /// fails with `TimedOut` for good. By default there is no limit.
    #[must_use]
    pub fn send_timeout(self, timeout: Duration) -> Adapter {
        Adapter { stream: self.stream.send_timeout(timeout), ..self }
    }

    /// For hyper over another layer: it flushes after every message, and shuts down at the end.
    #[cfg(feature = "hyper")]
    pub(crate) fn without_flush(self) -> Adapter {
        Adapter { waits_at_flush: false, ..self }
    }

    /// As [`PollStream::move_to`].
    #[cfg(feature = "hyper")]
    pub(crate) fn move_to(&mut self, scope: &Spawner) {
        self.stream.move_to(scope);
    }

    /// As [`PollStream::into_socket`].
    #[cfg(feature = "hyper")]
    pub(crate) fn into_socket(self) -> Socket {
        self.stream.into_socket()
    }

    /// As [`PollStream::poll_flush`], even [`without_flush`](Self::without_flush).
    #[cfg(feature = "hyper")]
    pub(crate) fn poll_sent(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.poll_flush(cx)
    }

    /// Adds what has arrived to `buf`, shows it to `note`, and returns how much that was.
    #[cfg(feature = "hyper")]
    #[expect(unsafe_code, reason = "hyper lends its buffer in no other way")]
    #[inline]
    pub(crate) fn poll_read_into(
        &mut self,
        cx: &mut Context<'_>,
        buf: &mut hyper::rt::ReadBufCursor<'_>,
        note: impl FnOnce(&[u8]),
    ) -> Poll<io::Result<usize>> {
        // SAFETY: the stream writes only initialised bytes.
        let bytes = ready!(self.stream.poll_read(cx, unsafe { buf.as_mut() }))?;
        note(bytes);
        let count = bytes.len();
        // SAFETY: those bytes are the start of the room.
        unsafe { buf.advance(count) };
        Poll::Ready(Ok(count))
    }

    /// Gives `copy` at most `room` bytes, and returns how many that was.
    #[cfg(any(feature = "tokio-io", feature = "futures-io"))]
    #[inline]
    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        room: usize,
        copy: impl FnOnce(&[u8]),
    ) -> Poll<io::Result<usize>> {
        if room == 0 {
            return Poll::Ready(Ok(0));
        }
        let bytes = ready!(self.stream.poll_fill(cx))?;
        let count = bytes.len().min(room);
        copy(&bytes[..count]);
        self.stream.consume(count);
        Poll::Ready(Ok(count))
    }
}

/// For addresses and options. Do not receive or send on it meanwhile.
impl AsRef<Socket> for Adapter {
    fn as_ref(&self) -> &Socket {
        self.stream.as_ref()
    }
}

/// The calls that the three writing traits have in common.
macro_rules! write_calls {
    ($close:ident, waits_at_flush: $waits:literal) => {
        #[inline]
        fn poll_write(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            self.stream.poll_write(cx, &[IoSlice::new(bytes)])
        }

        #[inline]
        fn poll_write_vectored(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            parts: &[IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            self.stream.poll_write(cx, parts)
        }

        #[inline]
        fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            if self.waits_at_flush && $waits {
                self.stream.poll_flush(cx)
            } else {
                Poll::Ready(Ok(()))
            }
        }

        fn $close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            self.stream.poll_shutdown(cx)
        }
    };
}

/// The calls that the two buffered reading traits have in common.
macro_rules! buffered_read_calls {
    () => {
        fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
            self.get_mut().stream.poll_fill(cx)
        }

        fn consume(mut self: Pin<&mut Self>, count: usize) {
            self.stream.consume(count);
        }
    };
}

#[cfg(feature = "tokio-io")]
mod for_tokio {
    use super::*;
    use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

    impl AsyncRead for Adapter {
        #[inline]
        fn poll_read(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buf: &mut ReadBuf<'_>,
        ) -> Poll<io::Result<()>> {
            self.poll_copy(cx, buf.remaining(), |bytes| buf.put_slice(bytes)).map_ok(drop)
        }
    }

    impl AsyncBufRead for Adapter {
        buffered_read_calls!();
    }

    impl AsyncWrite for Adapter {
        write_calls!(poll_shutdown, waits_at_flush: true);

        fn is_write_vectored(&self) -> bool {
            true
        }
    }
}

#[cfg(feature = "futures-io")]
mod for_futures {
    use super::*;
    use futures_io::{AsyncBufRead, AsyncRead, AsyncWrite};

    impl AsyncRead for Adapter {
        fn poll_read(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buf: &mut [u8],
        ) -> Poll<io::Result<usize>> {
            self.poll_copy(cx, buf.len(), |bytes| buf[..bytes.len()].copy_from_slice(bytes))
        }
    }

    impl AsyncBufRead for Adapter {
        buffered_read_calls!();
    }

    impl AsyncWrite for Adapter {
        write_calls!(poll_close, waits_at_flush: true);
    }
}

#[cfg(feature = "hyper")]
mod for_hyper {
    use super::*;
    use hyper::rt::{Read, ReadBufCursor, Write};

    impl Read for Adapter {
        #[inline]
        fn poll_read(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            mut buf: ReadBufCursor<'_>,
        ) -> Poll<io::Result<()>> {
            self.poll_read_into(cx, &mut buf, |_| ()).map_ok(drop)
        }
    }

    impl Write for Adapter {
        write_calls!(poll_shutdown, waits_at_flush: false);

        fn is_write_vectored(&self) -> bool {
            true
        }
    }
}
