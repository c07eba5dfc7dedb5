//! Reading a file: from the page cache at once, and otherwise through a call.

use super::File;
use super::call;
use super::file::{PIECE, check_range};
use crate::buf::{Buf, Pool, aligned_chunk, heap_chunk};
use crate::context::Core;
use crate::driver::file::{Alignment, FileCall, OpenFile};
use crate::memory::Chunk;
use crate::task::yield_now;
use std::future::poll_fn;
use std::sync::Arc;
use std::{io, mem};

/// Other tasks get a turn before a larger piece than this is copied from the page cache.
const SMALL_PIECE: usize = 16 * 1024;

impl File {
    /// Reads up to one pool buffer from `offset`, or `None` at or past the end of the file.
    ///
    /// ```
    /// use ringfence::fs::{self, File};
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let dir = dir.path();
    /// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
    /// # let pool = s.pool();
    /// fs::write(dir.join("list"), "one\ntwo\n").await?;
    /// let file = File::open(dir.join("list")).await?;
    /// let (mut offset, mut lines) = (0, 0);
    /// while let Some(buf) = file.read_at(pool, offset).await? {
    ///     offset += buf.len() as u64;
    ///     lines += buf.iter().filter(|&&byte| byte == b'\n').count();
    /// }
    /// assert_eq!(lines, 2);
    /// # std::io::Result::Ok(()) }))?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Cancellation
    /// If it has begun, its scope waits for it. Nothing is consumed.
    pub async fn read_at<'s>(&self, pool: Pool<'s>, offset: u64) -> io::Result<Option<Buf<'s>>> {
        pool.room().await?;
        let len = pool.buffer_size();
        let chunk = match self.inner.direct {
            Some(direct) => read_direct(&self.inner, direct, Some(pool), offset, len).await?,
            None => read_once(&self.inner, pool.take(len)?.chunk, offset, len.min(PIECE)).await?,
        };
        Ok((!chunk.is_empty()).then(|| Buf::new(chunk)))
    }

    /// Reads exactly `len` bytes from `offset`, as one buffer of any size. The memory is taken at
    /// once, so bound a `len` that comes from outside.
    ///
    /// ```
    /// use ringfence::fs::{self, File};
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let dir = dir.path();
    /// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
    /// # let pool = s.pool();
    /// fs::write(dir.join("digits"), "0123456789").await?;
    /// let file = File::open(dir.join("digits")).await?;
    /// assert_eq!(&*file.read_exact_at(pool, 3, 5).await?, b"567");
    /// # std::io::Result::Ok(()) }))?;
    /// # std::io::Result::Ok(())
    /// ```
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
        let chunk = match self.inner.direct {
            Some(direct) => read_direct(&self.inner, direct, Some(pool), offset, len).await?,
            None => {
                let mut chunk = pool.take(len)?.chunk;
                // The usual case is made here, where it builds no further future.
                let is_tried = len <= SMALL_PIECE && self.inner.may_read_cached();
                if is_tried && self.inner.read_cached(&mut chunk, offset, len) {
                    chunk
                } else {
                    fill(&self.inner, chunk, offset, len, is_tried).await?
                }
            }
        };
        exactly(len, chunk).map(Buf::new)
    }

    /// Like [`read_exact_at`](Self::read_exact_at), for bytes that outlive their scope or leave the
    /// core. It costs a copy, and the memory counts against no pool.
    ///
    /// # Cancellation
    /// As for `read_exact_at`.
    pub async fn read_vec_at(&self, len: usize, offset: u64) -> io::Result<Vec<u8>> {
        poll_fn(|cx| Core::current().admit(cx)).await?;
        Ok(exactly(len, read_unpooled(&self.inner, offset, len).await?)?.to_vec())
    }
}

#[inline]
fn exactly(len: usize, chunk: Chunk) -> io::Result<Chunk> {
    if chunk.len() < len {
        let message = format!("the file ended after {} of {len} bytes", chunk.len());
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
    }
    Ok(chunk)
}

