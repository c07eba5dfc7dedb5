//! Trouble that no caller is left to receive.

use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;

#[cfg(feature = "sim")]
thread_local!(static IS_SILENT: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

/// Drops the calling thread's reports from now on.
#[cfg(feature = "sim")]
pub(crate) fn silence_reports() {
    IS_SILENT.set(true);
}

/// What a [`Report`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReportKind {
    /// A task kept swallowing `Cancelled`, and was dropped.
    IgnoredCancellation,
    /// A scope was started, and neither finished nor dropped by the end of `block_on`.
    ForgottenScope,
    /// A `defer` or a `shield` could not run to its end: its future was dropped, or it came too late.
    SkippedCleanup,
    /// A `shield` or a `defer` was stopped at the end of its grace period.
    Overrun,
    /// A panic could not resume in the parent, because another was already on its way there, or
    /// because its scope was dropped.
    Panic,
    /// A task's error reached no caller, as when its scope resumed a panic or was dropped.
    LostError,
    /// A job failed in a race or a quorum that succeeded without it.
    Tolerated,
    /// Work on another thread panicked, and its future had been dropped.
    UnclaimedPanic,
    /// A job that cannot be interrupted, such as a name lookup, was left running at shutdown.
    Abandoned,
    /// Bytes that a stream had accepted were discarded, and its peer was sent a reset.
    DiscardedBytes,
    /// One poll is blocking its core. This comes from another thread, while it still blocks.
    Stall,
    /// This many tasks of a hosted tokio runtime had not ended a second after their core stopped, and
    /// were dropped. Pools keep such tasks, so it is logged as information, and never to standard error.
    TokioTasksDropped(usize),
}

/// Trouble that no caller is left to receive. It goes to the hook given to
/// [`Builder::on_report`](crate::Builder::on_report), or else to the `log` facade. If no logger is on,
/// it goes to standard error.
#[derive(Clone, Debug)]
pub struct Report {
    pub(crate) kind: ReportKind,
    pub(crate) path: Vec<&'static str>,
    pub(crate) detail: Option<String>,
}

pub(crate) type Hook = Arc<dyn Fn(&Report) + Send + Sync>;

impl Report {
    /// What happened.
    #[must_use]
    pub fn kind(&self) -> ReportKind {
        self.kind
    }

    /// The names of the scopes and tasks from the outermost down to the one concerned.
    #[must_use]
    pub fn path(&self) -> &[&'static str] {
        &self.path
    }

    /// More about it, such as a panic's message.
    #[must_use]
    pub fn detail(&self) -> Option<&str> {
        self.detail.as_deref()
    }

    pub(crate) fn send(&self, hook: Option<&Hook>) {
        #[cfg(feature = "sim")]
        if IS_SILENT.get() {
            return;
        }
        // Many loggers show only errors unless they are told otherwise.
        let level = match self.kind {
            ReportKind::Stall | ReportKind::Tolerated => log::Level::Warn,
            ReportKind::TokioTasksDropped(_) => log::Level::Info,
            _ => log::Level::Error,
        };
        match hook {
            Some(hook) => hook(self),
            // In one write, and not with `eprintln!`, which panics if the stream is closed.
            None if level < log::Level::Info && log::max_level() == log::LevelFilter::Off => {
                _ = io::stderr().write_all(format!("ringfence: {self}\n").as_bytes());
            }
            None => log::log!(target: "ringfence", level, "{self}"),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            ReportKind::IgnoredCancellation => "ignored its cancellation and was dropped",
            ReportKind::ForgottenScope => "was started but never finished or dropped",
            ReportKind::SkippedCleanup => "is cleanup that could not run",
            ReportKind::Overrun => "overran its grace period and was stopped",
            ReportKind::Panic => "panicked, and the panic could not resume in the parent",
            ReportKind::LostError => "failed, and no caller was left to receive the error",
            ReportKind::Tolerated => "failed, and the others succeeded without it",
            ReportKind::UnclaimedPanic => "panicked with nobody waiting for it",
            ReportKind::DiscardedBytes => "discarded bytes that its stream had accepted",
            ReportKind::Stall => "is blocking its core",
            ReportKind::Abandoned => "was still running at shutdown and was abandoned",
            ReportKind::TokioTasksDropped(count) => {
                &format!("had tasks left at shutdown, which were dropped: {count}")
            }
        };
        write!(f, "`{}` {what}", self.path.join("/"))?;
        // Quoted and escaped: a panic's message can hold anything.
        self.detail.iter().try_for_each(|detail| write!(f, ": {detail:?}"))
    }
}
