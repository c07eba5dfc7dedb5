//! One core's keys and values.

use crate::blocks::{Blocks, Chain};
use bytes::{Buf, BufMut};
use hashbrown::HashTable;
use ringfence::time::now;
use std::collections::BTreeSet;
use std::hint::black_box;
use std::ops::Range;
use std::time::Instant;

/// What an entry is charged for its header, the rest of its last block and its share of the tables.
const OVERHEAD: usize = 256;

/// An entry is stored as the two lengths, the expiry, the key and the value.
const HEADER: usize = 16;

/// Nanoseconds since the store was made.
type Time = u64;
const NEVER: Time = Time::MAX;

pub(crate) struct Operation<'a> {
    pub(crate) action: Action,
    /// Of the key.
    pub(crate) hash: u32,
    pub(crate) key: &'a [u8],
    /// Empty, but for [`Action::Set`].
    pub(crate) value: &'a [u8],
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Get,
    Set { expiry: Option<Instant> },
    Delete,
}

pub(crate) enum Outcome {
    /// Where the value was copied to.
    Found(Range<usize>),
    Missing,
    Stored,
    Full,
    Deleted(bool),
}

/// All that the tables hold of an entry, so that they stay small beside the blocks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    chain: Chain,
    hash: u32,
}

struct Header {
    key_len: usize,
    value_len: usize,
    expiry: Time,
}

impl Header {
    fn to_bytes(&self) -> [u8; HEADER] {
        let mut bytes = [0; HEADER];
        let mut rest = bytes.as_mut_slice();
        rest.put_u32_le(self.key_len as u32);
        rest.put_u32_le(self.value_len as u32);
        rest.put_u64_le(self.expiry);
        bytes
    }

    fn cost(&self) -> u64 {
        (self.key_len + self.value_len + OVERHEAD) as u64
    }
}

/// An expired entry is never seen, and is removed when its room is needed.
pub(crate) struct Store {
    blocks: Blocks,
    entries: HashTable<Entry>,
    by_expiry: BTreeSet<(Time, Entry)>,
    epoch: Instant,
    free: u64,
}

impl Store {
    pub(crate) fn new(room: u64) -> Store {
        Store {
            blocks: Blocks::new(),
            entries: HashTable::new(),
            by_expiry: BTreeSet::new(),
            epoch: now(),
            free: room.min(Blocks::MAX_BYTES),
        }
    }

    /// A value that it finds is appended to `values`.
    pub(crate) fn apply(&mut self, operation: &Operation<'_>, values: &mut Vec<u8>) -> Outcome {
        let &Operation { action, hash, key, value } = operation;
        let mut found = self.find(hash, key);
        match action {
            Action::Get => {
                found.map_or(Outcome::Missing, |it| Outcome::Found(self.copy(it, values)))
            }
            Action::Delete => Outcome::Deleted(found.inspect(|&it| self.remove(it)).is_some()),
            Action::Set { expiry } => {
                let expiry = expiry.map_or(NEVER, |at| self.time(at));
                let header = Header { key_len: key.len(), value_len: value.len(), expiry };
                if !self.make_room(header.cost(), &mut found) {
                    return Outcome::Full;
                }
                self.put(found, &header, operation);
                Outcome::Stored
            }
        }
    }

    /// Brings the entry with this hash into the processor's cache. A run of these calls waits for
    /// memory once, where operations would each wait in turn.
    #[inline]
    pub(crate) fn warm(&self, hash: u32) {
        if let Some(entry) = self.entries.find(spread(hash), |entry| entry.hash == hash) {
            let block = self.blocks.start(entry.chain);
            black_box((block[0], block[block.len() - 1]));
        }
    }

    /// The entry of `key`. One that has expired is removed instead.
    fn find(&mut self, hash: u32, key: &[u8]) -> Option<Entry> {
        let has_key = |entry: &Entry| {
            let stored = || self.blocks.read(entry.chain, HEADER..HEADER + key.len());
            entry.hash == hash
                && self.header(*entry).key_len == key.len()
                && stored().try_fold(key, |rest, piece| rest.strip_prefix(piece)).is_some()
        };
        let entry = *self.entries.find(spread(hash), has_key)?;
        if self.has_passed(self.header(entry).expiry) {
            self.remove(entry);
            return None;
        }
        Some(entry)
    }

    /// Removes what has expired, until `cost` bytes fit in place of `old`. That may be among them.
    fn make_room(&mut self, cost: u64, old: &mut Option<Entry>) -> bool {
        while self.free + old.map_or(0, |old| self.header(old).cost()) < cost {
            match self.by_expiry.first() {
                Some(&(expiry, entry)) if self.has_passed(expiry) => {
                    old.take_if(|old| *old == entry);
                    self.remove(entry);
                }
                _ => return false,
            }
        }
        true
    }

    fn put(&mut self, old: Option<Entry>, header: &Header, operation: &Operation<'_>) {
        let &Operation { hash, key, value, .. } = operation;
        let parts = [&header.to_bytes(), key, value];
        let entry = if let Some(entry) = old {
            self.stop_counting(entry);
            self.blocks.replace(entry.chain, &parts);
            entry
        } else {
            let entry = Entry { chain: self.blocks.store(&parts), hash };
            self.entries.insert_unique(spread(hash), entry, |entry| spread(entry.hash));
            entry
        };
        if header.expiry != NEVER {
            self.by_expiry.insert((header.expiry, entry));
        }
        self.free -= header.cost();
    }

    fn remove(&mut self, entry: Entry) {
        if let Ok(place) = self.entries.find_entry(spread(entry.hash), |other| *other == entry) {
            place.remove();
        }
        self.stop_counting(entry);
        self.blocks.release(entry.chain);
    }

    /// Forgets an entry's expiry and its cost.
    fn stop_counting(&mut self, entry: Entry) {
        let header = self.header(entry);
        if header.expiry != NEVER {
            self.by_expiry.remove(&(header.expiry, entry));
        }
        self.free += header.cost();
    }

    fn header(&self, entry: Entry) -> Header {
        let mut bytes = self.blocks.start(entry.chain).as_slice();
        let (key_len, value_len) = (bytes.get_u32_le() as usize, bytes.get_u32_le() as usize);
        Header { key_len, value_len, expiry: bytes.get_u64_le() }
    }

    fn copy(&self, entry: Entry, values: &mut Vec<u8>) -> Range<usize> {
        let Header { key_len, value_len, .. } = self.header(entry);
        let (start, before) = (HEADER + key_len, values.len());
        values.reserve(value_len);
        self.blocks.read(entry.chain, start..start + value_len).for_each(|it| values.extend(it));
        before..values.len()
    }

    fn time(&self, at: Instant) -> Time {
        (at - self.epoch).as_nanos().try_into().unwrap_or(NEVER)
    }

    fn has_passed(&self, expiry: Time) -> bool {
        expiry != NEVER && expiry <= self.time(now())
    }
}

/// The table uses both ends of a 64-bit hash.
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
