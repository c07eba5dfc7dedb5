//! What outlasts cancellation or a scope's children: `shield`, `defer` and `own`.

use super::state::Phase;
use super::timeout::Content;
use super::{Scope, TimeoutFuture, TimeoutKind};
use crate::context::Core;
use crate::error::{Cancelled, Failure, Fault, Panic};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::time::Duration;

/// Runs cleanup that has to wait, though a scope around it is cancelled.
///
/// Outer cancellation and outer deadlines do not reach `future`. They start its grace period
/// instead, and when that ends it is cancelled, reported as [`Overrun`](crate::ReportKind::Overrun)
/// under `name`, and fails.
///
/// A cancelled task may open any number of shields, and each gets its whole grace period. New ones
/// are refused once the longest grace period that it has named has passed since its first. A shield
/// that is refused, or whose future is dropped while it runs, is [skipped](Fault::Skipped) cleanup:
/// that is reported, and fails the nearest scope.
///
/// ```
/// use ringfence::time::{sleep, timeout};
/// use ringfence::shield;
/// use std::{cell::Cell, time::Duration};
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let said_goodbye = Cell::new(false);
/// let session = timeout(Duration::from_millis(5), async {
///     let ended = sleep(Duration::MAX).await;
///     shield("goodbye", Duration::from_secs(10), sleep(Duration::from_millis(1))).await?;
///     said_goodbye.set(true);
///     ended
/// });
/// assert!(session.await.is_err() && said_goodbye.get());
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
///
/// # Errors
/// That of `future`, or a [`Cancelled`] if it overran or was refused. The first stands, even after
/// an overrun, if a scope inside had failures of its own.
///
/// # Cancellation
/// What follows the shield is cancelled as before. If a cancelled task returns the shield's error,
/// that is a failure of the task, and not an effect of the cancellation.
pub async fn shield<T, E: From<Cancelled>>(
    name: &'static str,
    grace: Duration,
    future: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    let error = match run_shielded(name, TimeoutKind::Shield, grace, future).await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(failure)) => {
            Core::current()
                .node()
                .mark_inner_failure(std::iter::once(&failure).filter_map(Failure::hold_report));
            failure.into_error()
        }
        Err(cancelled) => cancelled.into(),
    };
    // Cleanup that failed did not finish, so a cancelled caller counts as cut short.
    let _ = Core::current().check();
    Err(error)
}

/// Runs a shield or a `defer`. It is `Cancelled` if that overran or was refused.
pub(super) async fn run_shielded<T, E>(
    name: &'static str,
    limit: TimeoutKind,
    grace: Duration,
    future: impl Future<Output = Result<T, E>>,
) -> Result<Result<T, Failure<E>>, Cancelled> {
    // It is a `Failure` from the start, because it may be dropped during the join.
    let tracked = async {
        let (ended, core) = (Panic::catch_future(future).await, Core::current());
        let ended = ended.map_err(|panic| core.failure(core.node(), None, Fault::Panic(panic)))?;
        ended.map_err(|error| core.failure_of(core.node(), error))
    };
    let content = |output: &Result<T, Failure<E>>, _| match output {
        Err(failure) if !failure.is_silent() => Content::Failure,
        _ => Content::NoFailure,
    };
    let mut timeout = pin!(TimeoutFuture::new(name, limit, grace.into(), tracked));
    poll_fn(|cx| timeout.as_mut().poll_with(cx, content)).await
}

pub(super) struct Deferred<'s, E> {
    pub(super) name: &'static str,
    pub(super) grace: Duration,
    pub(super) future: Pin<Box<dyn Future<Output = Result<(), E>> + 's>>,
}

pub(super) trait Owned {}

impl<T> Owned for T {}

pub(super) struct Cleanup<'s, 'env, E> {
    pub(super) deferred: Vec<Deferred<'s, E>>,
    pub(super) owned: Vec<Rc<dyn Owned + 'env>>,
}

impl<E> Default for Cleanup<'_, '_, E> {
    fn default() -> Self {
        Cleanup { deferred: Vec::new(), owned: Vec::new() }
    }
}

impl<'s, 'env, E> Scope<'s, 'env, E> {
    /// Keeps `value` until every child and every [`defer`](Self::defer) has ended, so that they can
    /// borrow it. Owned values are dropped last first.
    ///
    /// ```
    /// use ringfence::{Cancelled, scope};
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let job = scope("job").fail_fast(async |s| {
    ///     let name = s.own(String::from("made in the body"));
    ///     Ok::<_, Cancelled>(s.spawn("child", async move { Ok(name.len()) }).await?)
    /// });
    /// assert_eq!(job.await?, 16);
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub fn own<T: 'env>(&'s self, value: T) -> &'s T {
        let value = Rc::new(value);
        let address = Rc::as_ptr(&value);
        self.cleanup(|cleanup| cleanup.owned.push(value));
        // SAFETY: only the scope's `Runner` drops the `Rc`, after the body, the children, their
        // results and the deferred futures; if it is forgotten, the `Rc` is leaked. The body works
        // for any `'s`, so nothing else can hold a `&'s`: not the scope's result, error or policy,
        // not an owned value (`'env`), and not a waker or a spawner's job (`'static`).
        unsafe { &*address }
    }

    /// Runs `cleanup` after all children have joined, however the scope ends. Deferred futures run
    /// one at a time, last first, and each for at most its `grace`, which no outer deadline shortens.
    ///
    /// A failure or an overrun fails the scope, and is kept in
    /// [`cleanup_failures`](crate::ScopeError::cleanup_failures). If the scope's future is dropped,
    /// or this is called from cleanup, `cleanup` cannot run. It is then [skipped](Fault::Skipped):
    /// that is reported, and fails the nearest scope that is left.
    ///
    /// ```
    /// use ringfence::{scope, time::sleep};
    /// use std::{cell::Cell, time::Duration};
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let is_flushed = Cell::new(false);
    /// let job = scope("job").timeout(Duration::from_millis(5)).fail_fast(async |s| {
    ///     s.defer("flush", Duration::from_secs(10), async {
    ///         sleep(Duration::from_millis(1)).await.map(|()| is_flushed.set(true))
    ///     });
    ///     sleep(Duration::MAX).await
    /// });
    /// assert!(job.await.is_err() && is_flushed.get());
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub fn defer(
        &'s self,
        name: &'static str,
        grace: Duration,
        cleanup: impl Future<Output = Result<(), E>> + 's,
    ) {
        let scope_node = &self.state.scope_node;
        if self.state.phase.get() == Phase::Closed {
            return scope_node.core.skip_cleanup(scope_node.node, Some(name));
        }
        let deferred = Deferred { name, grace, future: Box::pin(cleanup) };
        self.cleanup(|cleanup| cleanup.deferred.push(deferred));
    }

    /// Works on what is to be cleaned up. `work` must not run user code.
    pub(super) fn cleanup<T>(&self, work: impl FnOnce(&mut Cleanup<'s, 'env, E>) -> T) -> T {
        work(self.cleanup.borrow_mut().get_or_insert_default())
    }
}
