//! Reading, writing and copying whole files.

use super::read::read_unpooled;
use super::{File, OpenOptions};
use crate::buf::Buf;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{io, mem};

/// How much is read at a time.
const STEP: usize = 256 * 1024;

/// Reads a whole file. The memory counts against no pool, so check the length of a file that comes
/// from outside.
///
/// ```
/// use ringfence::fs;
///
/// # let dir = tempfile::tempdir()?;
/// # let dir = dir.path();
/// # ringfence::Runtime::new()?.block_on(async {
/// fs::write(dir.join("note"), "hello").await?;
/// assert_eq!(fs::read(dir.join("note")).await?, b"hello");
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Cancellation
/// It stops after the piece that is being read.
pub async fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let (file, mut all) = (File::open(path).await?, Vec::new());
    // Only a hint: the files in `/proc` claim to be empty.
    let hint = file.inner.status_at_once().map_or(0, |status| status.size as usize);
    all.try_reserve_exact(hint)?;
    // A byte more than a small file has, so that one read finds its end.
    let mut step = if hint == 0 { STEP } else { STEP.min(hint + 1) };
    loop {
        let piece = read_unpooled(&file.inner, all.len() as u64, step).await?;
        all.try_reserve(piece.len())?;
        all.extend_from_slice(&piece);
        if piece.len() < mem::replace(&mut step, STEP) {
            return Ok(all);
        }
    }
}

/// Like [`read`], for text.
///
/// # Errors
/// `InvalidData` if it is not UTF-8.
///
/// # Cancellation
/// As for `read`.
pub async fn read_to_string(path: impl AsRef<Path>) -> io::Result<String> {
    String::from_utf8(read(&path).await?).map_err(|error| {
        let message = format!("{:?} is not UTF-8 text: {error}", path.as_ref());
        io::Error::new(io::ErrorKind::InvalidData, message)
    })
}

/// Creates or empties a file, and writes `contents` to it. It does not sync. To keep the old contents
/// until the new ones are safe, write another file and rename it, as [the module](super) shows.
///
/// # Cancellation
/// The file may be as it was, or hold any first part of `contents`.
pub async fn write<'s>(path: impl AsRef<Path>, contents: impl Into<Buf<'s>>) -> io::Result<()> {
    File::create(path).await?.write_all_at(contents, 0).await
}

/// Gives `to` the contents and the permissions of the file `from`, and returns its length. It does not
/// sync.
///
/// ```
/// use ringfence::fs;
///
/// # let dir = tempfile::tempdir()?;
/// # let dir = dir.path();
/// # ringfence::Runtime::new()?.block_on(async {
/// fs::write(dir.join("note"), "hello").await?;
/// assert_eq!(fs::copy(dir.join("note"), dir.join("backup")).await?, 5);
/// assert_eq!(fs::read_to_string(dir.join("backup")).await?, "hello");
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
/// `InvalidInput`, with nothing changed, if `from` is no regular file or is the same file as `to`.
///
/// # Cancellation
/// As for [`write()`].
pub async fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<u64> {
    let refuse = |why| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
    let source = File::open(from).await?;
    let original = source.metadata().await?;
    if !original.is_file() {
        return refuse("only a regular file can be copied");
    }
    let target = OpenOptions::new().write(true).create(true).mode(original.mode() & 0o777);
    let target = target.open(to).await?;
    let replaced = target.metadata().await?;
    if (replaced.dev(), replaced.ino()) == (original.dev(), original.ino()) {
        return refuse("copying a file onto itself would empty it: name another file");
    }
    if replaced.is_file() {
        target.set_permissions(original.permissions()).await?;
        target.set_len(0).await?;
    }
    let mut copied = 0;
    loop {
        let piece = read_unpooled(&source.inner, copied, STEP).await?;
        let len = piece.len();
        target.write_all_at(Buf::new(piece), copied).await?;
        copied += len as u64;
        if len < STEP {
            return Ok(copied);
        }
    }
}
