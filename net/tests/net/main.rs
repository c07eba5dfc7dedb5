//! The contract of `ringfence-net`.

mod connect;
mod datagram;
mod serve;
mod tcp;
mod unix;