/// Reads `len` bytes, or as many as the file has, into memory that counts against no pool.
pub(super) async fn read_unpooled(
    file: &Arc<OpenFile>,
    offset: u64,
    len: usize,
) -> io::Result<Chunk> {
    match file.direct {
        Some(direct) => read_direct(file, direct, None, offset, len).await,
        None => fill(file, heap_chunk(len)?, offset, len, false).await,
    }
}

/// Reads until `chunk` has the `len` bytes from `offset`, or as many as the file has. `is_cold` says
/// that the page cache has just been tried. The caller has been admitted.
#[inline]
async fn fill(
    file: &Arc<OpenFile>,
    mut chunk: Chunk,
    offset: u64,
    len: usize,
    mut is_cold: bool,
) -> io::Result<Chunk> {
    while chunk.len() < len {
        let (done, end) = (chunk.len(), len.min(chunk.len() + PIECE));
        check_range(offset, end)?;
        let at = offset + done as u64;
        if !mem::take(&mut is_cold) && read_cached(file, &mut chunk, at, end - done).await? {
            if chunk.len() < end {
                break;
            }
            continue;
        }
        let (before, at) = (chunk.len(), offset + chunk.len() as u64);
        chunk = read_by_call(file, chunk, at, end - before).await?;
        // A direct read stops inside a block only at the end, and could not go on from there.
        if chunk.len() == before
            || file.direct.is_some_and(|it| !chunk.len().is_multiple_of(it.offset))
        {
            break;
        }
    }
    Ok(chunk)
}

/// Like [`fill`], by way of the whole blocks that hold the range. `pool` must have room.
async fn read_direct(
    file: &Arc<OpenFile>,
    alignment: Alignment,
    pool: Option<Pool<'_>>,
    offset: u64,
    len: usize,
) -> io::Result<Chunk> {
    check_range(offset, len)?;
    let skipped = offset as usize % alignment.offset;
    let whole = (skipped + len).next_multiple_of(alignment.offset);
    let chunk = aligned_chunk(whole, alignment.memory)?;
    pool.inspect(|pool| chunk.charge(pool.account));
    let mut chunk = fill(file, chunk, offset - skipped as u64, whole, false).await?;
    chunk.narrow(skipped.min(chunk.len())..(skipped + len).min(chunk.len()));
    Ok(chunk)
}

/// Reads up to `len` bytes into the empty `chunk`, with at most one call that may wait.
#[inline]
async fn read_once(
    file: &Arc<OpenFile>,
    mut chunk: Chunk,
    offset: u64,
    len: usize,
) -> io::Result<Chunk> {
    check_range(offset, len)?;
    if read_cached(file, &mut chunk, offset, len).await? {
        return Ok(chunk);
    }
    let done = chunk.len();
    read_by_call(file, chunk, offset + done as u64, len - done).await
}

/// [`OpenFile::read_cached`], if the file has that.
#[inline]
async fn read_cached(
    file: &OpenFile,
    into: &mut Chunk,
    offset: u64,
    len: usize,
) -> io::Result<bool> {
    if !file.may_read_cached() {
        return Ok(false);
    }
    if len > SMALL_PIECE {
        yield_now().await?;
    }
    Ok(file.read_cached(into, offset, len))
}

/// Appends up to `len` bytes to `into`, and none at the end of the file.
#[inline]
async fn read_by_call(
    file: &Arc<OpenFile>,
    into: Chunk,
    offset: u64,
    len: usize,
) -> io::Result<Chunk> {
    let (file, avoids_worker) = (file.clone(), file.direct.is_some());
    match call::run(FileCall::Read { file, offset, into, len, avoids_worker }).await? {
        (FileCall::Read { into, .. }, _) => Ok(into),
        _ => unreachable!("a call keeps its kind"),
    }
}
