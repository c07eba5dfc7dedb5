//! Why work stopped: [`Cancelled`], [`Failure`] and [`ScopeError`].

use std::any::Any;
use std::error::Error;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Mutex, PoisonError};
use std::{fmt, io, mem, panic};

/// What set a cancellation off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
// So that no `Result` around it has padding, which is slow to move. That is no promise to users.
#[cfg_attr(not(doc), repr(u64))]
pub enum Reason {
    /// A deadline, an idle timeout or a grace period ran out.
    Deadline,
    /// A task failed or panicked.
    Failure,
    /// The program asked for it, or dropped the scope.
    Request,
    /// The server or the runtime is stopping.
    Shutdown,
    /// The scope would have been more than 256 scopes and timeouts deep, so it never started.
    Nesting,
}

impl Reason {
    /// As metrics and snapshots spell it.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Reason::Deadline => "deadline",
            Reason::Failure => "failure",
            Reason::Request => "request",
            Reason::Shutdown => "shutdown",
            Reason::Nesting => "nesting",
        }
    }
}

/// The error of a wait whose scope was cancelled.
///
/// As an [`io::Error`] a deadline has the kind `TimedOut`, and every other reason `Other`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cancelled {
    reason: Reason,
    scope: &'static str,
}

impl Cancelled {
    pub(crate) fn new(reason: Reason, scope: &'static str) -> Cancelled {
        Cancelled { reason, scope }
    }

    /// What set the cancellation off.
    #[must_use]
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The name of the scope that the cancellation came from.
    #[must_use]
    pub fn scope(&self) -> &'static str {
        self.scope
    }

    /// The cancellation that `error` was made from, if it was made from one. Of a [`ScopeError`],
    /// the first cause counts.
    #[must_use]
    pub fn from_io(error: &io::Error) -> Option<Cancelled> {
        let inner = error.get_ref()?;
        let Some(scope) = inner.downcast_ref::<ScopeError<io::Error>>() else {
            return inner.downcast_ref().copied();
        };
        match scope.first_cause().map(Failure::fault) {
            Ok(Fault::Error(first)) => Cancelled::from_io(first),
            Ok(Fault::Panic(_)) => None,
            Ok(&Fault::Overrun(cancelled)) | Err(cancelled) => Some(cancelled),
        }
    }

    /// As the first cause of an error, in metrics.
    pub(crate) fn label(&self) -> &'static str {
        if self.reason == Reason::Failure { "outer_failure" } else { self.reason.label() }
    }

    fn io_kind(&self) -> io::ErrorKind {
        match self.reason {
            Reason::Deadline => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        }
    }
}

impl fmt::Display for Cancelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.reason {
            Reason::Deadline => "ran out of time",
            Reason::Failure => "was cancelled because a task failed",
            Reason::Request => "was cancelled on request",
            Reason::Shutdown => "was cancelled by shutdown",
            Reason::Nesting => "is more than 256 scopes deep: flatten the recursion",
        };
        write!(f, "`{}` {what}", self.scope)
    }
}

impl Error for Cancelled {}

impl From<Cancelled> for io::Error {
    fn from(cancelled: Cancelled) -> io::Error {
        io::Error::new(cancelled.io_kind(), cancelled)
    }
}

/// A panic that a scope caught.
pub struct Panic(Box<Caught>);

struct Caught {
    message: String,
    // The mutex makes the payload `Sync`.
    payload: Mutex<Box<dyn Any + Send>>,
}

impl Panic {
    /// Runs user code, catching its panic.
    #[inline(always)]
    pub(crate) fn catch<T>(code: impl FnOnce() -> T) -> Result<T, Panic> {
        panic::catch_unwind(panic::AssertUnwindSafe(code)).map_err(Panic::new)
    }

    /// Runs user code whose panic has nobody to go to, and never unwinds.
    pub(crate) fn contain(code: impl FnOnce()) {
        if let Err(panic) = Panic::catch(code) {
            // A payload's destructor is user code too, and so is that of the payload it panics with.
            mem::forget(Panic::catch(|| drop(panic)));
        }
    }

