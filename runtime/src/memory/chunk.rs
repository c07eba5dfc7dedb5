//! Blocks of memory, and counted views into them.

use super::PoolAccount;
use bytes::Bytes;
use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;
use std::ops::{Deref, Range};
use std::rc::{Rc, Weak};

/// A core's cache of equal blocks. The one freed last is used first, while it is still warm.
pub(crate) struct Arena {
    block_size: usize,
    cache_limit: usize,
    cache: RefCell<Vec<Rc<Block>>>,
    /// Buffers that are charged to any pool of this core.
    pub(super) held: Cell<usize>,
}

impl Arena {
    pub(crate) fn new(block_size: usize, cache_limit: usize) -> Rc<Arena> {
        Rc::new(Arena { block_size, cache_limit, cache: RefCell::default(), held: Cell::new(0) })
    }

    pub(crate) fn block_size(&self) -> usize {
        self.block_size
    }

    pub(crate) fn held(&self) -> usize {
        self.held.get()
    }

    /// Frees the blocks that are cached.
    pub(crate) fn clear(&self) {
        self.cache.borrow_mut().clear();
    }

    /// An empty chunk with a whole block to itself.
    #[inline]
    pub(crate) fn take(self: &Rc<Self>) -> Chunk {
        self.take_cached().unwrap_or_else(|| self.new_block(None))
    }

    #[inline]
    pub(crate) fn take_cached(&self) -> Option<Chunk> {
        Some(Chunk { block: self.cache.borrow_mut().pop()?, start: 0, end: 0 })
    }

    /// A new block, which keeps `number` for as long as it lives.
    pub(crate) fn numbered_block(self: &Rc<Self>, number: u16) -> Chunk {
        self.new_block(Some(number))
    }

    /// The number of the block of `chunk`, if it got one from this arena.
    #[inline]
    pub(crate) fn number_of(self: &Rc<Self>, chunk: &Chunk) -> Option<u16> {
        chunk.block.number.filter(|_| chunk.block.home.as_ptr() == Rc::as_ptr(self))
    }

    fn new_block(self: &Rc<Self>, number: Option<u16>) -> Chunk {
        let storage = Storage::Vec(Vec::with_capacity(self.block_size));
        let block = Block { storage, home: Rc::downgrade(self), number, charge: Cell::new(None) };
        Chunk { block: Rc::new(block), start: 0, end: 0 }
    }
}

enum Storage {
    Vec(Vec<u8>),
    Bytes(Bytes),
}

struct Block {
    storage: Storage,
    home: Weak<Arena>,
    number: Option<u16>,
    /// The pool that this block counts against, while a user holds it.
    charge: Cell<Option<Rc<PoolAccount>>>,
}

impl Block {
    /// One that belongs to no arena.
    fn new(storage: Storage) -> Rc<Block> {
        Rc::new(Block { storage, home: Weak::new(), number: None, charge: Cell::new(None) })
    }
}

/// A range of bytes in a block. Clones share the block, and only a sole owner can write to it.
///
/// Dropping the last view can run user code: a pool's waiter, or the owner of a `Bytes`.
#[derive(Clone)]
pub(crate) struct Chunk {
    block: Rc<Block>,
    start: usize,
    end: usize,
}

impl Chunk {
    /// Counts the block against `share` until its last view is dropped.
    #[inline]
    pub(crate) fn charge(&self, account: &Rc<PoolAccount>) {
        account.acquire();
        let previous = self.block.charge.replace(Some(account.clone()));
        debug_assert!(previous.is_none(), "a block is handed out once");
    }

    /// Narrows the view to `range`, which is relative to it.
    #[inline]
    pub(crate) fn narrow(&mut self, range: Range<usize>) {
        let len = self.end - self.start;
        assert!(
            range.start <= range.end && range.end <= len,
            "{range:?} is outside a buffer of {len} bytes"
        );
        (self.start, self.end) = (self.start + range.start, self.start + range.end);
    }

