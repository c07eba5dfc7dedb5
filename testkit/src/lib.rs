//! What ringfence's own tests share.

mod backends;
mod fixtures;
mod polls;
mod pools;
mod scratch;
mod seccomp;

pub use backends::*;
pub use fixtures::*;
pub use polls::*;
pub use pools::*;
pub use scratch::*;
pub use seccomp::*;
