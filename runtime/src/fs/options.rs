//! How a file is opened.

use super::{File, call};
use crate::driver::file::FileCall;
use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Opens files. The options mean what those of [`std::fs::OpenOptions`] do, and all start off.
///
/// ```
/// use ringfence::fs::OpenOptions;
///
/// # let dir = tempfile::tempdir()?;
/// # let dir = dir.path();
/// # ringfence::Runtime::new()?.block_on(async {
/// let secret = OpenOptions::new().write(true).create_new(true).mode(0o600);
/// secret.open(dir.join("key")).await?;
/// let again = secret.open(dir.join("key")).await;
/// assert_eq!(again.unwrap_err().kind(), std::io::ErrorKind::AlreadyExists);
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    read: bool,
    write: bool,
    append: bool,
    truncate: bool,
    create: bool,
    create_new: bool,
    direct: bool,
    synced_writes: bool,
    mode: Option<u32>,
    custom_flags: i32,
}

impl OpenOptions {
    /// No access yet: ask for at least one of `read`, `write` and `append`.
    pub fn new() -> OpenOptions {
        OpenOptions::default()
    }

    /// Allows reading.
    pub fn read(self, read: bool) -> Self {
        Self { read, ..self }
    }

    /// Allows writing.
    pub fn write(self, write: bool) -> Self {
        Self { write, ..self }
    }

    /// Allows writing, and makes every write go to the end as a whole, whatever its offset.
    pub fn append(self, append: bool) -> Self {
        Self { append, ..self }
    }

    /// Empties the file.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    /// Creates the file if it is missing.
    pub fn create(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// Creates the file, and fails with `AlreadyExists` if anything has its name.
    pub fn create_new(self, create_new: bool) -> Self {
        Self { create_new, ..self }
    }

    /// Goes past the page cache (`O_DIRECT`).
    ///
    /// A write must begin and end at multiples of [`File::direct_alignment`]. It is copied first,
    /// unless it comes from [`Pool::alloc_aligned`](crate::buf::Pool::alloc_aligned). A read may
    /// name any range, and is widened to whole blocks. Writes still need a sync.
    ///
    /// ```
    /// use ringfence::fs::OpenOptions;
    /// use std::io::ErrorKind;
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let dir = dir.path();
    /// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
    /// # let pool = s.pool();
    /// let options = OpenOptions::new().read(true).write(true).create(true);
    /// let file = match options.clone().direct(true).open(dir.join("pages")).await {
    ///     Err(error) if error.kind() == ErrorKind::Unsupported => options.open(dir.join("pages")).await?,
    ///     opened => opened?,
    /// };
    /// let mut page = pool.alloc_aligned(4096).await?;
    /// page.append_zeros(4096)[..5].copy_from_slice(b"hello");
    /// file.write_all_at(page, 0).await?;
    /// assert_eq!(&*file.read_exact_at(pool, 4, 1).await?, b"ello");
    /// # std::io::Result::Ok(()) }))?;
    /// # std::io::Result::Ok(())
    /// ```
    pub fn direct(self, direct: bool) -> Self {
        Self { direct, ..self }
    }

    /// Makes each write return only when it is on the disk (`O_DSYNC`). That costs less than a write
    /// and a [`sync_data`](File::sync_data).
    pub fn synced_writes(self, synced_writes: bool) -> Self {
        Self { synced_writes, ..self }
    }

    /// The permissions of a new file, before the umask. The default is `0o666`.
    pub fn mode(self, mode: u32) -> Self {
        Self { mode: Some(mode), ..self }
    }

    /// More flags for `open(2)`, such as `O_NOFOLLOW`.
    pub fn custom_flags(self, flags: i32) -> Self {
        Self { custom_flags: flags, ..self }
    }

    /// Opens `path`.
    ///
    /// # Errors
    /// `InvalidInput` if the options contradict each other, `Unsupported` if the file system has no
    /// direct I/O, and as for [`File::from_std`].
    ///
    /// # Cancellation
    /// If it has begun, its scope waits for it. A descriptor that comes for a future that is gone
    /// is closed, and the file stays created or emptied.
    pub async fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let open = FileCall::Open {
            path: CString::new(path.as_ref().as_os_str().as_bytes())?,
            flags: self.flags().map_err(|why| io::Error::new(io::ErrorKind::InvalidInput, why))?,
            mode: self.mode.unwrap_or(0o666),
            opened: None,
        };
        match call::run(open).await {
            Ok((FileCall::Open { opened: Some(file), .. }, _)) => File::new(file),
            Ok(_) => unreachable!("an open that succeeds leaves its file"),
            Err(error) if self.direct && error.raw_os_error() == Some(libc::EINVAL) => {
                let message = "this file has no direct I/O: open it without `direct`";
                Err(io::Error::new(io::ErrorKind::Unsupported, message))
            }
            Err(error) => Err(error),
        }
    }

    fn flags(&self) -> Result<i32, &'static str> {
        let access = match (self.read, self.write || self.append) {
            (true, true) => libc::O_RDWR,
            (false, true) => libc::O_WRONLY,
            (_, false) if self.truncate || self.create || self.create_new => {
                return Err("creating or emptying a file needs access: set `write` or `append`");
            }
            (true, false) => libc::O_RDONLY,
            (false, false) => {
                return Err("no access was asked for: set `read`, `write` or `append`");
            }
        };
        if self.append && self.truncate && !self.create_new {
            return Err("`append` keeps a file's contents and `truncate` drops them: choose one");
        }
        let wishes = [
            (self.append, libc::O_APPEND),
            (self.direct, libc::O_DIRECT),
            (self.synced_writes, libc::O_DSYNC),
            (self.truncate, libc::O_TRUNC),
            (self.create, libc::O_CREAT),
            (self.create_new, libc::O_CREAT | libc::O_EXCL),
        ];
        let always = access | libc::O_CLOEXEC | libc::O_NOCTTY;
        let flags = wishes.iter().filter(|(on, _)| *on).fold(always, |all, (_, flag)| all | flag);
        Ok(flags | self.custom_flags & !libc::O_ACCMODE)
    }
}
