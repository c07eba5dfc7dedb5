//! Child processes that belong to a scope.
//!
//! A child leads a session and a process group of its own. When it is cancelled, the group gets
//! `SIGTERM`, and `SIGKILL` after a [grace period](Command::grace). The scope returns once all of
//! the group has ended and the child is reaped. What a child leaves running in its group when it
//! exits is stopped in the same way.
//!
//! ```
//! use ringfence::{process::Command, time::timeout};
//! use std::{io, time::Duration};
//!
//! # ringfence::Runtime::new()?.block_on(async {
//! let greeting = Command::new("echo").arg("hello").output().await?;
//! assert_eq!(greeting.stdout, b"hello\n");
//!
//! let nap = timeout(Duration::from_millis(10), Command::new("sleep").arg("60").status()).await;
//! assert_eq!(nap.unwrap_err().kind(), io::ErrorKind::TimedOut); // and `sleep` is gone
//! # io::Result::Ok(()) })?;
//! # io::Result::Ok(())
//! ```

mod child;
mod command;
mod group;
mod pipes;

pub use child::Child;
pub use command::Command;
