//! Relaying between two streams.

use ringfence::buf::Pool;
use ringfence::io::Socket;
use ringfence::scope;
use ringfence::time::{Idle, idle_timeout};
use std::error::Error;
use std::net::Shutdown;
use std::time::Duration;
use std::{fmt, io};

/// How many bytes [`copy_both_ways`] sent in each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Copied {
    /// From the first stream to the second.
    pub a_to_b: u64,
    /// From the second stream to the first.
    pub b_to_a: u64,
}

/// The error of [`copy_both_ways`], with what had been copied until then.
#[derive(Debug)]
#[non_exhaustive]
pub struct CopyError {
    /// What stopped the copy. The idle timeout is `TimedOut`.
    pub error: io::Error,
    /// The exact counts.
    pub copied: Copied,
}

impl fmt::Display for CopyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} (after {} bytes one way and {} back)",
            self.error, self.copied.a_to_b, self.copied.b_to_a
        )
    }
}

impl Error for CopyError {}

impl From<CopyError> for io::Error {
    fn from(error: CopyError) -> io::Error {
        io::Error::new(error.error.kind(), error)
    }
}

/// Copies in both directions until both have ended.
///
/// The end of one direction is passed on as a half-close, and the other goes on. An error in either
/// stops both, and so does a time of `idle` with no traffic in either. A side that does not read
/// slows the other down: each direction holds one buffer.
///
/// # Cancellation
/// Both directions have stopped when this returns, and the counts in the error are exact. A buffer
/// that was on its way is dropped.
pub async fn copy_both_ways(
    a: &impl AsRef<Socket>,
    b: &impl AsRef<Socket>,
    pool: Pool<'_>,
    idle: Duration,
) -> Result<Copied, CopyError> {
    let (a, b) = (a.as_ref(), b.as_ref());
    let (a_before, b_before) = (a.bytes_sent(), b.bytes_sent());
    let result = idle_timeout(idle, async |idle| {
        let both = scope("copy").fail_fast(async |s| {
            s.spawn("a to b", relay(a, b, pool, idle));
            s.spawn("b to a", relay(b, a, pool, idle));
            Ok(())
        });
        both.await.map_err(|error| error.into_cause())
    })
    .await;
    let copied = Copied { a_to_b: b.bytes_sent() - b_before, b_to_a: a.bytes_sent() - a_before };
    result.map(|()| copied).map_err(|error| CopyError { error, copied })
}

async fn relay(from: &Socket, to: &Socket, pool: Pool<'_>, idle: &Idle) -> io::Result<()> {
    while let Some(buf) = from.recv(pool).await? {
        idle.reset();
        to.send_all(buf).await?;
        idle.reset();
    }
    idle.reset();
    to.shutdown(Shutdown::Write).await
}
