//! One task's failure.

use super::inspect::{as_source, describe};
use super::{Cancelled, HeldReport, Origin, Panic, is_discarding};
use crate::error::ReportKind;
use std::error::Error;
use std::{fmt, iter};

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
    /// It was cleanup, and could not run to its end: its future was dropped, or it came too late.
    Skipped(Cancelled),
}

/// One task's failure, with the task's name. A scope's body goes by the name of the scope.
///
/// If the runtime has to drop one that nobody has looked at, it [reports](crate::Report) it.
pub struct Failure<E> {
    task: &'static str,
    /// `None` only on the way out.
    fault: Option<Fault<E>>,
    /// `None` if it needs no report.
    origin: Option<Box<Origin>>,
}

impl<E> Failure<E> {
    pub(crate) fn new(task: &'static str, fault: Fault<E>, origin: Origin) -> Failure<E> {
        Failure { task, fault: Some(fault), origin: Some(Box::new(origin)) }
    }

    /// One that needs no report: it has had one, or is only the effect of a cancellation.
    pub(crate) fn silent(task: &'static str, fault: Fault<E>) -> Failure<E> {
        Failure { task, fault: Some(fault), origin: None }
    }

    /// The name of the task.
    #[must_use]
    pub fn task(&self) -> &'static str {
        self.task
    }

    /// How it failed.
    #[must_use]
    pub fn fault(&self) -> &Fault<E> {
        self.note_seen();
        self.peek()
    }

    /// How it failed, by value.
    #[must_use]
    pub fn into_fault(self) -> Fault<E> {
        self.note_seen();
        self.unwrap()
    }

    /// The error that it returned, if that is how it failed.
    #[must_use]
    pub fn error(&self) -> Option<&E> {
        match self.fault() {
            Fault::Error(error) => Some(error),
            _ => None,
        }
    }

    pub(crate) fn note_seen(&self) {
        self.origin.iter().for_each(|origin| origin.note_seen());
    }

    pub(crate) fn note_unseen(&self) {
        self.origin.iter().for_each(|origin| origin.note_unseen());
    }

    /// The fault, for the runtime: this does not count as looking at it.
    pub(crate) fn peek(&self) -> &Fault<E> {
        self.fault.as_ref().expect("a failure has its fault")
    }

    pub(crate) fn is_panic(&self) -> bool {
        matches!(self.peek(), Fault::Panic(_))
    }

    pub(crate) fn is_silent(&self) -> bool {
        self.origin.is_none()
    }

    fn unwrap(mut self) -> Fault<E> {
        self.fault.take().expect("a failure has its fault")
    }

    /// The bare error, for a caller. A panic resumes.
    pub(crate) fn into_error(self) -> E
    where
        E: From<Cancelled>,
    {
        match self.unwrap() {
            Fault::Error(error) => error,
            Fault::Overrun(cancelled) | Fault::Skipped(cancelled) => cancelled.into(),
            Fault::Panic(panic) => panic.resume(),
        }
    }

    /// Resumes it, if it [is a panic](Self::is_panic).
    pub(crate) fn resume(self) -> ! {
        let Fault::Panic(panic) = self.into_fault() else { unreachable!("it is a panic") };
        panic.resume()
    }

    /// The report to send if it becomes a bare error, and that is lost.
    pub(crate) fn hold_report(&self) -> Option<HeldReport> {
        let Fault::Error(error) = self.peek() else { return None };
        self.origin.as_ref()?.hold_report(error)
    }

    /// Reports it unless it is known, and an error as `kind`.
    pub(crate) fn report(&self, kind: ReportKind) {
        match (&self.origin, &self.fault) {
            (Some(origin), Some(Fault::Error(error))) => {
                origin.report(kind, iter::once_with(|| describe(error)));
            }
            (Some(origin), Some(Fault::Panic(panic))) => {
                origin.report(ReportKind::Panic, [panic.message().to_owned()]);
            }
            _ => {}
        }
    }

    /// What lies behind it, if that is an error of a known type.
    pub(super) fn cause(&self) -> Option<&(dyn Error + 'static)>
    where
        E: 'static,
    {
        match self.fault() {
            Fault::Error(error) => as_source(error),
            Fault::Overrun(cancelled) | Fault::Skipped(cancelled) => Some(cancelled),
            Fault::Panic(_) => None,
        }
    }
}

impl<E> Drop for Failure<E> {
    fn drop(&mut self) {
        if is_discarding() {
            self.report(ReportKind::LostError);
        }
    }
}

impl<E: fmt::Display> fmt::Display for Failure<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.fault() {
            // With `#`, anyhow and its like add their causes, and a scope's error its other failures.
            Fault::Error(error) => write!(f, "`{}` failed: {error:#}", self.task),
            Fault::Panic(panic) => write!(f, "`{}` panicked: {}", self.task, panic.message()),
            Fault::Overrun(_) => write!(f, "`{}` overran its grace period", self.task),
            Fault::Skipped(cancelled) => cancelled.fmt(f),
        }
    }
}

impl<E: fmt::Debug> fmt::Debug for Failure<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure").field("task", &self.task).field("fault", self.fault()).finish()
    }
}

/// Its source is as that of a [`ScopeError`](crate::ScopeError).
impl<E: fmt::Debug + fmt::Display + 'static> Error for Failure<E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.cause()
    }
}
