//! The error of a wait that was cancelled.

use std::error::Error;
use std::{fmt, io};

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
    /// Cleanup could not run to its end, because its future was dropped or it came too late.
    SkippedCleanup,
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
            Reason::SkippedCleanup => "skipped_cleanup",
        }
    }
}

/// The error of a wait whose scope was cancelled.
///
/// As an [`io::Error`] a deadline has the kind `TimedOut`, and every other reason `Other`.
///
/// ```
/// use ringfence::{Reason, time::within};
/// use std::{future::pending, time::Duration};
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let cancelled = within(Duration::from_millis(1), pending::<()>()).await.unwrap_err();
/// assert_eq!((cancelled.reason(), cancelled.scope()), (Reason::Deadline, "within"));
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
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

    /// As the first cause of an error, in metrics.
    pub(crate) fn label(&self) -> &'static str {
        if self.reason == Reason::Failure { "outer_failure" } else { self.reason.label() }
    }

    pub(super) fn io_kind(&self) -> io::ErrorKind {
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
            Reason::SkippedCleanup => "is cleanup that could not run",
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
