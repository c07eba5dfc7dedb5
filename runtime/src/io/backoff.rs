//! Pacing the attempts at a call for which the kernel has no true sign of readiness.

use crate::error::Cancelled;
use crate::time::sleep;
use std::time::Duration;

/// Pauses of 1 ms, doubling up to 32 ms.
pub(super) struct Backoff {
    free: u32,
    millis: u32,
}

impl Backoff {
    /// The first `free` pauses take no time.
    pub(super) fn after(free: u32) -> Backoff {
        Backoff { free, millis: 1 }
    }

    pub(super) async fn pause(&mut self) -> Result<(), Cancelled> {
        if self.free > 0 {
            self.free -= 1;
            return Ok(());
        }
        let pause = Duration::from_millis(self.millis.into());
        self.millis = 32.min(self.millis * 2);
        // Rare, so boxed.
        Box::pin(sleep(pause)).await
    }
}
