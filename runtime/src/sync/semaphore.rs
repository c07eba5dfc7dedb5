//! A limit on how many tasks do something at once.

use super::Permits;
use super::congestion::{Congestion, Waited, Waiter};
use super::fair_permits::Position;
use super::give_ups::is_caller_cancelled;
use crate::error::{Cancelled, Reason};
use std::fmt;
use std::rc::Rc;

/// Permits that are handed out in order of arrival. Clones are the same semaphore.
///
/// To bound the children of one scope, [`limit`](crate::ScopeBuilder::limit) is enough. This bounds
/// what several scopes share, such as the connections to a database.
///
/// Under overload a queue in that order makes everybody late. So while waiters and holders keep being
/// cancelled for having waited, a semaphore that began with two permits or more serves the newest
/// first. It refuses nobody, and does not pass over a waiter that has no deadline or wants many permits.
///
/// ```
/// # ringfence::Runtime::new()?.block_on(async {
/// let credits = ringfence::sync::Semaphore::new(0);
/// credits.add_permits(1000); // the peer has room for this many bytes
/// credits.acquire_many(400).await?.forget(); // and these are used up
/// assert_eq!(credits.available(), 600);
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct Semaphore(Rc<Shared>);

struct Shared {
    permits: Permits,
    /// `None` if the order is strict.
    congestion: Option<Congestion>,
}

impl Semaphore {
    /// A semaphore with all its `permits` free. With none, waits last until some are added.
    #[must_use]
    pub fn new(permits: usize) -> Semaphore {
        let congestion = (permits > 1).then(Congestion::default);
        Semaphore(Rc::new(Shared { permits: Permits::new(permits), congestion }))
    }

    /// A semaphore that keeps the order of arrival under overload too.
    #[must_use]
    pub fn in_order(permits: usize) -> Semaphore {
        Semaphore(Rc::new(Shared { permits: Permits::new(permits), congestion: None }))
    }

    /// Waits for a permit.
    ///
    /// # Errors
    /// Also if it is [closed](Self::close).
    ///
    /// # Cancellation
    /// Only the place in the queue is lost.
    pub fn acquire(&self) -> impl Future<Output = Result<Permit, Cancelled>> {
        self.acquire_many(1)
    }

    /// Waits for `count` permits at once. Later waiters stay behind it, even if they want fewer, so
    /// asking for more than there will ever be holds them all up.
    ///
    /// # Errors
    /// Also if it is [closed](Self::close).
    ///
    /// # Cancellation
    /// Only the place in the queue is lost, and those behind it go on.
    pub async fn acquire_many(&self, count: usize) -> Result<Permit, Cancelled> {
        let mut waiter = None;
        let position = || match &self.0.congestion {
            Some(congestion) => waiter.insert(congestion.join(count)).position,
            None => Position::Back,
        };
        let taken = self.0.permits.take_at("semaphore", count, position).await?;
        taken.ok_or(Cancelled::new(Reason::Request, "semaphore"))?;
        Ok(Permit { shared: self.0.clone(), count, waited: waiter.and_then(Waiter::granted) })
    }

    /// Takes a permit if one is free. It never overtakes a waiter.
    #[must_use]
    pub fn try_acquire(&self) -> Option<Permit> {
        self.try_acquire_many(1)
    }

    /// Takes `count` permits if that many are free. It never overtakes a waiter.
    #[must_use]
    pub fn try_acquire_many(&self, count: usize) -> Option<Permit> {
        let permit = || Permit { shared: self.0.clone(), count, waited: None };
        self.0.permits.try_take_many(count).then(permit)
    }

    /// Adds `count` new permits. At most `usize::MAX` are free at once.
    pub fn add_permits(&self, count: usize) {
        self.0.permits.give_many(count);
    }

    /// Fails every wait, now and to come, with a [`Cancelled`] from the scope `semaphore`. That
    /// cancels no scope: to the caller's it is an error like any other.
    pub fn close(&self) {
        self.0.permits.close();
    }

    /// Whether it has been closed.
    #[must_use]
    pub fn is_closed(&self) -> bool {
        self.0.permits.is_closed()
    }

    /// How many permits are free.
    #[must_use]
    pub fn available(&self) -> usize {
        self.0.permits.free()
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Semaphore").field("available", &self.available()).finish_non_exhaustive()
    }
}

/// One or more permits of a [`Semaphore`]. Dropping it gives them back.
#[must_use = "the permit is given back at once unless it is kept"]
pub struct Permit {
    shared: Rc<Shared>,
    count: usize,
    waited: Option<Waited>,
}

impl Permit {
    /// Uses the permits up, so that the semaphore has that many fewer.
    pub fn forget(mut self) {
        self.count = 0;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let (Some(congestion), Some(waited)) = (&self.shared.congestion, self.waited) {
            congestion.note_release(waited, is_caller_cancelled());
        }
        self.shared.permits.give_many(self.count);
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").field("count", &self.count).finish_non_exhaustive()
    }
}
