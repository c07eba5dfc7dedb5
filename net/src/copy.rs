//! Relaying between two streams.

use ringfence::buf::Pool;
use ringfence::io::Socket;
use ringfence::time::{Idle, idle_timeout, sleep};
use ringfence::{Cancelled, scope};
use socket2::SockRef;
use std::error::Error;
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

/// A cancellation comes out as it is, so that [`Cancelled::from_io`] still finds it.
impl From<CopyError> for io::Error {
    fn from(error: CopyError) -> io::Error {
        match Cancelled::from_io(&error.error) {
            Some(_) => error.error,
            None => io::Error::new(error.error.kind(), error),
        }
    }
}

/// Copies in both directions until both have ended.
///
/// The end of one direction is passed on as a half-close, and the other goes on. An error in either
/// stops both, and so does a time of `idle` with no traffic in either. A side that does not read
/// slows the other down: each direction is a [`Socket::relay_to`], which takes no more until it has
/// sent what it has. A side that is slowly reading what has piled up for it counts as traffic, which
/// is looked for four times in each `idle`.
///
/// If a connection fails, both are set to reset when they are dropped, so that the other peer cannot
/// take half a message for the whole.
///
/// # Cancellation
/// Both directions have stopped when this returns, and the counts in the error are exact. Bytes
/// that were on their way are kept, as [`Socket::relay_to`] says.
pub async fn copy_both_ways(
    a: &impl AsRef<Socket>,
    b: &impl AsRef<Socket>,
    pool: Pool<'_>,
    idle: Duration,
) -> Result<Copied, CopyError> {
    let (a, b, idle_limit) = (a.as_ref(), b.as_ref(), idle);
    let (a_before, b_before) = (a.bytes_sent(), b.bytes_sent());
    let result = idle_timeout(idle_limit, async |idle| {
        let both = scope("copy").fail_fast(async |s| {
            s.spawn("a to b", a.relay_to(b, pool, || idle.reset()));
            s.spawn("b to a", b.relay_to(a, pool, || idle.reset()));
            s.spawn_background("backlogs", watch_backlogs([a, b], idle_limit / 4, idle));
            Ok(())
        });
        both.await.map_err(|error| error.into_cause())
    })
    .await;
    if result.as_ref().is_err_and(|error| Cancelled::from_io(error).is_none()) {
        for fd in [a, b].into_iter().filter_map(Socket::fd) {
            // The error that stopped the copy matters more than one from here.
            let _ = SockRef::from(&fd).set_linger(Some(Duration::ZERO));
        }
    }
    let copied = Copied { a_to_b: b.bytes_sent() - b_before, b_to_a: a.bytes_sent() - a_before };
    result.map(|()| copied).map_err(|error| CopyError { error, copied })
}

/// Counts a backlog that moves as traffic. The kernel resumes a send only when a third of its buffer
/// is free, which can be megabytes, and says nothing at all of the last bytes draining.
async fn watch_backlogs(sockets: [&Socket; 2], period: Duration, idle: &Idle) -> io::Result<()> {
    let mut seen = sockets.map(|socket| (socket.bytes_sent(), 0));
    loop {
        sleep(period).await?;
        for (socket, seen) in sockets.iter().zip(&mut seen) {
            // A connection with nothing on its way costs no system call.
            if *seen != (socket.bytes_sent(), 0) {
                let current = (socket.bytes_sent(), socket.send_backlog().unwrap_or(0));
                if seen.1 > 0 && current != *seen {
                    idle.reset();
                }
                *seen = current;
            }
        }
    }
}