    #[inline]
    pub(crate) fn advance(&mut self, count: usize) {
        self.narrow(count..self.end - self.start);
    }

    /// The same as the slice's, without a look at the block.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub(crate) fn clear(&mut self) {
        (self.start, self.end) = (0, 0);
    }

    /// How many more bytes can be appended.
    pub(crate) fn room(&self) -> usize {
        match &self.block.storage {
            Storage::Vec(vec) if Rc::strong_count(&self.block) == 1 => vec.capacity() - self.end,
            _ => 0,
        }
    }

    /// The block's vector, cut off at the end of this view, if nothing else shares it.
    #[inline]
    fn vec_mut(&mut self) -> Option<&mut Vec<u8>> {
        let Storage::Vec(vec) = &mut Rc::get_mut(&mut self.block)?.storage else { return None };
        vec.truncate(self.end);
        Some(vec)
    }

    pub(crate) fn get_mut(&mut self) -> Option<&mut [u8]> {
        let start = self.start;
        self.vec_mut().map(|vec| &mut vec[start..])
    }

    /// Appends as much of `bytes` as fits, and returns how much that was.
    pub(crate) fn append(&mut self, bytes: &[u8]) -> usize {
        let count = bytes.len().min(self.room());
        self.vec_mut().into_iter().for_each(|vec| vec.extend_from_slice(&bytes[..count]));
        self.end += count;
        count
    }

    /// Appends up to `count` zeros, and returns how many fitted.
    pub(crate) fn append_zeros(&mut self, count: usize) -> usize {
        let count = count.min(self.room());
        self.vec_mut().into_iter().for_each(|vec| vec.resize(vec.len() + count, 0));
        self.end += count;
        count
    }

    /// Moves an empty view `count` bytes on. Only bytes that the block has never held are written.
    pub(crate) fn skip(&mut self, count: usize) {
        let end = self.end + count;
        match &self.block.storage {
            Storage::Vec(vec) if end <= vec.len() => self.end = end,
            _ => _ = self.append_zeros(count),
        }
        self.start = self.end;
    }

    /// The room after the view, for the kernel to fill. It stays in place when the chunk moves.
    #[inline]
    pub(crate) fn spare(&mut self) -> &mut [MaybeUninit<u8>] {
        self.vec_mut().map_or(&mut [], Vec::spare_capacity_mut)
    }

    /// Extends the view over bytes that the kernel wrote.
    ///
    /// # Safety
    /// The first `count` bytes of [`spare`](Self::spare) must have been written.
    #[inline]
    pub(crate) unsafe fn assume_filled(&mut self, count: usize) {
        let vec = self.vec_mut().expect("only an unshared block has spare room");
        assert!(count <= vec.capacity() - vec.len());
        // SAFETY: within the capacity, as just checked, and initialised, as the caller promises.
        unsafe { vec.set_len(vec.len() + count) };
        self.end += count;
    }
}

impl Deref for Chunk {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.block.storage {
            Storage::Vec(vec) => &vec[self.start..self.end],
            Storage::Bytes(bytes) => &bytes[self.start..self.end],
        }
    }
}

impl From<Vec<u8>> for Chunk {
    fn from(vec: Vec<u8>) -> Chunk {
        Chunk { start: 0, end: vec.len(), block: Block::new(Storage::Vec(vec)) }
    }
}

impl From<Bytes> for Chunk {
    fn from(bytes: Bytes) -> Chunk {
        Chunk { start: 0, end: bytes.len(), block: Block::new(Storage::Bytes(bytes)) }
    }
}

impl Drop for Chunk {
    #[inline]
    fn drop(&mut self) {
        if Rc::strong_count(&self.block) > 1 {
            return;
        }
        // The pool goes first: its waiter may take a block, and this one is not unshared yet.
        if let Some(account) = self.block.charge.take() {
            account.release();
        }
        if let Some(arena) = self.block.home.upgrade() {
            let mut cache = arena.cache.borrow_mut();
            if cache.len() < arena.cache_limit {
                cache.push(self.block.clone());
            }
        }
    }
}