    /// Runs a future of the user's, catching a panic in any of its polls.
    pub(crate) async fn catch_future<F: Future>(future: F) -> Result<F::Output, Panic> {
        let mut future = pin!(future);
        poll_fn(|cx| Panic::catch(|| future.as_mut().poll(cx))?.map(Ok)).await
    }

    #[cold]
    fn new(payload: Box<dyn Any + Send>) -> Panic {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        let message = text.unwrap_or("a value that is not text").to_owned();
        Panic(Box::new(Caught { message, payload: Mutex::new(payload) }))
    }

    /// The panic's message.
    #[must_use]
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Goes on unwinding with the original payload.
    pub fn resume(self) -> ! {
        panic::resume_unwind(self.0.payload.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

impl fmt::Debug for Panic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Panic").field(&self.0.message).finish()
    }
}

/// How a task failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Fault<E> {
    /// It returned an error.
    Error(E),
    /// It panicked. Only a supervisor sees this: otherwise the panic resumes in the parent.
    Panic(Panic),
    /// It was cleanup, and was stopped at the end of its grace period.
    Overrun(Cancelled),
}

/// One task's failure, with the task's name. A scope's body goes by the name of the scope.
#[derive(Debug)]
pub struct Failure<E> {
    task: &'static str,
    fault: Fault<E>,
}

impl<E> Failure<E> {
    pub(crate) fn new(task: &'static str, fault: Fault<E>) -> Failure<E> {
        Failure { task, fault }
    }

    /// The name of the task.
    #[must_use]
    pub fn task(&self) -> &'static str {
        self.task
    }

    /// How it failed.
    #[must_use]
    pub fn fault(&self) -> &Fault<E> {
        &self.fault
    }

    /// How it failed, by value.
    #[must_use]
    pub fn into_fault(self) -> Fault<E> {
        self.fault
    }

    /// The error that it returned, unless it panicked or overran.
    #[must_use]
    pub fn error(&self) -> Option<&E> {
        match &self.fault {
            Fault::Error(error) => Some(error),
            _ => None,
        }
    }
}

impl<E: fmt::Display> fmt::Display for Failure<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.fault {
            // With `#`, anyhow and its like add their causes, which have no other way out.
            Fault::Error(error) => write!(f, "`{}` failed: {error:#}", self.task),
            Fault::Panic(panic) => write!(f, "`{}` panicked: {}", self.task, panic.message()),
            Fault::Overrun(_) => write!(f, "`{}` overran its grace period", self.task),
        }
    }
}

impl<E: fmt::Debug + fmt::Display> Error for Failure<E> {}

/// Why a scope did not succeed: its failures, or the cancellation that cut it short, or both.
///
/// The *first cause* is whichever of those came first. If there is neither, it is the first
/// failure of cleanup.
///
/// It has no [`source`](Error::source), since `E` need not be an `Error`. To keep a chain of sources
/// or an OS error's number, pass on [`into_cause`](Self::into_cause).
pub struct ScopeError<E>(pub(crate) Box<Causes<E>>);

/// What a scope collects as it runs. Inside a [`ScopeError`] it always has a first cause.
#[derive(Debug)]
pub(crate) struct Causes<E> {
    pub(crate) failures: Vec<Failure<E>>,
    pub(crate) cancelled: Option<Cancelled>,
    /// The cancellation had cut a wait short before anything failed.
    pub(crate) cancelled_first: bool,
    pub(crate) after_cancel: Vec<Failure<E>>,
    pub(crate) cleanup: Vec<Failure<E>>,
}

impl<E> Default for Causes<E> {
    fn default() -> Causes<E> {
        Causes {
            failures: Vec::new(),
            cancelled: None,
            cancelled_first: false,
            after_cancel: Vec::new(),
            cleanup: Vec::new(),
        }
    }
}

impl<E> ScopeError<E> {
    /// The error of a scope whose only cause is `fault`, in the task `name`.
    pub(crate) fn single(name: &'static str, fault: Fault<E>) -> ScopeError<E> {
        let failures = vec![Failure::new(name, fault)];
        ScopeError(Box::new(Causes { failures, ..Causes::default() }))
    }

