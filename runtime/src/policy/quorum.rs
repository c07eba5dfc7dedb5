//! The first n successes of several jobs: quorums, races and hedged requests.

use crate::error::{Failure, Fault, ScopeError};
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
    /// in the order in which they came, and later ones are dropped.
    ///
    /// All futures are taken from the iterator at once. They start in order, as
    /// [`limit`](Self::limit) and [`stagger`](Self::stagger) allow.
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
        QuorumBuilder { scope: self, stagger: delay, grace: Duration::ZERO }
    }

    /// Lets the losers of a quorum or a race run on for `grace` before they are cancelled, so that
    /// they can read their replies and leave pooled connections fit for reuse.
    ///
    /// The result waits for them, so they get at most half of the time left before the
    /// [`deadline`]. A quorum that fails gives no grace.
    pub fn loser_grace(self, grace: Duration) -> QuorumBuilder {
        self.stagger(Duration::ZERO).loser_grace(grace)
    }
}

/// A [`ScopeBuilder`] with settings that only a quorum or a race has.
#[derive(Clone, Debug)]
#[must_use = "a scope does nothing until `quorum` or `race` is awaited"]
pub struct QuorumBuilder {
    scope: ScopeBuilder,
    stagger: Duration,
    grace: Duration,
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
        let QuorumBuilder { scope, stagger, grace } = self;
        let jobs = Vec::from_iter(jobs);
        let Some(spare) = jobs.len().checked_sub(needed).filter(|_| needed > 0) else {
            return Err(QuorumError::Impossible { needed, jobs: jobs.len() });
        };
        // The starts that need not wait for the stagger. Closed once the quorum is reached.
        let starts = &Permits::new(needed);
        let values = &RefCell::new(Vec::with_capacity(needed));
        let mut tolerated = Vec::new();

        let on_failure = |failure: Failure<E>| {
            if tolerated.len() == spare || matches!(failure.fault(), Fault::Panic(_)) {
                return ControlFlow::Break(failure);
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
                    if !starts.is_closed() {
                        values.borrow_mut().push(value);
                        if values.borrow().len() == needed {
                            starts.close();
                            dismiss_losers(s, grace);
                        }
                    }
                    Ok(())
                });
            }
            Ok(())
        });
        ended.await.map(|()| values.take()).map_err(|mut error| {
            // Failures that it could bear are not what ended it.
            error.0.cancelled_first |= error.failures().is_empty();
            error.0.failures.splice(..0, tolerated);
            QuorumError::NotReached(error)
        })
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

impl<E: fmt::Debug + fmt::Display> Error for QuorumError<E> {}

/// An impossible quorum is `InvalidInput`. Otherwise the kind is that of the first cause.
impl From<QuorumError<io::Error>> for io::Error {
    fn from(error: QuorumError<io::Error>) -> io::Error {
        match error {
            QuorumError::NotReached(error) => error.into(),
            impossible => io::Error::new(io::ErrorKind::InvalidInput, impossible),
        }
    }
}
