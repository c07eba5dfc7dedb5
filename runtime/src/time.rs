//! Sleeping, timeouts and deadlines.
//!
//! A timeout here is a scope. When it fires, it cancels the kernel operations inside it, and
//! returns only once they have stopped. One that does not fire costs no system call or allocation.

use crate::context::{Core, Wait};
use crate::driver::{Nanos, Tick};
use crate::error::Cancelled;
use crate::scope::{TimeoutFuture, TimeoutKind};
use crate::tree::{NodeId, TimerKey};
use std::future::poll_fn;
use std::panic::Location;
use std::rc::Rc;
use std::task::{Poll, Waker, ready};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, io, ptr};

/// `Instant::now()`, or in the simulator the time on the host's virtual clock.
#[must_use]
pub fn now() -> Instant {
    #[cfg(feature = "sim")]
    if let Some(thread) = crate::context::simulation::thread() {
        return thread.instant();
    }
    Instant::now()
}

/// `SystemTime::now()`, or in the simulator the date on the host's clock, which starts in 2030.
///
/// ```
/// assert!(ringfence::time::system_now() > std::time::UNIX_EPOCH);
/// ```
#[must_use]
pub fn system_now() -> SystemTime {
    #[cfg(feature = "sim")]
    if let Some(thread) = crate::context::simulation::thread() {
        return thread.date();
    }
    SystemTime::now()
}

/// The earliest deadline of the scopes and timeouts around the caller, to pass downstream.
///
/// ```
/// use ringfence::time::{deadline, now, within};
/// use std::time::Duration;
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// assert_eq!(deadline(), None);
/// let left = within(Duration::from_secs(60), async { deadline().map(|at| at - now()) }).await?;
/// assert!(left.is_some_and(|left| left <= Duration::from_secs(60)));
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[must_use]
pub fn deadline() -> Option<Instant> {
    let core = Core::try_current()?;
    let deadline = core.node().effective_deadline();
    (deadline != Tick::NEVER).then(|| core.clock.instant(deadline))
}

/// Waits for at least `duration`, from its first poll. `Duration::MAX` waits for ever.
///
/// ```
/// use ringfence::time::{now, sleep};
/// use std::time::Duration;
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let start = now();
/// sleep(Duration::from_millis(2)).await?;
/// assert!(now() - start >= Duration::from_millis(2));
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
///
/// # Cancellation
/// Fails at once, unless the time had already come. If the same task then sleeps at the same place
/// in the code again, it is taken to ignore its cancellation, and is dropped and reported. So a
/// loop that mistakes the error for the end of the sleep runs its body only once more.
#[track_caller]
pub fn sleep(duration: Duration) -> impl Future<Output = Result<(), Cancelled>> {
    sleep_to(call_site(), move |_, now| now.after(duration))
}

/// Waits until `at`.
///
/// # Cancellation
/// As for [`sleep`].
#[track_caller]
pub fn sleep_until(at: Instant) -> impl Future<Output = Result<(), Cancelled>> {
    sleep_to(call_site(), move |core, _| core.clock.tick(at))
}

/// The waker keeps apart the members of a `FuturesUnordered`, which share their code.
#[track_caller]
fn call_site() -> impl Fn(&Waker) -> TimerKey {
    let site = Location::caller();
    move |waker| (ptr::from_ref(site).addr(), waker.data().addr())
}

fn sleep_to(
    key: impl Fn(&Waker) -> TimerKey,
    deadline: impl Fn(&Core, Tick) -> Tick,
) -> impl Future<Output = Result<(), Cancelled>> {
    let mut wait: Option<Wait> = None;
    poll_fn(move |cx| {
        let mut poll = || {
            if wait.is_none() {
                let core = Core::current();
                ready!(core.admit_timer(cx, key(cx.waker())))?;
                let now = core.clock.now();
                let deadline = deadline(&core, now);
                if deadline <= now {
                    return Poll::Ready(Ok(()));
                }
                wait = Some(Wait::new(core, "sleep", deadline));
            }
            wait.as_ref().expect("it was just made").poll(cx)
        };
        let slept = ready!(poll());
        wait = None;
        if slept.is_err() {
            Core::current().node().note_refused_timer(key(cx.waker()));
        }
        Poll::Ready(slept)
    })
}

/// Runs a future that returns a `Result`, and cancels it `budget` after its first poll.
///
/// A budget of zero fails before `future` is polled, and `Duration::MAX` is no limit. Given
/// `&mut future`, it cancels whatever that future started while inside it.
///
/// ```
/// use ringfence::time::{sleep, timeout};
/// use std::{io, time::Duration};
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let never = async { io::Result::Ok(sleep(Duration::MAX).await?) };
/// let error = timeout(Duration::from_millis(5), never).await.unwrap_err();
/// assert_eq!(error.kind(), io::ErrorKind::TimedOut);
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
///
/// # Errors
/// That of `future`, or a [`Cancelled`] for this deadline or from a scope around it.
///
/// # Cancellation
/// Fails if a wait inside was cut short, whatever `future` returned. An operation that completed
/// in a race with the deadline is not cut short: its result is returned. So is the error of
/// `future` if a scope or a shield inside it failed after the cancellation.
pub fn timeout<T, E: From<Cancelled>>(
    budget: Duration,
    future: impl Future<Output = Result<T, E>>,
) -> impl Future<Output = Result<T, E>> {
    TimeoutFuture::new("timeout", TimeoutKind::Timeout, budget.into(), future).flatten()
}

