//! Scopes: the owners of tasks, kernel operations and buffers.

mod builder;
mod child;
mod cleanup;
mod handle;
mod node;
mod on_cancel;
mod outcome;
mod run;
mod spawner;
mod state;
mod task;
mod teardown;
mod timeout;

pub use builder::{ScopeBuilder, scope};
pub use cleanup::shield;
pub use handle::CancelHandle;
pub use on_cancel::on_cancel;
pub use spawner::Spawner;
pub use task::Task;
pub(crate) use timeout::{TimeoutFuture, TimeoutKind};

use crate::buf::Pool;
use crate::context::span::Span;
use crate::error::{Cancelled, Fault, discard};
use crate::memory::PoolAccount;
use crate::task::cancellable;
use child::{Child, Header};
use cleanup::Cleanup;
use state::ScopeState;
use std::cell::{OnceCell, RefCell};
use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::rc::Rc;

/// A running scope, as its body and its children see it. Made by [`scope`].
///
/// `'s` is the life of the scope, and `'env` that of what it borrows from outside. `E` is the
/// error type of the body and of every child.
pub struct Scope<'s, 'env: 's, E: 'env> {
    spawner_slot: spawner::SpawnerSlot,
    state: ScopeState,
    // This borrows the scope itself, which the compiler allows only if it has no destructor. The
    // `Runner` empties it.
    cleanup: ManuallyDrop<RefCell<Option<Box<Cleanup<'s, 'env, E>>>>>,
    pool: OnceCell<Rc<PoolAccount>>,
    invariant: PhantomData<(&'s mut &'s (), &'env mut &'env (), *mut E)>,
}

