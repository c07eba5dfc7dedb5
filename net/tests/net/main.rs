//! The contract of `ringfence-net`.

mod connect;
mod copy;
mod datagram;
mod serve;
mod tcp;
mod unix;
