//! One connection's work for one shard. It travels there and back, and its room is used again.

use crate::protocol::Reply;
use crate::store::{Action, Operation, Outcome, Store};
use std::collections::VecDeque;

/// A shard sends a lane back once its values come to this, so that a client which asks for much and
/// reads nothing holds little.
const MAX_VALUES: usize = 64 << 10;

/// How many entries are fetched from memory ahead of their operations.
const WARMED: usize = 64;

const FULL: &str = "OOM this key's shard is full; delete keys or raise --max-memory";

#[derive(Default)]
pub(crate) struct Lane {
    operations: VecDeque<Queued>,
    /// The key and the value of each operation, one after another.
    arguments: Vec<u8>,
    outcomes: VecDeque<Outcome>,
    /// The values that were found.
    values: Vec<u8>,
}

struct Queued {
    action: Action,
    hash: u32,
    /// Where its key starts, where its value starts, and where that ends.
    bounds: [usize; 3],
}

impl Lane {
    pub(crate) fn push(&mut self, Operation { action, hash, key, value }: Operation<'_>) {
        let start = self.arguments.len();
        self.arguments.extend_from_slice(key);
        self.arguments.extend_from_slice(value);
        let bounds = [start, start + key.len(), self.arguments.len()];
        self.operations.push_back(Queued { action, hash, bounds });
    }

    /// Whether it has run out of replies, and has operations left.
    pub(crate) fn needs_work(&self) -> bool {
        self.outcomes.is_empty() && !self.operations.is_empty()
    }

    pub(crate) fn work(&mut self, store: &mut Store) {
        self.values.clear();
        self.operations.iter().take(WARMED).for_each(|queued| store.warm(queued.hash));
        while self.values.len() < MAX_VALUES
            && let Some(Queued { action, hash, bounds }) = self.operations.pop_front()
        {
            let [key, value, end] = bounds;
            let (key, value) = (&self.arguments[key..value], &self.arguments[value..end]);
            let operation = Operation { action, hash, key, value };
            self.outcomes.push_back(store.apply(&operation, &mut self.values));
        }
        if self.operations.is_empty() {
            self.arguments.clear();
        }
    }

    /// The reply to the oldest operation, once the lane no longer [needs work](Self::needs_work).
    #[inline]
    pub(crate) fn next_reply(&mut self) -> Reply<'_> {
        match self.outcomes.pop_front().expect("each operation has one reply") {
            Outcome::Found(value) => Reply::Value(self.values[value].into()),
            Outcome::Missing => Reply::Missing,
            Outcome::Stored => Reply::Status("OK"),
            Outcome::Full => Reply::Error(FULL),
            Outcome::Deleted(was_there) => Reply::Count(was_there.into()),
        }
    }

    /// The bytes that it has allocated.
    pub(crate) fn room(&self) -> usize {
        self.operations.capacity() * size_of::<Queued>()
            + self.outcomes.capacity() * size_of::<Outcome>()
            + self.arguments.capacity()
            + self.values.capacity()
    }
}