impl<'s, 'env, E> Scope<'s, 'env, E> {
    /// Starts a child, which may borrow whatever outlives the scope. The scope waits for it whether
    /// or not the [`Task`] is awaited, and its error goes to the scope's policy.
    ///
    /// Children run only while the scope's own future is polled. Under a
    /// [`limit`](ScopeBuilder::limit), further children queue unpolled. Once the scope is cancelled
    /// or joining, `child` is dropped unpolled and the task yields [`Cancelled`].
    ///
    /// ```
    /// use ringfence::{Cancelled, scope};
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let words = ["a", "borrowed", "list"];
    /// let total = scope("count").fail_fast(async |s| {
    ///     let letters = s.spawn("letters", async { Ok(words.concat().len()) });
    ///     Ok::<_, Cancelled>(letters.await? + words.len())
    /// });
    /// assert_eq!(total.await?, 16);
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub fn spawn<T: 's>(
        &'s self,
        name: &'static str,
        child: impl Future<Output = Result<T, E>> + 's,
    ) -> Task<'s, T> {
        self.start(name, child, |value, _| discard(value), false)
    }

    /// Like [`spawn`](Self::spawn), for a child whose error converts to the scope's as with `?`.
    ///
    /// ```
    /// use ringfence::{fs::File, scope, time::sleep};
    /// use std::{io, time::Duration};
    ///
    /// let both = scope("both").fail_fast(async |s| -> io::Result<()> {
    ///     s.spawn("open", File::open("/"));
    ///     s.spawn_into("pause", sleep(Duration::from_millis(1))); // its error is `Cancelled`
    ///     Ok(())
    /// });
    /// ringfence::Runtime::new()?.block_on(both)?;
    /// # io::Result::Ok(())
    /// ```
    pub fn spawn_into<T: 's, X: Into<E>>(
        &'s self,
        name: &'static str,
        child: impl Future<Output = Result<T, X>> + 's,
    ) -> Task<'s, T> {
        self.spawn(name, async { child.await.map_err(X::into) })
    }

    /// Starts a child whose error is a value for whoever awaits it, and not a failure of the scope.
    /// If nobody does, the error is [reported](crate::Report).
    ///
    /// The scope still waits for it, and still fails if its own deadline cuts the child short, so
    /// give a child that may hang a shorter [`timeout`](crate::time::timeout). A panic is a failure.
    ///
    /// ```
    /// use ringfence::{Cancelled, scope};
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let page = scope("page").fail_fast(async |s| {
    ///     let banner = s.spawn_optional("banner", async { Err::<&str, _>("the ad server is down") });
    ///     Ok::<_, Cancelled>(banner.await?.unwrap_or("no banner"))
    /// });
    /// assert_eq!(page.await?, "no banner");
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub fn spawn_optional<T: 's, X: 's>(
        &'s self,
        name: &'static str,
        child: impl Future<Output = Result<T, X>> + 's,
    ) -> Task<'s, Result<T, X>> {
        let scope_node = &self.state.scope_node;
        let on_unclaimed = move |result, header: &Header| match result {
            Err(error) if !header.saw_cancel.get() => {
                discard(scope_node.core.failure(scope_node.node, Some(name), Fault::Error(error)));
            }
            result => discard(result),
        };
        self.start(name, async { Ok(child.await) }, on_unclaimed, false)
    }

    /// Starts a child that is cancelled, and joined, once the body and the other children have
    /// ended. Until then its failure is a failure. It takes no room under a limit.
    ///
    /// ```
    /// use ringfence::{scope, time::sleep};
    /// use std::time::Duration;
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let job = scope("job").fail_fast(async |s| {
    ///     s.spawn_background("heartbeat", sleep(Duration::MAX)); // ends with the rest
    ///     sleep(Duration::from_millis(1)).await
    /// });
    /// job.await?;
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub fn spawn_background<T: 's>(
        &'s self,
        name: &'static str,
        child: impl Future<Output = Result<T, E>> + 's,
    ) -> Task<'s, T> {
        self.start(name, child, |value, _| discard(value), true)
    }

    fn start<T: 's>(
        &'s self,
        name: &'static str,
        future: impl Future<Output = Result<T, E>> + 's,
        on_unclaimed: impl Fn(T, &Header) + 's,
        background: bool,
    ) -> Task<'s, T> {
        let ScopeState { scope_node, span, .. } = &self.state;
        let (child, output) = child::spawn(&self.state, future, on_unclaimed, background);
        match self.state.check_open() {
            Ok(()) => {
                let task = self.state.add_child(name, child);
                output.header().span.set(Span::new(&scope_node.core, task, Some(span)));
            }
            Err(refused) => refuse(child, refused),
        }
        Task::new(output)
    }

    /// Waits until a child spawned now would run at once under the [`limit`](ScopeBuilder::limit).
    /// Awaiting this before taking on work is what makes the limit push back.
    ///
    /// ```
    /// use ringfence::{Cancelled, scope, task::yield_now};
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let batch = scope("batch").limit(4).fail_fast(async |s| {
    ///     for _ in 0..100 {
    ///         s.ready().await?; // so that no more than 4 children exist
    ///         s.spawn("job", yield_now());
    ///     }
    ///     Ok::<_, Cancelled>(())
    /// });
    /// batch.await?;
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    ///
    /// # Cancellation
    /// Nothing is reserved, so nothing is lost.
    pub async fn ready(&self) -> Result<(), Cancelled> {
        cancellable("limit", self.state.room()).await
    }

    /// Cancels every child spawned so far. The body goes on, may spawn more, and may still succeed.
    pub fn cancel_children(&self) {
        self.state.cancel_children();
    }

    /// The scope's buffer pool. It closes after all else in the scope has ended.
    #[must_use]
    pub fn pool(&'s self) -> Pool<'s> {
        let account =
            self.pool.get_or_init(|| self.open_account(self.enclosing_account(), usize::MAX, 0));
        Pool { account, owner: self.state.node().id() }
    }

    fn enclosing_account(&self) -> Option<Rc<PoolAccount>> {
        let above = self.state.node().ancestry();
        let mut accounts = above.filter_map(|node| node.pool());
        accounts.find(|account| account.is_bounded())
    }

    fn open_account(
        &self,
        parent: Option<Rc<PoolAccount>>,
        limit: usize,
        reserved: usize,
    ) -> Rc<PoolAccount> {
        let scope_node = &self.state.scope_node;
        let account = PoolAccount::open(&scope_node.core.arena, parent, limit, reserved);
        scope_node.node.set_pool(&account);
        account
    }

    /// Opens a pool with a limit or a reservation, waiting until those around it can spare that.
    async fn open_bounded_pool(&self, limit: usize, reserved: usize) -> Result<(), Cancelled> {
        let parent = self.enclosing_account();
        let ceiling = parent.as_ref().map_or(limit, |parent| parent.ceiling().min(limit));
        assert!(
            reserved <= ceiling,
            "cannot reserve {reserved} buffers under a limit of {ceiling}: raise the limit"
        );
        if let Some(parent) = &parent {
            cancellable("pool", parent.room(reserved)).await?;
        }
        self.pool.get_or_init(|| self.open_account(parent, limit, reserved));
        Ok(())
    }
}

#[cold]
fn refuse<E>(mut child: Child<'_, E>, why: Cancelled) {
    child.header().was_refused.set(true);
    child.give_up(why);
}

impl<E> fmt::Debug for Scope<'_, '_, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("name", &self.state.node().name()).finish_non_exhaustive()
    }
}
