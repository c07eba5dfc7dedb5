//! Why a scope did not succeed.

use super::{Cancelled, Failure, Fault, discard};
use std::error::Error;
use std::{fmt, io, mem};

/// How many failures beside the first cause a message lists.
const LISTED: usize = 8;

/// Why a scope did not succeed: its failures, or the cancellation that cut it short, or both.
///
/// The *first cause* is whichever of those came first. If there is neither, it is the first failure
/// of cleanup. A cancellation that the program asked for gives way to an error.
///
/// The message gives the first cause, and with `{:#}` the other failures too. The
/// [`source`](Error::source) is the first cause, if that is a cancellation or `E` is `io::Error`,
/// `anyhow::Error` or a `Box<dyn Error>`. For any other `E`, use [`into_cause`](Self::into_cause).
///
/// ```
/// use ringfence::{Runtime, scope};
/// use std::io;
///
/// async fn save() -> anyhow::Result<()> {
///     let saving = scope("save").fail_fast(async |s| {
///         s.spawn("write", async { Err::<(), _>(io::Error::from_raw_os_error(28)) });
///         Ok(())
///     });
///     Ok(saving.await?)
/// }
///
/// let error = Runtime::new()?.block_on(save()).unwrap_err();
/// let cause = error.root_cause().downcast_ref::<io::Error>().unwrap();
/// assert_eq!(cause.kind(), io::ErrorKind::StorageFull);
/// # io::Result::Ok(())
/// ```
pub struct ScopeError<E>(pub(crate) Box<Causes<E>>);

/// What a scope collects as it runs. Inside a [`ScopeError`] it always has a first cause.
pub(crate) struct Causes<E> {
    pub(crate) failures: Vec<Failure<E>>,
    pub(crate) cancelled: Option<Cancelled>,
    /// The cancellation is the first cause, whatever failed.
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

impl<E> Causes<E> {
    /// The failures, and then those of cleanup.
    pub(crate) fn all_failures(&self) -> impl Iterator<Item = &Failure<E>> {
        self.failures.iter().chain(&self.cleanup)
    }

    /// Takes out the first of [`all_failures`](Self::all_failures) that `is_wanted`.
    pub(crate) fn take(&mut self, is_wanted: fn(&Failure<E>) -> bool) -> Option<Failure<E>> {
        let take = |list: &mut Vec<_>| Some(list.remove(list.iter().position(is_wanted)?));
        take(&mut self.failures).or_else(|| take(&mut self.cleanup))
    }
}

impl<E> ScopeError<E> {
    /// The error of a scope whose only cause is `failure`.
    pub(crate) fn single(failure: Failure<E>) -> ScopeError<E> {
        ScopeError(Box::new(Causes { failures: vec![failure], ..Causes::default() }))
    }

    /// Every failure, in the order in which they happened.
    #[must_use]
    pub fn failures(&self) -> &[Failure<E>] {
        &self.0.failures
    }

    /// Every failure, by value. Failures of cleanup that nobody has looked at are reported.
    #[must_use]
    pub fn into_failures(mut self) -> Vec<Failure<E>> {
        let failures = mem::take(&mut self.0.failures);
        discard(self);
        failures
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

    /// The failures and overruns of [`defer`](crate::Scope::defer)red cleanup, and the cleanup inside
    /// the scope that was [skipped](Fault::Skipped), once for each name.
    #[must_use]
    pub fn cleanup_failures(&self) -> &[Failure<E>] {
        &self.0.cleanup
    }

    /// The first cause alone, as the scope's own error type. Other failures that nobody has looked
    /// at are [reported](crate::Report).
    #[must_use]
    pub fn into_cause(mut self) -> E
    where
        E: From<Cancelled>,
    {
        let first =
            self.first_cause().map(drop).map_err(|why| *why).map(|()| self.0.take(|_| true));
        discard(self);
        first.map_or_else(E::from, |first| first.expect("it was just seen").into_error())
    }

    /// For a caller that has nobody to pass this on to: [reports](crate::Report) each failure that
    /// nobody has looked at.
    pub fn report(self) {
        discard(self);
    }

    /// The kind of its first cause, as metrics spell it.
    pub(crate) fn label(&self) -> &'static str {
        match self.first_cause() {
            Ok(_) if self.0.failures.is_empty() => "cleanup",
            Ok(_) => "failure",
            Err(cancelled) => cancelled.label(),
        }
    }

    fn first_cause(&self) -> Result<&Failure<E>, &Cancelled> {
        match (&self.0.cancelled, self.0.all_failures().next()) {
            (Some(cancelled), first) if first.is_none() || self.0.cancelled_first => Err(cancelled),
            (_, first) => Ok(first.expect("a scope error has a cause")),
        }
    }

    /// The first cause: a task's error, or else what stopped the work. A panic is neither.
    pub(crate) fn peek_cause(&self) -> Option<Result<&E, Cancelled>> {
        match self.first_cause().map(Failure::peek) {
            Ok(Fault::Error(first)) => Some(Ok(first)),
            Ok(Fault::Panic(_)) => None,
            Ok(Fault::Overrun(why) | Fault::Skipped(why)) | Err(why) => Some(Err(*why)),
        }
    }
}

impl Cancelled {
    /// The cancellation that `error` was made from, if it was made from one. Of a [`ScopeError`],
    /// the first cause counts.
    #[must_use]
    pub fn from_io(error: &io::Error) -> Option<Cancelled> {
        let inner = error.get_ref()?;
        match inner.downcast_ref::<ScopeError<io::Error>>() {
            Some(scope) => scope.peek_cause()?.map_or_else(Some, Cancelled::from_io),
            None => inner.downcast_ref().copied(),
        }
    }
}

impl<E> From<Cancelled> for ScopeError<E> {
    fn from(cancelled: Cancelled) -> ScopeError<E> {
        ScopeError(Box::new(Causes { cancelled: Some(cancelled), ..Causes::default() }))
    }
}

/// Keeps the whole error inside, under the kind of its first cause.
///
/// For a scope with another error, such as [`Cancelled`], write `.map_err(ScopeError::into_cause)?`.
/// This has to be the only such conversion: where nothing else names a scope's error type, the
/// compiler infers it from the one conversion that fits the `?`, and a second would leave it unknown.
impl From<ScopeError<io::Error>> for io::Error {
    fn from(error: ScopeError<io::Error>) -> io::Error {
        let kind = match error.peek_cause() {
            Some(Ok(first)) => first.kind(),
            Some(Err(cancelled)) => cancelled.io_kind(),
            None => io::ErrorKind::Other,
        };
        io::Error::new(kind, error)
    }
}

impl<E: fmt::Display> fmt::Display for ScopeError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = self.first_cause();
        match first {
            Ok(failure) => failure.fmt(f)?,
            Err(cancelled) => cancelled.fmt(f)?,
        }
        let others = || self.0.all_failures().skip(first.is_ok().into());
        match others().count() {
            0 => return Ok(()),
            1 => write!(f, " (and 1 more failure")?,
            count => write!(f, " (and {count} more failures")?,
        }
        for (index, other) in others().take(if f.alternate() { LISTED } else { 0 }).enumerate() {
            write!(f, "{} {other}", if index == 0 { ':' } else { ';' })?;
        }
        write!(f, ")")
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

impl<E: fmt::Debug + fmt::Display + 'static> Error for ScopeError<E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.first_cause().map_or_else(|cancelled| Some(cancelled as _), Failure::cause)
    }
}
