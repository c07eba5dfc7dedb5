//! A limit on how many tasks do something at once.

use super::Permits;
use crate::error::Cancelled;
use std::fmt;
use std::rc::Rc;

/// A fixed number of permits, handed out in order of arrival. Clones are the same semaphore.
///
/// To bound the children of one scope, [`limit`](crate::ScopeBuilder::limit) is enough. This bounds
/// what several scopes share, such as the connections to a database.
#[derive(Clone)]
pub struct Semaphore(Rc<Permits>);

impl Semaphore {
    /// A semaphore with all its `permits` free.
    ///
    /// # Panics
    /// If that is zero.
    #[track_caller]
    #[must_use]
    pub fn new(permits: usize) -> Semaphore {
        assert!(permits > 0, "a semaphore with 0 permits could never be acquired: use 1 or more");
        Semaphore(Rc::new(Permits::new(permits)))
    }

    /// Waits for a permit.
    ///
    /// # Cancellation
    /// Only the place in the queue is lost.
    pub async fn acquire(&self) -> Result<Permit, Cancelled> {
        self.0.take("semaphore").await?;
        Ok(Permit(self.0.clone()))
    }

    /// Takes a permit if one is free. It never overtakes a waiter.
    #[must_use]
    pub fn try_acquire(&self) -> Option<Permit> {
        self.0.try_take().then(|| Permit(self.0.clone()))
    }

    /// How many permits are free.
    #[must_use]
    pub fn available(&self) -> usize {
        self.0.free()
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Semaphore").field("available", &self.available()).finish_non_exhaustive()
    }
}

/// One permit of a [`Semaphore`]. Dropping it gives it back.
#[must_use = "the permit is given back at once unless it is kept"]
pub struct Permit(Rc<Permits>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.give();
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}
