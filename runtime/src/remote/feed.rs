//! The latest values of a series, which every reader sees: what `watch` and `broadcast` share.

use super::Notify;
use crate::error::Cancelled;
use crate::task::cancellable;
use crate::util::lock;
use std::collections::VecDeque;
use std::future::ready;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

pub(super) struct Feed<T> {
    values: Mutex<Values<T>>,
    capacity: usize,
    changed: Notify,
    writers: AtomicUsize,
    readers: AtomicUsize,
}

struct Values<T> {
    /// Each in an `Arc`, so that none is cloned or dropped under the lock.
    kept: VecDeque<Arc<T>>,
    /// The number that the next value will have.
    end: u64,
}

impl<T> Feed<T> {
    pub(super) fn readers(&self) -> usize {
        self.readers.load(SeqCst)
    }

    pub(super) fn end(&self) -> u64 {
        lock(&self.values).end
    }

    /// The oldest value that is kept, and has `number` or a later one. It comes with its number.
    pub(super) fn at_or_after(&self, number: u64) -> Option<(u64, Arc<T>)> {
        let values = lock(&self.values);
        let first = values.end - values.kept.len() as u64;
        let number = number.max(first);
        Some((number, values.kept.get((number - first) as usize)?.clone()))
    }
}

pub(super) struct Writer<T>(pub(super) Arc<Feed<T>>);

impl<T> Writer<T> {
    pub(super) fn new(capacity: usize) -> Writer<T> {
        let values = Mutex::new(Values { kept: VecDeque::new(), end: 0 });
        let (writers, readers) = (1.into(), 0.into());
        Writer(Arc::new(Feed { values, capacity, changed: Notify::new(), writers, readers }))
    }

    /// Adds `value`, and returns the one that made room for it.
    pub(super) fn push(&self, value: T) -> Option<Arc<T>> {
        let (value, mut values) = (Arc::new(value), lock(&self.0.values));
        let oldest =
            if values.kept.len() == self.0.capacity { values.kept.pop_front() } else { None };
        values.kept.push_back(value);
        values.end += 1;
        drop(values);
        self.0.changed.notify_waiters();
        oldest
    }

    /// A reader of the values to come.
    pub(super) fn subscribe(&self) -> Reader<T> {
        Reader::new(&self.0, self.0.end())
    }
}

impl<T> Clone for Writer<T> {
    fn clone(&self) -> Writer<T> {
        self.0.writers.fetch_add(1, SeqCst);
        Writer(self.0.clone())
    }
}

impl<T> Drop for Writer<T> {
    fn drop(&mut self) {
        if self.0.writers.fetch_sub(1, SeqCst) == 1 {
            self.0.changed.notify_waiters();
        }
    }
}

pub(super) struct Reader<T> {
    pub(super) feed: Arc<Feed<T>>,
    /// The number of the first value that it has not seen.
    pub(super) next: u64,
}

impl<T> Reader<T> {
    fn new(feed: &Arc<Feed<T>>, next: u64) -> Reader<T> {
        feed.readers.fetch_add(1, SeqCst);
        Reader { feed: feed.clone(), next }
    }

    /// Waits for a value that it has not seen, and takes nothing. Gives false if none can come.
    pub(super) async fn wait(&self, name: &'static str) -> Result<bool, Cancelled> {
        cancellable(name, ready(())).await?;
        while self.feed.end() == self.next {
            let changed = self.feed.changed.notified_as(name);
            if self.feed.writers.load(SeqCst) == 0 || self.feed.end() > self.next {
                break;
            }
            changed.await?;
        }
        Ok(self.feed.end() > self.next)
    }
}

impl<T> Clone for Reader<T> {
    fn clone(&self) -> Reader<T> {
        Reader::new(&self.feed, self.next)
    }
}

impl<T> Drop for Reader<T> {
    fn drop(&mut self) {
        self.feed.readers.fetch_sub(1, SeqCst);
    }
}
