//! A thread-per-core async runtime for Linux in which every task, kernel operation and buffer
//! belongs to a [`scope`].
//!
//! When a scope returns, its tasks have ended, the kernel has finished with its operations and
//! buffers, and no byte, connection, failure or cleanup was lost on the way.
//!
//! ```
//! use ringfence::{Cancelled, Runtime, scope, time::sleep};
//! use std::time::Duration;
//!
//! async fn fetch(table: &str) -> Result<usize, Cancelled> {
//!     sleep(Duration::from_millis(1)).await?;
//!     Ok(table.len())
//! }
//!
//! let table = String::from("orders");
//! let page = scope("page").timeout(Duration::from_secs(60)).fail_fast(async |s| {
//!     let profile = s.spawn("profile", fetch("profile"));
//!     let orders = s.spawn("orders", fetch(&table)); // borrows: no Arc, no 'static
//!     Ok(profile.await? + orders.await?)
//! });
//! assert_eq!(Runtime::new()?.block_on(page)?, 13);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Sockets and servers are in the `ringfence-net` crate.
//!
//! # What holds for every wait
//! - In a cancelled scope it fails at once with [`Cancelled`], or with an error made from that. Its
//!   section "Cancellation" says what is kept, and what cannot be undone.
//! - It panics if it is polled outside a runtime, or under another than the one where it began.
//!   Where a library demands a future that is `Send`, wrap it in a [`Local`].
//!
//! # Features
//! | Feature | Adds |
//! |---|---|
//! | `macros` | The attributes `#[ringfence::main]`, `#[ringfence::test]` and `#[ringfence::local]` |
//! | `tokio` | `Builder::tokio`, which lets crates that need a tokio runtime run on a core |
//! | `sim` | The module `sim`: hosts, disks, a network and a clock in memory, for deterministic tests |
//! | `json` | Snapshots and timelines of [`observe`] as JSON |
//! | `metrics` | Histograms, and metrics in Prometheus's format |
//! | `tracing` | A `tracing` span for every scope and task |

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("ringfence runs on 64-bit Linux only");

// Each module imports only those above it. `tests/layers.rs` checks that.
mod util;

mod error;

mod memory;

mod driver;

mod tree;

mod context;

pub mod task;

pub mod buf;

mod scope;

pub mod time;

#[doc(hidden)]
pub mod select;

pub mod sync;

mod policy;

mod blocking;

pub mod remote;

pub mod signal;

pub mod fs;

pub mod io;

pub mod process;

pub mod observe;

mod executor;

#[cfg(feature = "sim")]
pub mod sim;

pub use blocking::{StopFlag, ThreadPool, blocking};
pub use context::simulation::is_simulated;
pub use driver::choice::{Driver, DriverChoice};
pub use error::{Cancelled, Failure, Fault, Panic, Reason, Report, ReportKind, ScopeError};
pub use executor::{Builder, Cores, Runtime};
pub use policy::{Incomplete, QuorumBuilder, QuorumError, Restart};
pub use remote::group::{core_count, core_index};
#[cfg(feature = "macros")]
pub use ringfence_macros::{local, main, test};
pub use scope::{CancelHandle, Scope, ScopeBuilder, Spawner, Task, on_cancel, scope, shield};
pub use util::Local;
