//! An open file.

use super::OpenOptions;
use super::call::{self, on_thread};
use crate::buf::{Buf, Pool};
use crate::context::Core;
use crate::driver::FileCall;
use crate::memory::Chunk;
use nix::fcntl::{FcntlArg, fcntl};
use socket2::SockRef;
use std::fs::{self, Metadata};
use std::io::{self, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

/// The most that one call moves. Copying cached bytes holds up the core, and cannot be cancelled.
const PIECE: usize = 1 << 20;

/// An open file. It has no position: each call names its offset, so calls may run side by side, in
/// no set order. It is `Send + Sync`, and any core may use it.
///
/// Dropping it closes it, or as soon as a call whose future was dropped has ended. Errors in writing
/// back show only in [`sync_all`](Self::sync_all) and [`sync_data`](Self::sync_data).
#[derive(Debug)]
pub struct File {
    inner: Arc<fs::File>,
    /// It is open with `O_APPEND`.
    appends: bool,
}

impl File {
    /// Opens a file for reading, or a directory for syncing.
    ///
    /// # Cancellation
    /// As for [`OpenOptions::open`].
    pub async fn open(path: impl AsRef<Path>) -> io::Result<File> {
        OpenOptions::new().read(true).open(path).await
    }

    /// Creates or empties a file, and opens it for writing.
    ///
    /// # Cancellation
    /// As for [`OpenOptions::open`].
    pub async fn create(path: impl AsRef<Path>) -> io::Result<File> {
        OpenOptions::new().write(true).create(true).truncate(true).open(path).await
    }

    /// Takes over a file, and puts it in blocking mode.
    ///
    /// # Errors
    /// `NotSeekable` for a FIFO, a socket or a terminal, from which a cancelled read would lose bytes.
    pub fn from_std(mut file: fs::File) -> io::Result<File> {
        Core::require_real("files")?;
        if file.stream_position().is_err_and(|error| error.kind() == io::ErrorKind::NotSeekable) {
            let message =
                "this has no offsets: use a pipe type or `Descriptor` from `ringfence::io`";
            return Err(io::Error::new(io::ErrorKind::NotSeekable, message));
        }
        SockRef::from(&file).set_nonblocking(false)?;
        let appends = fcntl(&file, FcntlArg::F_GETFL)? & libc::O_APPEND != 0;
        Ok(File { inner: Arc::new(file), appends })
    }

    /// Gives up the file. If a call whose future was dropped is still running, this is a duplicate.
    ///
    /// # Errors
    /// If a duplicate is needed, and no descriptor is left.
    pub fn into_std(self) -> io::Result<fs::File> {
        Arc::try_unwrap(self.inner).or_else(|shared| shared.try_clone())
    }

    /// Reads up to one pool buffer from `offset`, or `None` at or past the end of the file.
    ///
    /// # Cancellation
    /// If it has begun, its scope waits for it. Nothing is consumed.
    pub async fn read_at<'s>(&self, pool: Pool<'s>, offset: u64) -> io::Result<Option<Buf<'s>>> {
        pool.room().await?;
        let len = pool.buffer_size();
        let chunk = self.read_piece(pool.take(len)?.chunk, offset, len).await?;
        Ok((!chunk.is_empty()).then(|| Buf::new(chunk)))
    }

    /// Reads exactly `len` bytes from `offset`, as one buffer of any size. The memory is taken at
    /// once, so bound a `len` that comes from outside.
    ///
    /// # Errors
    /// `UnexpectedEof` if the file ends first.
    ///
    /// # Cancellation
    /// It stops after the piece of up to 1 MiB that is being read. Nothing is consumed.
    pub async fn read_exact_at<'s>(
        &self,
        pool: Pool<'s>,
        len: usize,
        offset: u64,
    ) -> io::Result<Buf<'s>> {
        check_range(offset, len)?;
        pool.room().await?;
        let mut chunk = pool.take(len)?.chunk;
        while chunk.len() < len {
            let done = chunk.len();
            chunk = self.read_piece(chunk, offset + done as u64, len - done).await?;
            if chunk.len() == done {
                let message = format!("the file ended after {done} of {len} bytes");
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
            }
        }
        Ok(Buf::new(chunk))
    }

    /// Appends up to `len` bytes to `into`, and none at the end of the file.
    async fn read_piece(&self, into: Chunk, offset: u64, len: usize) -> io::Result<Chunk> {
        let len = len.min(PIECE);
        check_range(offset, len)?;
        match call::run(FileCall::Read { file: self.inner.clone(), offset, into, len }).await? {
            (FileCall::Read { into, .. }, _) => Ok(into),
            _ => unreachable!("a call keeps its kind"),
        }
    }

    /// Writes all of `buf` at `offset`. A gap past the end of the file reads as zeros.
    ///
    /// If the file was opened to [append](OpenOptions::append), `buf` goes to its end in one piece,
    /// which no other write splits and no cancellation cuts. Linux writes up to 2 GiB that way.
    ///
    /// # Cancellation
    /// It stops after the piece of up to 1 MiB that is being written, so any first part of `buf`
    /// may be in the file. If the future is dropped, that piece may land until its scope returns:
    /// wait for that before writing to the same range again.
    pub async fn write_all_at<'s>(
        &self,
        buf: impl Into<Buf<'s>>,
        mut offset: u64,
    ) -> io::Result<()> {
        let mut rest = buf.into();
        check_range(offset, rest.len())?;
        loop {
            let write = |bytes: Buf<'_>| FileCall::Write {
                file: self.inner.clone(),
                offset,
                bytes: bytes.chunk,
            };
            let (_, count) = if self.appends {
                // The ring may write what it can without blocking, and the rest in a second step.
                call::run_on_thread(write(rest.clone())).await?
            } else {
                call::run(write(rest.slice(..rest.len().min(PIECE)))).await?
            };
            rest.advance(count);
            offset += count as u64;
            match (rest.is_empty(), count) {
                (true, _) => return Ok(()),
                (false, 0) => return Err(io::ErrorKind::WriteZero.into()),
                (false, _) => {}
            }
        }
    }

    /// Waits until the writes that have returned, and the file's metadata, are on the disk.
    ///
    /// # Cancellation
    /// If it has begun, its scope waits for it.
    pub async fn sync_all(&self) -> io::Result<()> {
        call::run(FileCall::Sync { file: self.inner.clone(), data_only: false }).await.map(drop)
    }

    /// Like [`sync_all`](Self::sync_all), without the metadata that reading does not need.
    ///
    /// # Cancellation
    /// As for `sync_all`.
    pub async fn sync_data(&self) -> io::Result<()> {
        call::run(FileCall::Sync { file: self.inner.clone(), data_only: true }).await.map(drop)
    }

    /// Describes the file.
    ///
    /// # Cancellation
    /// If it has begun, its scope waits for it.
    pub async fn metadata(&self) -> io::Result<Metadata> {
        let file = self.inner.clone();
        on_thread("metadata", move || file.metadata()).await
    }

    /// Cuts the file off at `len`, or extends it with zeros.
    ///
    /// # Cancellation
    /// If it has begun, its scope waits for it and it takes effect.
    pub async fn set_len(&self, len: u64) -> io::Result<()> {
        let file = self.inner.clone();
        on_thread("set_len", move || file.set_len(len)).await
    }
}

/// Offsets are signed in the kernel, and io_uring would take -1 for the file's own position.
fn check_range(offset: u64, len: usize) -> io::Result<()> {
    match offset.checked_add(len as u64).map(i64::try_from) {
        Some(Ok(_)) => Ok(()),
        _ => Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            format!("{len} bytes at offset {offset} end past the largest offset, 2^63 - 1"),
        )),
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}
