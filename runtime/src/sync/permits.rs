//! A fair counter for one core: what the semaphore, the mutex and both ends of a channel wait on.

use super::FairPermits;
use crate::error::Cancelled;
use crate::task::cancellable;
use std::cell::RefCell;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

/// Cloning, waking and dropping a waker run user code, so all three stay outside the borrow.
#[derive(Default)]
pub(crate) struct Permits(RefCell<FairPermits>);

impl Permits {
    pub(crate) fn new(free: usize) -> Permits {
        Permits(RefCell::new(FairPermits::new(free)))
    }

    pub(crate) fn free(&self) -> usize {
        self.0.borrow().free()
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.0.borrow().is_closed()
    }

    #[inline]
    pub(crate) fn try_take(&self) -> bool {
        self.0.borrow_mut().take(1) == 1
    }

    /// Waits for a permit, as the wait `name`. Gives false if it is closed.
    #[inline]
    pub(crate) fn take(&self, name: &'static str) -> impl Future<Output = Result<bool, Cancelled>> {
        cancellable(name, Take { permits: self, ticket: None })
    }

    #[inline]
    pub(crate) fn give(&self) {
        let oldest = self.0.borrow_mut().give();
        oldest.into_iter().for_each(Waker::wake);
    }

    /// Refuses everybody from now on, those who wait included.
    pub(crate) fn close(&self) {
        let waiting = self.0.borrow_mut().close();
        waiting.for_each(Waker::wake);
    }
}

struct Take<'a> {
    permits: &'a Permits,
    ticket: Option<u64>,
}

impl Future for Take<'_> {
    type Output = bool;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<bool> {
        let Take { permits, ticket } = self.get_mut();
        if ticket.is_none() && permits.try_take() {
            return Poll::Ready(true);
        }
        // Declared first, so that it is dropped after the borrow.
        let mut waker = Some(cx.waker().clone());
        let mut fair_permits = permits.0.borrow_mut();
        fair_permits.poll_take(ticket, &mut waker)
    }
}

impl Drop for Take<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let left = self.permits.0.borrow_mut().leave(ticket);
            left.err().flatten().into_iter().for_each(Waker::wake);
        }
    }
}
