//! Closing a connection, so that the client gets all of a whole reply and can tell one that is not.
//!
//! The kernel answers bytes for a closed socket with a reset, and discards what it has yet to send.
//! A client that pipelines, or that is still uploading, would lose the end of its reply. So the
//! server goes on reading, and discards what comes.

use super::HttpServer;
use super::link::Link;
use super::stream::Stream;
use crate::Adapter;
use crate::http::{BoxError, unless};
use ringfence::io::{Progress, until_stalled};
use ringfence::time::sleep;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Poll, ready};
use std::time::Duration;
use tokio::io::AsyncBufRead;

/// Nothing signals that the last byte was acknowledged, so that is looked for, ever less often.
const FIRST_LOOK: Duration = Duration::from_millis(5);
const LAST_LOOK: Duration = Duration::from_millis(320);

/// How long a client that has its reply may pause in sending the rest of its request, and go on
/// sending in all. They are nginx's.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_INPUT: Duration = Duration::from_secs(30);

pub(super) const STALLED: &str = "the client sent and took nothing for a whole `send_timeout`";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Close {
    /// Cleanly. The client has finished sending, and the kernel has all that there is to say.
    AtOnce,
    /// Cleanly, once the client has all that was written.
    AfterDelivery,
    /// Cleanly, once it has also finished sending. It may not read before that.
    AfterInput,
    /// A reply was cut short. What came before it is delivered first.
    ResetAfterDelivery,
    Reset,
}

/// How a connection is to end, and why.
pub(super) struct Ending {
    pub(super) close: Close,
    /// What to write first.
    pub(super) last_words: Vec<u8>,
    pub(super) result: io::Result<()>,
}

impl Ending {
    pub(super) fn ok(close: Close) -> Ending {
        Ending { close, last_words: Vec::new(), result: Ok(()) }
    }

    pub(super) fn failed(close: Close, error: impl Into<BoxError>) -> Ending {
        Ending { result: Err(io::Error::other(error)), ..Ending::ok(close) }
    }

    /// Closes the connection, and returns the first thing that went wrong with it.
    pub(super) async fn carry_out(self, link: &Link, settings: &HttpServer) -> io::Result<()> {
        let Some(mut stream) = link.detach() else { return self.result };
        let closed = match self.close {
            Close::AtOnce | Close::Reset => Ok(()),
            _ => self.linger(&mut stream, link, settings).await,
        };
        let has_stalled =
            closed.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut);
        if has_stalled || matches!(self.close, Close::Reset | Close::ResetAfterDelivery) {
            stream.adapter().as_ref().reset_on_drop();
        }
        self.result.and(closed)
    }

    async fn linger(
        &self,
        stream: &mut Stream,
        link: &Link,
        settings: &HttpServer,
    ) -> io::Result<()> {
        let (progress, received) = (&link.progress, link.progress.received());
        let mut stalled = pin!(until_stalled(settings.send_timeout, || progress.total()));
        {
            let mut delivered = pin!(self.deliver(stream, progress));
            poll_fn(|cx| match delivered.as_mut().poll(cx) {
                Poll::Pending => {
                    ready!(stalled.as_mut().poll(cx))?;
                    Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, STALLED)))
                }
                delivered => delivered,
            })
            .await?;
        }
        let is_sending = self.close == Close::AfterDelivery && progress.received() != received;
        if is_sending || self.close == Close::AfterInput {
            let pause = if link.is_closing() { settings.patience } else { LONGEST_PAUSE };
            let paused = pin!(until_stalled(pause, || progress.received()));
            unless(pin!(discard(stream.adapter())), unless(paused, sleep(LONGEST_INPUT))).await;
        }
        Ok(())
    }

    /// Ends when the client has acknowledged everything, or can no longer cause a reset.
    async fn deliver(&self, stream: &mut Stream, progress: &Progress) -> io::Result<()> {
        let mut rest = &self.last_words[..];
        while !rest.is_empty() {
            rest = &rest[poll_fn(|cx| stream.poll_write(cx, &[IoSlice::new(rest)])).await?..];
        }
        let is_clean = self.close != Close::ResetAfterDelivery;
        if is_clean {
            poll_fn(|cx| stream.poll_shutdown(cx)).await?;
        }
        let (adapter, mut pause) = (stream.adapter(), FIRST_LOOK);
        let is_delivering = |adapter: &Adapter| match is_clean {
            // The end of the stream counts as one byte, and its acknowledgement is often delayed.
            true => adapter.as_ref().send_backlog().is_some_and(|backlog| backlog > 1),
            false => progress.is_delivering(),
        };
        while is_delivering(adapter) {
            let mut look = pin!(sleep(pause));
            match unless(look.as_mut(), discard(adapter)).await {
                Some(slept) => slept?,
                None if is_clean || adapter.as_ref().peer_addr().is_err() => break,
                None => look.await?,
            }
            pause = LAST_LOOK.min(2 * pause);
        }
        Ok(())
    }
}

/// Reads until the client has finished sending, or the connection fails.
async fn discard(adapter: &mut Adapter) {
    let mut adapter = Pin::new(adapter);
    poll_fn(|cx| {
        while let Ok(count @ 1..) = ready!(adapter.as_mut().poll_fill_buf(cx)).map(<[u8]>::len) {
            adapter.as_mut().consume(count);
        }
        Poll::Ready(())
    })
    .await;
}
