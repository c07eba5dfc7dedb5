//! Keeping a finished connection open until its last response has arrived.
//!
//! The kernel answers bytes for a closed socket with a reset, and discards what it has yet to send.
//! A client that pipelines, or that is still uploading, would lose the end of a response.

use ringfence::buf::Pool;
use ringfence::io::Socket;
use ringfence::task::check_cancelled;
use ringfence::time::within;
use std::io;
use std::time::Duration;

/// Nothing signals that the last byte was acknowledged, so that is looked for, ever less often.
const FIRST_LOOK: Duration = Duration::from_millis(10);
const LAST_LOOK: Duration = Duration::from_millis(320);

/// Whether a half-closed socket has bytes that the client's kernel has not. Its end counts as one.
pub(super) fn is_delivering(socket: &Socket) -> bool {
    socket.send_backlog().is_some_and(|backlog| backlog > 1)
}

/// Discards what the client sends, until it has all its bytes or has closed.
pub(super) async fn until_delivered(socket: &Socket, pool: Pool<'_>) -> io::Result<()> {
    let mut pause = FIRST_LOOK;
    while is_delivering(socket) {
        let discard = async {
            while socket.recv(pool).await?.is_some() {}
            Ok(())
        };
        if let Ok(ended) = within(pause, discard).await {
            return ended;
        }
        check_cancelled()?;
        pause = LAST_LOOK.min(2 * pause);
    }
    Ok(())
}
