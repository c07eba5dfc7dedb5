//! The contract of `ringfence-net`.

mod datagram;
mod tcp;
mod unix;
