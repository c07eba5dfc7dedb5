//! A lock that can be held across waits.

use super::{Permits, Turn};
use crate::error::Cancelled;
use std::cell::{RefCell, RefMut};
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

/// A fair lock that can be held across waits. For a value that is not, a `RefCell` is enough.
///
/// It is not poisoned: a holder that is cancelled or panics leaves the value as it then was.
///
/// ```
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let log = ringfence::sync::Mutex::new(Vec::new());
/// let mut held = log.lock().await?;
/// ringfence::task::yield_now().await?; // other tasks run, and cannot get at it
/// held.push("entry");
/// assert!(log.try_lock().is_none());
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
pub struct Mutex<T> {
    turn: Permits,
    value: RefCell<T>,
    one_core: PhantomData<*const ()>,
}

impl<T> Mutex<T> {
    /// An unlocked mutex.
    #[must_use]
    pub fn new(value: T) -> Mutex<T> {
        Mutex { turn: Permits::new(1), value: RefCell::new(value), one_core: PhantomData }
    }

    /// Waits for the lock.
    ///
    /// # Cancellation
    /// Only the place in the queue is lost.
    pub async fn lock(&self) -> Result<MutexGuard<'_, T>, Cancelled> {
        self.turn.take("mutex").await?;
        Ok(self.guard())
    }

    /// Takes the lock if it is free. It never overtakes a waiter.
    #[must_use]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.turn.try_take().then(|| self.guard())
    }

    /// The value, which needs no lock since nobody else can reach it.
    #[must_use]
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }

    /// Takes the value out.
    #[must_use]
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }

    fn guard(&self) -> MutexGuard<'_, T> {
        MutexGuard { value: self.value.borrow_mut(), _turn: Turn(&self.turn, 1) }
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Mutex<T> {
        Mutex::new(T::default())
    }
}

impl<T: fmt::Debug> fmt::Debug for Mutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mutex").field(&self.value).finish()
    }
}

/// The value of a locked [`Mutex`]. Dropping it unlocks.
#[must_use = "the mutex is unlocked at once unless the guard is kept"]
pub struct MutexGuard<'a, T> {
    value: RefMut<'a, T>,
    _turn: Turn<'a>,
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: fmt::Debug> fmt::Debug for MutexGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}
