//! The evidence that callers are missing their deadlines, and what it tells of their patience.

use crate::context::Core;
use crate::time::{deadline, now};
use std::time::{Duration, Instant};

/// A give-up outweighs this many successes, so the score rises once a quarter of callers give up.
const WEIGHT: u32 = 3;

/// The score of eight give-ups in a row.
const SUSTAINED: u32 = 8 * WEIGHT;

/// A caller is patient if its budget is this many times that of those who give up.
const PATIENT: u32 = 8;

/// When a caller came, and how long it then had until its deadline.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub(super) at: Instant,
    pub(super) budget: Option<Duration>,
}

impl Arrival {
    pub(super) fn now() -> Arrival {
        let at = now();
        Arrival { at, budget: deadline().map(|deadline| deadline.saturating_duration_since(at)) }
    }
}

/// Whether the caller's scope is cancelled. Asking does not count as a wait that was cut short.
pub(super) fn is_caller_cancelled() -> bool {
    Core::try_current().is_some_and(|core| core.node().is_cancelled())
}

/// A caller may give up long before its deadline, as a request does whose client leaves. So both the
/// time that callers had and the time that they really waited are kept.
#[derive(Default)]
pub(super) struct GiveUps {
    score: u32,
    /// When the score rose from zero.
    since: Option<Instant>,
    usual_budget: Option<Duration>,
    usual_patience: Option<Duration>,
}

impl GiveUps {
    /// Returns whether give-ups are sustained. Many at one instant, as when a scope ends, are not.
    pub(super) fn note_give_up(&mut self, arrival: Arrival, now: Instant) -> bool {
        let blend = |usual: Option<Duration>, new: Duration| {
            Some(usual.map_or(new, |usual| usual - usual / 4 + new / 4))
        };
        let patience = now - arrival.at;
        self.usual_patience = blend(self.usual_patience, patience);
        if let Some(budget) = arrival.budget {
            self.usual_budget = blend(self.usual_budget, budget);
        }
        self.score = (self.score + WEIGHT).min(SUSTAINED);
        let lasted = now - *self.since.get_or_insert(now);
        self.score == SUSTAINED && lasted >= patience / 8
    }

    pub(super) fn note_success(&mut self) {
        match self.score {
            0 | 1 => self.start_over(),
            _ => self.score -= 1,
        }
    }

    /// Forgets the score, and keeps what is known of the callers.
    pub(super) fn start_over(&mut self) {
        (self.score, self.since) = (0, None);
    }

    /// How long callers wait before they give up.
    pub(super) fn patience(&self) -> Duration {
        self.usual_patience.unwrap_or(Duration::MAX)
    }

    /// Whether a caller can wait far longer than those who give up. Such a one is never passed over.
    pub(super) fn is_patient(&self, arrival: Arrival) -> bool {
        arrival.budget.is_none_or(|own| self.usual_budget.is_some_and(|it| own / PATIENT >= it))
    }
}
