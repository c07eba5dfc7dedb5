//! Jobs in which many tasks repeat one call. They come as JSON lines on standard input.

use std::io;
use std::time::Instant;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use crate::process::Process;

/// The capacity of a channel between cores.
pub const QUEUE: usize = 1024;

#[derive(Clone, Copy, Deserialize)]
pub struct Job {
    pub tasks: usize,
    /// How many calls each task makes.
    pub repeats: usize,
}

pub fn jobs() -> impl Iterator<Item = Result<Job>> {
    io::stdin().lines().map(|line| Ok(serde_json::from_str(&line?)?))
}

impl Job {
    /// Runs `work`, and prints what each call cost the whole process.
    pub async fn measure(self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let process = Process::this()?;
        let (start, cpu_before) = (Instant::now(), process.cpu_time()?);
        work.await?;
        let (cpu, calls) = (process.cpu_time()? - cpu_before, (self.tasks * self.repeats) as f64);
        crate::report(&json!({
            "cpu_ns": cpu.as_nanos() as f64 / calls,
            "per_second": calls / start.elapsed().as_secs_f64(),
        }))
    }
}
