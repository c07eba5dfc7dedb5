//! What ringfence's own tests share.

mod auto_traits;
mod backends;
mod fixtures;
mod isolation;
mod load;
mod polls;
mod pools;
mod postgres;
mod programs;
mod redis;
mod scratch;
mod seccomp;
mod streams;

pub use backends::*;
pub use fixtures::*;
pub use isolation::*;
pub use load::*;
pub use polls::*;
pub use pools::*;
pub use postgres::*;
pub use programs::*;
pub use redis::*;
pub use scratch::*;
pub use seccomp::*;
pub use streams::*;

// The manual's Rust blocks run as doctests here, where the simulator and both crates are at hand.
#[cfg(doctest)]
#[doc = include_str!("../../docs/scopes.md")]
mod scopes_page {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/io.md")]
mod io_page {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/processes.md")]
mod processes_page {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/cores.md")]
mod cores_page {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/shutdown.md")]
mod shutdown_page {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/simulator.md")]
mod simulator_page {}
