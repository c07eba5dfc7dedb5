//! Why a call was not let through.

use crate::error::Cancelled;
use std::error::Error;
use std::{fmt, io};

/// Why an [`AdaptiveLimit`](super::AdaptiveLimit) did not let a call begin.
///
/// As an [`io::Error`], `Overloaded` has the kind `ResourceBusy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LimitError {
    /// The backend has more calls than it can answer in time. An HTTP service answers this with 503.
    Overloaded,
    /// The caller's scope was cancelled.
    Cancelled(Cancelled),
}

impl fmt::Display for LimitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Overloaded => {
                f.write_str("the backend is overloaded, so the call was not made: try again later")
            }
            Self::Cancelled(cancelled) => cancelled.fmt(f),
        }
    }
}

impl Error for LimitError {}

impl From<Cancelled> for LimitError {
    fn from(cancelled: Cancelled) -> LimitError {
        LimitError::Cancelled(cancelled)
    }
}

impl From<LimitError> for io::Error {
    fn from(error: LimitError) -> io::Error {
        match error {
            LimitError::Overloaded => io::Error::new(io::ErrorKind::ResourceBusy, error),
            LimitError::Cancelled(cancelled) => cancelled.into(),
        }
    }
}
