//! The standard input, output and error of this process.
//!
//! Other processes and `println!` share their mode, so they stay blocking. Each call here comes after
//! a check that it can go on at once.

use super::Interest;
use super::descriptor::until_ready;
use super::pipe::{read_into, without_sigpipe};
use crate::buf::{Buf, Pool};
use crate::context::Core;
use crate::driver::SharedFd;
use crate::sync::Mutex;
use crate::task::cancellable;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::future::ready;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::{fmt, io};

/// The standard input, whether that is a pipe, a terminal, a socket or a file.
///
/// ```
/// use ringfence::{buf::Pool, io};
///
/// async fn cat(pool: Pool<'_>) -> std::io::Result<()> {
///     let (input, output) = (io::stdin()?, io::stdout()?);
///     while let Some(buf) = input.recv(pool).await? {
///         output.send_all(buf).await?;
///     }
///     Ok(())
/// }
/// ```
///
/// # Errors
/// `Unsupported` in the simulator.
pub fn stdin() -> io::Result<Stdin> {
    Stream::new(io::stdin().as_fd()).map(Stdin)
}

/// The standard output. It has no buffer, and does not share that of `print!`.
///
/// ```
/// # ringfence::Runtime::new()?.block_on(async {
/// ringfence::io::stdout()?.send_all("done\n").await
/// # })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
/// `Unsupported` in the simulator.
pub fn stdout() -> io::Result<Stdout> {
    Stream::new(io::stdout().as_fd()).map(Stdout)
}

/// The standard error. It has no buffer.
///
/// # Errors
/// `Unsupported` in the simulator.
pub fn stderr() -> io::Result<Stderr> {
    Stream::new(io::stderr().as_fd()).map(Stderr)
}

/// The standard input, from [`stdin`]. Have one reader at a time: if another thread or process takes
/// the bytes that this one was about to read, the core blocks until more come.
#[derive(Debug)]
pub struct Stdin(Stream);

impl Stdin {
    /// Receives the next bytes, or `None` at the end of the input.
    ///
    /// # Cancellation
    /// Nothing is read unless it is returned, and no thread is left waiting for a line.
    pub async fn recv<'s>(&self, pool: Pool<'s>) -> io::Result<Option<Buf<'s>>> {
        loop {
            self.0.ready(Interest::Read).await?;
            if !pool.account.has_room(1) {
                pool.room().await?;
                continue;
            }
            let mut buf = pool.take(pool.buffer_size())?;
            match read_into(self.0.handle.fd()?, &mut buf.chunk) {
                Err(error) if is_transient(&error) => {}
                read => return Ok((read? > 0).then_some(buf)),
            }
        }
    }
}

/// The standard output, from [`stdout`].
#[derive(Debug)]
pub struct Stdout(Stream);

impl Stdout {
    /// Sends all of `bytes`, after any sends that were begun earlier on this value.
    ///
    /// # Errors
    /// `BrokenPipe` if there is no reader. No `SIGPIPE` is delivered.
    ///
    /// # Cancellation
    /// A first part may have gone out, which [`bytes_sent`](Self::bytes_sent) counts. The rest never
    /// does. On a pipe, up to 4 KiB goes out whole or not at all.
    pub async fn send_all(&self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.0.send_all(bytes.as_ref()).await
    }

    /// How many bytes the kernel has taken from sends.
    #[must_use]
    pub fn bytes_sent(&self) -> u64 {
        self.0.handle.sent.get()
    }
}

/// The standard error, from [`stderr`].
#[derive(Debug)]
pub struct Stderr(Stream);

impl Stderr {
    /// Like [`Stdout::send_all`].
    ///
    /// # Cancellation
    /// As there.
    pub async fn send_all(&self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.0.send_all(bytes.as_ref()).await
    }

    /// How many bytes the kernel has taken from sends.
    #[must_use]
    pub fn bytes_sent(&self) -> u64 {
        self.0.handle.sent.get()
    }
}

struct Stream {
    handle: Rc<SharedFd>,
    /// Keeps sends whole.
    turn: Mutex<()>,
}

impl Stream {
    fn new(fd: BorrowedFd<'_>) -> io::Result<Stream> {
        Core::require_real("standard streams")?;
        let handle = Rc::new(SharedFd::new(fd.try_clone_to_owned()?).only_polled());
        Ok(Stream { handle, turn: Mutex::new(()) })
    }

    async fn send_all(&self, mut rest: &[u8]) -> io::Result<()> {
        let Stream { handle, turn } = self;
        let _turn = turn.lock().await?;
        while !rest.is_empty() {
            self.ready(Interest::Write).await?;
            // A pipe that is ready has room for this much.
            let (fd, part) = (handle.fd()?, &rest[..rest.len().min(libc::PIPE_BUF)]);
            let count = match without_sigpipe(part.len(), || nix::unistd::write(fd, part)) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Err(Errno::EAGAIN | Errno::EINTR) => 0,
                written => written?,
            };
            handle.sent.update(|sent| sent + count as u64);
            rest = &rest[count..];
        }
        Ok(())
    }

    /// Returns in the poll in which it has found the descriptor ready.
    async fn ready(&self, interest: Interest) -> io::Result<()> {
        let events =
            if interest == Interest::Read { PollFlags::POLLIN } else { PollFlags::POLLOUT };
        cancellable("standard stream", ready(())).await?;
        while poll(&mut [PollFd::new(self.handle.fd()?, events)], PollTimeout::ZERO) != Ok(1) {
            let core = Core::current();
            until_ready(&core, &self.handle, interest).await?;
            core.check_wanted()?;
        }
        Ok(())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.raw().fmt(f)
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}