    /// Every failure, in the order in which they happened.
    #[must_use]
    pub fn failures(&self) -> &[Failure<E>] {
        &self.0.failures
    }

    /// Every failure, by value.
    #[must_use]
    pub fn into_failures(self) -> Vec<Failure<E>> {
        self.0.failures
    }

    /// The cancellation, if it came from a deadline or from outside and not from a failure here.
    #[must_use]
    pub fn cancelled(&self) -> Option<&Cancelled> {
        self.0.cancelled.as_ref()
    }

    /// The errors that tasks returned after they were told of the cancellation. They are its
    /// effects, not failures.
    #[must_use]
    pub fn after_cancel(&self) -> &[Failure<E>] {
        &self.0.after_cancel
    }

    /// The failures and overruns of [`defer`](crate::Scope::defer)red cleanup.
    #[must_use]
    pub fn cleanup_failures(&self) -> &[Failure<E>] {
        &self.0.cleanup
    }

    /// The first cause alone, as the scope's own error type.
    #[must_use]
    pub fn into_cause(self) -> E
    where
        E: From<Cancelled>,
    {
        if let Err(cancelled) = self.first_cause() {
            return cancelled.into();
        }
        let first = self.0.failures.into_iter().chain(self.0.cleanup).next();
        match first.expect("a scope error has a cause").fault {
            Fault::Error(error) => error,
            Fault::Overrun(cancelled) => cancelled.into(),
            Fault::Panic(panic) => panic.resume(),
        }
    }

    /// The kind of its first cause, as metrics spell it.
    pub(crate) fn label(&self) -> &'static str {
        match self.first_cause() {
            Ok(_) if self.0.failures.is_empty() => "cleanup",
            Ok(_) => "failure",
            Err(cancelled) => cancelled.label(),
        }
    }

    fn first_cause(&self) -> Result<&Failure<E>, Cancelled> {
        match (self.0.cancelled, self.0.failures.first()) {
            (Some(cancelled), None) => Err(cancelled),
            (Some(cancelled), _) if self.0.cancelled_first => Err(cancelled),
            (_, first) => Ok(first.or(self.0.cleanup.first()).expect("a scope error has a cause")),
        }
    }
}

impl<E> From<Cancelled> for ScopeError<E> {
    fn from(cancelled: Cancelled) -> ScopeError<E> {
        ScopeError(Box::new(Causes { cancelled: Some(cancelled), ..Causes::default() }))
    }
}

/// Keeps the whole error inside, under the kind of its first cause.
impl From<ScopeError<io::Error>> for io::Error {
    fn from(error: ScopeError<io::Error>) -> io::Error {
        let kind = match error.first_cause().map(Failure::fault) {
            Ok(Fault::Error(first)) => first.kind(),
            Ok(Fault::Panic(_)) => io::ErrorKind::Other,
            Ok(&Fault::Overrun(cancelled)) | Err(cancelled) => cancelled.io_kind(),
        };
        io::Error::new(kind, error)
    }
}

impl<E: fmt::Display> fmt::Display for ScopeError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut others = self.0.failures.len() + self.0.cleanup.len();
        match self.first_cause() {
            Ok(failure) => {
                others -= 1;
                failure.fmt(f)?;
            }
            Err(cancelled) => cancelled.fmt(f)?,
        }
        match others {
            0 => Ok(()),
            1 => write!(f, " (and 1 more failure)"),
            _ => write!(f, " (and {others} more failures)"),
        }
    }
}

impl<E: fmt::Debug> fmt::Debug for ScopeError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScopeError")
            .field("failures", &self.0.failures)
            .field("cancelled", &self.0.cancelled)
            .field("after_cancel", &self.0.after_cancel)
            .field("cleanup_failures", &self.0.cleanup)
            .finish()
    }
}

impl<E: fmt::Debug + fmt::Display> Error for ScopeError<E> {}
