//! One attempt at a request, from its first byte to the end of both its body and its reply.

use super::error::ClientError;
use super::pool::Lease;
use super::upload::Upload;
use crate::http::{BoxError, unless};
use ringfence::Cancelled;
use ringfence::io::until_stalled;
use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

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

    /// Whether the kernel has all of the request that it will ever get.
    pub(super) fn is_sent(&self) -> bool {
        let is_flushed = || self.lease.connection().wire.is_flushed();
        self.upload.as_ref().is_none_or(|upload| upload.written.released.is_set() && is_flushed())
    }

    /// Waits until the kernel has the whole request, or the server has declined the rest by closing
    /// the connection or resetting the stream.
    pub(super) async fn sent(&self) -> Result<(), ClientError> {
        let Some(upload) = &self.upload else { return Ok(()) };
        if !self.is_sent() {
            let flushed = async {
                upload.written.released.wait().await?;
                self.lease.connection().wire.flushed().await?;
                Ok::<(), Cancelled>(())
            };
            self.patiently(flushed).await??;
        }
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
