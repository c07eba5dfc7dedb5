//! Relaying between two streams.

use ringfence::buf::Pool;
use ringfence::io::{Socket, progress_timeout};
use ringfence::{Cancelled, scope};
use std::error::Error;
use std::time::Duration;
use std::{fmt, io, mem};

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

impl Error for CopyError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.error)
    }
}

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
/// sent what it has. Traffic is [`Progress`](ringfence::io::Progress), so a side that is slowly
/// reading what has piled up for it is not idle.
///
/// If the copy stops early for any reason, both streams are set to
/// [reset when they are dropped](Socket::reset_on_drop), so that neither peer can take half a message
/// for the whole.
///
/// ```
/// use ringfence_net::{UnixStream, copy_both_ways};
/// use std::{net::Shutdown, time::Duration};
///
/// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
/// # let pool = s.pool();
/// let ((client, front), (back, server)) = (UnixStream::pair()?, UnixStream::pair()?);
/// client.send_all("hello").await?;
/// client.shutdown(Shutdown::Write).await?;
/// server.shutdown(Shutdown::Write).await?;
///
/// let copied = copy_both_ways(&front, &back, pool, Duration::from_secs(60)).await?;
/// assert_eq!((copied.a_to_b, copied.b_to_a), (5, 0));
/// assert_eq!(&*server.read_exact(pool, 5).await?, b"hello");
/// # std::io::Result::Ok(()) }))?;
/// # std::io::Result::Ok(())
/// ```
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
    let (a, b) = (a.as_ref(), b.as_ref());
    let (a_before, b_before) = (a.bytes_sent(), b.bytes_sent());
    let cut = ResetUnlessFinished([a, b]);
    let both = async {
        let both = scope("copy").fail_fast(async |s| {
            s.spawn("a to b", a.relay_to(b, pool, || ()));
            s.spawn("b to a", b.relay_to(a, pool, || ()));
            Ok(())
        });
        both.await.map_err(|error| error.into_cause())
    };
    let traffic = || a.progress().total().wrapping_add(b.progress().total());
    let result = progress_timeout(idle, traffic, both).await;
    if result.is_ok() {
        mem::forget(cut);
    }
    let copied = Copied { a_to_b: b.bytes_sent() - b_before, b_to_a: a.bytes_sent() - a_before };
    result.map(|()| copied).map_err(|error| CopyError { error, copied })
}

/// A guard, so that it also acts if the copy's future is dropped.
struct ResetUnlessFinished<'a>([&'a Socket; 2]);

impl Drop for ResetUnlessFinished<'_> {
    fn drop(&mut self) {
        self.0.into_iter().for_each(Socket::reset_on_drop);
    }
}
