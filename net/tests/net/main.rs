//! The contract of `ringfence-net`.

mod batches;
mod connect;
mod copy;
mod datagram;
mod serve;
mod tcp;
mod unix;
