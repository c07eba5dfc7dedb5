//! The service of the `surge` benchmark. Each route has one bottleneck of the same capacity.
//!
//! | Route | Bottleneck |
//! |---|---|
//! | `/semaphore` | [`WORKERS`] permits, each held for [`WORK`] |
//! | `/backend` | A backend with as many workers, which finishes calls that were given up |
//! | `/cpu` | Computing in one piece |
//! | `/cpu-yielding` | Computing in [`STEPS`] pieces, with a yield after each |
//! | `/cpu-later` | Waiting for [`WORK`], and then computing |
//!
//! The service is told no deadline. A client just leaves after [`PATIENCE`].

use std::net::SocketAddr;
use std::time::{Duration, Instant};

pub const WORKERS: u32 = 10;
pub const WORK: Duration = Duration::from_millis(20);
pub const STEPS: u32 = 8;
pub const PATIENCE: Duration = Duration::from_millis(200);

/// The time of one request at the bottleneck.
pub const COST: Duration = WORK.checked_div(WORKERS).unwrap();

#[derive(clap::Args, Clone, Copy)]
pub struct Flags {
    /// The address to listen on.
    #[arg(long)]
    pub listen: SocketAddr,
    /// The address of the backend.
    #[arg(long)]
    pub backend: SocketAddr,
}

/// Keeps the processor busy.
pub fn compute(time: Duration) {
    let end = Instant::now() + time;
    while Instant::now() < end {}
}
