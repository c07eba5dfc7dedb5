//! Buffers, and the scoped pools that they come from.

use crate::context::Core;
use crate::driver::file::Alignment;
use crate::error::Cancelled;
use crate::memory::{Chunk, PoolAccount};
use crate::task::cancellable;
use crate::tree::NodeId;
use bytes::Bytes;
use std::marker::PhantomData;
use std::ops::{Bound, Deref, RangeBounds};
use std::rc::Rc;
use std::{fmt, io};

/// A scope's share of its core's buffers, from [`Scope::pool`](crate::Scope::pool).
///
/// It is bounded by [`ScopeBuilder::buffer_limit`](crate::ScopeBuilder::buffer_limit), of this scope
/// and of every scope around it. At a limit, receiving and allocating wait, so a task that holds
/// buffers while it waits for more can deadlock.
///
/// ```
/// let work = ringfence::scope("work").buffer_limit(8).fail_fast(async |s| {
///     let buf = s.pool().alloc().await?;
///     assert_eq!((buf.room(), s.pool().held()), (s.pool().buffer_size(), 1));
///     drop(buf);
///     assert_eq!(s.pool().held(), 0);
///     std::io::Result::Ok(())
/// });
/// ringfence::Runtime::new()?.block_on(work)?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Copy)]
pub struct Pool<'s> {
    pub(crate) account: &'s Rc<PoolAccount>,
    /// The scope, under which a standing receive stays armed between calls.
    pub(crate) owner: NodeId,
}

impl<'s> Pool<'s> {
    /// Takes an empty buffer with room for [`buffer_size`](Self::buffer_size) bytes, waiting while
    /// the pool is at its limit.
    ///
    /// # Cancellation
    /// Nothing is taken.
    pub async fn alloc(self) -> Result<Buf<'s>, Cancelled> {
        self.room().await?;
        Ok(self.hand_out(self.account.take_block()))
    }

    /// Takes an empty buffer with room for at least `len` bytes, which a file that is open for
    /// [direct I/O](crate::fs::OpenOptions::direct) can write without a copy. It counts as one
    /// buffer. To use it again, [`truncate`](Buf::truncate) it: `clear` gives up the alignment.
    ///
    /// # Errors
    /// `OutOfMemory` if there is no such room.
    ///
    /// # Cancellation
    /// Nothing is taken.
    pub async fn alloc_aligned(self, len: usize) -> io::Result<Buf<'s>> {
        self.room().await?;
        Ok(self.hand_out(aligned_chunk(len, Alignment::USUAL)?))
    }

    /// How many bytes each buffer holds: [`Builder::buffer_size`](crate::Builder::buffer_size).
    #[must_use]
    pub fn buffer_size(self) -> usize {
        self.account.block_size()
    }

    /// How many buffers count against this pool now. If it has a limit or a reservation, that
    /// includes those of the pools inside it.
    #[must_use]
    pub fn held(self) -> usize {
        self.account.held()
    }

    /// Waits until there is room for one more buffer.
    pub(crate) async fn room(self) -> Result<(), Cancelled> {
        cancellable("pool", self.account.room(1)).await
    }

    /// Takes an empty buffer for at least `len` bytes, from the heap if a block is too small. The
    /// pool must have room.
    #[inline]
    pub(crate) fn take(self, len: usize) -> io::Result<Buf<'s>> {
        if len <= self.buffer_size() {
            return Ok(self.hand_out(self.account.take_block()));
        }
        Ok(self.hand_out(heap_chunk(len)?))
    }

    /// Charges a chunk to the pool, which must have room.
    #[inline]
    pub(crate) fn hand_out(self, chunk: Chunk) -> Buf<'s> {
        chunk.charge(self.account);
        Buf::new(chunk)
    }
}

/// An empty chunk with room for `len` bytes, which counts against no pool.
pub(crate) fn heap_chunk(len: usize) -> io::Result<Chunk> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len)?;
    Ok(bytes.into())
}

/// The same, starting at a page and at a multiple of `alignment`.
pub(crate) fn aligned_chunk(len: usize, alignment: usize) -> io::Result<Chunk> {
    let alignment = alignment.max(Alignment::USUAL);
    let padded = len.saturating_add(alignment);
    let block = Core::current().driver().padded_block(padded);
    let mut chunk = block.map_or_else(|| heap_chunk(padded), Ok)?;
    chunk.skip(chunk.as_ptr().addr().wrapping_neg() & (alignment - 1));
    Ok(chunk)
}

