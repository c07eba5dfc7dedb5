//! Files, read and written at an offset with pool buffers.
//!
//! Calls fail as their namesakes in [`std::fs`] do, and with [`Cancelled`](crate::Cancelled).
//!
//! A disk cannot be interrupted. Cancelling a call that has begun makes its scope wait for it, and
//! if it succeeds, that is what it returns. The simulator has no files: all this is `Unsupported`
//! there. For anything else, such as listing a directory, use [`blocking`](crate::blocking()).
//!
//! ```
//! use ringfence::fs::{self, File};
//! use std::{io, path::Path};
//!
//! /// Replaces a file, so that after a crash it has either its old contents or `text`.
//! async fn replace(dir: &Path, name: &str, text: String) -> io::Result<()> {
//!     let draft = dir.join(format!("{name}.new"));
//!     let file = File::create(&draft).await?;
//!     file.write_all_at(text, 0).await?;
//!     file.sync_data().await?;
//!     fs::rename(draft, dir.join(name)).await?;
//!     File::open(dir).await?.sync_all().await
//! }
//! ```

mod call;
mod file;
mod options;

pub use file::File;
pub use options::OpenOptions;

use call::on_thread;
use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

// io_uring would hand each of these to a thread as well, so they are not requests.

/// Describes what is at `path`, following symbolic links.
///
/// # Cancellation
/// If it has begun, its scope waits for it.
pub async fn metadata(path: impl AsRef<Path>) -> io::Result<Metadata> {
    let path = path.as_ref().to_owned();
    on_thread("metadata", move || fs::metadata(&path)).await
}

/// Renames a file or a directory, replacing what is at `to`, in one step.
///
/// # Cancellation
/// If it has begun, its scope waits for it and it takes effect. If this fails with `Cancelled`,
/// nothing was renamed.
pub async fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    let (from, to) = (from.as_ref().to_owned(), to.as_ref().to_owned());
    on_thread("rename", move || fs::rename(&from, &to)).await
}

/// Removes a file. It stays usable where it is open.
///
/// # Cancellation
/// As for [`rename`].
pub async fn remove_file(path: impl AsRef<Path>) -> io::Result<()> {
    let path = path.as_ref().to_owned();
    on_thread("remove_file", move || fs::remove_file(&path)).await
}

/// Creates a directory, and those above it that are missing. It may exist already.
///
/// # Cancellation
/// As for [`rename`].
pub async fn create_dir_all(path: impl AsRef<Path>) -> io::Result<()> {
    let path = path.as_ref().to_owned();
    on_thread("create_dir_all", move || fs::create_dir_all(&path)).await
}

/// Removes an empty directory.
///
/// # Cancellation
/// As for [`rename`].
pub async fn remove_dir(path: impl AsRef<Path>) -> io::Result<()> {
    let path = path.as_ref().to_owned();
    on_thread("remove_dir", move || fs::remove_dir(&path)).await
}
