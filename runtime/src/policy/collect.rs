//! Every job's outcome, whatever becomes of the others.

use super::cancellation;
use crate::context::Core;
use crate::error::Cancelled;
use crate::scope::ScopeBuilder;
use std::cell::RefCell;
use std::error::Error;
use std::{fmt, io};

impl ScopeBuilder {
    /// Runs every job to its end, and gives their outcomes in input order. A job's error is one of
    /// those outcomes, and disturbs no other job.
    ///
    /// Under a [`limit`](Self::limit), a job is taken from the iterator only when it can run, so no
    /// more than that many futures are alive.
    ///
    /// # Cancellation
    /// The error holds the outcomes of the jobs that had finished. A job that was cut short has
    /// none, even if it returned `Ok`.
    ///
    /// # Panics
    /// A job's panic cancels the others, and resumes here after they have been joined.
    pub async fn collect_all<T, E>(
        self,
        jobs: impl IntoIterator<Item: Future<Output = Result<T, E>>>,
    ) -> Result<Vec<Result<T, E>>, Incomplete<T, E>> {
        let outcomes = &RefCell::new(Vec::new());
        let mut jobs = jobs.into_iter();
        let ended = self.fail_fast(async |s| {
            while jobs.size_hint().1 != Some(0) {
                // The room may have been made by a cancellation, which fails the scope (G6).
                if s.ready().await.and_then(|()| Core::current().check()).is_err() {
                    break;
                }
                let Some(job) = jobs.next() else { break };
                let index = outcomes.borrow().len();
                outcomes.borrow_mut().push(None);
                s.spawn("job", async move {
                    let outcome = unless_cut_short(job.await);
                    outcomes.borrow_mut()[index] = outcome;
                    Ok(())
                });
            }
            Ok(())
        });
        let (ended, outcomes) = (ended.await, outcomes.take());
        match ended {
            Ok(()) => {
                Ok(outcomes.into_iter().map(|job| job.expect("none was cut short")).collect())
            }
            Err(error) => Err(Incomplete { cancelled: cancellation(&error), outcomes }),
        }
    }
}

/// What the task being polled has returned, unless that is only the effect of its cancellation.
fn unless_cut_short<T, E>(outcome: Result<T, E>) -> Option<Result<T, E>> {
    let core = Core::current();
    let cut_short = if outcome.is_ok() { core.node().cut.get() } else { core.node().was_told() };
    (!cut_short).then_some(outcome)
}

/// What [`collect_all`](ScopeBuilder::collect_all) had when it was cancelled.
pub struct Incomplete<T, E> {
    cancelled: Cancelled,
    outcomes: Vec<Option<Result<T, E>>>,
}

impl<T, E> Incomplete<T, E> {
    /// The cancellation.
    #[must_use]
    pub fn cancelled(&self) -> &Cancelled {
        &self.cancelled
    }

    /// The outcomes in input order, with `None` for each job that was cut short. Jobs past the end
    /// were never taken from the iterator: pass it `by_ref` to keep them.
    #[must_use]
    pub fn outcomes(&self) -> &[Option<Result<T, E>>] {
        &self.outcomes
    }

    /// The [`outcomes`](Self::outcomes), by value.
    #[must_use]
    pub fn into_outcomes(self) -> Vec<Option<Result<T, E>>> {
        self.outcomes
    }

    fn finished(&self) -> usize {
        self.outcomes.iter().flatten().count()
    }
}

impl<T, E> fmt::Debug for Incomplete<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incomplete")
            .field("cancelled", &self.cancelled)
            .field("started", &self.outcomes.len())
            .field("finished", &self.finished())
            .finish()
    }
}

impl<T, E> fmt::Display for Incomplete<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (finished, started) = (self.finished(), self.outcomes.len());
        write!(f, "{} (jobs started: {started}, finished: {finished})", self.cancelled)
    }
}

impl<T, E> Error for Incomplete<T, E> {}

/// Keeps the cancellation alone.
impl<T, E> From<Incomplete<T, E>> for io::Error {
    fn from(incomplete: Incomplete<T, E>) -> io::Error {
        incomplete.cancelled.into()
    }
}
