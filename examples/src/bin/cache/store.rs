//! One core's keys and values.

use crate::blocks::{Blocks, Chain};
use crate::protocol::Reply;
use bytes::Buf;
use hashbrown::HashTable;
use ringfence::time::now;
use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

/// What an entry is charged for its header, the rest of its last block and its share of the tables.
const OVERHEAD: usize = 256;

/// An entry is stored as the two lengths, the expiry, the key and the value.
const HEADER: usize = 16;

/// Nanoseconds since the store was made.
type Time = u64;
const NEVER: Time = Time::MAX;

pub(crate) struct Operation {
    pub(crate) key: Box<[u8]>,
    action: Action,
}

pub(crate) enum Action {
    Get,
    Set { value: Box<[u8]>, expiry: Option<Instant> },
    Delete,
}

impl Operation {
    pub(crate) fn new(key: &[u8], action: Action) -> Operation {
        Operation { key: key.into(), action }
    }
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
    fn cost(&self) -> u64 {
        (self.key_len + self.value_len + OVERHEAD) as u64
    }
}

/// An expired entry is never seen, and is removed when its room is needed.
pub(crate) struct Store {
    blocks: Blocks,
    entries: HashTable<Entry>,
    by_expiry: BTreeSet<(Time, Entry)>,
    hasher: RandomState,
    epoch: Instant,
    free: u64,
}

impl Store {
    pub(crate) fn new(room: u64) -> Store {
        Store {
            blocks: Blocks::new(),
            entries: HashTable::new(),
            by_expiry: BTreeSet::new(),
            hasher: RandomState::new(),
            epoch: now(),
            free: room.min(Blocks::MAX_BYTES),
        }
    }

    pub(crate) fn apply(&mut self, Operation { key, action }: Operation) -> Reply {
        let hash = self.hasher.hash_one(&key) as u32;
        let found = self.find(hash, &key);
        match action {
            Action::Get => found.map_or(Reply::Missing, |entry| Reply::Value(self.value(entry))),
            Action::Delete => Reply::Count(found.inspect(|&it| self.remove(it)).is_some().into()),
            Action::Set { value, expiry } => {
                let expiry = expiry.map_or(NEVER, |at| self.time(at));
                let header = Header { key_len: key.len(), value_len: value.len(), expiry };
                if !self.make_room(header.cost(), found) {
                    let full = "OOM this key's shard is full; delete keys or raise --max-memory";
                    return Reply::Error(full);
                }
                self.insert(hash, &header, &key, &value);
                Reply::Status("OK")
            }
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

    /// Frees `cost` bytes by removing what has expired, and then `old`. If that is not enough, `old` stays.
    fn make_room(&mut self, cost: u64, mut old: Option<Entry>) -> bool {
        while self.free + old.map_or(0, |old| self.header(old).cost()) < cost {
            match self.by_expiry.first() {
                Some(&(expiry, entry)) if self.has_passed(expiry) => {
                    old.take_if(|old| *old == entry);
                    self.remove(entry);
                }
                _ => return false,
            }
        }
        old.into_iter().for_each(|old| self.remove(old));
        true
    }

    fn insert(&mut self, hash: u32, header: &Header, key: &[u8], value: &[u8]) {
        let [key_len, value_len] = [key, value].map(|bytes| (bytes.len() as u32).to_le_bytes());
        let parts: [&[u8]; _] = [&key_len, &value_len, &header.expiry.to_le_bytes(), key, value];
        let entry = Entry { chain: self.blocks.store(&parts), hash };
        self.entries.insert_unique(spread(hash), entry, |entry| spread(entry.hash));
        if header.expiry != NEVER {
            self.by_expiry.insert((header.expiry, entry));
        }
        self.free -= header.cost();
    }

    fn remove(&mut self, entry: Entry) {
        let header = self.header(entry);
        if let Ok(place) = self.entries.find_entry(spread(entry.hash), |other| *other == entry) {
            place.remove();
        }
        self.by_expiry.remove(&(header.expiry, entry));
        self.blocks.release(entry.chain);
        self.free += header.cost();
    }

    fn header(&self, entry: Entry) -> Header {
        let mut bytes = self.blocks.read(entry.chain, 0..HEADER).next().expect("it has a block");
        let (key_len, value_len) = (bytes.get_u32_le() as usize, bytes.get_u32_le() as usize);
        Header { key_len, value_len, expiry: bytes.get_u64_le() }
    }

    fn value(&self, entry: Entry) -> Vec<u8> {
        let Header { key_len, value_len, .. } = self.header(entry);
        let (mut value, start) = (Vec::with_capacity(value_len), HEADER + key_len);
        self.blocks.read(entry.chain, start..start + value_len).for_each(|it| value.extend(it));
        value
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
