//! The jobs of the file benchmarks, which come as JSON lines on standard input.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use serde::Deserialize;
use serde_json::json;

use crate::process::Process;

pub const BLOCK: usize = 4096;
pub static RECORD: [u8; BLOCK] = [7; BLOCK];

#[derive(Deserialize)]
pub struct Job {
    pub work: Work,
    pub path: PathBuf,
    pub operations: u64,
    /// How many operations are in flight at once.
    pub depth: usize,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// Reads scattered blocks through the page cache. Each block begins with its own offset.
    Read,
    /// The same with `O_DIRECT`.
    ReadDirect,
    /// Writes a record past the end of a new file, then calls `fdatasync`.
    WriteAndSync,
    /// The same, with the call that finds the end itself.
    AppendAndSync,
    /// The same as one call, with `O_DSYNC`.
    WriteSynced,
}

/// Hands out the offsets of one job's operations, and times them.
pub struct Run {
    operations: u64,
    begun: Cell<u64>,
    next: Cell<u64>,
    /// The step from one block to the next, and a mask that keeps them in the file.
    stride: (u64, u64),
}

impl Run {
    /// For reads, the file's length must be a power of two. An odd stride then repeats no block
    /// before all have been read.
    pub fn new(job: &Job, file: &File) -> Result<Run> {
        let (first, stride) = match job.work {
            Work::Read | Work::ReadDirect => {
                posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM)?;
                let blocks = file.metadata()?.len() / BLOCK as u64;
                (fastrand::u64(..blocks), (40_503, blocks - 1))
            }
            _ => (0, (1, u64::MAX)),
        };
        Ok(Run { operations: job.operations, begun: Cell::new(0), next: Cell::new(first), stride })
    }

    #[inline]
    pub fn next_offset(&self) -> Option<u64> {
        (self.begun.get() < self.operations).then(|| {
            self.begun.set(self.begun.get() + 1);
            self.next.replace((self.next.get() + self.stride.0) & self.stride.1) * BLOCK as u64
        })
    }

    /// Runs `work`, and prints what each operation cost the whole process.
    pub fn report(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let process = Process::this()?;
        let (start, cpu_before) = (Instant::now(), process.cpu_time()?);
        work()?;
        let (cpu, operations) = (process.cpu_time()? - cpu_before, self.begun.get() as f64);
        crate::report(&json!({
            "cpu_ns": cpu.as_nanos() as f64 / operations,
            "per_second": operations / start.elapsed().as_secs_f64(),
        }))
    }
}

/// Fails unless `block` is the one at `offset`.
#[inline]
pub fn check(block: &[u8], offset: u64) -> io::Result<()> {
    match block.len() == BLOCK && block.starts_with(&offset.to_le_bytes()) {
        true => Ok(()),
        false => Err(io::Error::other("a read gave the wrong block")),
    }
}

/// Opens each job's file as its work needs, and has `run` do the work.
pub fn serve(mut run: impl FnMut(&Job, File, &Run) -> Result<()>) -> Result<()> {
    use std::os::unix::fs::OpenOptionsExt;
    for line in io::stdin().lines() {
        let job: Job = serde_json::from_str(&line?)?;
        let mut options = File::options();
        match job.work {
            Work::Read => options.read(true),
            Work::ReadDirect => options.read(true).custom_flags(libc::O_DIRECT),
            Work::WriteAndSync | Work::AppendAndSync => options.write(true).create_new(true),
            Work::WriteSynced => options.write(true).create_new(true).custom_flags(libc::O_DSYNC),
        };
        let file = options.open(&job.path)?;
        let offsets = Run::new(&job, &file)?;
        offsets.report(|| run(&job, file, &offsets))?;
    }
    Ok(())
}
