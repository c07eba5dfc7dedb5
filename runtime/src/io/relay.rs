//! Passing one stream on to another: through buffers, or by splicing while it carries bulk.

use super::Socket;
use super::splice::{is_worthwhile, splice_while_busy};
use crate::buf::Pool;
use std::net::Shutdown;
use std::{io, iter};

impl Socket {
    /// Sends all that this stream receives on to `to`, and then its end, as a half-close. It calls
    /// `on_progress` whenever something has come in or gone out.
    ///
    /// Bulk goes from socket to socket inside the kernel, where that is possible. Either way,
    /// [`bytes_sent`](Self::bytes_sent) of `to` counts it, and other sends on `to` stay whole.
    ///
    /// # Errors
    /// The first of either socket. The end is then not passed on.
    ///
    /// # Cancellation
    /// As for [`send_all`](Self::send_all) on `to`. Bytes that had been taken for a send which had
    /// not begun are dropped.
    pub async fn relay_to(
        &self,
        to: &Socket,
        pool: Pool<'_>,
        mut on_progress: impl FnMut(),
    ) -> io::Result<()> {
        while let Some(buf) = self.recv(pool).await? {
            on_progress();
            let before = to.bytes_sent();
            match self.take_received(pool) {
                None => to.send_all(buf).await?,
                // One large send costs much less than several small ones.
                Some(second) => {
                    let rest = iter::from_fn(|| self.take_received(pool));
                    to.send_vectored([buf, second].into_iter().chain(rest)).await?;
                }
            }
            on_progress();
            let copied = (to.bytes_sent() - before) as usize;
            if is_worthwhile(&self.0, &to.0, copied, pool.buffer_size()) {
                // Boxed, so that an idle stream does not keep the room for this.
                Box::pin(splice_while_busy(&self.0, &to.0, &mut on_progress)).await?;
            }
        }
        on_progress();
        to.shutdown(Shutdown::Write).await
    }
}
