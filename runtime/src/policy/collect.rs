//! Every job's outcome, whatever becomes of the others.

use super::cancellation;
use crate::context::Core;
use crate::error::{Cancelled, Origin, ReportKind, Unclaimed, describe, discard, is_discarding};
use crate::scope::ScopeBuilder;
use std::cell::{RefCell, RefMut};
use std::error::Error;
use std::{fmt, io, mem};

impl ScopeBuilder {
    /// Runs every job to its end, and gives their outcomes in input order. A job's error is one of
    /// those outcomes, and disturbs no other job.
    ///
    /// Under a [`limit`](Self::limit), a job is taken from the iterator only when it can run, so no
    /// more than that many futures are alive.
    ///
    /// ```
    /// use ringfence::scope;
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let jobs = ["1", "two", "3"].map(async |text| text.parse::<u32>());
    /// let outcomes = scope("batch").limit(2).collect_all(jobs).await?;
    /// assert!(matches!(outcomes[..], [Ok(1), Err(_), Ok(3)]));
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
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
        let outcomes = &RefCell::new(Unclaimed::<Outcomes<T, E>>(None));
        let outcomes = || RefMut::map(outcomes.borrow_mut(), |it| it.0.get_or_insert_default());
        let mut jobs = jobs.into_iter();
        let ended = self.fail_fast(async |s| {
            while jobs.size_hint().1 != Some(0) {
                // The room may have been made by a cancellation, which fails the scope (G6).
                if s.ready().await.and_then(|()| Core::current().check()).is_err() {
                    break;
                }
                let Some(job) = jobs.next() else { break };
                let index = outcomes().list.len();
                outcomes().list.push(None);
                s.spawn("job", async move {
                    let (outcome, core) = (job.await, Core::current());
                    match &outcome {
                        Ok(_) if core.node().is_interrupted() => discard(outcome),
                        Err(error) if core.node().is_effect_of_cancel(error) => discard(outcome),
                        _ => outcomes().set(index, outcome, &core),
                    }
                    Ok(())
                });
            }
            Ok(())
        });
        let (ended, mut outcomes) = (ended.await, mem::take(&mut *outcomes()));
        match ended {
            Ok(()) => {
                Ok(outcomes.list.drain(..).map(|job| job.expect("none was cut short")).collect())
            }
            Err(error) => Err(Incomplete { cancelled: cancellation(&error), outcomes }),
        }
    }
}

/// The jobs' outcomes so far. Like a [`Failure`](crate::Failure), it reports its errors if the runtime
/// drops it before anybody has looked at it.
struct Outcomes<T, E> {
    list: Vec<Option<Result<T, E>>>,
    /// Set by the first error.
    origin: Option<Origin>,
}

impl<T, E> Outcomes<T, E> {
    /// Keeps the outcome of the job that `core` is polling.
    fn set(&mut self, index: usize, outcome: Result<T, E>, core: &Core) {
        if outcome.is_err() {
            self.origin.get_or_insert_with(|| core.origin(core.node(), None));
        }
        self.list[index] = Some(outcome);
    }

    fn errors(&self) -> impl Iterator<Item = &E> {
        self.list.iter().flatten().filter_map(|outcome| outcome.as_ref().err())
    }
}

impl<T, E> Default for Outcomes<T, E> {
    fn default() -> Outcomes<T, E> {
        Outcomes { list: Vec::new(), origin: None }
    }
}

impl<T, E> Drop for Outcomes<T, E> {
    fn drop(&mut self) {
        if let Some(origin) = self.origin.as_ref().filter(|_| is_discarding()) {
            origin.report(ReportKind::LostError, self.errors().map(describe));
        }
    }
}

/// What [`collect_all`](ScopeBuilder::collect_all) had when it was cancelled.
pub struct Incomplete<T, E> {
    cancelled: Cancelled,
    outcomes: Outcomes<T, E>,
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
        self.outcomes.origin.iter().for_each(Origin::note_seen);
        &self.outcomes.list
    }

    /// The [`outcomes`](Self::outcomes), by value.
    #[must_use]
    pub fn into_outcomes(mut self) -> Vec<Option<Result<T, E>>> {
        mem::take(&mut self.outcomes.list)
    }

    fn finished(&self) -> usize {
        self.outcomes.list.iter().flatten().count()
    }
}

impl<T, E> fmt::Debug for Incomplete<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incomplete")
            .field("cancelled", &self.cancelled)
            .field("started", &self.outcomes.list.len())
            .field("finished", &self.finished())
            .field("errors", &Vec::from_iter(self.outcomes.errors().map(describe)))
            .finish()
    }
}

impl<T, E> fmt::Display for Incomplete<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (finished, started) = (self.finished(), self.outcomes.list.len());
        write!(f, "{} (jobs started: {started}, finished: {finished}", self.cancelled)?;
        if let Some(first) = self.outcomes.errors().next() {
            let failed = self.outcomes.errors().count();
            write!(f, ", failed: {failed}, the first with: {}", describe(first))?;
        }
        write!(f, ")")
    }
}

/// Its source is the cancellation.
impl<T, E> Error for Incomplete<T, E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.cancelled)
    }
}

/// Keeps the cancellation alone. The jobs' errors are [reported](crate::Report), unless somebody has
/// looked at the outcomes.
impl<T, E> From<Incomplete<T, E>> for io::Error {
    fn from(incomplete: Incomplete<T, E>) -> io::Error {
        discard(incomplete.outcomes);
        incomplete.cancelled.into()
    }
}