/// Like [`timeout`], for a future with any output.
///
/// ```
/// use ringfence::time::within;
/// use std::{future::pending, time::Duration};
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// assert_eq!(within(Duration::from_secs(60), async { 7 }).await, Ok(7));
/// assert!(within(Duration::from_millis(5), pending::<()>()).await.is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
///
/// # Cancellation
/// As for `timeout`, but an output that was cut short is always dropped, and the failures of scopes
/// and shields in it are [reported](crate::Report). A future from elsewhere, which cannot be told, is
/// dropped too.
pub fn within<F: IntoFuture>(
    budget: Duration,
    future: F,
) -> impl Future<Output = Result<F::Output, Cancelled>> {
    TimeoutFuture::new("within", TimeoutKind::Timeout, budget.into(), future.into_future())
}

/// Runs `body`, and cancels it when it has gone for `limit` without calling [`Idle::reset`].
///
/// Because it moves, this limit does not show in [`deadline`].
///
/// ```
/// use ringfence::{Cancelled, sync::channel, time::idle_timeout};
/// use std::time::Duration;
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let (sender, messages) = channel(1);
/// sender.send("only one").await?;
/// let reading = idle_timeout(Duration::from_millis(5), async |idle| {
///     while messages.recv().await?.is_some() {
///         idle.reset();
///     }
///     Ok::<_, Cancelled>(())
/// });
/// assert!(reading.await.is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
///
/// # Cancellation
/// As for [`timeout`].
pub fn idle_timeout<T, E: From<Cancelled>>(
    limit: Duration,
    body: impl AsyncFnOnce(&Idle) -> Result<T, E>,
) -> impl Future<Output = Result<T, E>> {
    let limit = Nanos::from(limit);
    let future = async move { body(&Idle::new(limit)).await };
    TimeoutFuture::new("idle_timeout", TimeoutKind::IdleTimeout, limit, future).flatten()
}

/// The timer of an [`idle_timeout`].
pub struct Idle {
    core: Rc<Core>,
    node: NodeId,
    limit: Nanos,
}

impl Idle {
    fn new(limit: Nanos) -> Idle {
        let core = Core::current();
        Idle { node: core.node().id(), core, limit }
    }

    /// Records activity: the whole limit starts again, once the tasks that are ready have run.
    #[inline]
    pub fn reset(&self) {
        self.core.tree.restart(self.node, self.limit);
    }
}

impl fmt::Debug for Idle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idle").field("limit", &self.limit).finish_non_exhaustive()
    }
}

/// Ticks every `period`. The first tick is at once.
///
/// ```
/// use ringfence::time::interval;
/// use std::time::Duration;
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let mut ticks = interval(Duration::from_millis(2))?;
/// let (first, second) = (ticks.tick().await?, ticks.tick().await?);
/// assert!(second - first >= Duration::from_millis(2));
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
///
/// # Errors
/// If `period` is zero, since that would never wait.
pub fn interval(period: Duration) -> io::Result<Interval> {
    if period.is_zero() {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "an interval of zero would spin: give a longer period",
        ));
    }
    Ok(Interval { period, next: Next::First })
}

/// A steady beat, from [`interval`]. It does not drift, and skips the ticks that were missed.
#[derive(Debug)]
#[must_use = "an interval does nothing unless `tick` is awaited"]
pub struct Interval {
    period: Duration,
    next: Next,
}

#[derive(Clone, Copy, Debug)]
enum Next {
    First,
    At(Instant),
    Never,
}

impl Interval {
    /// Waits for the next tick, and returns when it was due.
    ///
    /// # Cancellation
    /// The tick is not used up. As with [`sleep`], a cancelled task is refused once, and is dropped
    /// if it comes back for another tick.
    pub async fn tick(&mut self) -> Result<Instant, Cancelled> {
        let due = match self.next {
            Next::First => Some(now()),
            Next::At(due) => Some(due),
            Next::Never => None,
        };
        let key = (ptr::from_mut(self).addr(), 0);
        sleep_to(|_| key, |core, _| due.map_or(Tick::NEVER, |due| core.clock.tick(due))).await?;
        let (due, now) = (due.expect("only a cancellation ends a sleep for ever"), now());
        let into_period =
            Duration::from_nanos_u128(now.duration_since(due).as_nanos() % self.period.as_nanos());
        self.next = now.checked_add(self.period - into_period).map_or(Next::Never, Next::At);
        Ok(due)
    }
}
