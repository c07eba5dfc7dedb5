//! A connection's bytes, with or without TLS, and what its calls need to know about them.

use crate::Adapter;
use hyper::rt;
use ringfence::Cancelled;
use ringfence::io::{Progress, Socket};
use ringfence::sync::Event;
use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

pub(super) trait Stream: AsyncBufRead + AsyncWrite + Unpin {
    fn socket(&self) -> &Socket;
}

impl Stream for Adapter {
    fn socket(&self) -> &Socket {
        self.as_ref()
    }
}

#[cfg(feature = "tls")]
impl Stream for tokio_rustls::client::TlsStream<Adapter> {
    fn socket(&self) -> &Socket {
        self.get_ref().0.as_ref()
    }
}

/// What a connection's calls can see of its stream.
pub(super) struct Wire {
    pub(super) progress: Progress,
    /// The bytes that have been read, after decryption.
    pub(super) read: Cell<u64>,
    /// The bytes that the kernel had taken at the last write or flush.
    pub(super) sent: Cell<u64>,
    writing: Cell<Writing>,
    /// Whether a flush waits for the kernel. That costs a wake, and only TLS and uploads need it.
    waits_at_flush: Cell<bool>,
    next_flush: RefCell<Option<Rc<Event>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Writing {
    Flushed,
    Unflushed,
    /// A write has failed, or the stream is gone.
    Closed,
}

impl Wire {
    pub(super) fn is_closed(&self) -> bool {
        self.writing.get() == Writing::Closed
    }

    pub(super) fn expect_upload(&self) {
        self.waits_at_flush.set(true);
    }

    /// Notes that the connection has been given something to write.
    pub(super) fn expect_write(&self) {
        if !self.is_closed() {
            self.writing.set(Writing::Unflushed);
        }
    }

    /// Waits until the kernel has all that was written, or never will.
    pub(super) async fn flushed(&self) -> Result<(), Cancelled> {
        if self.writing.get() != Writing::Unflushed {
            return Ok(());
        }
        let flush = self.next_flush.borrow_mut().get_or_insert_default().clone();
        flush.wait().await
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.writing.get() != Writing::Unflushed
    }

    fn settle(&self, writing: Writing) {
        self.writing.set(writing);
        self.next_flush.take().inspect(|flush| flush.set());
    }
}

/// The stream as hyper and h2 see it.
///
/// Its writes never fail. A server that refuses a request answers and closes, and either library
/// would give up at the failed write with that answer unread. So from then on writes are discarded,
/// and the connection ends when reading does.
pub(super) struct Io {
    stream: Box<dyn Stream>,
    pub(super) wire: Rc<Wire>,
}

impl Io {
    pub(super) fn new(stream: impl Stream + 'static, is_secure: bool) -> Io {
        let wire = Wire {
            progress: stream.socket().progress(),
            read: Cell::new(0),
            sent: Cell::new(0),
            writing: Cell::new(Writing::Flushed),
            waits_at_flush: Cell::new(is_secure),
            next_flush: RefCell::default(),
        };
        Io { stream: Box::new(stream), wire: Rc::new(wire) }
    }

    /// Gives `copy` at most `room` bytes.
    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        room: usize,
        copy: impl FnOnce(&[u8]),
    ) -> Poll<io::Result<()>> {
        let bytes = ready!(Pin::new(&mut *self.stream).poll_fill_buf(cx))?;
        let count = bytes.len().min(room);
        copy(&bytes[..count]);
        Pin::new(&mut *self.stream).consume(count);
        self.wire.read.update(|read| read + count as u64);
        Poll::Ready(Ok(()))
    }

    /// Runs a call of the writing direction. `None` if that is closed.
    fn poll_writing<T>(
        &mut self,
        call: impl FnOnce(Pin<&mut dyn Stream>) -> Poll<io::Result<T>>,
    ) -> Poll<Option<T>> {
        if self.wire.is_closed() {
            return Poll::Ready(None);
        }
        let polled = call(Pin::new(&mut *self.stream));
        self.wire.sent.set(self.stream.socket().bytes_sent());
        polled.map(|result| result.inspect_err(|_| self.wire.settle(Writing::Closed)).ok())
    }
}

impl Drop for Io {
    fn drop(&mut self) {
        self.wire.settle(Writing::Closed);
    }
}

impl AsyncRead for Io {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_copy(cx, buf.remaining(), |bytes| buf.put_slice(bytes))
    }
}

impl rt::Read for Io {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: rt::ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_copy(cx, buf.remaining(), |bytes| buf.put_slice(bytes))
    }
}

/// tokio's writing trait and hyper's are alike.
macro_rules! write_for {
    ($write:path) => {
        impl $write for Io {
            fn poll_write(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                <Io as $write>::poll_write_vectored(self, cx, &[IoSlice::new(bytes)])
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                parts: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                self.wire.expect_write();
                let taken =
                    ready!(self.poll_writing(|stream| stream.poll_write_vectored(cx, parts)));
                Poll::Ready(Ok(taken.unwrap_or_else(|| parts.iter().map(|part| part.len()).sum())))
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                if self.wire.waits_at_flush.get()
                    && ready!(self.poll_writing(|stream| stream.poll_flush(cx))).is_some()
                {
                    self.wire.settle(Writing::Flushed);
                }
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                self.poll_writing(|stream| stream.poll_shutdown(cx)).map(|_| Ok(()))
            }
        }
    };
}

write_for!(AsyncWrite);
write_for!(rt::Write);
