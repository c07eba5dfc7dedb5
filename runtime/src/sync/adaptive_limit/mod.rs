//! A limit on the calls to a backend, which is found from their latency and their missed deadlines.

mod error;
mod estimate;
mod history;

pub use error::LimitError;

use super::Permits;
use super::fair_permits::Position;
use super::give_ups::{Arrival, is_caller_cancelled};
use crate::context::count_refusal;
use crate::time::{now, sleep_until};
use crate::util::OnDrop;
use estimate::{Call, Estimate};
use std::cell::{Cell, RefCell};
use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

/// Keeps a backend useful when it is offered more than it can do, with nothing to set. Clones are the
/// same limit. Give each core its own, and each kind of call too if they differ much in speed.
///
/// It lets everything through until calls that used to be answered are given up one after another,
/// while more of them are in progress than the backend answers promptly. It then finds how many can be
/// answered in time. The rest wait, newest first, and are refused once they have used half of the time
/// that they can spare. A caller with no deadline is never refused or passed over. The limit grows again
/// as soon as answers are prompt, and ends once it has turned nobody away for a while.
///
/// It aims for a latency a quarter of the way from the backend's best to the callers' patience. A call
/// that is given up after 10 s, and after 20 usual latencies, counts as a long poll and not as a miss.
/// Until five calls have been answered, only more than 256 calls in progress count as too many.
///
/// ```
/// use ringfence::sync::AdaptiveLimit;
/// use ringfence::time::timeout;
/// use std::time::Duration;
///
/// async fn query(id: u32) -> u32 { id * 2 }
///
/// # ringfence::Runtime::new()?.block_on(async {
/// let database = AdaptiveLimit::new();
/// let row = timeout(Duration::from_secs(60), database.run(query(21))).await?;
/// assert_eq!((row, database.limit()), (42, None));
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Default)]
pub struct AdaptiveLimit(Rc<Shared>);

#[derive(Default)]
struct Shared {
    estimate: RefCell<Estimate>,
    permits: Permits,
    /// Permits that are free, or are granted to a waiter that has yet to run.
    offered: Cell<usize>,
    waiters: Cell<usize>,
    patient_waiters: Cell<usize>,
}

impl AdaptiveLimit {
    /// A limit that is not in force yet.
    #[must_use]
    pub fn new() -> AdaptiveLimit {
        AdaptiveLimit::default()
    }

    /// Runs `call` under the limit. Any output counts as an answer, unless the caller is cancelled.
    ///
    /// # Errors
    /// As for [`acquire`](Self::acquire). `call` has then not been polled.
    ///
    /// # Cancellation
    /// As for `acquire`, and then as for `call`.
    pub async fn run<F: IntoFuture>(&self, call: F) -> Result<F::Output, LimitError> {
        let admission = self.acquire().await?;
        let output = call.await;
        if !is_caller_cancelled() {
            admission.mark_answered();
        }
        Ok(output)
    }

    /// Waits until a call may begin.
    ///
    /// # Errors
    /// [`LimitError::Overloaded`] if it could not begin early enough to be answered in time. That is
    /// [counted](crate::observe::count_refusal) as `backend_overloaded`.
    ///
    /// # Cancellation
    /// Only the place in the queue is lost.
    pub async fn acquire(&self) -> Result<Admission, LimitError> {
        let (shared, arrival) = (&self.0, Arrival::now());
        let at_once = {
            let mut estimate = shared.estimate.borrow_mut();
            if shared.waiters.get() == 0 {
                estimate.lift_if_calm(arrival.at);
            }
            let is_open = estimate.limit().is_none() && !is_caller_cancelled();
            is_open.then(|| estimate.begin(arrival, arrival.at))
        };
        let call = match at_once {
            Some(call) => call,
            None => Box::pin(shared.wait(arrival)).await?,
        };
        Ok(Admission { shared: shared.clone(), call, is_answered: false })
    }

    /// How many calls may be in progress, or `None` while there is no limit. It is 0 while the backend
    /// answers nothing in time, and gets only a call now and then to find out when it does.
    #[must_use]
    pub fn limit(&self) -> Option<usize> {
        self.0.estimate.borrow().limit()
    }
}

impl Shared {
    async fn wait(&self, arrival: Arrival) -> Result<Call, LimitError> {
        let (is_patient, latest_start) = {
            let estimate = self.estimate.borrow();
            (estimate.is_patient(arrival), estimate.latest_start(arrival))
        };
        self.waiters.update(|count| count + 1);
        self.patient_waiters.update(|count| count + usize::from(is_patient));
        let is_admitted = Cell::new(false);
        let _leave = OnDrop(|| {
            self.waiters.update(|count| count - 1);
            self.patient_waiters.update(|count| count - usize::from(is_patient));
            if !is_admitted.get() {
                self.estimate.borrow_mut().note_turned_away(now());
            }
        });
        let position = if is_patient { Position::Front } else { Position::Top };
        let mut permit = pin!(self.permits.take_at("adaptive limit", 1, || position));
        let mut look_at = arrival.at;
        let call = loop {
            self.offer_room();
            let mut look = pin!(sleep_until(look_at));
            let is_granted = poll_fn(|cx| match permit.as_mut().poll(cx) {
                Poll::Pending => look.as_mut().poll(cx).map_ok(|()| false),
                granted => granted.map_ok(|_| true),
            });
            let is_granted = is_granted.await?;
            let (mut estimate, now) = (self.estimate.borrow_mut(), now());
            if is_granted {
                self.offered.update(|count| count - 1);
                break estimate.begin(arrival, now);
            }
            let is_first = is_patient || self.patient_waiters.get() == 0;
            if is_first && let Some(probe) = estimate.probe(arrival, now) {
                break probe;
            }
            if latest_start.is_some_and(|latest| now >= latest) {
                count_refusal("backend_overloaded");
                return Err(LimitError::Overloaded);
            }
            let next_look = now + estimate.probe_pause();
            look_at = latest_start.map_or(next_look, |latest| latest.min(next_look));
        };
        is_admitted.set(true);
        Ok(call)
    }

    /// Makes the permits on offer match the room under the limit.
    fn offer_room(&self) {
        let room = self.estimate.borrow().room(now());
        while self.offered.get() > room && self.permits.try_take() {
            self.offered.update(|count| count - 1);
        }
        if let Some(more @ 1..) = room.checked_sub(self.offered.get()) {
            self.offered.set(room);
            self.permits.give_many(more);
        }
    }
}

impl fmt::Debug for AdaptiveLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdaptiveLimit").field("limit", &self.limit()).finish_non_exhaustive()
    }
}

/// A call in progress under an [`AdaptiveLimit`]. Dropping it says that the call was given up.
#[must_use = "dropping it says that the call was given up"]
pub struct Admission {
    shared: Rc<Shared>,
    call: Call,
    is_answered: bool,
}

impl Admission {
    /// Says that the backend has answered, whether with a result or with an error.
    pub fn mark_answered(mut self) {
        self.is_answered = true;
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.shared.estimate.borrow_mut().end(self.call, self.is_answered, now());
        self.shared.offer_room();
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission").finish_non_exhaustive()
    }
}
