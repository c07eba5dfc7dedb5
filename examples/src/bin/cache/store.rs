//! One core's keys and values.

use crate::protocol::Reply;
use bytes::Bytes;
use ringfence::time::now;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

/// What an entry is charged for its share of the tables, besides its key and its value.
const OVERHEAD: usize = 256;

pub(crate) struct Operation {
    pub(crate) key: Arc<[u8]>,
    action: Action,
}

pub(crate) enum Action {
    Get,
    Set { value: Bytes, expiry: Option<Instant> },
    Delete,
}

impl Operation {
    pub(crate) fn new(key: &[u8], action: Action) -> Operation {
        Operation { key: key.into(), action }
    }
}

struct Entry {
    value: Bytes,
    expiry: Option<Instant>,
}

impl Entry {
    fn is_live(&self) -> bool {
        self.expiry.is_none_or(|expiry| now() < expiry)
    }

    fn cost(&self, key: &[u8]) -> u64 {
        (key.len() + self.value.len() + OVERHEAD) as u64
    }
}

/// An expired entry is never seen, and is removed when its room is needed.
pub(crate) struct Store {
    entries: HashMap<Arc<[u8]>, Entry>,
    by_expiry: BTreeSet<(Instant, Arc<[u8]>)>,
    free: u64,
}

impl Store {
    pub(crate) fn new(room: u64) -> Store {
        Store { entries: HashMap::new(), by_expiry: BTreeSet::new(), free: room }
    }

    pub(crate) fn apply(&mut self, Operation { key, action }: Operation) -> Reply {
        match action {
            Action::Get => match self.entries.get(&key) {
                Some(entry) if entry.is_live() => Reply::Value(entry.value.clone()),
                _ => Reply::Missing,
            },
            Action::Set { value, expiry } => self.set(key, Entry { value, expiry }),
            Action::Delete => {
                Reply::Count(self.remove(&key).is_some_and(|entry| entry.is_live()).into())
            }
        }
    }

    fn set(&mut self, key: Arc<[u8]>, entry: Entry) -> Reply {
        let old = self.remove(&key);
        while self.free < entry.cost(&key) {
            match self.by_expiry.first().cloned() {
                Some((expiry, expired)) if expiry <= now() => drop(self.remove(&expired)),
                _ => {
                    if let Some(old) = old {
                        self.insert(key, old);
                    }
                    return Reply::Error(
                        "OOM this key's shard is full; delete keys or raise --max-memory",
                    );
                }
            }
        }
        self.insert(key, entry);
        Reply::Status("OK")
    }

    fn insert(&mut self, key: Arc<[u8]>, entry: Entry) {
        self.free -= entry.cost(&key);
        if let Some(expiry) = entry.expiry {
            self.by_expiry.insert((expiry, key.clone()));
        }
        self.entries.insert(key, entry);
    }

    fn remove(&mut self, key: &[u8]) -> Option<Entry> {
        let (key, entry) = self.entries.remove_entry(key)?;
        self.free += entry.cost(&key);
        if let Some(expiry) = entry.expiry {
            self.by_expiry.remove(&(expiry, key));
        }
        Some(entry)
    }
}
