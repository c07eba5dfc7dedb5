//! What ringfence's own tests share.

mod backends;
mod fixtures;

pub use backends::*;
pub use fixtures::*;
