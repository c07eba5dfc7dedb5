//! The error of every channel.

use crate::error::Cancelled;
use std::error::Error;
use std::{fmt, io};

/// Why a message was not sent, and the message.
///
/// As an [`io::Error`] it is `BrokenPipe`, `WouldBlock`, `TimedOut` or the cancellation, and the
/// message is dropped.
#[derive(Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendError<T> {
    /// Every receiver is gone, or one has closed the channel.
    Closed(T),
    /// There was no room. Only `try_send` gives this.
    Full(T),
    /// No room came in time. Only `send_timeout` gives this.
    TimedOut(T),
    /// The wait for room was cancelled.
    Cancelled(T, Cancelled),
}

impl<T> SendError<T> {
    /// The message that was not sent.
    #[must_use]
    pub fn into_inner(self) -> T {
        let (Self::Closed(message)
        | Self::Full(message)
        | Self::TimedOut(message)
        | Self::Cancelled(message, _)) = self;
        message
    }

    /// What a refusal means once the wait for room has run out of time.
    pub(crate) fn after_timeout(self) -> SendError<T> {
        if let Self::Full(message) = self { Self::TimedOut(message) } else { self }
    }
}

impl<T> fmt::Debug for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed(_) => write!(f, "Closed(..)"),
            Self::Full(_) => write!(f, "Full(..)"),
            Self::TimedOut(_) => write!(f, "TimedOut(..)"),
            Self::Cancelled(_, cancelled) => write!(f, "Cancelled(.., {cancelled:?})"),
        }
    }
}

impl<T> fmt::Display for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed(_) => write!(f, "the channel is closed, or has no receiver left"),
            Self::Full(_) => write!(f, "the channel is full"),
            Self::TimedOut(_) => write!(f, "the channel stayed full for too long"),
            Self::Cancelled(_, cancelled) => cancelled.fmt(f),
        }
    }
}

impl<T> Error for SendError<T> {}

impl<T> From<SendError<T>> for io::Error {
    fn from(error: SendError<T>) -> io::Error {
        match error {
            SendError::Closed(_) => Self::new(io::ErrorKind::BrokenPipe, SendError::Closed(())),
            SendError::Full(_) => Self::new(io::ErrorKind::WouldBlock, SendError::Full(())),
            SendError::TimedOut(_) => Self::new(io::ErrorKind::TimedOut, SendError::TimedOut(())),
            SendError::Cancelled(_, cancelled) => cancelled.into(),
        }
    }
}
