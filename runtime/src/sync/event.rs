//! A flag that tasks can wait for.

use super::Permits;
use crate::error::Cancelled;
use std::fmt;
use std::marker::PhantomData;

/// Something that happens once, and that any number of tasks can wait for. It cannot be unset, so
/// no waiter can miss it.
///
/// ```
/// use ringfence::{Cancelled, scope, sync::Event};
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let loaded = Event::new();
/// let app = scope("app").fail_fast(async |s| {
///     s.spawn("waiter", loaded.wait());
///     loaded.set();
///     Ok::<_, Cancelled>(())
/// });
/// app.await?;
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[derive(Default)]
pub struct Event {
    /// It has no permits, so only closing it ends a wait.
    gate: Permits,
    one_core: PhantomData<*const ()>,
}

impl Event {
    /// An event that has not happened.
    #[must_use]
    pub fn new() -> Event {
        Event::default()
    }

    /// Ends every wait, now and to come.
    pub fn set(&self) {
        self.gate.close();
    }

    /// Whether it has happened.
    #[must_use]
    pub fn is_set(&self) -> bool {
        self.gate.is_closed()
    }

    /// Waits until it has happened.
    ///
    /// # Cancellation
    /// Nothing is lost. In a cancelled scope a new wait fails even if the event is set.
    pub async fn wait(&self) -> Result<(), Cancelled> {
        self.gate.take("event").await.map(drop)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("is_set", &self.is_set()).finish()
    }
}
