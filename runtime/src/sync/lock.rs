//! What lets one algorithm run in a `RefCell` on one core, and under a `Mutex` between threads.

use crate::error::Panic;
use crate::util::lock;
use std::cell::RefCell;
use std::iter;
use std::ops::DerefMut;
use std::sync::Mutex;
use std::task::Waker;

/// Cloning, waking and dropping a waker run user code, and so does dropping a message. None of that
/// may happen under the lock.
pub(crate) trait Lock<S> {
    fn locked(&self) -> impl DerefMut<Target = S>;

    /// Calls `change` under the lock, and then wakes those whom it has added to the list.
    #[inline]
    fn update<U>(&self, change: impl FnOnce(&mut S, &mut ToWake) -> U) -> U {
        let mut to_wake = ToWake::default();
        let output = change(&mut self.locked(), &mut to_wake);
        if let Some(first) = to_wake.first {
            let mut wakers = iter::once(first).chain(to_wake.rest);
            // They have left their queues, so one that panics must not leave the others asleep.
            if let Err(panic) = Panic::catch(|| wakers.by_ref().for_each(Waker::wake)) {
                wakers.for_each(|waker| Panic::contain(|| waker.wake()));
                panic.resume();
            }
        }
        output
    }
}

impl<S> Lock<S> for RefCell<S> {
    fn locked(&self) -> impl DerefMut<Target = S> {
        self.borrow_mut()
    }
}

impl<S> Lock<S> for Mutex<S> {
    fn locked(&self) -> impl DerefMut<Target = S> {
        lock(self)
    }
}

/// A list of wakers that needs no allocation for one.
#[derive(Default)]
pub(crate) struct ToWake {
    first: Option<Waker>,
    rest: Vec<Waker>,
}

impl ToWake {
    #[inline]
    pub(crate) fn push(&mut self, waker: Waker) {
        match self.first {
            None => self.first = Some(waker),
            Some(_) => self.rest.push(waker),
        }
    }
}
