//! Running a scope again when it fails: retries and supervision trees.

use super::cancellation;
use crate::context::Core;
use crate::error::{Failure, Fault, Panic, ScopeError, Unclaimed};
use crate::scope::{Scope, ScopeBuilder, scope};
use crate::task::check_cancelled;
use crate::time::{now, sleep};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How often and how soon [`restart`](ScopeBuilder::restart) tries again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Restart {
    budget: usize,
    window: Duration,
    first: Duration,
    longest: Duration,
}

impl Restart {
    /// Allows `restarts` within any `window`, and escalates the failure after that. With
    /// `Duration::MAX` that is the number in all, as for a retry.
    ///
    /// The pauses count as time, so a window shorter than their sum is never filled.
    pub fn at_most(restarts: usize, window: Duration) -> Restart {
        let (first, longest) = (Duration::from_millis(100), Duration::from_secs(10));
        Restart { budget: restarts, window, first, longest }
    }

    /// Pauses for `first` before a restart, and twice as long each time, up to `longest`. Jitter
    /// takes up to half off each pause. After an attempt that lasted for `longest`, the pauses begin
    /// at `first` again. The defaults are 100 ms and 10 s.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { first: first.min(longest), longest, ..self }
    }
}

/// What is left of a [`Restart`].
struct Schedule {
    plan: Restart,
    /// The failures within the window, oldest first.
    recent: VecDeque<Instant>,
    pause: Duration,
}

impl Schedule {
    /// The pause after an attempt that has just failed, or `None` if the budget is spent.
    fn next_pause(&mut self, started: Instant) -> Option<Duration> {
        let (plan, now) = (self.plan, now());
        while self.recent.pop_front_if(|at| now - *at >= plan.window).is_some() {}
        if self.recent.len() == plan.budget {
            return None;
        }
        if plan.window == Duration::MAX {
            // None would ever be forgotten, so a retry without end must keep no list.
            self.plan.budget -= 1;
        } else {
            self.recent.push_back(now);
        }
        let pause = if now - started >= plan.longest { plan.first } else { self.pause };
        self.pause = pause.saturating_mul(2).min(plan.longest);
        let fraction = Core::current().random() as f64 / u64::MAX as f64;
        Some(pause.saturating_sub((pause / 2).mul_f64(fraction)))
    }
}

impl ScopeBuilder {
    /// Runs `attempt` as a [`fail_fast`](Self::fail_fast) scope, again and again until it succeeds.
    /// Each attempt is joined, its cleanup included, before the next. A [`timeout`](Self::timeout)
    /// is one budget for all attempts and pauses together.
    ///
    /// `retry_if` sees each failure or panic that `plan` would allow a restart for. It is the place
    /// to log them, and returns false for those that no restart would mend.
    ///
    /// ```
    /// use ringfence::{Restart, scope};
    /// use std::{io, time::Duration};
    ///
    /// # ringfence::Runtime::new().unwrap().block_on(async {
    /// let plan = Restart::at_most(3, Duration::from_secs(60));
    /// let plan = plan.backoff(Duration::from_millis(1), Duration::from_millis(8));
    /// let mut attempts = 0;
    /// let flaky = scope("flaky").restart(plan, |_| true, async |_| {
    ///     attempts += 1;
    ///     if attempts < 3 { Err(io::Error::other("not yet")) } else { Ok(attempts) }
    /// });
    /// assert_eq!(flaky.await?, 3);
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// That of the last attempt, when the budget is spent or `retry_if` returns false.
    ///
    /// # Cancellation
    /// It never restarts once cancelled. If that happens in a pause, the error also holds the
    /// failures of the last attempt.
    ///
    /// # Panics
    /// A panic resumes here, unless `retry_if` has accepted it.
    pub async fn restart<'env, T, E: 'env>(
        self,
        plan: Restart,
        mut retry_if: impl FnMut(&ScopeError<E>) -> bool,
        mut attempt: impl for<'s> AsyncFnMut(&'s Scope<'s, 'env, E>) -> Result<T, E>,
    ) -> Result<T, ScopeError<E>> {
        let (name, limit) = (self.name, self.limit);
        let mut schedule = Schedule { plan, recent: VecDeque::new(), pause: plan.first };
        // Outside the scope, which drops the value of a body that was cut short.
        let (mut failed, mut was_accepted) = (Unclaimed(None), false);
        let ended = self.fail_fast(async |_| {
            loop {
                let started = now();
                let run = scope(name).limit(limit).fail_fast(&mut attempt);
                // The panic that the attempt resumes after its join becomes its failure.
                let panicked = |panic| {
                    let core = Core::current();
                    Err(ScopeError::single(core.failure(core.node(), None, Fault::Panic(panic))))
                };
                let error = match Panic::catch_future(run).await.unwrap_or_else(panicked) {
                    Ok(value) => return Ok(Some(value)),
                    Err(error) => failed.0.insert(error),
                };
                was_accepted = false;
                if let Err(cancelled) = check_cancelled() {
                    error.0.cancelled = Some(cancelled);
                    return Ok(None);
                }
                let Some(pause) = schedule.next_pause(started).filter(|_| retry_if(error)) else {
                    return Ok(None);
                };
                was_accepted = true;
                error.0.all_failures().for_each(Failure::note_seen);
                if let Err(cancelled) = sleep(pause).await {
                    // The failure had been accepted, so it is not what ended the scope.
                    (error.0.cancelled, error.0.cancelled_first) = (Some(cancelled), true);
                    return Ok(None);
                }
                failed.0 = None;
            }
        });
        match (ended.await, failed.0.take()) {
            (Ok(Some(value)), _) => Ok(value),
            (_, Some(mut error)) => {
                // No caller expects a panic inside an error. One that was accepted is over.
                match error.0.take(Failure::is_panic) {
                    Some(panic) if !was_accepted => panic.resume(),
                    _ if !was_accepted => error.mark_inner_failure(Core::current().node()),
                    _ => {}
                }
                Err(error)
            }
            (ended, None) => Err(cancellation(&ended.err().expect("no attempt has ended")).into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retry_without_end_takes_no_memory() {
        let plan = Restart::at_most(usize::MAX, Duration::MAX);
        let mut schedule = Schedule { plan, recent: VecDeque::new(), pause: plan.first };
        crate::Runtime::new().unwrap().block_on(async {
            assert!((0..100).all(|_| schedule.next_pause(now()).is_some()));
        });
        assert_eq!(schedule.recent.capacity(), 0);
    }
}
