//! A fair counter that lives under its owner's lock, or in its `RefCell`.

use std::collections::BTreeMap;
use std::mem;
use std::task::{Poll, Waker};

/// A permit that is given back goes straight to the oldest waiter, so none is free while anybody
/// waits, no newcomer can overtake, and a waiter that is not being polled holds up one permit only.
///
/// Waking and dropping a waker run user code, so every waker is handed back to the caller, who
/// sees to it after unlocking.
#[derive(Default)]
pub(crate) struct FairPermits {
    free: usize,
    closed: bool,
    next_ticket: u64,
    /// A ticket that is no longer here has been granted its permit.
    waiting: BTreeMap<u64, Waker>,
}

impl FairPermits {
    pub(crate) fn new(free: usize) -> FairPermits {
        FairPermits { free, ..FairPermits::default() }
    }

    pub(crate) fn free(&self) -> usize {
        self.free
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    /// Takes as many permits as are free, up to `most`.
    #[inline]
    pub(crate) fn take(&mut self, most: usize) -> usize {
        let taken = if self.closed { 0 } else { self.free.min(most) };
        self.free -= taken;
        taken
    }

    /// Gives true with a permit, and false if it is closed. To wait, it swaps `waker` for the one
    /// that it had.
    #[inline]
    pub(crate) fn poll_take(
        &mut self,
        ticket: &mut Option<u64>,
        waker: &mut Option<Waker>,
    ) -> Poll<bool> {
        let granted = match ticket {
            Some(ticket) => !self.waiting.contains_key(ticket),
            None => self.take(1) == 1,
        };
        if granted || self.closed {
            *ticket = None;
            return Poll::Ready(!self.closed);
        }
        self.next_ticket += 1;
        let ticket = *ticket.get_or_insert(self.next_ticket);
        *waker = waker.take().and_then(|waker| self.waiting.insert(ticket, waker));
        Poll::Pending
    }

    #[inline]
    #[must_use]
    pub(crate) fn give(&mut self) -> Option<Waker> {
        let oldest = self.waiting.pop_first();
        self.free += usize::from(oldest.is_none());
        oldest.map(|(_, waker)| waker)
    }

    /// Gives up a ticket. Returns its own waker to drop, or else that of its permit's heir to wake.
    pub(crate) fn leave(&mut self, ticket: u64) -> Result<Waker, Option<Waker>> {
        self.waiting.remove(&ticket).ok_or_else(|| if self.closed { None } else { self.give() })
    }

    /// Refuses everybody from now on, those who wait included.
    pub(crate) fn close(&mut self) -> impl Iterator<Item = Waker> + use<> {
        self.closed = true;
        mem::take(&mut self.waiting).into_values()
    }
}
