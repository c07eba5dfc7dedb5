//! Cooperating with the runtime from inside a task.

use crate::context::{Core, Wait};
use crate::error::Cancelled;
use pin_project_lite::pin_project;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, mem};

/// Lets the other tasks, the timers and the kernel have a turn.
///
/// On a core whose polls are slow, a task that yields also makes way for those that I/O wakes
/// meanwhile. Such tasks together still get a turn in every five.
///
/// ```
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let mut sum = 0;
/// for block in vec![1_u64; 16_384].chunks(4096) {
///     sum += block.iter().sum::<u64>();
///     ringfence::task::yield_now().await?;
/// }
/// assert_eq!(sum, 16_384);
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
///
/// # Cancellation
/// Fails at once in a cancelled scope.
pub async fn yield_now() -> Result<(), Cancelled> {
    let mut yielded = false;
    poll_fn(|cx| {
        let core = Core::current();
        if mem::replace(&mut yielded, true) {
            return core.admit(cx);
        }
        ready!(core.admit(cx))?;
        core.yield_now(cx)
    })
    .await
}

/// Fails if the current scope is cancelled. For loops that compute without waiting.
///
/// It reads the clock and the messages from other threads, so it sees deadlines and
/// [`CancelHandle`](crate::CancelHandle)s too. No other task on the core runs meanwhile.
///
/// ```
/// use ringfence::{Cancelled, task::check_cancelled, time::timeout};
/// use std::time::Duration;
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// async fn search() -> Result<u64, Cancelled> {
///     loop {
///         check_cancelled()?; // and some work that finds nothing
///     }
/// }
/// assert!(timeout(Duration::from_millis(5), search()).await.is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
///
/// # Panics
/// Outside a runtime.
pub fn check_cancelled() -> Result<(), Cancelled> {
    let core = Core::current();
    core.clock.work();
    core.catch_up();
    core.check()
}

/// How long the calling task was ready before this poll, while its core ran others. Inside nested
/// scopes it is the longest such wait among the tasks around the caller.
///
/// It goes by the core's turns and reads no clock, so it is cheap, and exact to within a turn.
///
/// # Panics
/// Outside a runtime.
#[must_use]
pub fn core_delay() -> Duration {
    let core = Core::current();
    core.node()
        .ready_since()
        .map_or(Duration::ZERO, |since| core.tree.record.now.get().since(since))
}

/// The processor time that the calling core has used so far, in the kernel too, apart from
/// [spinning](crate::Builder::spin). Two readings show how busy it was between them.
///
/// # Panics
/// Outside a runtime.
#[must_use]
pub fn core_busy_time() -> Duration {
    let core = Core::current();
    core.clock.cpu_time().saturating_sub(core.pace.spun.get())
}

/// Makes any future a wait of the runtime, which shows in the task tree as `name`.
///
/// A cancelled task that waits for a future from elsewhere is dropped. With this it gets
/// `Cancelled` instead, and can clean up. Use it to build channels and locks of your own.
///
/// ```
/// use ringfence::{task::cancellable, time::timeout};
/// use std::{future::pending, time::Duration};
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let mut was_told = false;
/// let _ = timeout(Duration::from_millis(5), async {
///     cancellable("query", pending::<()>()).await.inspect_err(|_| was_told = true)
/// })
/// .await;
/// assert!(was_told);
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
///
/// # Cancellation
/// In a cancelled scope `future` is never polled. If cancellation comes later, it is polled once
/// more, and its output stands if it has one. In an arm that has lost a [`select!`](crate::select!)
/// it is not, so that it takes nothing.
pub fn cancellable<F: IntoFuture>(name: &'static str, future: F) -> Cancellable<F::IntoFuture> {
    Cancellable { name, future: future.into_future(), wait: None }
}

pin_project! {
    /// The future of [`cancellable`].
    #[must_use = "futures do nothing unless awaited"]
    pub struct Cancellable<F> {
        name: &'static str,
        #[pin]
        future: F,
        wait: Option<Wait>,
    }
}

impl<F: Future> Future for Cancellable<F> {
    type Output = Result<F::Output, Cancelled>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        match this.wait {
            None => ready!(Core::current().admit(cx))?,
            Some(wait) => wait.core.check_wanted().inspect_err(|_| *this.wait = None)?,
        }
        let outcome = match this.future.poll(cx) {
            Poll::Ready(output) => Ok(output),
            Poll::Pending => Err(ready!(Wait::poll_cancelled(this.wait, this.name, cx))),
        };
        *this.wait = None;
        Poll::Ready(outcome)
    }
}

impl<F> fmt::Debug for Cancellable<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cancellable").field("name", &self.name).finish_non_exhaustive()
    }
}
