//! The first n successes of several jobs: quorums, races and hedged requests.

use crate::error::{Failure, Fault, ReportKind, ScopeError, Unclaimed, discard};
use crate::scope::{Scope, ScopeBuilder};
use crate::sync::Permits;
use crate::time::{deadline, now, sleep, within};
use std::cell::RefCell;
use std::error::Error;
use std::ops::ControlFlow;
use std::time::Duration;
use std::{fmt, io};

impl ScopeBuilder {
    /// Runs the jobs until `needed` have succeeded, then cancels and joins the rest. The values are
    /// in the order in which they came, and later ones are dropped. If it succeeds, the jobs that
    /// failed are reported as [`Tolerated`](ReportKind::Tolerated).
    ///
    /// All futures are taken from the iterator at once. They start in order, as
    /// [`limit`](Self::limit) and [`stagger`](Self::stagger) allow.
    ///
    /// ```
    /// use ringfence::{scope, time::sleep};
    /// use std::time::Duration;
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let replicas = [("a", Duration::ZERO), ("b", Duration::MAX), ("c", Duration::ZERO)];
    /// let writes = replicas.map(async |(name, delay)| sleep(delay).await.map(|()| name));
    /// assert_eq!(scope("write").quorum(2, writes).await?, ["a", "c"]);
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As soon as so many have failed that `needed` is out of reach, with all those failures. If
    /// `needed` is zero or more than there are jobs, before any is polled.
    ///
    /// # Cancellation
    /// As for [`fail_fast`](Self::fail_fast). What a loser has already done is not undone.
    ///
    /// # Panics
    /// A job's panic cancels the others, and resumes here after they have been joined.
    pub fn quorum<T, E>(
        self,
        needed: usize,
        jobs: impl IntoIterator<Item: Future<Output = Result<T, E>>>,
    ) -> impl Future<Output = Result<Vec<T>, QuorumError<E>>> {
        self.stagger(Duration::ZERO).quorum(needed, jobs)
    }

    /// The first success: a [`quorum`](Self::quorum) of one. It fails only if every job does.
    ///
    /// ```
    /// use ringfence::{scope, time::sleep};
    /// use std::time::Duration;
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let mirrors = [("slow", Duration::MAX), ("quick", Duration::from_millis(1))];
    /// let fetches = mirrors.map(async |(name, delay)| sleep(delay).await.map(|()| name));
    /// assert_eq!(scope("fetch").race(fetches).await?, "quick");
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    ///
    /// # Cancellation
    /// As for `quorum`.
    pub fn race<T, E>(
        self,
        jobs: impl IntoIterator<Item: Future<Output = Result<T, E>>>,
    ) -> impl Future<Output = Result<T, QuorumError<E>>> {
        self.stagger(Duration::ZERO).race(jobs)
    }

    /// Makes a quorum or a race start only the jobs that it needs, and one more each time `delay`
    /// passes without a start. Each failure starts one more at once. With `Duration::MAX` only
    /// failures do.
    pub fn stagger(self, delay: Duration) -> QuorumBuilder {
        QuorumBuilder {
            scope: self,
            stagger: delay,
            grace: Duration::ZERO,
            expects_failures: false,
        }
    }

    /// Lets the losers of a quorum or a race run on for `grace` before they are cancelled, so that
    /// they can read their replies and leave pooled connections fit for reuse.
    ///
    /// The result waits for them, so they get at most half of the time left before the
    /// [`deadline`]. A quorum that fails gives no grace.
    pub fn loser_grace(self, grace: Duration) -> QuorumBuilder {
        self.stagger(Duration::ZERO).loser_grace(grace)
    }

    /// Says that it is normal for jobs of a quorum or a race to fail, as when trying several
    /// addresses. Those that fail before it is decided are then not reported.
    pub fn expect_failures(self) -> QuorumBuilder {
        self.stagger(Duration::ZERO).expect_failures()
    }
}

/// A [`ScopeBuilder`] with settings that only a quorum or a race has.
#[derive(Clone, Debug)]
#[must_use = "a scope does nothing until `quorum` or `race` is awaited"]
pub struct QuorumBuilder {
    scope: ScopeBuilder,
    stagger: Duration,
    grace: Duration,
    expects_failures: bool,
}

impl QuorumBuilder {
    /// See [`ScopeBuilder::stagger`].
    pub fn stagger(self, delay: Duration) -> Self {
        Self { stagger: delay, ..self }
    }

    /// See [`ScopeBuilder::loser_grace`].
    pub fn loser_grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// See [`ScopeBuilder::expect_failures`].
    pub fn expect_failures(self) -> Self {
        Self { expects_failures: true, ..self }
    }

    /// See [`ScopeBuilder::race`].
    ///
    /// # Cancellation
    /// As described there.
    pub async fn race<T, E>(
        self,
        jobs: impl IntoIterator<Item: Future<Output = Result<T, E>>>,
    ) -> Result<T, QuorumError<E>> {
        Ok(self.quorum(1, jobs).await?.remove(0))
    }

