//! The requests in flight, and what has been heard of them.

use super::{OpId, Request};
use crate::memory::Chunk;
use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;

/// Takes what a request brings, whether or not a future still waits for it. It is never called
/// while the driver is borrowed.
pub(crate) trait Sink {
    /// Bytes from a [`Request::Recv`].
    #[inline]
    fn received(&self, _bytes: Chunk) {}

    /// The request is back, with a count or a negated error number.
    fn ended(&self, request: Request, result: i32);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The backend has not been given it yet.
    Queued,
    InFlight,
    /// Its final completion is in [`Table::events`].
    Ended,
}

pub(super) struct Entry {
    pub(super) request: Request,
    pub(super) sink: Rc<dyn Sink>,
    /// The submitter's own name for it.
    pub(super) tag: u32,
    pub(super) stage: Stage,
    pub(super) cancelled: bool,
    generation: u32,
}

pub(super) enum Event {
    Received(Chunk),
    Ended(i32),
}

#[derive(Default)]
pub(crate) struct Table {
    /// Not a `Slab`, which moves an entry twice on its way in.
    entries: Vec<Option<Entry>>,
    vacant: Vec<u32>,
    generation: u32,
    pub(super) events: VecDeque<(OpId, Event)>,
}

/// What a backend uses.
impl Table {
    /// A request that is in flight.
    #[inline]
    pub(super) fn request(&mut self, id: OpId) -> &mut Request {
        &mut self.get(id).expect("a request stays until its final completion").request
    }

    /// Passes on bytes that a receive has brought, before its end.
    #[inline]
    pub(super) fn received(&mut self, id: OpId, bytes: Chunk) {
        self.events.push_back((id, Event::Received(bytes)));
    }

    /// Records the final completion: a count, or a negated error number.
    #[inline]
    pub(super) fn end(&mut self, id: OpId, result: i32) {
        self.get(id).expect("a request ends once").stage = Stage::Ended;
        self.events.push_back((id, Event::Ended(result)));
    }
}

/// What the driver uses.
impl Table {
    pub(super) fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    pub(super) fn insert(
        &mut self,
        tag: u32,
        sink: Rc<dyn Sink>,
        request: impl FnOnce() -> Request,
    ) -> (OpId, &'static str) {
        self.generation = self.generation.wrapping_add(1);
        let key = self.vacant.pop().unwrap_or_else(|| self.grow());
        let (generation, slot, request) =
            (self.generation, &mut self.entries[key as usize], request());
        let name = request.name();
        let entry =
            Entry { request, sink, tag, stage: Stage::Queued, cancelled: false, generation };
        // A vacant slot has nothing to drop.
        mem::forget(slot.replace(entry));
        (OpId { generation, key }, name)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.entries.push(None);
        self.entries.len() as u32 - 1
    }

    #[inline]
    pub(super) fn get(&mut self, id: OpId) -> Option<&mut Entry> {
        self.entries
            .get_mut(id.key as usize)?
            .as_mut()
            .filter(|entry| entry.generation == id.generation)
    }

    #[inline]
    pub(super) fn is_at(&mut self, id: OpId, stage: Stage) -> bool {
        self.get(id).is_some_and(|entry| entry.stage == stage)
    }

    #[inline]
    pub(super) fn remove(&mut self, id: OpId) -> (Request, Rc<dyn Sink>) {
        self.vacant.push(id.key);
        let entry = self.entries[id.key as usize].take().expect("a request is removed once");
        (entry.request, entry.sink)
    }
}
