//! The one rule for sending a request again.
//!
//! A request that the server provably did not process is sent again, whatever its method. One that
//! may have been processed is sent again once, and only if it is idempotent, and its connection
//! had been open before and ended with no reply. Either way, its body must be replayable.

use crate::http::BoxError;
use ringfence::time::now;
use std::time::{Duration, Instant};

/// Two repeats go at once. Then the pauses double from the first to the last of these.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LAST_PAUSE: Duration = Duration::from_millis(100);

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
                Some(Duration::ZERO)
            }
            Fate::Unanswered | Fate::Failed => None,
        }
    }

    /// Whether to pass over idle connections, which the server may be closing too.
    pub(super) fn needs_new_connection(&self) -> bool {
        self.was_unanswered
    }
}
