//! Ping-pong between two simulated hosts, over TCP.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub const MESSAGE: [u8; 64] = [7; 64];
pub const PORT: u16 = 7;

/// One whole simulation, from its start to its end.
#[derive(Clone, Copy, Deserialize)]
pub struct Job {
    /// They run side by side, each with one message on its way.
    pub connections: usize,
    /// On each connection.
    pub round_trips: usize,
    latency_ms: u64,
}

impl Job {
    /// In each direction.
    pub fn latency(self) -> Duration {
        Duration::from_millis(self.latency_ms)
    }
}

/// Runs `simulate` with a new seed for each job that is read, and reports the real time for a message.
pub fn answer_jobs(simulate: impl Fn(Job, u64) -> Result<()>) -> Result<()> {
    #[derive(Serialize)]
    struct Cost {
        ns: f64,
    }

    for (line, seed) in std::io::stdin().lines().zip(0..) {
        let (job, start): (Job, _) = (serde_json::from_str(&line?)?, Instant::now());
        simulate(job, seed)?;
        let messages = 2 * job.connections * job.round_trips;
        crate::report(&Cost { ns: start.elapsed().as_nanos() as f64 / messages as f64 })?;
    }
    Ok(())
}
