//! Why work stopped: [`Cancelled`], [`Failure`] and [`ScopeError`], and the [`Report`] of what no
//! caller receives.

mod cancelled;
mod failure;
mod inspect;
mod panic;
mod report;
mod scope_error;
mod unclaimed;

pub use cancelled::{Cancelled, Reason};
pub use failure::{Failure, Fault};
pub(crate) use inspect::{describe, is_only};
pub use panic::Panic;
pub(crate) use report::Hook;
#[cfg(feature = "sim")]
pub(crate) use report::silence_reports;
pub use report::{Report, ReportKind};
pub(crate) use scope_error::Causes;
pub use scope_error::ScopeError;
pub(crate) use unclaimed::{HeldReport, Origin, Unclaimed, discard, discarding, is_discarding};
