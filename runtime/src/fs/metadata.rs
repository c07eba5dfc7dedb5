//! Descriptions of files. The standard library's can be made only from a real file.

use crate::driver::file::{Answer, Status, Timestamp};
use std::fs::Permissions;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::time::{Duration, SystemTime};
use std::{fmt, io};

/// Describes a file, with the methods of [`std::fs::Metadata`] and of [`MetadataExt`].
///
/// ```
/// use ringfence::fs;
///
/// # let dir = tempfile::tempdir()?;
/// # let dir = dir.path();
/// # ringfence::Runtime::new()?.block_on(async {
/// fs::write(dir.join("note"), "hello").await?;
/// let note = fs::metadata(dir.join("note")).await?;
/// assert!(note.is_file() && note.len() == 5);
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct Metadata(pub(super) Status);

/// What kind of thing a name refers to. The rarer kinds are in [`FileTypeExt`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileType(pub(super) u32);

impl Metadata {
    pub(super) fn of(answer: Answer) -> Metadata {
        let Answer::Status(status) = answer else { unreachable!("a status was asked for") };
        Metadata(*status)
    }

    /// The size in bytes.
    #[must_use]
    #[expect(clippy::len_without_is_empty, reason = "as in the standard library")]
    pub fn len(&self) -> u64 {
        self.0.size
    }

    /// What kind of thing it is.
    #[must_use]
    pub fn file_type(&self) -> FileType {
        FileType(self.mode() & libc::S_IFMT)
    }

    /// Whether it is a regular file.
    #[must_use]
    pub fn is_file(&self) -> bool {
        self.file_type().is_file()
    }

    /// Whether it is a directory.
    #[must_use]
    pub fn is_dir(&self) -> bool {
        self.file_type().is_dir()
    }

    /// Whether it is a symbolic link, as only [`symlink_metadata`](super::symlink_metadata) finds.
    #[must_use]
    pub fn is_symlink(&self) -> bool {
        self.file_type().is_symlink()
    }

    /// Who may do what with it.
    #[must_use]
    pub fn permissions(&self) -> Permissions {
        Permissions::from_mode(self.mode())
    }

    /// When its contents last changed.
    pub fn modified(&self) -> io::Result<SystemTime> {
        time(self.0.modified)
    }

    /// When it was last read, as far as the file system keeps track.
    pub fn accessed(&self) -> io::Result<SystemTime> {
        time(self.0.accessed)
    }

    /// When it was created.
    ///
    /// # Errors
    /// `Unsupported` if the file system does not record that.
    pub fn created(&self) -> io::Result<SystemTime> {
        if self.0.mask & Status::CREATED == 0 {
            let message = "this file system does not record when a file was created";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        time(self.0.created)
    }
}

fn time(Timestamp { seconds, nanos }: Timestamp) -> io::Result<SystemTime> {
    let (epoch, whole) = (SystemTime::UNIX_EPOCH, Duration::from_secs(seconds.unsigned_abs()));
    let time = if seconds < 0 { epoch.checked_sub(whole) } else { epoch.checked_add(whole) };
    time.and_then(|time| time.checked_add(Duration::from_nanos(nanos.into())))
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "the time is out of range"))
}

/// Writes methods that each return one value.
macro_rules! getters {
    ($it:ident: $($name:ident -> $type:ty = $value:expr;)*) => {$(
        fn $name(&self) -> $type {
            let $it = &self.0;
            $value
        }
    )*};
}

impl MetadataExt for Metadata {
    getters! { it:
        dev -> u64 = libc::makedev(it.device[0], it.device[1]);
        ino -> u64 = it.inode;
        mode -> u32 = it.mode.into();
        nlink -> u64 = it.links.into();
        uid -> u32 = it.user;
        gid -> u32 = it.group;
        rdev -> u64 = libc::makedev(it.special_device[0], it.special_device[1]);
        size -> u64 = it.size;
        atime -> i64 = it.accessed.seconds;
        atime_nsec -> i64 = it.accessed.nanos.into();
        mtime -> i64 = it.modified.seconds;
        mtime_nsec -> i64 = it.modified.nanos.into();
        ctime -> i64 = it.changed.seconds;
        ctime_nsec -> i64 = it.changed.nanos.into();
        blksize -> u64 = it.block_size.into();
        blocks -> u64 = it.blocks;
    }
}

impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metadata")
            .field("permissions", &self.permissions())
            .field("len", &self.len())
            .field("modified", &self.modified())
            .finish_non_exhaustive()
    }
}

impl FileType {
    /// Whether it is a regular file.
    #[must_use]
    pub fn is_file(&self) -> bool {
        self.0 == libc::S_IFREG
    }

    /// Whether it is a directory.
    #[must_use]
    pub fn is_dir(&self) -> bool {
        self.0 == libc::S_IFDIR
    }

    /// Whether it is a symbolic link.
    #[must_use]
    pub fn is_symlink(&self) -> bool {
        self.0 == libc::S_IFLNK
    }
}

impl FileTypeExt for FileType {
    getters! { it:
        is_block_device -> bool = *it == libc::S_IFBLK;
        is_char_device -> bool = *it == libc::S_IFCHR;
        is_fifo -> bool = *it == libc::S_IFIFO;
        is_socket -> bool = *it == libc::S_IFSOCK;
    }
}
