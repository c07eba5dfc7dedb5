//! A lock for many readers or one writer.

use super::{Permits, Turn};
use crate::error::Cancelled;
use std::cell::{Ref, RefCell, RefMut};
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

/// A reader takes one permit, and a writer all.
const ALL: usize = usize::MAX;

/// A fair lock for many readers or one writer, that can be held across waits.
///
/// Readers that come after a waiting writer wait for it, so a task that asks for a second read lock
/// can deadlock. Like a [`Mutex`](super::Mutex), it is not poisoned.
///
/// ```
/// # ringfence::Runtime::new()?.block_on(async {
/// let routes = ringfence::sync::RwLock::new(vec!["/"]);
/// routes.write().await?.push("/orders");
/// let (one, other) = (routes.read().await?, routes.read().await?);
/// assert_eq!(one.len() + other.len(), 4);
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
pub struct RwLock<T> {
    turns: Permits,
    value: RefCell<T>,
    one_core: PhantomData<*const ()>,
}

impl<T> RwLock<T> {
    /// An unlocked lock.
    #[must_use]
    pub fn new(value: T) -> RwLock<T> {
        RwLock { turns: Permits::new(ALL), value: RefCell::new(value), one_core: PhantomData }
    }

    /// Waits until no writer holds the lock, or is ahead in the queue.
    ///
    /// # Cancellation
    /// Only the place in the queue is lost.
    pub async fn read(&self) -> Result<RwLockReadGuard<'_, T>, Cancelled> {
        self.turns.take("read lock").await?;
        Ok(self.read_guard())
    }

    /// Waits until nobody else holds the lock.
    ///
    /// # Cancellation
    /// Only the place in the queue is lost, and the readers behind it go on.
    pub async fn write(&self) -> Result<RwLockWriteGuard<'_, T>, Cancelled> {
        self.turns.take_many("write lock", ALL).await?;
        Ok(self.write_guard())
    }

    /// Takes the lock to read, if that needs no wait.
    #[must_use]
    pub fn try_read(&self) -> Option<RwLockReadGuard<'_, T>> {
        self.turns.try_take().then(|| self.read_guard())
    }

    /// Takes the lock to write, if that needs no wait.
    #[must_use]
    pub fn try_write(&self) -> Option<RwLockWriteGuard<'_, T>> {
        self.turns.try_take_many(ALL).then(|| self.write_guard())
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

    fn read_guard(&self) -> RwLockReadGuard<'_, T> {
        RwLockReadGuard { value: self.value.borrow(), _turn: Turn(&self.turns, 1) }
    }

    fn write_guard(&self) -> RwLockWriteGuard<'_, T> {
        RwLockWriteGuard { value: self.value.borrow_mut(), _turn: Turn(&self.turns, ALL) }
    }
}

impl<T: Default> Default for RwLock<T> {
    fn default() -> RwLock<T> {
        RwLock::new(T::default())
    }
}

impl<T: fmt::Debug> fmt::Debug for RwLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RwLock").field(&self.value).finish()
    }
}

/// The value of an [`RwLock`], to read. Dropping it unlocks.
#[must_use = "the lock is released at once unless the guard is kept"]
pub struct RwLockReadGuard<'a, T> {
    value: Ref<'a, T>,
    _turn: Turn<'a>,
}

/// The value of an [`RwLock`], to change. Dropping it unlocks.
#[must_use = "the lock is released at once unless the guard is kept"]
pub struct RwLockWriteGuard<'a, T> {
    value: RefMut<'a, T>,
    _turn: Turn<'a>,
}

impl<T> Deref for RwLockReadGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Deref for RwLockWriteGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for RwLockWriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: fmt::Debug> fmt::Debug for RwLockReadGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}

impl<T: fmt::Debug> fmt::Debug for RwLockWriteGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}
