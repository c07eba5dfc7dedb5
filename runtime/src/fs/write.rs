//! Writing to a file: at an offset, in pieces, or at its end as a whole.

use super::File;
use super::call;
use super::file::{PIECE, check_range};
use crate::buf::{Buf, aligned_chunk};
use crate::driver::Payload;
use crate::driver::file::{Alignment, FileCall};
use crate::memory::Chunk;
use std::collections::VecDeque;
use std::io;

impl File {
    /// Writes all of `buf` at `offset`. A gap past the end of the file reads as zeros.
    ///
    /// If the file was opened to [append](super::OpenOptions::append), `buf` goes to its end, as with
    /// [`append`](Self::append).
    ///
    /// # Errors
    /// `InvalidInput`, with nothing written, if [direct I/O](super::OpenOptions::direct) does not
    /// begin and end at a block.
    ///
    /// # Cancellation
    /// It stops after the piece of up to 1 MiB that is being written, so any first part of `buf`
    /// may be in the file. If the future is dropped, that piece may land until its scope returns:
    /// wait for that before writing to the same range again.
    pub async fn write_all_at<'s>(&self, buf: impl Into<Buf<'s>>, offset: u64) -> io::Result<()> {
        self.write_parts(parts([buf]), offset).await
    }

    /// Writes several buffers as one [`write_all_at`](Self::write_all_at), without joining them first.
    ///
    /// ```
    /// use ringfence::fs::{self, File};
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let dir = dir.path();
    /// # ringfence::Runtime::new()?.block_on(async {
    /// let file = File::create(dir.join("record")).await?;
    /// file.write_vectored_at(["head", "body"], 2).await?;
    /// assert_eq!(fs::read(dir.join("record")).await?, b"\0\0headbody");
    /// # std::io::Result::Ok(()) })?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Cancellation
    /// As for `write_all_at`.
    pub async fn write_vectored_at<'s>(
        &self,
        bufs: impl IntoIterator<Item: Into<Buf<'s>>>,
        offset: u64,
    ) -> io::Result<()> {
        self.write_parts(parts(bufs), offset).await
    }

    /// Writes all of `buf` at the end of the file, and returns the offset at which it begins. No other
    /// write splits it, even from another process. Linux writes up to 2 GiB that way. The offset is
    /// read from the descriptor's position, which nothing but this method may move meanwhile.
    ///
    /// ```
    /// use ringfence::fs::File;
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let dir = dir.path();
    /// # ringfence::Runtime::new()?.block_on(async {
    /// let log = File::create(dir.join("log")).await?;
    /// assert_eq!(log.append("first\n").await?, 0);
    /// assert_eq!(log.append("second\n").await?, 6);
    /// log.sync_data().await?;
    /// # std::io::Result::Ok(()) })?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    /// After an error, such as `StorageFull`, a first part of `buf` may be in the file.
    ///
    /// # Cancellation
    /// All of it is written, or none. If the future is dropped, it may land until its scope returns.
    pub async fn append<'s>(&self, buf: impl Into<Buf<'s>>) -> io::Result<u64> {
        self.append_parts(parts([buf])).await
    }

    /// Writes several buffers as one [`append`](Self::append).
    ///
    /// # Cancellation
    /// As for `append`.
    pub async fn append_vectored<'s>(
        &self,
        bufs: impl IntoIterator<Item: Into<Buf<'s>>>,
    ) -> io::Result<u64> {
        self.append_parts(parts(bufs)).await
    }

    async fn append_parts(&self, parts: VecDeque<Chunk>) -> io::Result<u64> {
        let len = parts.iter().map(Chunk::len).sum();
        if len == 0 {
            return Ok(self.metadata().await?.len());
        }
        if let Some(direct) = self.inner.direct {
            check_aligned(direct, self.metadata().await?.len(), len)?;
        }
        let (file, bytes) = (self.inner.clone(), Payload::gather(parts.into_iter()));
        match call::run(FileCall::Append { file, bytes, landed_at: 0 }).await? {
            (FileCall::Append { landed_at, .. }, _) => Ok(landed_at),
            _ => unreachable!("a call keeps its kind"),
        }
    }

    async fn write_parts(&self, mut rest: VecDeque<Chunk>, mut offset: u64) -> io::Result<()> {
        let len = rest.iter().map(Chunk::len).sum();
        check_range(offset, len)?;
        if self.inner.appends {
            return self.append_parts(rest).await.map(drop);
        }
        self.inner.direct.map_or(Ok(()), |direct| check_aligned(direct, offset, len))?;
        loop {
            let (file, bytes) = (self.inner.clone(), next_piece(&rest, self.inner.direct)?);
            let (_, count) = call::run(FileCall::Write { file, offset, bytes }).await?;
            advance(&mut rest, count);
            offset += count as u64;
            match (rest.is_empty(), count) {
                (true, _) => return Ok(()),
                (false, 0) => return Err(io::ErrorKind::WriteZero.into()),
                (false, _) => {}
            }
        }
    }
}

/// The buffers that are not empty.
fn parts<'s>(bufs: impl IntoIterator<Item: Into<Buf<'s>>>) -> VecDeque<Chunk> {
    bufs.into_iter().map(|buf| buf.into().chunk).filter(|part| !part.is_empty()).collect()
}

fn check_aligned(
    Alignment { offset: block, .. }: Alignment,
    offset: u64,
    len: usize,
) -> io::Result<()> {
    if (offset as usize | len).is_multiple_of(block) {
        return Ok(());
    }
    let message = format!(
        "a direct write must begin and end at a multiple of {block} bytes, and this one has {len} \
         bytes at offset {offset}: pad it, or open the file without `direct`"
    );
    Err(io::Error::new(io::ErrorKind::InvalidInput, message))
}

/// The start of `rest`, up to one piece. It is a copy if the kernel would not take it as it lies.
fn next_piece(rest: &VecDeque<Chunk>, direct: Option<Alignment>) -> io::Result<Payload> {
    let views = || {
        rest.iter().scan(PIECE, |room, part| {
            let mut view = (*room > 0).then(|| part.clone())?;
            view.narrow(0..part.len().min(*room));
            *room -= view.len();
            Some(view)
        })
    };
    let is_misaligned = |view: Chunk| {
        direct.is_some_and(|it| {
            !view.as_ptr().addr().is_multiple_of(it.memory) || !view.len().is_multiple_of(it.offset)
        })
    };
    let count = views().count();
    if count > libc::UIO_MAXIOV as usize || views().any(is_misaligned) {
        let len = views().map(|view| view.len()).sum();
        let mut copy = aligned_chunk(len, direct.map_or(1, |direct| direct.memory))?;
        views().for_each(|view| _ = copy.append(&view));
        return Ok(Payload::One(copy));
    }
    Ok(views().next().filter(|_| count == 1).map_or_else(|| Payload::gather(views()), Payload::One))
}

fn advance(rest: &mut VecDeque<Chunk>, mut count: usize) {
    while let Some(written) = rest.pop_front_if(|part| part.len() <= count) {
        count -= written.len();
    }
    rest.front_mut().into_iter().for_each(|part| part.advance(count));
}
