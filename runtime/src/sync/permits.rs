//! A fair counter for one core: what the semaphore, the locks and the event wait on.

use super::fair_permits::{Position, with_permits};
use super::{FairPermits, Lock};
use crate::error::Cancelled;
use std::cell::RefCell;

#[derive(Default)]
pub(crate) struct Permits(RefCell<FairPermits>);

impl Permits {
    pub(crate) fn new(free: usize) -> Permits {
        Permits(RefCell::new(FairPermits::new(free)))
    }

    pub(crate) fn free(&self) -> usize {
        self.0.borrow().free()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.borrow().is_closed()
    }

    #[inline]
    pub(crate) fn try_take(&self) -> bool {
        self.try_take_many(1)
    }

    #[inline]
    pub(super) fn try_take_many(&self, count: usize) -> bool {
        self.0.borrow_mut().try_take(count)
    }

    /// Waits for a permit, as the wait `name`. Gives `None` if it is closed.
    #[inline]
    pub(crate) fn take(
        &self,
        name: &'static str,
    ) -> impl Future<Output = Result<Option<()>, Cancelled>> {
        self.take_many(name, 1)
    }

    #[inline]
    pub(super) fn take_many(
        &self,
        name: &'static str,
        count: usize,
    ) -> impl Future<Output = Result<Option<()>, Cancelled>> {
        self.take_at(name, count, || Position::Back)
    }

    #[inline]
    pub(super) fn take_at(
        &self,
        name: &'static str,
        count: usize,
        position: impl FnMut() -> Position,
    ) -> impl Future<Output = Result<Option<()>, Cancelled>> {
        with_permits(name, count, &self.0, |permits| permits, position, |_, _| ())
    }

    #[inline]
    pub(crate) fn give(&self) {
        self.give_many(1);
    }

    #[inline]
    pub(super) fn give_many(&self, count: usize) {
        self.0.update(|permits, to_wake| permits.give(count, to_wake));
    }

    pub(crate) fn close(&self) {
        self.0.update(FairPermits::close);
    }
}

/// The permits that a lock's guard holds. It goes after the guard's borrow, so that the borrow has
/// ended when the next waiter is woken.
pub(super) struct Turn<'a>(pub(super) &'a Permits, pub(super) usize);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.give_many(self.1);
    }
}
