//! Memory that cannot fragment: byte strings of any length, in chains of equal blocks.
//!
//! With an allocation for each value, the holes that small values leave are of no use to larger
//! ones, and the process grows to several times what it stores. Here any free block serves any value.

use std::iter;
use std::ops::Range;

const BLOCK_BYTES: usize = 124;
/// Blocks are allocated this many at a time, and kept.
const PAGE_BLOCKS: usize = 512;

/// Names a string, by the number of its first block.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Chain(u32);

const END: Chain = Chain(u32::MAX);

/// Exactly two cache lines.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Block {
    bytes: [u8; BLOCK_BYTES],
    next: Chain,
}

pub(crate) struct Blocks {
    pages: Vec<Vec<Block>>,
    free: Chain,
}

impl Blocks {
    /// What it can hold with room to spare, since blocks have 32-bit numbers.
    pub(crate) const MAX_BYTES: u64 = 256 << 30;

    pub(crate) fn new() -> Blocks {
        Blocks { pages: Vec::new(), free: END }
    }

    /// Stores `parts` as one string.
    pub(crate) fn store(&mut self, parts: &[&[u8]]) -> Chain {
        let first = self.take_free();
        let (mut last, mut used) = (first, 0);
        for mut part in parts.iter().copied() {
            while !part.is_empty() {
                if used == BLOCK_BYTES {
                    let next = self.take_free();
                    self.block_mut(last).next = next;
                    (last, used) = (next, 0);
                }
                let (piece, rest) = part.split_at(part.len().min(BLOCK_BYTES - used));
                self.block_mut(last).bytes[used..][..piece.len()].copy_from_slice(piece);
                (part, used) = (rest, used + piece.len());
            }
        }
        first
    }

    /// Changes a string, which keeps its name.
    pub(crate) fn replace(&mut self, chain: Chain, parts: &[&[u8]]) {
        self.release(chain);
        let stored = self.store(parts);
        debug_assert!(stored == chain, "the block that was freed last is used first");
    }

    /// The first block of a string, which may go on past its end.
    pub(crate) fn start(&self, chain: Chain) -> &[u8; BLOCK_BYTES] {
        &self.block(chain).bytes
    }

    /// The bytes of a string that lie in `range`, in pieces.
    pub(crate) fn read(&self, chain: Chain, range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        let starts = (0..range.end).step_by(BLOCK_BYTES);
        starts.zip(self.links(chain)).filter_map(move |(start, link)| {
            let within = range.start.saturating_sub(start)..BLOCK_BYTES.min(range.end - start);
            self.block(link).bytes.get(within)
        })
    }

    pub(crate) fn release(&mut self, chain: Chain) {
        let last = self.links(chain).last().unwrap_or(chain);
        self.block_mut(last).next = self.free;
        self.free = chain;
    }

    fn links(&self, chain: Chain) -> impl Iterator<Item = Chain> {
        iter::successors(Some(chain), |&link| Some(self.block(link).next).filter(|&it| it != END))
    }

    fn take_free(&mut self) -> Chain {
        if self.free == END {
            let first = (self.pages.len() * PAGE_BLOCKS) as u32;
            let links = (first + 1..first + PAGE_BLOCKS as u32).map(Chain).chain([END]);
            self.pages.push(links.map(|next| Block { bytes: [0; BLOCK_BYTES], next }).collect());
            self.free = Chain(first);
        }
        let taken = self.free;
        self.free = std::mem::replace(&mut self.block_mut(taken).next, END);
        taken
    }

    fn block(&self, Chain(number): Chain) -> &Block {
        &self.pages[number as usize / PAGE_BLOCKS][number as usize % PAGE_BLOCKS]
    }

    fn block_mut(&mut self, Chain(number): Chain) -> &mut Block {
        &mut self.pages[number as usize / PAGE_BLOCKS][number as usize % PAGE_BLOCKS]
    }
}
