//! Passing one stream on to another: through buffers, or by splicing while it carries bulk.

use super::Socket;
use super::splice::{is_worthwhile, splice_while_busy};
use crate::buf::Pool;
use crate::driver::Payload;
use crate::error::Cancelled;
use crate::util::OnDrop;
use std::future::poll_fn;
use std::net::Shutdown;
use std::task::Poll;
use std::{io, iter, mem};

impl Socket {
    /// Sends all that this stream receives on to `to`, and then its end, as a half-close. It calls
    /// `on_progress` whenever something has come in or gone out.
    ///
    /// Bulk goes from socket to socket inside the kernel, where that is possible. Either way,
    /// [`bytes_sent`](Self::bytes_sent) of `to` counts it, and other sends on `to` stay whole.
    ///
    /// # Errors
    /// The first of either socket. The end is then not passed on, and `to` is set to
    /// [reset when it is dropped](Self::reset_on_drop).
    ///
    /// # Cancellation
    /// No byte is lost. Each has gone out, or is in [`take_unsent`](Self::take_unsent) of `to`, or is
    /// still to be received from this stream. To resume, send the unsent ones first. If `to` is
    /// dropped instead, its peer gets a reset.
    pub async fn relay_to(
        &self,
        to: &Socket,
        pool: Pool<'_>,
        mut on_progress: impl FnMut(),
    ) -> io::Result<()> {
        let cut = OnDrop(|| to.reset_on_drop());
        while let Some(buf) = self.recv(pool).await? {
            on_progress();
            let before = to.bytes_sent();
            let payload = match self.take_received(pool) {
                None => Payload::One(buf.chunk),
                // One large send costs much less than several small ones.
                Some(second) => {
                    let rest = iter::from_fn(|| self.take_received(pool));
                    Payload::gather([buf, second].into_iter().chain(rest).map(|buf| buf.chunk))
                }
            };
            Taken { from: self, payload: Some(payload) }.send(to).await?;
            on_progress();
            let copied = (to.bytes_sent() - before) as usize;
            if is_worthwhile(&self.0, &to.0, copied, pool.buffer_size()) {
                // Boxed, so that an idle stream does not keep the room for this.
                Box::pin(splice_while_busy(&self.0, &to.0, &mut on_progress)).await?;
            }
        }
        on_progress();
        to.shutdown(Shutdown::Write).await?;
        mem::forget(cut);
        Ok(())
    }
}

/// Bytes that have left their source, and go back to it unless their send starts.
struct Taken<'a> {
    from: &'a Socket,
    payload: Option<Payload>,
}

impl Taken<'_> {
    /// Unlike a caller of `send_all`, a relay has no copy, so its send keeps all that does not go out.
    #[inline]
    async fn send(mut self, Socket(to): &Socket) -> io::Result<()> {
        let interrupted = OnDrop(|| to.interrupted.set(true));
        let sent = async {
            if !to.outbound.is_quiet() {
                Box::pin(to.outbound.quiet()).await?;
            }
            let notify = poll_fn(|cx| Poll::Ready(to.core().notify(cx.waker()))).await;
            to.core().check()?;
            to.outbound.unsent.check()?;
            let op = to.start_send(notify, true, || self.payload.take().expect("it starts once"));
            op.outcome(poll_fn(|cx| op.poll_end(cx)).await).map(drop)
        };
        let result = sent.await;
        if !result.as_ref().is_err_and(|error| Cancelled::from_io(error).is_some()) {
            mem::forget(interrupted);
        }
        result
    }
}

impl Drop for Taken<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(payload) = &self.payload {
            self.from.unread(&payload.to_vec());
        }
    }
}
