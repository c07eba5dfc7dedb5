//! What becomes of a failure that no caller receives (G7).
//!
//! There is one rule: **whatever of the user's the runtime drops, it drops through [`discard`]**, and
//! a [`Failure`](super::Failure) that is dropped there reports itself, unless somebody has looked at
//! it. That finds a failure wherever it lies: in a scope's error, in an `io::Error` made from that,
//! in the output of a `within`, or in a future that is dropped. What the runtime keeps across a wait
//! it keeps in an [`Unclaimed`], so a panic or a dropped future follows the same rule.
//!
//! A bare error, as `shield` and `into_cause` return, cannot report itself. In a cancelled node,
//! which may yet be dropped with it, a [`HeldReport`] stands in for it.

use super::Panic;
use crate::error::{Hook, Report, ReportKind};
use std::cell::Cell;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, thread};

/// On whose behalf failures are being dropped or printed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    User,
    Discarding,
    /// The runtime prints an error for itself, and says whether it has come upon a failure in it.
    Previewing {
        found: bool,
    },
}

thread_local!(static MODE: Cell<Mode> = const { Cell::new(Mode::User) });

/// Keeps a mode in force until it is dropped. A closure would take more stack at each nested scope.
pub(crate) struct InMode(Mode);

impl Mode {
    #[inline]
    fn enter(self) -> InMode {
        InMode(MODE.replace(self))
    }
}

impl Drop for InMode {
    #[inline]
    fn drop(&mut self) {
        MODE.set(self.0);
    }
}

/// Drops a value that no caller will receive, and reports the failures in it.
pub(crate) fn discard<T>(value: T) {
    if mem::needs_drop::<T>() {
        let _discarding = discarding();
        drop(value);
    }
}

/// Like [`discard`], for what is dropped in place while the guard lives.
#[inline]
#[must_use]
pub(crate) fn discarding() -> InMode {
    Mode::Discarding.enter()
}

pub(crate) fn is_discarding() -> bool {
    MODE.get() == Mode::Discarding
}

/// A value on its way to a caller. If it never gets there, it is [discarded](discard).
pub(crate) struct Unclaimed<T>(pub(crate) Option<T>);

impl<T> Default for Unclaimed<T> {
    fn default() -> Unclaimed<T> {
        Unclaimed(None)
    }
}

impl<T> Drop for Unclaimed<T> {
    fn drop(&mut self) {
        if mem::needs_drop::<T>() && self.0.is_some() {
            discard(self.0.take());
        }
    }
}

/// Where a failure happened, and whether it still has to be reported.
pub(crate) struct Origin {
    path: Vec<&'static str>,
    hook: Option<Hook>,
    /// Somebody has looked at the failure, or it has been reported.
    is_known: Arc<AtomicBool>,
}

// The hook is only ever called, and the runtime goes on calling it after any panic.
impl UnwindSafe for Origin {}
impl RefUnwindSafe for Origin {}

impl Origin {
    pub(crate) fn new(path: Vec<&'static str>, hook: Option<Hook>) -> Origin {
        Origin { path, hook, is_known: Arc::default() }
    }

    /// Records that the failure was looked at.
    pub(crate) fn note_seen(&self) {
        match MODE.get() {
            Mode::Previewing { .. } => MODE.set(Mode::Previewing { found: true }),
            Mode::User | Mode::Discarding => self.is_known.store(true, Ordering::Relaxed),
        }
    }

    /// Takes that back.
    pub(crate) fn note_unseen(&self) {
        self.is_known.store(false, Ordering::Relaxed);
    }

    /// Reports each of `details`, unless the failure is known already.
    pub(crate) fn report(&self, kind: ReportKind, details: impl IntoIterator<Item = String>) {
        if self.is_known.swap(true, Ordering::Relaxed) {
            return;
        }
        let send = || {
            for detail in details {
                let _mode = Mode::User.enter();
                Report { kind, path: self.path.clone(), detail: Some(detail) }
                    .send(self.hook.as_ref());
            }
        };
        // This runs in destructors, where a second panic would abort.
        if thread::panicking() { Panic::contain(send) } else { send() }
    }

    /// The report to send if the bare `error` is lost. One that holds failures needs none.
    pub(super) fn hold_report<E>(&self, error: &E) -> Option<HeldReport> {
        let unseen = Mode::Previewing { found: false };
        let _mode = unseen.enter();
        let detail = Some(super::describe(error)).filter(|_| MODE.get() == unseen)?;
        let report =
            Report { kind: ReportKind::LostError, path: self.path.clone(), detail: Some(detail) };
        Some(HeldReport { report, is_known: self.is_known.clone() })
    }
}

/// The report of a failure that may yet reach a caller. Dropping it runs no user code.
pub(crate) struct HeldReport {
    report: Report,
    is_known: Arc<AtomicBool>,
}

impl HeldReport {
    /// Sends it, unless the failure has become known meanwhile.
    pub(crate) fn send(self, hook: Option<&Hook>) {
        let Report { kind, path, detail } = self.report;
        Origin { path, hook: hook.cloned(), is_known: self.is_known }.report(kind, detail);
    }
}
