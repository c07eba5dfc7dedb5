//! The stream and the timer that hyper gets for HTTP/1.1, which tell the link what hyper is doing.

use super::link::{Awaiting, Link};
use super::send_file;
use super::stream::writes_are_vectored;
use bytes::Bytes;
use hyper::rt::{Read, ReadBufCursor, Sleep, Timer, Write};
use ringfence::Local;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// The stream, while hyper has it. It is `Send`, as upgrades demand.
pub(super) struct Lent {
    link: Local<Rc<Link>>,
    /// The start of a head, which hyper had read when its state was last taken apart.
    head_start: Bytes,
}

impl Lent {
    pub(super) fn new(link: &Rc<Link>, head_start: Bytes) -> Lent {
        link.http1.is_lent.set(true);
        Lent { link: Local::new(link.clone()), head_start }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.link.http1.is_lent.set(false);
        self.link.http1.file.take();
        self.link.note_change();
    }
}

impl Read for Lent {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let Lent { link, head_start } = self.get_mut();
        let link: &Link = link;
        if !head_start.is_empty() {
            let bytes = head_start.split_to(head_start.len().min(buf.remaining()));
            buf.put_slice(&bytes);
            note_read(link, &bytes);
            if head_start.is_empty() {
                // It shares the old read buffer.
                *head_start = Bytes::new();
            }
            return Poll::Ready(Ok(()));
        }
        if !link.http1.is_drained.get() {
            let polled = link.poll_read_into(cx, &mut buf, |bytes| note_read(link, bytes));
            if polled.is_ready() {
                return polled.map_ok(drop);
            }
        }
        link.awaiting.update(|it| if it == Awaiting::Nothing { Awaiting::Body } else { it });
        link.http1.is_drained.set(link.awaiting.get() != Awaiting::Unknown);
        Poll::Pending
    }
}

#[inline]
fn note_read(link: &Link, bytes: &[u8]) {
    link.awaiting.update(|awaiting| match awaiting {
        Awaiting::Request if is_head(bytes) => Awaiting::RestOfHead,
        Awaiting::Nothing | Awaiting::Body if !link.http1.has_body.get() && is_head(bytes) => {
            Awaiting::RestOfHead
        }
        Awaiting::Body => Awaiting::Nothing,
        other => other,
    });
}

/// Whether bytes between two requests begin the second. Some clients follow a body with a blank line.
#[inline]
pub(super) fn is_head(bytes: &[u8]) -> bool {
    bytes.iter().any(|byte| !b"\r\n".contains(byte))
}

impl Write for Lent {
    writes_are_vectored!();

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let link: &Link = &self.link;
        match link.http1.sent_ahead.get() {
            0 if link.http1.file.borrow().is_none() => link.poll_write(cx, parts),
            0 => send_file::poll_write(link, cx, parts),
            _ => Poll::Ready(Ok(link.http1.leave_out(parts))),
        }
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.link.poll_flush(cx)
    }

    /// Only an upgraded connection's owner may shut it down. Otherwise the server may have more to say.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.link.awaiting.get() {
            Awaiting::Unknown => self.link.poll_stream(|stream| stream.poll_shutdown(cx)),
            _ => self.link.poll_flush(cx),
        }
    }
}

/// A timer that never fires. hyper sets it whenever it begins to wait for a head, and gives no other
/// sign of that. The connection's watch keeps the time, with no reading of the clock for each request.
pub(super) struct HeadSignal {
    pub(super) link: Local<Rc<Link>>,
    pub(super) now: Instant,
}

struct Never;

impl Timer for HeadSignal {
    fn sleep(&self, _: Duration) -> Pin<Box<dyn Sleep>> {
        Box::pin(Never)
    }

    fn sleep_until(&self, _: Instant) -> Pin<Box<dyn Sleep>> {
        Box::pin(Never)
    }

    fn now(&self) -> Instant {
        self.now
    }

    fn reset(&self, _: &mut Pin<Box<dyn Sleep>>, _: Instant) {
        let awaiting = &self.link.awaiting;
        if awaiting.get() != Awaiting::RestOfHead {
            awaiting.set(Awaiting::Request);
        }
    }
}

impl Sleep for Never {}

impl Future for Never {
    type Output = ();

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}
