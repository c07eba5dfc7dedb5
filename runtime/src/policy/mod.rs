//! Failure policies beyond `fail_fast` and `supervise`, each built on those two.

mod collect;
mod quorum;
mod ready;
mod restart;
mod workers;

pub use collect::Incomplete;
pub use quorum::{QuorumBuilder, QuorumError};
pub use restart::Restart;

use crate::error::{Cancelled, ScopeError};
use std::convert::Infallible;

/// Why a scope ended whose tasks cannot fail: a cancellation, or cleanup that was skipped.
fn cancellation(error: &ScopeError<Infallible>) -> Cancelled {
    error.peek_cause().and_then(Result::err).expect("a panic would have resumed")
}
