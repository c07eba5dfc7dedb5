//! A scope's settings, and its life from opening to result.

use super::node::{self, ScopeNode};
use super::run::Runner;
use super::state::ScopeState;
use super::{CancelHandle, Scope};
use crate::context::Core;
use crate::context::shares::MAX_WEIGHT;
use crate::context::span::Span;
use crate::driver::{Nanos, Tick};
use crate::error::{Cancelled, Failure, ScopeError};
use crate::tree::{Kind, TaskId, TraceContext};
use std::cell::OnceCell;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::ControlFlow;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

/// Begins a scope called `name`. The last call on the builder names its failure policy.
///
/// The scope returns only when its body and every child have ended, and the kernel has finished
/// with every operation started inside it. Building one needs no runtime: its budget starts at
/// the first poll.
///
/// ```
/// use ringfence::{Cancelled, scope, time::sleep};
/// use std::time::Duration;
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let late = scope("job").timeout(Duration::from_millis(5)).fail_fast(async |s| {
///     s.spawn("step", sleep(Duration::MAX));
///     Ok::<_, Cancelled>(())
/// });
/// assert_eq!(late.await.unwrap_err().to_string(), "`job` ran out of time");
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[inline]
pub fn scope(name: &'static str) -> ScopeBuilder {
    ScopeBuilder { name, budget: Nanos::MAX, limit: usize::MAX, rare: None }
}

/// The settings of a [`scope`].
#[derive(Clone, Debug)]
#[must_use = "a scope does nothing until a policy such as `fail_fast` is awaited"]
pub struct ScopeBuilder {
    pub(crate) name: &'static str,
    budget: Nanos,
    pub(crate) limit: usize,
    rare: Option<Box<Rare>>,
}

/// The settings that most scopes do without, and so need not carry.
#[derive(Clone, Debug, Default)]
struct Rare {
    deadline: Option<Instant>,
    buffer_limit: Option<usize>,
    reserved_buffers: usize,
    weight: Option<u32>,
    handle: Option<CancelHandle>,
    trace: Option<TraceContext>,
    remote_parent: Option<TaskId>,
    remote_span: Option<Span>,
}

impl ScopeBuilder {
    /// Cancels the scope `budget` after its first poll, unless another deadline comes first.
    /// Zero fails before the body starts, and `Duration::MAX` is no limit.
    #[inline]
    pub fn timeout(self, budget: Duration) -> Self {
        Self { budget: self.budget.min(budget.into()), ..self }
    }

    /// Cancels the scope at `at`, unless another deadline comes first.
    pub fn deadline(self, at: Instant) -> Self {
        self.with(|rare| rare.deadline = Some(rare.deadline.map_or(at, |other| other.min(at))))
    }

    /// Runs at most this many children at once. Further ones queue, unpolled, so a child that
    /// awaits a queued sibling can deadlock. [`Scope::ready`] keeps the queue from growing.
    ///
    /// # Panics
    /// If it is zero.
    #[track_caller]
    pub fn limit(self, running_children: usize) -> Self {
        assert!(running_children > 0, "no child could run under a limit of 0: use 1 or more");
        Self { limit: running_children, ..self }
    }

    /// Lets the scope's pool and all pools inside it hand out at most this many buffers at once.
    ///
    /// # Panics
    /// If it is zero.
    #[track_caller]
    pub fn buffer_limit(self, buffers: usize) -> Self {
        assert!(buffers > 0, "nothing could be received under a buffer limit of 0: use 1 or more");
        self.with(|rare| rare.buffer_limit = Some(buffers))
    }

    /// Sets buffers aside for the scope's pool, so that it gets this many whatever other scopes
    /// hold. They count against outer limits from the start, and the body waits until they fit.
    ///
    /// The scope panics if they never could, because a limit is smaller.
    pub fn reserve_buffers(self, buffers: usize) -> Self {
        self.with(|rare| rare.reserved_buffers = buffers)
    }

    /// Gives the scope, with all that is inside it, a share of its core. While the core is busy,
    /// weighted scopes divide it by their weights, however many tasks each has. What is around them
    /// counts as one more, of weight 100. Weighted scopes inside this one divide its share in the
    /// same way. Time that one leaves unused goes to the others.
    ///
    /// A scope that is cancelled runs whatever its share, so that it ends on time.
    ///
    /// ```
    /// use ringfence::{Cancelled, scope, task::yield_now};
    ///
    /// // About a tenth of what the rest of the program gets, if that wants the core too.
    /// let compaction = scope("compaction").weight(10).fail_fast(async |_| {
    ///     for _block in 0..1000 {
    ///         yield_now().await?;
    ///     }
    ///     Ok::<_, Cancelled>(())
    /// });
    /// ringfence::Runtime::new()?.block_on(compaction)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Panics
    /// Unless it is from 1 to 10,000.
    #[track_caller]
    pub fn weight(self, weight: u32) -> Self {
        assert!(
            (1..=MAX_WEIGHT).contains(&weight),
            "the weight is {weight}: choose 1 to {MAX_WEIGHT}"
        );
        self.with(|rare| rare.weight = Some(weight))
    }

    /// Lets `handle` cancel the scope. If it has been cancelled already, the body never starts.
    pub fn cancel_on(self, handle: &CancelHandle) -> Self {
        self.with(|rare| rare.handle = Some(handle.clone()))
    }

    /// Makes the scope and all beneath it, on other cores too, part of a trace. Give it a
    /// [`TraceId`](crate::observe::TraceId) to begin one, or a caller's [`TraceContext`].
    pub fn trace(self, trace: impl Into<TraceContext>) -> Self {
        self.with(|rare| rare.trace = Some(trace.into()))
    }

    /// For a scope on another core: shows it as a child of the node that `home` is polling, and
    /// gives it the weight that applies there.
    pub(crate) fn continuing(self, home: &Core) -> Self {
        self.with(|rare| {
            rare.trace = home.node().trace_context();
            rare.remote_parent = home.with_tree(|tree| tree.scope_or_task(home.node()));
            rare.weight = home.node().ancestry().find_map(|node| Some(node.share()?.0));
            rare.remote_span = Some(Span::current());
        })
    }

    fn with(mut self, change: impl FnOnce(&mut Rare)) -> Self {
        change(self.rare.get_or_insert_default());
        self
    }

    /// Runs the scope. The first failure, of a child or of the body, cancels all the rest.
    ///
    /// A body that spawns nothing may need its error type written out: `async |s| -> io::Result<_>`.
    ///
    /// ```
    /// use ringfence::{scope, time::sleep};
    /// use std::{io, time::Duration};
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let job = scope("job").fail_fast(async |s| {
    ///     s.spawn_into("waits", sleep(Duration::MAX)); // is cancelled and joined
    ///     s.spawn::<()>("fails", async { Err(io::Error::other("no disk")) });
    ///     Ok(())
    /// });
    /// assert_eq!(job.await.unwrap_err().into_cause().to_string(), "no disk");
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// If the body, a child or deferred cleanup failed, or a cancellation cut the scope short.
    ///
    /// # Cancellation
    /// The scope fails if a cancellation cut any of its waits short, even if the body returns `Ok`.
    /// If this future is dropped, so are the children; their operations are cancelled, and the
    /// enclosing scope waits for those. Its cleanup is then [skipped](crate::Fault::Skipped).
    ///
    /// # Panics
    /// A panic in the body or in a child resumes here, after the rest has been joined.
    pub fn fail_fast<'env, T, E: 'env>(
        self,
        body: impl for<'s> AsyncFnOnce(&'s Scope<'s, 'env, E>) -> Result<T, E>,
    ) -> impl Future<Output = Result<T, ScopeError<E>>> {
        self.supervise(ControlFlow::Break, body)
    }

    /// Runs the scope, and gives each child's failure or panic to `on_failure`. `Continue` lets the
    /// others go on. `Break` escalates, and then all is as in [`fail_fast`](Self::fail_fast). A
    /// failure of the body always escalates.
    ///
    /// `on_failure` also gets the cleanup inside the scope that was [skipped](crate::Fault::Skipped).
    /// There `Break` cancels nothing: the scope fails when it ends.
    ///
    /// ```
    /// use ringfence::scope;
    /// use std::{io, ops::ControlFlow};
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let mut failed = 0;
    /// let count = |_failure| {
    ///     failed += 1;
    ///     ControlFlow::Continue(())
    /// };
    /// let server = scope("server").supervise(count, async |s| {
    ///     s.spawn::<()>("client", async { Err(io::Error::other("reset")) });
    ///     Ok(s.spawn("client", async { Ok("served") }).await?)
    /// });
    /// assert_eq!(server.await?, "served");
    /// assert_eq!(failed, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for `fail_fast`, without the failures that `on_failure` let pass.
    ///
    /// # Cancellation
    /// As for `fail_fast`. What a child returns once told of a cancellation is no failure.
    ///
    /// # Panics
    /// A panic that is escalated resumes here, after the rest has been joined.
    #[expect(clippy::manual_async_fn, reason = "an `async fn` would hold its arguments twice")]
    pub fn supervise<'env, T, E: 'env>(
        self,
        on_failure: impl FnMut(Failure<E>) -> ControlFlow<Failure<E>>,
        body: impl for<'s> AsyncFnOnce(&'s Scope<'s, 'env, E>) -> Result<T, E>,
    ) -> impl Future<Output = Result<T, ScopeError<E>>> {
        async move {
            let scope_node = poll_fn(|cx| self.open(cx)).await?;
            // Assigned, because Rust leaks a block's value if a destructor in the block then panics.
            let outcome;
            {
                let rare = self.rare.as_deref();
                let scope = Scope {
                    state: ScopeState::new(
                        scope_node,
                        self.limit,
                        rare.and_then(|rare| rare.remote_span.as_ref()),
                    ),
                    spawner_slot: Default::default(),
                    cleanup: ManuallyDrop::default(),
                    pool: OnceCell::new(),
                    invariant: PhantomData,
                };
                let handle = rare.and_then(|rare| rare.handle.as_ref());
                let attached =
                    handle.map(|handle| handle.attach(&scope.state.scope_node)).transpose();
                let _attached = attached.map_err(|reason| Cancelled::new(reason, self.name))?;
                // Declared before the body, so that the body is dropped first.
                let mut runner = Runner::new(&scope, on_failure, rare.and_then(|rare| rare.weight));
                {
                    let mut body = pin!(Some(async {
                        if let Some((limit, reserved)) = rare.and_then(Rare::pool_bounds) {
                            Box::pin(scope.open_bounded_pool(limit, reserved)).await.ok()?;
                        }
                        Some(body(&scope).await)
                    }));
                    poll_fn(|cx| runner.poll(body.as_mut(), cx)).await;
                }
                if runner.needs_teardown() {
                    poll_fn(|cx| scope.state.scope_node.poll_join(cx)).await;
                    if runner.has_cleanup() {
                        Box::pin(runner.clean_up()).await;
                    }
                    if scope.spawner_slot.close() {
                        poll_fn(|cx| scope.state.scope_node.poll_join(cx)).await;
                    }
                }
                outcome = runner.conclude();
            }
            outcome
        }
    }

    #[inline(always)]
    fn open(&self, cx: &Context<'_>) -> Poll<Result<ScopeNode, Cancelled>> {
        let (core, rare) = (Core::current(), self.rare.as_deref());
        ready!(core.admit(cx))?;
        let at = rare.and_then(|rare| rare.deadline).map_or(Tick::NEVER, |at| core.clock.tick(at));
        let deadline = node::deadline(&core, self.name, self.budget, at)?;
        let scope_node = ScopeNode::open(core, Kind::Scope, self.name, deadline)?;
        if let Some(rare) = rare.filter(|rare| rare.trace.is_some() || rare.remote_parent.is_some())
        {
            scope_node.node.set_trace(rare.trace.clone(), rare.remote_parent);
        }
        Poll::Ready(Ok(scope_node))
    }
}

impl Rare {
    /// The pool's limit and reservation, if it has either.
    fn pool_bounds(&self) -> Option<(usize, usize)> {
        let bounds = (self.buffer_limit.unwrap_or(usize::MAX), self.reserved_buffers);
        (bounds != (usize::MAX, 0)).then_some(bounds)
    }
}
