//! What a core's tasks and the tokio runtime that it hosts must know of each other.
//!
//! `executor/tokio.rs` runs that runtime, the *guest*. Without the feature `tokio` this is nothing.

#[cfg(not(feature = "tokio"))]
pub(crate) use absent::Guest;
#[cfg(feature = "tokio")]
pub(crate) use present::Guest;

#[cfg(feature = "tokio")]
mod present {
    use crate::util::OnDrop;
    use std::cell::{Cell, RefCell};
    use std::task::{Context, Poll, Waker};
    use tokio::runtime::RuntimeMetrics;
    use tokio::task::coop::{self, RestoreOnPending};

    #[derive(Default)]
    pub(crate) struct Guest {
        /// Set for as long as there is a guest.
        pub(crate) metrics: RefCell<Option<RuntimeMetrics>>,
        /// Its tasks that had not ended when it was shut down.
        pub(crate) dropped: Cell<usize>,
        /// Set while the guest's tasks run. It gives the thread back to the core.
        pub(crate) way_back: Cell<Option<Waker>>,
        shares_budget: Cell<bool>,
        /// Dropping this refills tokio's budget.
        full: Cell<Option<RestoreOnPending>>,
        /// The budget of each poll that waits for an inner one. `None` if it was used up.
        outer: RefCell<Vec<Option<RestoreOnPending>>>,
    }

    impl Guest {
        /// How many tasks it has, and how many were dropped at its end.
        pub(crate) fn tasks(&self) -> (usize, usize) {
            let alive = self.metrics.borrow().as_ref().map_or(0, RuntimeMetrics::num_alive_tasks);
            (alive, self.dropped.get())
        }

        /// Has the guest give the thread back if its tasks are running, and says whether they are.
        #[inline]
        pub(crate) fn recall(&self) -> bool {
            let Some(waker) = self.way_back.take() else { return false };
            waker.wake_by_ref();
            self.way_back.set(Some(waker));
            true
        }

        /// Runs `poll`, which has a full budget of tokio's, and gives that much to each task in it.
        /// If they shared it, one that is always ready would starve those after it.
        pub(crate) fn share_budget<T>(&self, poll: impl FnOnce() -> T) -> T {
            self.full.set(save_budget());
            self.shares_budget.set(true);
            let _end = OnDrop(|| {
                self.shares_budget.set(false);
                self.full.take();
            });
            poll()
        }

        #[inline]
        pub(crate) fn shares_budget(&self) -> bool {
            self.shares_budget.get()
        }

        #[inline(never)]
        pub(crate) fn begin_task(&self) {
            self.outer.borrow_mut().push(save_budget());
            drop(self.full.take());
            self.full.set(save_budget());
        }

        #[inline(never)]
        pub(crate) fn end_task(&self) {
            if self.outer.borrow_mut().pop().flatten().is_none() {
                while let Some(unit) = save_budget() {
                    unit.made_progress();
                }
            }
        }
    }

    /// Takes a unit of the budget, if there is one. Dropping it puts the budget back as it was.
    fn save_budget() -> Option<RestoreOnPending> {
        match coop::poll_proceed(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(saved) => Some(saved),
            Poll::Pending => None,
        }
    }
}

#[cfg(not(feature = "tokio"))]
mod absent {
    #[derive(Default)]
    pub(crate) struct Guest {}

    impl Guest {
        pub(crate) fn tasks(&self) -> (usize, usize) {
            (0, 0)
        }

        #[inline]
        pub(crate) fn recall(&self) -> bool {
            false
        }

        #[inline]
        pub(crate) fn shares_budget(&self) -> bool {
            false
        }

        pub(crate) fn begin_task(&self) {}

        pub(crate) fn end_task(&self) {}
    }
}
