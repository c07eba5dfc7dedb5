//! What a process uses, as the kernel counts it.

use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

/// A process under observation.
pub struct Process(procfs::process::Process);

impl Process {
    pub fn new(pid: i32) -> Result<Self> {
        Ok(Self(procfs::process::Process::new(pid)?))
    }

    pub fn this() -> Result<Self> {
        Ok(Self(procfs::process::Process::myself()?))
    }

    /// User and system time of all threads. Another process's is exact only while it sleeps.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(clock_getcpuclockid(Pid::from_raw(self.0.pid))?.now()?.into())
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        let kib = self.0.status()?.vmrss.context("the process has ended")?;
        Ok(kib * 1024)
    }

    pub fn peak_resident_bytes(&self) -> Result<u64> {
        let kib = self.0.status()?.vmhwm.context("the process has ended")?;
        Ok(kib * 1024)
    }

    pub fn descriptors(&self) -> Result<usize> {
        Ok(self.0.fd_count()?)
    }
}

/// Raises the soft limit on open files to the hard limit, and returns it.
pub fn raise_descriptor_limit() -> Result<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok(hard)
}
