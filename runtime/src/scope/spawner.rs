//! A `'static` handle to a scope, for work that outlives whoever starts it.

use super::node::ScopeNode;
use super::state::ScopeState;
use super::{Scope, TimeoutFuture, TimeoutKind, child};
use crate::buf::Pool;
use crate::context::Core;
use crate::context::span::Span;
use crate::driver::{Nanos, Tick};
use crate::error::{Cancelled, Reason};
use crate::memory::PoolAccount;
use crate::tree::{Count, Kind, NodeId};
use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::{fmt, ptr};

type Job = Pin<Box<dyn Future<Output = ()>>>;

/// [`adopt`], for the types of one scope.
type Adopt = unsafe fn(*const (), &'static str, &mut Option<Job>, bool) -> Result<(), Cancelled>;

/// A `'static` handle to a scope, from [`Scope::spawner`]. Work that must outlive a request goes
/// through it to a longer-lived parent, the *service scope*, and takes that scope's deadline and
/// cancellation instead of the request's.
///
/// It does not keep the scope open, and it stays on its core: put it in a [`Local`](crate::Local)
/// where `Send` is demanded.
///
/// ```
/// use ringfence::{Cancelled, Spawner, scope};
/// use std::{cell::Cell, rc::Rc};
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// fn handle_request(service: &Spawner, sent: Rc<Cell<u32>>) -> Result<(), Cancelled> {
///     service.spawn("email", async move { sent.set(sent.get() + 1) }) // outlives the request
/// }
///
/// let sent = Rc::new(Cell::new(0));
/// scope("service").fail_fast(async |s| handle_request(&s.spawner(), sent.clone())).await?;
/// assert_eq!(sent.get(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Spawner(Rc<SpawnerState>);

struct SpawnerState {
    core: Rc<Core>,
    name: &'static str,
    account: Rc<PoolAccount>,
    owner: NodeId,
    /// The scope, until it has ended.
    scope: Cell<Option<(*const (), Adopt)>>,
    /// What is polled from outside lives beneath this, so that the scope can end all of it. Such a
    /// poll may itself end the scope, so it has a share, which keeps the node that it runs as.
    spawner_node: RefCell<Result<Rc<ScopeNode>, Cancelled>>,
}

/// A scope's side of its [`Spawner`]s.
#[derive(Default)]
pub(super) struct SpawnerSlot(OnceCell<Spawner>);

impl SpawnerSlot {
    #[inline]
    pub(super) fn has_spawner(&self) -> bool {
        self.0.get().is_some()
    }

    /// Cuts the spawners off, and cancels what runs through them. Returns whether there are any.
    #[inline]
    pub(super) fn close(&self) -> bool {
        self.0.get().inspect(|spawner| spawner.0.close()).is_some()
    }
}

impl SpawnerState {
    #[inline]
    fn spawner_node(&self) -> Result<Rc<ScopeNode>, Cancelled> {
        self.spawner_node.borrow().clone()
    }

    fn close(&self) {
        if self.scope.take().is_some() {
            let cause = self.core.with_tree(|tree| tree.resolve(self.owner)?.cancelled());
            let why = cause.unwrap_or(Cancelled::new(Reason::Request, self.name));
            if let Ok(spawner_node) = self.spawner_node.replace(Err(why)) {
                spawner_node.finish();
                self.core.with_tree(|tree| tree.abandon(spawner_node.node));
            }
        }
    }
}

impl Drop for SpawnerSlot {
    #[inline]
    fn drop(&mut self) {
        self.close();
    }
}

impl<'s, 'env, E> Scope<'s, 'env, E> {
    /// A `'static` handle to this scope, for work that outlives whoever starts it.
    #[must_use]
    pub fn spawner(&'s self) -> Spawner {
        let open = || {
            let (core, scope) = (self.state.core(), self.state.node());
            let spawner_node = core.poll_as(scope, || {
                ScopeNode::open(core.clone(), Kind::Timeout, "spawner", Tick::NEVER)
            });
            // The scope may be cancelled already.
            spawner_node.iter().for_each(|spawner_node| {
                core.with_tree(|tree| tree.adopt(spawner_node.node, scope))
            });
            let Pool { account, owner } = self.pool();
            Spawner(Rc::new(SpawnerState {
                core: core.clone(),
                name: scope.name(),
                account: account.clone(),
                owner,
                scope: Cell::new(Some((ptr::from_ref(self).cast(), adopt::<E>))),
                spawner_node: RefCell::new(spawner_node.map(Rc::new)),
            }))
        };
        self.spawner_slot.0.get_or_init(open).clone()
    }
}

/// Takes `job` and makes it a child of `scope`. A job that is refused is left where it is.
///
/// Whoever holds a spawner may hold the scope's future too, so any user code could drop the scope.
/// This therefore runs none: it drops no job, and calls no `tracing` subscriber.
///
/// # Safety
/// `scope` must point to a `Scope` with the error type `E` that has not been dropped, and its core
/// must be [holding back](Core::holding_back) user code.
unsafe fn adopt<E>(
    scope: *const (),
    name: &'static str,
    job: &mut Option<Job>,
    background: bool,
) -> Result<(), Cancelled> {
    // SAFETY: the scope is alive, and nothing here can drop it. The child borrows only the scope,
    // which drops its children first. No other child is touched, so this holds even if the scope
    // was forgotten and `'env` has ended.
    let scope = unsafe { &*scope.cast::<Scope<'_, '_, E>>() };
    let ScopeState { scope_node, span, .. } = &scope.state;
    scope.state.check_open()?;
    let mut job = job.take().expect("a job is adopted once");
    let future = async move {
        let span = Span::new(&scope_node.core, scope_node.core.node(), Some(span));
        poll_fn(|cx| span.in_scope(|| job.as_mut().poll(cx))).await;
        Ok::<(), E>(())
    };
    scope.state.add_child(name, child::spawn(&scope.state, future, |(), _| {}, background).0);
    scope_node.core.with_tree(|tree| tree.count(scope_node.node, Count::ServiceTask));
    Ok(())
}

impl Spawner {
    /// Starts `job` as a child of the scope, which waits for it. A panic goes to the scope's policy.
    ///
    /// # Errors
    /// If the scope is cancelled, joining or gone. `job` is then dropped unpolled.
    pub fn spawn(
        &self,
        name: &'static str,
        job: impl Future<Output = ()> + 'static,
    ) -> Result<(), Cancelled> {
        self.start(name, Box::pin(job), false)
    }

    /// Like [`spawn`](Self::spawn), for a job that is cancelled once the scope's body and its other
    /// children have ended, as with [`Scope::spawn_background`].
    ///
    /// # Errors
    /// As for `spawn`.
    pub fn spawn_background(
        &self,
        name: &'static str,
        job: impl Future<Output = ()> + 'static,
    ) -> Result<(), Cancelled> {
        self.start(name, Box::pin(job), true)
    }

    fn start(&self, name: &'static str, job: Job, background: bool) -> Result<(), Cancelled> {
        let Some((scope, adopt)) = self.0.scope.get() else {
            return self.0.spawner_node().map(drop);
        };
        let mut job = Some(job);
        // SAFETY: the two were made for each other. The scope is pinned in its own future, so it is
        // dropped before its memory is reused, and its `SpawnerSlot` then clears the pointer. No user code
        // has run since that was read, and it is held back until `adopt` has returned.
        self.0.core.holding_back(|| unsafe { adopt(scope, name, &mut job, background) })
    }

    /// The scope's pool. Buffers that are still held when the scope ends stay valid, and go on
    /// counting against the limits around it.
    #[inline]
    #[must_use]
    pub fn pool(&self) -> Pool<'_> {
        Pool { account: &self.0.account, owner: self.0.owner }
    }

    /// Runs `future` as part of the scope, whoever polls it: its waits and operations have the
    /// scope's deadline, and are cancelled when the scope is cancelled or ends.
    ///
    /// # Errors
    /// If the scope's cancellation or its end cut `future` short.
    ///
    /// # Cancellation
    /// The caller's own cancellation does not reach `future`. To the caller it is a future from
    /// elsewhere, so a cancelled task that waits only for this is dropped.
    pub fn run<F: IntoFuture>(
        &self,
        future: F,
    ) -> impl Future<Output = Result<F::Output, Cancelled>> + use<F> {
        let (spawner, future) = (self.clone(), future.into_future());
        async move {
            let mut timeout =
                pin!(TimeoutFuture::new("run", TimeoutKind::Timeout, Nanos::MAX, future));
            poll_fn(|cx| spawner.enter(|| timeout.as_mut().poll(cx))?).await
        }
    }

    /// Runs `poll` as part of the scope, unless that has ended.
    pub(crate) fn enter<T>(&self, poll: impl FnOnce() -> T) -> Result<T, Cancelled> {
        let spawner_node = self.0.spawner_node()?;
        self.0.core.assert_current();
        Ok(self.0.core.poll_as(spawner_node.node, poll))
    }
}

impl fmt::Debug for Spawner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spawner").field("scope", &self.0.name).finish_non_exhaustive()
    }
}
