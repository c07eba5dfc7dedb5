//! The protocol of the fan-out service in the overload benchmark.
//!
//! A client sends a [`Request`] and waits for one byte, [`DONE`] or [`FAILED`], before it sends
//! the next on that connection. For each request the service makes [`FAN_OUT`] calls at once. A
//! call connects to the backend, passes the request on and reads one byte.

use std::net::SocketAddr;
use std::time::Duration;

/// When the request was due, which means something only to the load generator.
pub type Request = [u8; 8];

pub const DONE: u8 = b'+';
pub const FAILED: u8 = b'-';
pub const FAN_OUT: usize = 3;
pub const DEADLINE: Duration = Duration::from_millis(100);

#[derive(clap::Args, Clone, Copy)]
pub struct Flags {
    /// The address to listen on.
    #[arg(long)]
    pub listen: SocketAddr,
    /// The address of the backend.
    #[arg(long)]
    pub backend: SocketAddr,
    /// Fail a request at once while this many others are being served.
    #[arg(long, default_value_t = 1_000_000)]
    pub limit: usize,
}
