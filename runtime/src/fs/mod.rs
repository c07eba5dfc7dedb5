//! Files and directories. A file is read and written at an offset, with pool buffers.
//!
//! Calls fail as their namesakes in [`std::fs`] do, and with [`Cancelled`](crate::Cancelled).
//!
//! A disk cannot be interrupted. Cancelling a call that has begun makes its scope wait for it, and
//! if it succeeds, that is what it returns. In the simulator, each host has a disk in memory.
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
//!     fs::sync_dir(dir).await
//! }
//!
//! let dir = tempfile::tempdir()?;
//! ringfence::Runtime::new()?.block_on(replace(dir.path(), "state", "saved".into()))?;
//! assert_eq!(std::fs::read(dir.path().join("state"))?, b"saved");
//! # io::Result::Ok(())
//! ```

mod call;
mod file;
mod lock;
mod metadata;
mod names;
mod options;
mod read;
mod source;
mod threads;
mod whole;
mod write;

pub(crate) use file::check_range;
pub(crate) use source::{Piece, Source};

pub use file::File;
pub use metadata::{FileType, Metadata};
pub use names::{
    DirEntry, canonicalize, hard_link, read_dir, read_link, rename, symlink, sync_dir,
};
pub use names::{create_dir, create_dir_all, remove_dir, remove_dir_all, remove_file};
pub use names::{metadata, set_permissions, symlink_metadata, try_exists};
pub use options::OpenOptions;
pub use whole::{copy, read, read_to_string, write};
