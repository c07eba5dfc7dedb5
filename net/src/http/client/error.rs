//! Why a request got no whole reply.

use ringfence::sync::LimitError;
use ringfence::{Cancelled, Reason};
use std::error::Error;
use std::time::Duration;
use std::{fmt, io};

/// Why a [`Client`](super::Client) got no whole reply. A reply with any status is not an error.
#[derive(Debug)]
#[non_exhaustive]
pub enum ClientError {
    /// The request cannot be sent, for this reason.
    Invalid(&'static str),
    /// The name lookup, the connection or the TLS handshake failed. Nothing was sent.
    Connect(io::Error),
    /// The connect timeout, of this length, ran out. Nothing was sent.
    ConnectTimeout(Duration),
    /// The pool timeout, of this length, ran out. Nothing was sent.
    PoolTimeout(Duration),
    /// The origin has more of such requests than it can answer in time. Nothing was sent. A service
    /// answers this with 503.
    Overloaded,
    /// Requests to this many other origins are in progress. Nothing was sent.
    TooManyOrigins(usize),
    /// The read timeout, of this length, ran out.
    ReadTimeout(Duration),
    /// The connection broke, the server broke the protocol or kept refusing the request, or the
    /// request's body failed. It holds the error of hyper, of h2 or of that body.
    Exchange(Box<dyn Error + Send + Sync>),
    /// The body is longer than this limit.
    TooLarge(usize),
    /// The caller's scope was cancelled, or the client's is closing.
    Cancelled(Cancelled),
}

impl ClientError {
    /// Whether it is one of the client's three timeouts, or a deadline.
    #[must_use]
    pub fn is_timeout(&self) -> bool {
        match self {
            Self::ConnectTimeout(_) | Self::PoolTimeout(_) | Self::ReadTimeout(_) => true,
            Self::Cancelled(cancelled) => cancelled.reason() == Reason::Deadline,
            _ => false,
        }
    }
}

impl fmt::Display for ClientError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(why) => f.write_str(why),
            Self::Connect(error) => write!(f, "cannot connect: {error}"),
            Self::ConnectTimeout(limit) => write!(f, "connect timeout: no connection in {limit:?}"),
            Self::PoolTimeout(limit) => {
                write!(f, "pool timeout: no free slot in {limit:?}; see `max_requests`")
            }
            Self::Overloaded => {
                f.write_str("the origin is overloaded, so nothing was sent: try again later")
            }
            Self::TooManyOrigins(limit) => write!(f, "{limit} origins are busy; see `max_origins`"),
            Self::ReadTimeout(limit) => write!(f, "read timeout: no progress for {limit:?}"),
            Self::Exchange(error) => write!(f, "the exchange failed: {error}"),
            Self::TooLarge(limit) => write!(f, "the body is over the limit of {limit} bytes"),
            Self::Cancelled(cancelled) => cancelled.fmt(f),
        }
    }
}

impl Error for ClientError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Connect(error) => error.source(),
            Self::Exchange(error) => error.source(),
            _ => None,
        }
    }
}

impl From<Cancelled> for ClientError {
    fn from(cancelled: Cancelled) -> ClientError {
        ClientError::Cancelled(cancelled)
    }
}

impl From<LimitError> for ClientError {
    fn from(error: LimitError) -> ClientError {
        match error {
            LimitError::Cancelled(cancelled) => cancelled.into(),
            _ => ClientError::Overloaded,
        }
    }
}

/// A timeout is `TimedOut`, an overload `ResourceBusy`, and a cancellation stays one for [`Cancelled::from_io`].
impl From<ClientError> for io::Error {
    fn from(error: ClientError) -> io::Error {
        let kind = match &error {
            ClientError::Cancelled(cancelled) => return (*cancelled).into(),
            ClientError::Connect(error) => error.kind(),
            ClientError::Invalid(_) => io::ErrorKind::InvalidInput,
            ClientError::Overloaded => io::ErrorKind::ResourceBusy,
            error if error.is_timeout() => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, error)
    }
}
