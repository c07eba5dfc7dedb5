//! Why work stopped: [`Cancelled`], [`Failure`] and [`ScopeError`].

mod cancelled;
mod failure;
mod inspect;
mod panic;
mod scope_error;
mod unclaimed;

pub use cancelled::{Cancelled, Reason};
pub use failure::{Failure, Fault};
pub(crate) use inspect::{describe, is_only};
pub use panic::Panic;
pub(crate) use scope_error::Causes;
pub use scope_error::ScopeError;
pub(crate) use unclaimed::{HeldReport, Origin, Unclaimed, discard, discarding, is_discarding};
