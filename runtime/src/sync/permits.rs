//! A fair counter: what the semaphore, the mutex and both ends of a channel wait on.

use crate::error::Cancelled;
use crate::task::cancellable;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

/// A permit that is given back goes straight to the oldest waiter. So none is free while anybody
/// waits, no newcomer can overtake, and a waiter that is not being polled holds up one permit only.
#[derive(Default)]
pub(crate) struct Permits {
    free: Cell<usize>,
    closed: Cell<bool>,
    next_ticket: Cell<u64>,
    /// A ticket that is no longer here has been granted its permit. Cloning, waking and dropping a
    /// waker run user code, so all three stay outside the borrow.
    waiting: RefCell<BTreeMap<u64, Waker>>,
}

impl Permits {
    pub(crate) fn new(free: usize) -> Permits {
        Permits { free: Cell::new(free), ..Permits::default() }
    }

    pub(crate) fn free(&self) -> usize {
        self.free.get()
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.closed.get()
    }

    #[inline]
    pub(crate) fn try_take(&self) -> bool {
        let taken = self.free.get() > 0 && !self.is_closed();
        self.free.update(|free| free - usize::from(taken));
        taken
    }

    /// Waits for a permit, as the wait `name`. Gives false if it is closed.
    #[inline]
    pub(crate) fn take(&self, name: &'static str) -> impl Future<Output = Result<bool, Cancelled>> {
        cancellable(name, Take { permits: self, ticket: None })
    }

    #[inline]
    pub(crate) fn give(&self) {
        let oldest = self.waiting.borrow_mut().pop_first();
        match oldest {
            Some((_, waker)) => waker.wake(),
            None => self.free.update(|free| free + 1),
        }
    }

    /// Refuses everybody from now on, those who wait included.
    pub(crate) fn close(&self) {
        self.closed.set(true);
        self.waiting.take().into_values().for_each(Waker::wake);
    }
}

struct Take<'a> {
    permits: &'a Permits,
    ticket: Option<u64>,
}

impl Future for Take<'_> {
    type Output = bool;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<bool> {
        let permits = self.permits;
        let granted = match self.ticket {
            Some(ticket) => !permits.waiting.borrow().contains_key(&ticket),
            None => permits.try_take(),
        };
        if granted || permits.is_closed() {
            self.ticket = None;
            return Poll::Ready(!permits.is_closed());
        }
        let next = || permits.next_ticket.replace(permits.next_ticket.get() + 1);
        let ticket = *self.ticket.get_or_insert_with(next);
        let waker = cx.waker().clone();
        let _previous = permits.waiting.borrow_mut().insert(ticket, waker);
        Poll::Pending
    }
}

impl Drop for Take<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let waker = self.permits.waiting.borrow_mut().remove(&ticket);
            if waker.is_none() {
                self.permits.give();
            }
        }
    }
}
