//! Passing one stream on to another: through buffers, or by splicing while it carries bulk.

use super::Socket;
use super::send::Sending;
use super::splice::{is_worthwhile, splice_while_busy};
use crate::buf::Pool;
use crate::driver::Payload;
use crate::util::OnDrop;
use std::net::Shutdown;
use std::{io, iter, mem};

pub(super) async fn relay(
    from: &Socket,
    to: &Socket,
    pool: Pool<'_>,
    mut on_progress: impl FnMut(),
) -> io::Result<()> {
    let cut = OnDrop(|| to.reset_on_drop());
    while let Some(buf) = from.recv(pool).await? {
        on_progress();
        let before = to.bytes_sent();
        let payload = match from.0.take_received(pool) {
            None => Payload::One(buf.chunk),
            // One large send costs much less than several small ones.
            Some(second) => {
                let rest = iter::from_fn(|| from.0.take_received(pool));
                Payload::gather([buf, second].into_iter().chain(rest).map(|buf| buf.chunk))
            }
        };
        Sending::new(&to.0, payload, Some(&from.0)).await?;
        on_progress();
        let copied = (to.bytes_sent() - before) as usize;
        if is_worthwhile(&from.0, &to.0, copied, pool.buffer_size()) {
            // Boxed, so that an idle stream does not keep the room for this.
            Box::pin(splice_while_busy(&from.0, &to.0, &mut on_progress)).await?;
        }
    }
    on_progress();
    to.shutdown(Shutdown::Write).await?;
    mem::forget(cut);
    Ok(())
}