    /// See [`ScopeBuilder::quorum`].
    ///
    /// # Cancellation
    /// As described there.
    pub async fn quorum<T, E>(
        self,
        needed: usize,
        jobs: impl IntoIterator<Item: Future<Output = Result<T, E>>>,
    ) -> Result<Vec<T>, QuorumError<E>> {
        let QuorumBuilder { scope, stagger, grace, expects_failures } = self;
        let jobs = Vec::from_iter(jobs);
        let Some(spare) = jobs.len().checked_sub(needed).filter(|_| needed > 0) else {
            return Err(QuorumError::Impossible { needed, jobs: jobs.len() });
        };
        // The starts that need not wait for the stagger. Closed once the quorum is reached.
        let starts = &Permits::new(needed);
        let values = &RefCell::new(Unclaimed(Some(Vec::with_capacity(needed))));
        let mut tolerated = Unclaimed(None::<Vec<_>>);

        let on_failure = |failure: Failure<E>| {
            let tolerated = tolerated.0.get_or_insert_default();
            if tolerated.len() == spare || !matches!(failure.peek(), Fault::Error(_)) {
                return ControlFlow::Break(failure);
            }
            if expects_failures && !starts.is_closed() {
                failure.note_seen();
            }
            tolerated.push(failure);
            starts.give();
            ControlFlow::Continue(())
        };
        let ended = scope.supervise(on_failure, async |s| {
            for job in jobs {
                if !stagger.is_zero() && !starts.try_take() {
                    // However this ends the job is due, and `ready` notices a cancellation.
                    let _ = within(stagger, starts.take("stagger")).await;
                }
                if starts.is_closed() || s.ready().await.is_err() || starts.is_closed() {
                    break;
                }
                s.spawn("job", async move {
                    let value = job.await?;
                    if starts.is_closed() {
                        discard(value);
                        return Ok(());
                    }
                    let count = {
                        let mut values = values.borrow_mut();
                        let values = values.0.get_or_insert_default();
                        values.push(value);
                        values.len()
                    };
                    if count == needed {
                        starts.close();
                        dismiss_losers(s, grace);
                    }
                    Ok(())
                });
            }
            Ok(())
        });
        if let Err(mut error) = ended.await {
            // Failures that it could bear are not what ended it.
            error.0.cancelled_first |= error.failures().is_empty();
            error.0.failures.splice(..0, tolerated.0.take().unwrap_or_default());
            return Err(QuorumError::NotReached(error));
        }
        tolerated.0.iter().flatten().for_each(|failure| failure.report(ReportKind::Tolerated));
        Ok(values.take().0.take().unwrap_or_default())
    }
}

fn dismiss_losers<'s, E>(s: &'s Scope<'s, '_, E>, grace: Duration) {
    if grace.is_zero() {
        return s.cancel_children();
    }
    // A loser that ran into the deadline would fail the scope, and lose the result (G6).
    let left = deadline().map_or(Duration::MAX, |at| at.saturating_duration_since(now()) / 2);
    s.spawn_background("loser grace", async move {
        let _ = sleep(grace.min(left)).await;
        s.cancel_children();
        Ok(())
    });
}

/// Why a [`quorum`](ScopeBuilder::quorum) or a [`race`](ScopeBuilder::race) has no result.
#[derive(Debug)]
#[non_exhaustive]
pub enum QuorumError<E> {
    /// It was asked for no success, or for more than it had jobs. Nothing was started.
    Impossible {
        /// The successes that were asked for.
        needed: usize,
        /// The jobs that were given.
        jobs: usize,
    },
    /// Too many jobs failed, or it was cancelled. This holds every failure up to then.
    NotReached(ScopeError<E>),
}

impl<E: fmt::Display> fmt::Display for QuorumError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Impossible { jobs: 0, .. } => write!(f, "a quorum has no jobs: give it some"),
            Self::Impossible { needed, jobs } => {
                write!(f, "a quorum of {needed} out of {jobs} is impossible: ask for 1 to {jobs}")
            }
            Self::NotReached(error) => error.fmt(f),
        }
    }
}

/// Its source is that of the [`ScopeError`].
impl<E: fmt::Debug + fmt::Display + 'static> Error for QuorumError<E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Impossible { .. } => None,
            Self::NotReached(error) => error.source(),
        }
    }
}

/// An impossible quorum is `InvalidInput`. Otherwise the kind is that of the first cause.
impl From<QuorumError<io::Error>> for io::Error {
    fn from(error: QuorumError<io::Error>) -> io::Error {
        match error {
            QuorumError::NotReached(error) => error.into(),
            impossible => io::Error::new(io::ErrorKind::InvalidInput, impossible),
        }
    }
}
