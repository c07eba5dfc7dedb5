//! A child and the rest of its process group: waiting for them, and stopping them.
//!
//! Every wait is for a pidfd, so there is no thread and no handler of `SIGCHLD`.

use crate::context::Core;
use crate::error::{Cancelled, ReportKind};
use crate::io::{Descriptor, Interest};
use crate::scope::shield;
use crate::time::within;
use crate::util::affinity;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpgid};
use std::cell::Cell;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{fs, io};

/// How long a process may take to die of `SIGKILL`. One that is stuck on a disk takes longer, and
/// one that has become another user's never gets the signal.
const AFTER_KILL: Duration = Duration::from_secs(10);
/// The same, in milliseconds, for a destructor, which blocks its core meanwhile.
const AFTER_KILL_IN_DROP: u8 = 100;

pub(super) struct Group {
    /// That of the child, and so of its group.
    id: Pid,
    pidfd: Descriptor,
    grace: Duration,
    /// Set once the child is reaped. It is an error if other code has done that.
    status: Cell<Option<Result<ExitStatus, Errno>>>,
}

impl Group {
    /// Takes over a child that leads a group, and has not been reaped.
    pub(super) fn new(id: u32, grace: Duration) -> io::Result<Group> {
        let id = Pid::from_raw(id.cast_signed());
        let pidfd = pidfd_of(id).and_then(Descriptor::from_fd).inspect_err(|error| {
            if error.raw_os_error() != Some(libc::ESRCH) {
                let _ = killpg(id, Signal::SIGKILL);
                reap_on_a_thread(id);
            }
        })?;
        Ok(Group { id, pidfd, grace, status: Cell::new(None) })
    }

    pub(super) fn id(&self) -> u32 {
        self.id.as_raw().cast_unsigned()
    }

    /// Reaps the child if it has exited. Until then it fails with `WouldBlock`.
    pub(super) fn status(&self) -> io::Result<ExitStatus> {
        if self.status.get().is_none() {
            let mut raw = 0;
            // SAFETY: it writes one `int`.
            let reaped = unsafe { libc::waitpid(self.id.as_raw(), &mut raw, libc::WNOHANG) };
            let reaped = (reaped != 0).then(|| Errno::result(reaped));
            self.status.set(reaped.map(|reaped| reaped.map(|_| ExitStatus::from_raw(raw))));
        }
        self.status.get().ok_or(io::ErrorKind::WouldBlock)?.map_err(|_| {
            io::Error::other(
                "the child's status is lost: do not ignore SIGCHLD or wait for any child",
            )
        })
    }

    /// Waits for the child alone.
    pub(super) async fn exited(&self) -> io::Result<ExitStatus> {
        self.pidfd.when_ready(Interest::Read, |_| self.status()).await
    }

    pub(super) fn signal(&self, signal: Signal) {
        if self.exists() {
            // It fails if nobody is left, or nobody whom this user may signal.
            let _ = killpg(self.id, signal);
        }
    }

    /// Whether the group has a member, which may be a zombie. The kernel reuses its number only once
    /// it has none, so a process with the reaped child's id shows that the group is another's.
    fn exists(&self) -> bool {
        self.status.get().is_none()
            || (killpg(self.id, None) != Err(Errno::ESRCH) && getpgid(Some(self.id)).is_err())
    }

    /// Stops whatever is left of the group, in a cancelled scope too.
    pub(super) async fn stop(&self) {
        if !self.exists() {
            return;
        }
        let stopping = async {
            self.signal(Signal::SIGTERM);
            // A process that is stopped would not act on the first.
            self.signal(Signal::SIGCONT);
            let _ = within(self.grace, self.all_exited()).await;
            self.signal(Signal::SIGKILL);
            if within(AFTER_KILL, self.all_exited()).await.is_err() {
                let (core, detail) =
                    (Core::current(), format!("group {} outlived SIGKILL", self.id));
                core.report(ReportKind::Overrun, core.node(), None, Some(&detail));
            }
            Ok::<_, Cancelled>(())
        };
        // A shield that fails has been reported, and the destructor is left to kill.
        let _ = shield("stop process", self.grace.saturating_add(2 * AFTER_KILL), stopping).await;
    }

    async fn all_exited(&self) -> io::Result<()> {
        // If the status is lost, the child has exited all the same.
        let _ = self.exited().await;
        while let Some(member) = self.live_member() {
            Descriptor::from_fd(member)?.ready(Interest::Read).await?;
        }
        Ok(())
    }

    /// The pidfd of a member that has not exited. Only `/proc` lists them.
    fn live_member(&self) -> Option<OwnedFd> {
        let entries = self.exists().then(|| fs::read_dir("/proc").ok())??.flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let members = ids.map(Pid::from_raw).filter(|&id| getpgid(Some(id)) == Ok(self.id));
        members.filter_map(|id| pidfd_of(id).ok()).find(|pidfd| !exits_within(pidfd, 0))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        if self.status.get().is_none() && exits_within(&self.pidfd, AFTER_KILL_IN_DROP) {
            let _ = self.status();
        }
        // The first process of a container inherits the group's orphans, and must reap them.
        while self.exists() {
            match self.status.get().map(|_| waitpid(all_in(self.id), Some(WaitPidFlag::WNOHANG))) {
                None | Some(Ok(WaitStatus::StillAlive)) => return reap_on_a_thread(self.id),
                Some(Err(Errno::ECHILD)) => return,
                Some(_) => {}
            }
        }
    }
}

/// The last resort against zombies, for children that were killed and have yet to die.
fn reap_on_a_thread(group: Pid) {
    let reap = move || while waitpid(all_in(group), None) != Err(Errno::ECHILD) {};
    let _ = affinity::spawn_unpinned("ringfence-reap", reap);
}

fn all_in(group: Pid) -> Pid {
    Pid::from_raw(-group.as_raw())
}

fn pidfd_of(id: Pid) -> io::Result<OwnedFd> {
    // SAFETY: it takes only integers.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, id.as_raw(), 0) })?;
    // SAFETY: the call has returned a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

fn exits_within(pidfd: &impl AsFd, millis: u8) -> bool {
    poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], millis) == Ok(1)
}
