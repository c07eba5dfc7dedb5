//! Pipes: anonymous ones, FIFOs, and those of child processes.

use super::{Descriptor, Interest};
use crate::buf::{Buf, Pool};
use crate::driver::Unsent;
use crate::memory::Chunk;
use crate::util::OnDrop;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::stat::fstat;
use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{fmt, io, ptr};

/// Makes a pipe.
///
/// ```
/// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
/// # let pool = s.pool();
/// let (reader, writer) = ringfence::io::pipe()?;
/// writer.send_all("hello").await?;
/// drop(writer);
/// assert_eq!(reader.recv(pool).await?.as_deref(), Some(&b"hello"[..]));
/// assert!(reader.recv(pool).await?.is_none());
/// # std::io::Result::Ok(()) }))?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
/// `Unsupported` in the simulator.
pub fn pipe() -> io::Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    let descriptor = Descriptor::nonblocking(writer.into())?;
    let writer = PipeWriter { descriptor, unsent: Unsent::default() };
    Ok((PipeReader(Descriptor::nonblocking(reader.into())?), writer))
}

/// The reading end of a pipe. It holds no buffer while it waits.
#[derive(Debug)]
pub struct PipeReader(Descriptor);

impl PipeReader {
    /// Takes over a reading end, such as a child's standard output, as [`Descriptor::from_fd`] does.
    pub fn from_fd(fd: OwnedFd) -> io::Result<PipeReader> {
        Descriptor::from_fd(fd).map(PipeReader)
    }

    /// Gives up the descriptor, in blocking mode. What was not received is still in the pipe.
    pub fn into_fd(self) -> io::Result<OwnedFd> {
        self.0.into_fd()
    }

    /// Receives the next bytes, or `None` once the pipe is empty and its last writer has gone. A
    /// FIFO that has had no writer yet waits for one.
    ///
    /// # Cancellation
    /// Bytes that arrive while this is being cancelled are returned, or kept for the next call.
    pub async fn recv<'s>(&self, pool: Pool<'s>) -> io::Result<Option<Buf<'s>>> {
        let fd = self.as_fd();
        let read = || {
            let mut buf = pool.take(pool.buffer_size())?;
            let len = read_into(fd, &mut buf.chunk)?;
            if len == 0 && !has_ended(fd)? {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            Ok((len > 0).then_some(buf))
        };
        self.0.read_with(pool, read).await
    }
}

/// The writing end of a pipe. Dropping the last one ends the reader's stream.
pub struct PipeWriter {
    descriptor: Descriptor,
    unsent: Unsent,
}

impl PipeWriter {
    /// Takes over a writing end, such as a child's standard input, as [`Descriptor::from_fd`] does.
    pub fn from_fd(fd: OwnedFd) -> io::Result<PipeWriter> {
        Ok(PipeWriter { descriptor: Descriptor::from_fd(fd)?, unsent: Unsent::default() })
    }

    /// Gives up the descriptor, in blocking mode.
    ///
    /// # Errors
    /// If half a send is [unsent](Self::take_unsent).
    pub fn into_fd(self) -> io::Result<OwnedFd> {
        self.unsent.check()?;
        self.descriptor.into_fd()
    }

    /// Sends all of `buf`, after any sends that were begun earlier.
    ///
    /// # Errors
    /// `BrokenPipe` if there is no reader. No `SIGPIPE` is delivered, whatever its disposition.
    ///
    /// # Cancellation
    /// Once this has returned or been dropped, nothing more goes out and
    /// [`bytes_sent`](Self::bytes_sent) is exact. If only a part went out, further sends fail until
    /// [`take_unsent`](Self::take_unsent) is called.
    pub async fn send_all<'s>(&self, buf: impl Into<Buf<'s>>) -> io::Result<()> {
        let buf = buf.into();
        let _turn = self.descriptor.turn(Interest::Write).await?;
        let done = Cell::new(0);
        let _keep_the_rest = OnDrop(|| {
            if (1..buf.len()).contains(&done.get()) {
                self.unsent.keep(buf[done.get()..].to_vec());
            }
        });
        let sent = &self.descriptor.handle.sent;
        loop {
            let write = || {
                self.unsent.check()?;
                let rest = &buf[done.get()..];
                Ok(without_sigpipe(rest.len(), || nix::unistd::write(self, rest))?)
            };
            let count = self.descriptor.persist(Interest::Write, write).await?;
            done.set(done.get() + count);
            sent.set(sent.get() + count as u64);
            match (done.get() == buf.len(), count) {
                (true, _) => return Ok(()),
                (false, 0) => return Err(io::ErrorKind::WriteZero.into()),
                (false, _) => {}
            }
        }
    }

    /// How many bytes the kernel has taken from sends.
    #[must_use]
    pub fn bytes_sent(&self) -> u64 {
        self.descriptor.handle.sent.get()
    }

    /// The rest of a send that stopped half-way, if there is one. Taking it allows sends again.
    #[must_use = "dropping the rest breaks the stream's framing"]
    pub fn take_unsent(&self) -> Option<Vec<u8>> {
        self.unsent.take()
    }
}

/// Whether a read of nothing was the end. A FIFO gives one before its first writer too, but hangs
/// up only after that.
fn has_ended(fd: BorrowedFd<'_>) -> io::Result<bool> {
    if fstat(fd)?.st_mode & libc::S_IFMT != libc::S_IFIFO {
        return Ok(true);
    }
    let mut asked = [PollFd::new(fd, PollFlags::POLLIN)];
    poll(&mut asked, PollTimeout::ZERO)?;
    Ok(asked[0].revents() == Some(PollFlags::POLLHUP))
}

/// Reads into the spare room of `chunk`, and returns how much came.
pub(super) fn read_into(fd: BorrowedFd<'_>, chunk: &mut Chunk) -> io::Result<usize> {
    let spare = chunk.spare();
    // SAFETY: the pointer and the length are those of the spare room.
    let len = unsafe { libc::read(fd.as_raw_fd(), spare.as_mut_ptr().cast(), spare.len()) };
    let len = Errno::result(len)? as usize;
    // SAFETY: `read` wrote that many bytes.
    unsafe { chunk.assume_filled(len) };
    Ok(len)
}

/// Makes a `write` of `len` bytes that has no `MSG_NOSIGNAL`. The signal goes to the thread that
/// writes, so it is blocked here for the call, and taken back if it may have been raised. A splice
/// that loses its reader half-way raises it too, and returns a short count.
pub(super) fn without_sigpipe(
    len: usize,
    write: impl FnOnce() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    let sigpipe = SigSet::from(Signal::SIGPIPE);
    let mask = sigpipe.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let written = write();
    if written.map_or_else(|error| error == Errno::EPIPE, |count| count < len) {
        let no_wait = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the set and the timeout are valid for the call, and the details may be null.
        unsafe { libc::sigtimedwait(sigpipe.as_ref(), ptr::null_mut(), &no_wait) };
    }
    mask.thread_set_mask().expect("a mask that the thread had is valid");
    written
}

impl AsFd for PipeReader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for PipeWriter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl fmt::Debug for PipeWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PipeWriter").field(&self.descriptor).finish()
    }
}
