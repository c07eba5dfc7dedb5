//! The handle of a child that runs beside its caller.

use super::group::Group;
use super::pipes::read_both;
use crate::io::{PipeReader, PipeWriter};
use crate::scope::Task;
use crate::sync::Event;
use nix::sys::signal::Signal;
use std::cell::OnceCell;
use std::process::{ExitStatus, Output};
use std::rc::{Rc, Weak};
use std::{fmt, io};

/// A process that belongs to a scope, from [`Command::spawn`](super::Command::spawn).
///
/// Dropping this closes the pipes that are still in it, and leaves the process to its scope.
pub struct Child<'s> {
    /// Its standard input, if that is [piped](std::process::Stdio::piped). Drop it to end the input.
    pub stdin: Option<PipeWriter>,
    /// Its standard output, if that is piped.
    pub stdout: Option<PipeReader>,
    /// Its standard error, if that is piped.
    pub stderr: Option<PipeReader>,
    pub(super) id: u32,
    pub(super) output_limit: usize,
    /// The task that owns the group, and stops it when it is cancelled.
    pub(super) owner: Task<'s, ()>,
    pub(super) group: Weak<Group>,
    pub(super) end: Rc<End>,
}

/// What the owner leaves for those who wait.
#[derive(Default)]
pub(super) struct End {
    pub(super) status: OnceCell<io::Result<ExitStatus>>,
    pub(super) is_over: Event,
}

impl Child<'_> {
    /// The id of the process, and of its group.
    #[must_use]
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Closes [`stdin`](Self::stdin), and waits until the process and its group have ended.
    ///
    /// # Cancellation
    /// Only the wait ends, so a `timeout` around this leaves the process running. It is stopped with
    /// its scope, or by [`terminate`](Self::terminate).
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.stdin = None;
        self.end.is_over.wait().await?;
        self.try_wait()?.ok_or_else(|| io::Error::other("the process outlived SIGKILL"))
    }

    /// Its status, if it and its group have ended.
    pub fn try_wait(&self) -> io::Result<Option<ExitStatus>> {
        match self.end.status.get() {
            Some(Ok(status)) => Ok(Some(*status)),
            Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                Err(io::Error::new(error.kind(), error.to_string()))
            }
            _ => Ok(None),
        }
    }

    /// Like [`wait`](Self::wait), and collects what comes from the pipes that are still here.
    ///
    /// # Errors
    /// `QuotaExceeded` past the [`output_limit`](super::Command::output_limit).
    ///
    /// # Cancellation
    /// The process is [terminated](Self::terminate), as after an error, and what it wrote is lost.
    pub async fn wait_with_output(mut self) -> io::Result<Output> {
        self.stdin = None;
        let output = async {
            let pipes = read_both(self.stdout.as_ref(), self.stderr.as_ref(), self.output_limit);
            let (stdout, stderr) = pipes.await?;
            Ok(Output { status: self.wait().await?, stdout, stderr })
        };
        output.await.inspect_err(|_| self.terminate())
    }

    /// Stops it as a cancellation does: `SIGTERM` to its group now, and `SIGKILL` after the grace
    /// period. That is no failure of its scope, and [`wait`](Self::wait) gives its status.
    pub fn terminate(&self) {
        self.owner.cancel();
    }

    /// Sends `SIGKILL` to its group, unless that has ended.
    pub fn kill(&self) {
        self.group.upgrade().inspect(|group| group.signal(Signal::SIGKILL));
    }
}

impl fmt::Debug for Child<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Child").field("id", &self.id).finish_non_exhaustive()
    }
}
