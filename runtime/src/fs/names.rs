//! The calls that take a path: directories, links and what a name refers to.

use super::call::manage;
use super::{FileType, Metadata, OpenOptions};
use crate::driver::file::{Answer, Manage};
use std::ffi::{OsStr, OsString};
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

fn owned(path: impl AsRef<Path>) -> PathBuf {
    path.as_ref().to_owned()
}

/// Describes what is at `path`, following symbolic links.
///
/// # Cancellation
/// If it has begun, its scope waits for it.
pub async fn metadata(path: impl AsRef<Path>) -> io::Result<Metadata> {
    manage(Manage::Status { path: owned(path), follow: true }).await.map(Metadata::of)
}

/// Like [`metadata`], but a symbolic link is described itself.
///
/// # Cancellation
/// As for `metadata`.
pub async fn symlink_metadata(path: impl AsRef<Path>) -> io::Result<Metadata> {
    manage(Manage::Status { path: owned(path), follow: false }).await.map(Metadata::of)
}

/// Whether anything is at `path`, following symbolic links.
///
/// # Errors
/// If that cannot be told, as in a directory that may not be searched.
///
/// # Cancellation
/// As for [`metadata`].
pub async fn try_exists(path: impl AsRef<Path>) -> io::Result<bool> {
    match metadata(path).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

/// The absolute form of `path`, with no symbolic link, `.` or `..` in it.
///
/// # Cancellation
/// As for [`metadata`].
pub async fn canonicalize(path: impl AsRef<Path>) -> io::Result<PathBuf> {
    ask_for_path(Manage::Canonicalize(owned(path))).await
}

/// What a symbolic link points to.
///
/// # Cancellation
/// As for [`metadata`].
pub async fn read_link(path: impl AsRef<Path>) -> io::Result<PathBuf> {
    ask_for_path(Manage::ReadLink(owned(path))).await
}

async fn ask_for_path(call: Manage) -> io::Result<PathBuf> {
    let Answer::Path(path) = manage(call).await? else { unreachable!("a path was asked for") };
    Ok(path)
}

/// One name in a directory.
#[derive(Clone, Debug)]
pub struct DirEntry {
    directory: Arc<Path>,
    name: OsString,
    file_type: FileType,
}

impl DirEntry {
    /// The name alone.
    #[must_use]
    pub fn file_name(&self) -> &OsStr {
        &self.name
    }

    /// The name, joined to the path that was given to [`read_dir`].
    #[must_use]
    pub fn path(&self) -> PathBuf {
        self.directory.join(&self.name)
    }

    /// What it is. A symbolic link is not followed.
    #[must_use]
    pub fn file_type(&self) -> FileType {
        self.file_type
    }
}

/// Lists a directory, sorted by the bytes of the names, without `.` and `..`.
///
/// ```
/// use ringfence::fs;
///
/// # let dir = tempfile::tempdir()?;
/// # let dir = dir.path();
/// # ringfence::Runtime::new()?.block_on(async {
/// fs::create_dir_all(dir.join("logs/old")).await?;
/// fs::write(dir.join("logs/current"), "").await?;
/// let entries = fs::read_dir(dir.join("logs")).await?;
/// assert_eq!(Vec::from_iter(entries.iter().map(|it| it.file_name())), ["current", "old"]);
/// assert!(entries[1].file_type().is_dir());
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Cancellation
/// It stops at the next entry.
pub async fn read_dir(path: impl AsRef<Path>) -> io::Result<Vec<DirEntry>> {
    let Answer::Entries(entries) = manage(Manage::ReadDir(owned(&path))).await? else {
        unreachable!("entries were asked for")
    };
    let directory = Arc::<Path>::from(path.as_ref());
    let entry =
        |(name, kind)| DirEntry { directory: directory.clone(), name, file_type: FileType(kind) };
    Ok(entries.into_iter().map(entry).collect())
}

/// Waits until the names in a directory are on the disk: those that were created, renamed or removed.
/// The empty path, which is the parent of a bare name, means the working directory.
///
/// # Cancellation
/// If it has begun, its scope waits for it.
pub async fn sync_dir(path: impl AsRef<Path>) -> io::Result<()> {
    let path = Some(path.as_ref()).filter(|path| !path.as_os_str().is_empty());
    let options = OpenOptions::new().read(true).custom_flags(libc::O_DIRECTORY);
    options.open(path.unwrap_or(Path::new("."))).await?.sync_all().await
}

/// Renames a file or a directory, replacing what is at `to`, in one step.
///
/// ```
/// use ringfence::fs;
///
/// # let dir = tempfile::tempdir()?;
/// # let dir = dir.path();
/// # ringfence::Runtime::new()?.block_on(async {
/// fs::write(dir.join("draft"), "text").await?;
/// fs::rename(dir.join("draft"), dir.join("final")).await?;
/// assert!(!fs::try_exists(dir.join("draft")).await?);
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Cancellation
/// If it has begun, its scope waits for it and it takes effect. If this fails with `Cancelled`,
/// nothing was changed.
pub async fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    manage(Manage::Rename { from: owned(from), to: owned(to) }).await.map(drop)
}

/// Removes a file. It stays usable where it is open.
///
/// # Cancellation
/// As for [`rename`].
pub async fn remove_file(path: impl AsRef<Path>) -> io::Result<()> {
    manage(Manage::RemoveFile(owned(path))).await.map(drop)
}

/// Creates a directory, and fails with `AlreadyExists` if anything has its name.
///
/// # Cancellation
/// As for [`rename`].
pub async fn create_dir(path: impl AsRef<Path>) -> io::Result<()> {
    manage(Manage::CreateDir { path: owned(path), recursive: false }).await.map(drop)
}

/// Creates a directory, and those above it that are missing. It may exist already.
///
/// # Cancellation
/// As for [`rename`].
pub async fn create_dir_all(path: impl AsRef<Path>) -> io::Result<()> {
    manage(Manage::CreateDir { path: owned(path), recursive: true }).await.map(drop)
}

/// Removes an empty directory.
///
/// # Cancellation
/// As for [`rename`].
pub async fn remove_dir(path: impl AsRef<Path>) -> io::Result<()> {
    manage(Manage::RemoveDir { path: owned(path), recursive: false }).await.map(drop)
}

/// Removes a directory with all that is in it. It follows no symbolic link.
///
/// # Cancellation
/// As for [`rename`], however large the tree is.
pub async fn remove_dir_all(path: impl AsRef<Path>) -> io::Result<()> {
    manage(Manage::RemoveDir { path: owned(path), recursive: true }).await.map(drop)
}

/// Gives the file `original` the further name `link`, which must be free.
///
/// # Cancellation
/// As for [`rename`].
pub async fn hard_link(original: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
    manage(Manage::HardLink { original: owned(original), link: owned(link) }).await.map(drop)
}

/// Creates `link`, as a symbolic link to `original`.
///
/// # Cancellation
/// As for [`rename`].
pub async fn symlink(original: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
    manage(Manage::Symlink { original: owned(original), link: owned(link) }).await.map(drop)
}

/// Changes who may do what with a file or a directory.
///
/// # Cancellation
/// As for [`rename`].
pub async fn set_permissions(path: impl AsRef<Path>, permissions: Permissions) -> io::Result<()> {
    manage(Manage::SetMode { path: owned(path), mode: permissions.mode() }).await.map(drop)
}
