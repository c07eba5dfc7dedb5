//! The sockets that `ringfence-net` is built from, for building types of your own.

mod address;
mod inbound;
mod outbound;
mod socket;

pub use address::Address;
pub use socket::{Parts, Socket};
