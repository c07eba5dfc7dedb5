//! A fair counter for one core: what the semaphore, the mutex and the event wait on.

use super::{FairPermits, Lock, with_permit};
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
        self.0.borrow_mut().try_take()
    }

    /// Waits for a permit, as the wait `name`. Gives `None` if it is closed.
    #[inline]
    pub(crate) fn take(
        &self,
        name: &'static str,
    ) -> impl Future<Output = Result<Option<()>, Cancelled>> {
        with_permit(name, &self.0, |permits| permits, |_, _| ())
    }

    #[inline]
    pub(crate) fn give(&self) {
        self.0.update(FairPermits::give);
    }

    pub(crate) fn close(&self) {
        self.0.update(FairPermits::close);
    }
}
