//! The one rule for sending a request again.
//!
//! A request that the server provably did not process is sent again, whatever its method. One that
//! may have been processed is sent again once, and only if it is idempotent, and its connection
//! had been open before and ended with no reply, and the origin's budget allows it. Either way, its body
//! must be replayable.

use crate::http::BoxError;
use ringfence::observe::count_refusal;
use ringfence::time::now;
use std::cell::Cell;
use std::time::{Duration, Instant};

/// Two repeats go at once. Then the pauses double from the first to the last of these.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LAST_PAUSE: Duration = Duration::from_millis(100);

/// Each answered request earns this part of a repeat, and this many repeats can be saved up. That is
/// enough for a whole default pool of connections that the server has closed at once.
const ANSWERS_PER_REPEAT: u32 = 5;
const SAVED_REPEATS: u32 = 256;

/// Bounds the repeats of requests that may have been processed, so that they cannot feed an overload.
#[derive(Default)]
pub(super) struct RepeatBudget {
    /// In answers.
    debt: Cell<u32>,
}

impl RepeatBudget {
    pub(super) fn note_answer(&self) {
        self.debt.update(|debt| debt.saturating_sub(1));
    }

    fn is_spent(&self) -> bool {
        self.debt.get() > (SAVED_REPEATS - 1) * ANSWERS_PER_REPEAT
    }

    fn try_spend(&self) -> bool {
        if self.is_spent() {
            count_refusal("repeat_budget");
            return false;
        }
        self.debt.update(|debt| debt + ANSWERS_PER_REPEAT);
        true
    }
}

/// What is known about a request that got no reply.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    /// None of it was written, or the server has said that it did not process it.
    Unprocessed,
    /// The connection ended before any of a reply came.
    Unanswered,
    /// Anything else, such as a malformed reply.
    Failed,
}

pub(super) struct NoReply {
    pub(super) fate: Fate,
    pub(super) error: BoxError,
}

/// What one request has been through.
#[derive(Default)]
pub(super) struct Repeats {
    /// How often it was left unprocessed, and when first.
    unprocessed: Option<(u32, Instant)>,
    was_unanswered: bool,
}

impl Repeats {
    /// How long to wait before the next attempt, or `None` if there must be none.
    pub(super) fn pause_after(
        &mut self,
        fate: Fate,
        is_idempotent_on_reused_connection: bool,
        limit: Duration,
        budget: &RepeatBudget,
    ) -> Option<Duration> {
        match fate {
            Fate::Unprocessed => {
                let (count, since) = self.unprocessed.get_or_insert_with(|| (0, now()));
                *count = count.saturating_add(1);
                let pause = |doublings: u32| LAST_PAUSE.min(FIRST_PAUSE * (1 << doublings.min(16)));
                (now() - *since < limit).then(|| count.checked_sub(3).map_or(Duration::ZERO, pause))
            }
            Fate::Unanswered if is_idempotent_on_reused_connection && !self.was_unanswered => {
                self.was_unanswered = true;
                budget.try_spend().then_some(Duration::ZERO)
            }
            Fate::Unanswered | Fate::Failed => None,
        }
    }

    /// Whether to pass over idle connections, which the server may be closing. A request that could not
    /// be repeated does, so that a server that closes every connection after one reply fails none.
    pub(super) fn needs_new_connection(&self, budget: &RepeatBudget) -> bool {
        self.was_unanswered || budget.is_spent()
    }
}
