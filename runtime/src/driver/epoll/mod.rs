//! The epoll backend: a request is a non-blocking system call, made again when its descriptor is
//! ready. The kernel holds nothing between two calls, so a cancel never misses.

mod calls;
mod readiness;

use super::table::Table;
use super::{Backend, OpId};
use crate::memory::Arena;
use calls::Outcome;
use nix::sys::eventfd::EventFd;
use readiness::{Place, Readiness};
use std::os::fd::RawFd;
use std::rc::Rc;
use std::time::Duration;
use std::{io, mem};

pub(super) struct Epoll {
    readiness: Readiness,
    arena: Rc<Arena>,
    /// Where each request waits, by its key in the table.
    parked: Vec<Option<Place>>,
    /// Empty between waits, and kept for its capacity.
    woken: Vec<OpId>,
    skipped_last_wait: bool,
    /// The last wait took every event that there was.
    is_drained: bool,
}

impl Epoll {
    pub(super) fn new(arena: &Rc<Arena>, doorbell: Option<&EventFd>) -> io::Result<Epoll> {
        Ok(Epoll {
            readiness: Readiness::new(doorbell)?,
            arena: arena.clone(),
            parked: Vec::new(),
            woken: Vec::new(),
            skipped_last_wait: false,
            is_drained: false,
        })
    }

    /// The descriptor that is readable while [`collect`](Self::collect) would find something.
    pub(super) fn raw(&self) -> RawFd {
        self.readiness.raw()
    }

    /// Waits up to `timeout` for events, and tries the requests that they concern again.
    #[inline]
    pub(super) fn collect(
        &mut self,
        table: &mut Table,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        let mut woken = mem::take(&mut self.woken);
        self.is_drained = self.readiness.wait(timeout, &mut woken)?;
        woken.drain(..).for_each(|id| self.attempt(id, table));
        self.woken = woken;
        Ok(())
    }

    /// Ends a request, or parks it.
    #[inline]
    fn attempt(&mut self, id: OpId, table: &mut Table) {
        let key = id.key as usize;
        if key >= self.parked.len() {
            self.parked.resize(key + 1, None);
        }
        self.parked[key] = None;
        match calls::attempt(table.request(id), &self.readiness, &self.arena) {
            Outcome::Ended(result) => table.end(id, result),
            Outcome::Received(bytes) => {
                let count = bytes.len() as i32;
                table.received(id, bytes);
                table.end(id, count);
            }
            Outcome::Blocked(place) => {
                self.readiness.park(place, id);
                self.parked[key] = Some(place);
            }
        }
    }
}

impl Backend for Epoll {
    #[inline]
    fn start(&mut self, id: OpId, table: &mut Table) -> bool {
        self.attempt(id, table);
        true
    }

    fn cancel(&mut self, id: OpId, table: &mut Table) -> bool {
        if let Some(place) = self.parked.get_mut(id.key as usize).and_then(Option::take) {
            self.readiness.unpark(place, id);
            table.end(id, -libc::ECANCELED);
        }
        true
    }

    fn wait(&mut self, table: &mut Table, timeout: Option<Duration>) -> io::Result<()> {
        // A turn whose calls ended at once has work to return to, and needs no more. Never twice
        // running, so that a socket which is always ready cannot starve the others.
        self.skipped_last_wait = !self.skipped_last_wait && !table.events.is_empty();
        if self.skipped_last_wait {
            return Ok(());
        }
        self.collect(table, timeout)
    }

    #[cfg(feature = "tokio")]
    fn descriptor(&self) -> Option<RawFd> {
        Some(self.raw())
    }

    #[cfg(feature = "tokio")]
    fn is_quiet(&mut self) -> bool {
        !self.skipped_last_wait && self.is_drained
    }
}
