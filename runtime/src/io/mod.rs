//! Pipes, the standard streams, readiness waits on any descriptor, and the sockets that
//! `ringfence-net` is built from.
//!
//! A call fails with the error of its system call. A wait also fails with a cancellation, which
//! [`Cancelled::from_io`](crate::Cancelled::from_io) recognises.

mod address;
mod backoff;
mod datagram;
mod descriptor;
mod mode;
mod pipe;
mod socket;
mod stdio;

pub use crate::context::simulation::simulated_addresses;
pub use crate::driver::datagram::{Ecn, Received, RecvBatch, Transmit};
pub use address::Address;
pub use datagram::{Datagram, DatagramSocket};
pub use descriptor::{Descriptor, Interest};
pub use pipe::{PipeReader, PipeWriter, pipe};
pub use socket::{
    DetachedSocket, Parts, PollStream, Progress, Socket, progress_timeout, until_stalled,
};
pub use stdio::{Stderr, Stdin, Stdout, stderr, stdin, stdout};
