//! An open file. Reading, writing and locking it have modules of their own.

use super::call::{self, manage};
use super::{Metadata, OpenOptions};
use crate::context::Core;
use crate::driver::file::{FileCall, Manage, OpenFile};
use std::fs::{self, Permissions};
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

/// The most that one call moves. Copying cached bytes holds up the core, and cannot be cancelled.
pub(super) const PIECE: usize = 1 << 20;

/// An open file. It has no position: each call names its offset, so calls may run side by side, in
/// no set order. It is `Send + Sync`, and any core may use it.
///
/// Dropping it closes it, or as soon as a call whose future was dropped has ended. Errors in writing
/// back show only in [`sync_all`](Self::sync_all) and [`sync_data`](Self::sync_data).
///
/// ```
/// use ringfence::fs::File;
///
/// # let dir = tempfile::tempdir()?;
/// # let dir = dir.path();
/// # ringfence::Runtime::new()?.block_on(async {
/// let file = File::create(dir.join("greeting")).await?;
/// file.write_all_at("hello", 0).await?;
/// file.sync_data().await?;
/// assert_eq!(file.metadata().await?.len(), 5);
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct File {
    pub(super) inner: Arc<OpenFile>,
    pub(super) has_shared_lock: AtomicBool,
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
    pub fn from_std(file: fs::File) -> io::Result<File> {
        Core::require_real("descriptors")?;
        File::new(OpenFile::new(file))
    }

    pub(super) fn new(mut file: OpenFile) -> io::Result<File> {
        file.inspect()?;
        Ok(File { inner: Arc::new(file), has_shared_lock: AtomicBool::new(false) })
    }

    /// Gives up the file. If a call whose future was dropped is still running, this is a duplicate.
    ///
    /// # Errors
    /// If a duplicate is needed, and no descriptor is left.
    pub fn into_std(self) -> io::Result<fs::File> {
        match Arc::try_unwrap(self.inner) {
            Ok(file) => file.into_real(),
            Err(shared) => shared.real()?.try_clone(),
        }
    }

    /// If it is open for [direct I/O](OpenOptions::direct), the size of its blocks in bytes. Each
    /// write must begin and end at a multiple of that.
    #[must_use]
    pub fn direct_alignment(&self) -> Option<usize> {
        self.inner.direct.map(|direct| direct.offset)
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
        poll_fn(|cx| Core::current().admit(cx)).await?;
        match self.inner.status_at_once() {
            Some(status) => Ok(Metadata(status)),
            None => manage(Manage::FileStatus(self.inner.clone())).await.map(Metadata::of),
        }
    }

    /// Cuts the file off at `len`, or extends it with zeros.
    ///
    /// # Cancellation
    /// If it has begun, its scope waits for it and it takes effect.
    pub async fn set_len(&self, len: u64) -> io::Result<()> {
        manage(Manage::SetLen { file: self.inner.clone(), len }).await.map(drop)
    }

    /// Changes who may do what with the file.
    ///
    /// # Cancellation
    /// As for [`set_len`](Self::set_len).
    pub async fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        let (file, mode) = (self.inner.clone(), permissions.mode());
        manage(Manage::SetFileMode { file, mode }).await.map(drop)
    }

    /// Takes room on the disk for `len` bytes from `offset`, so that writing them cannot find it
    /// full. A shorter file is extended with zeros. This is `fallocate(2)`.
    ///
    /// ```
    /// use ringfence::fs::File;
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let dir = dir.path();
    /// # ringfence::Runtime::new()?.block_on(async {
    /// let file = File::create(dir.join("table")).await?;
    /// file.allocate(0, 1 << 20).await?;
    /// assert_eq!(file.metadata().await?.len(), 1 << 20);
    /// # std::io::Result::Ok(()) })?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    /// `StorageFull`, perhaps with a part of the room taken. `Unsupported` on some file systems.
    ///
    /// # Cancellation
    /// As for [`set_len`](Self::set_len).
    pub async fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        self.fallocate(0, offset, len).await
    }

    /// Like [`allocate`](Self::allocate), but the file keeps its length, so appends fill the room.
    ///
    /// # Cancellation
    /// As for [`set_len`](Self::set_len).
    pub async fn reserve(&self, offset: u64, len: u64) -> io::Result<()> {
        self.fallocate(libc::FALLOC_FL_KEEP_SIZE, offset, len).await
    }

    /// Gives the room of `len` bytes from `offset` back to the disk. They then read as zeros, and the
    /// file keeps its length.
    ///
    /// # Errors
    /// `Unsupported` on some file systems.
    ///
    /// # Cancellation
    /// As for [`set_len`](Self::set_len).
    pub async fn punch_hole(&self, offset: u64, len: u64) -> io::Result<()> {
        self.fallocate(libc::FALLOC_FL_KEEP_SIZE | libc::FALLOC_FL_PUNCH_HOLE, offset, len).await
    }

    async fn fallocate(&self, mode: libc::c_int, offset: u64, len: u64) -> io::Result<()> {
        check_range(offset, len as usize)?;
        if len == 0 {
            return Ok(poll_fn(|cx| Core::current().admit(cx)).await?);
        }
        manage(Manage::Allocate { file: self.inner.clone(), mode, offset, len }).await.map(drop)
    }
}

/// Offsets are signed in the kernel, and io_uring would take -1 for the file's own position.
#[inline]
pub(crate) fn check_range(offset: u64, len: usize) -> io::Result<()> {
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
        self.inner.real().expect("a simulated file has no descriptor").as_fd()
    }
}
