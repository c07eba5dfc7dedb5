//! Which backend runs, and why.

use std::str::FromStr;
use std::sync::Arc;
use std::{env, fmt, io};

const VARIABLE: &str = "RINGFENCE_DRIVER";

/// How a runtime talks to the kernel. The API and its guarantees are the same on each.
///
/// It is set by [`Builder::driver`](crate::Builder::driver), or else by the environment variable
/// `RINGFENCE_DRIVER`. As text it is `auto`, `io-uring` or `epoll`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Driver {
    /// io_uring where it works, and epoll where it does not.
    #[default]
    Auto,
    /// io_uring, on Linux 6.1 or later. Where that is refused, the runtime does not start.
    IoUring,
    /// epoll, with no attempt at io_uring.
    Epoll,
}

impl Driver {
    fn name(self) -> &'static str {
        match self {
            Driver::Auto => "auto",
            Driver::IoUring => "io-uring",
            Driver::Epoll => "epoll",
        }
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Driver {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Driver> {
        let all = [Driver::Auto, Driver::IoUring, Driver::Epoll];
        all.into_iter().find(|driver| driver.name() == text).ok_or_else(|| {
            let message = format!("{text:?} is not a driver: choose auto, io-uring or epoll");
            io::Error::new(io::ErrorKind::InvalidInput, message)
        })
    }
}

/// Which [`Driver`] is in use, and why. It prints as one line, such as `epoll (set by
/// RINGFENCE_DRIVER)`.
///
/// Ask [`Runtime::driver`](crate::Runtime::driver), or [`current`](Self::current) from a task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DriverChoice {
    /// `Auto` only until a backend has started.
    pub(super) driver: Option<Driver>,
    reason: Arc<str>,
}

impl DriverChoice {
    /// [`Driver::IoUring`] or [`Driver::Epoll`]. A simulated runtime has neither.
    #[must_use]
    pub fn driver(&self) -> Option<Driver> {
        self.driver
    }

    /// Why, for a person to read. After a fallback it has the cause and the remedy.
    #[must_use]
    pub fn reason(&self) -> &str {
        &self.reason
    }

    pub(crate) fn new(driver: Driver, reason: &str) -> DriverChoice {
        DriverChoice { driver: Some(driver), reason: reason.into() }
    }

    pub(super) fn simulator() -> DriverChoice {
        DriverChoice { driver: None, reason: "set by the program".into() }
    }

    /// What the environment asks for. An empty variable counts as none.
    pub(super) fn from_environment() -> io::Result<DriverChoice> {
        let Some(value) = env::var_os(VARIABLE).filter(|value| !value.is_empty()) else {
            return Ok(DriverChoice::new(Driver::Auto, "the default"));
        };
        let driver = value.to_string_lossy().parse().map_err(|error: io::Error| {
            io::Error::new(error.kind(), format!("{VARIABLE}: {error}"))
        })?;
        Ok(DriverChoice::new(driver, &format!("set by {VARIABLE}")))
    }
}

impl fmt::Display for DriverChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.driver.map_or("simulator", Driver::name), self.reason)
    }
}
