//! The contract of `ringfence-net`.

mod connect;
mod datagram;
mod tcp;
mod unix;