impl fmt::Debug for Pool<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("held", &self.held()).finish_non_exhaustive()
    }
}

/// Bytes that go into I/O by value, and return to their pool when the last view is dropped.
///
/// Cloning and slicing copy nothing: the views share one buffer, which counts once against its
/// pool. Only a buffer that is not shared can be written to, and it never grows. A buffer cannot
/// leave its scope; [`to_vec`](slice::to_vec) makes a copy that can.
///
/// ```
/// use std::io::Write;
///
/// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
/// # let pool = s.pool();
/// let mut line = pool.alloc().await?;
/// write!(line, "GET {}", 42)?;
/// let verb = line.slice(..3);
/// line.advance(4);
/// assert_eq!((&*verb, &*line), (&b"GET"[..], &b"42"[..]));
/// assert_eq!(pool.held(), 1);
/// # std::io::Result::Ok(()) }))?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct Buf<'s> {
    pub(crate) chunk: Chunk,
    scope: PhantomData<&'s ()>,
}

impl<'s> Buf<'s> {
    #[inline]
    pub(crate) fn new(chunk: Chunk) -> Buf<'s> {
        Buf { chunk, scope: PhantomData }
    }

    /// How many more bytes can be appended. It is 0 while the buffer is shared.
    #[must_use]
    pub fn room(&self) -> usize {
        self.chunk.room()
    }

    /// Appends as much of `bytes` as there is room for, and returns how much that was.
    #[must_use = "bytes that did not fit were not appended"]
    pub fn append(&mut self, bytes: &[u8]) -> usize {
        self.chunk.append(bytes)
    }

    /// Appends up to `count` zeros and returns them, for an encoder to write over.
    pub fn append_zeros(&mut self, count: usize) -> &mut [u8] {
        let start = self.len();
        self.chunk.append_zeros(count);
        self.chunk.get_mut().map_or(&mut [], |bytes| &mut bytes[start..])
    }

    /// The bytes for writing, unless the buffer is shared or was made from `Bytes` or a static.
    #[must_use]
    pub fn get_mut(&mut self) -> Option<&mut [u8]> {
        self.chunk.get_mut()
    }

    /// Another view, of `range`.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Buf<'s> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        let mut view = self.clone();
        view.chunk.narrow(start..end);
        view
    }

    /// Drops the first `count` bytes from this view.
    ///
    /// # Panics
    /// If it has fewer.
    pub fn advance(&mut self, count: usize) {
        self.chunk.advance(count);
    }

    /// Keeps at most the first `len` bytes in this view.
    pub fn truncate(&mut self, len: usize) {
        self.chunk.narrow(0..len.min(self.len()));
    }

    /// Empties this view. If the buffer is not shared, all its room is there again.
    pub fn clear(&mut self) {
        self.chunk.clear();
    }
}

impl Deref for Buf<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.chunk
    }
}

impl AsRef<[u8]> for Buf<'_> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// Writes are short when the room runs out, so `write_all` and `write!` fail with `WriteZero`.
impl io::Write for Buf<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.append(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Shows the length alone, so that no payload gets into a log.
impl fmt::Debug for Buf<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buf").field("len", &self.len()).finish_non_exhaustive()
    }
}

impl From<Vec<u8>> for Buf<'_> {
    fn from(bytes: Vec<u8>) -> Self {
        Buf::new(bytes.into())
    }
}

impl From<String> for Buf<'_> {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<Bytes> for Buf<'_> {
    fn from(bytes: Bytes) -> Self {
        Buf::new(bytes.into())
    }
}

impl From<&'static [u8]> for Buf<'_> {
    fn from(bytes: &'static [u8]) -> Self {
        Bytes::from_static(bytes).into()
    }
}

impl<const N: usize> From<&'static [u8; N]> for Buf<'_> {
    fn from(bytes: &'static [u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

impl From<&'static str> for Buf<'_> {
    fn from(text: &'static str) -> Self {
        text.as_bytes().into()
    }
}
