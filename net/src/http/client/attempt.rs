//! One attempt at a request, from its first byte to the end of both its body and its reply.

use super::error::ClientError;
use super::pool::Lease;
use super::upload::Upload;
use crate::http::{BoxError, unless};
use ringfence::io::until_stalled;
use ringfence::time::sleep;
use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

/// Nothing signals that the last byte was acknowledged, so that is looked for, ever less often.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const LAST_LOOK: Duration = Duration::from_millis(64);

/// Dropping it gives up whatever has not ended.
pub(super) struct Attempt {
    pub(super) lease: Lease,
    pub(super) upload: Option<Rc<Upload>>,
    pub(super) read_timeout: Duration,
}

impl Attempt {
    /// Waits for `work`, for as long as the server makes progress with this request.
    pub(super) async fn patiently<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Result<T, ClientError> {
        let mut why = ClientError::ReadTimeout(self.read_timeout);
        let stalled = async {
            if let Err(cancelled) = until_stalled(self.read_timeout, self.progress()).await {
                why = cancelled.into();
            }
        };
        let output = unless(pin!(work), stalled).await;
        output.ok_or(why)
    }

    /// Waits until the server has made no progress for the read timeout.
    pub(super) async fn stalled(&self) -> Result<(), ClientError> {
        self.patiently(pending()).await
    }

    /// A count of the bytes that the server has acknowledged or sent for this request.
    ///
    /// On a shared connection, acknowledgements count up to where the stream last wrote. What the
    /// server sends for the stream ends the wait, and what it sends for others must not prolong it.
    fn progress(&self) -> impl FnMut() -> u64 {
        let connection = self.lease.connection();
        let (mut seen_pieces, mut own_end) = (None, 0);
        move || {
            let wire = &connection.wire;
            if !connection.is_shared() {
                return wire.progress.total();
            }
            let pieces = self.upload.as_ref().map_or(0, |upload| upload.written.pieces.get());
            if seen_pieces.replace(pieces) != Some(pieces) {
                own_end = wire.sent.get();
            }
            wire.progress.acknowledged().min(own_end)
        }
    }

    /// Whether the server has acknowledged the whole request, or has declined the rest by closing the
    /// connection or resetting the stream. The kernel having it is not enough: a closed socket
    /// discards what it holds as soon as the server sends it anything.
    pub(super) fn is_sent(&self) -> bool {
        let (Some(upload), wire) = (&self.upload, &self.lease.connection().wire) else {
            return true;
        };
        let is_acknowledged = |end| wire.progress.acknowledged() >= end;
        wire.is_closed() || upload.written.end(wire).is_some_and(is_acknowledged)
    }

    /// Waits until the server has the rest of a request that it answered early.
    pub(super) async fn sent(&self) -> Result<(), ClientError> {
        let (Some(upload), connection) = (&self.upload, self.lease.connection()) else {
            return Ok(());
        };
        let delivered = async {
            upload.written.note_end(&connection.wire).await?;
            let mut pause = FIRST_LOOK;
            while !self.is_sent() {
                sleep(pause).await?;
                pause = LAST_LOOK.min(2 * pause);
            }
            connection.settled().await
        };
        self.patiently(delivered).await??;
        upload.take_failure().map_or(Ok(()), |error| Err(ClientError::Exchange(error)))
    }

    /// The error of the request's body if that has failed, and otherwise the connection's.
    pub(super) fn explain(&self, error: BoxError) -> ClientError {
        ClientError::Exchange(
            self.upload.as_ref().and_then(|it| it.take_failure()).unwrap_or(error),
        )
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.upload.iter().for_each(|upload| upload.unwanted.set());
    }
}
