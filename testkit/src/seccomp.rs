//! Having the kernel refuse or report system calls, through a filter that a thread puts on itself.

use crate::{LONG, skip};
use libc::{c_long, sock_filter};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::mpsc;
use std::{fs, io, mem, panic, thread};

/// Makes io_uring fail with `EPERM`, as Docker's default profile does, for the calling thread and
/// all threads and processes that it goes on to start.
pub fn refuse_io_uring() -> io::Result<()> {
    let calls = [libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];
    filter(&calls, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0).map(drop)
}

/// A system call that [`intercept`] has stopped.
#[derive(Debug)]
pub struct Call {
    /// One of the `libc::SYS_` numbers.
    pub number: c_long,
    thread: u32,
}

impl Call {
    /// The name of the thread that made it.
    pub fn thread_name(&self) -> String {
        fs::read_to_string(format!("/proc/self/task/{}/comm", self.thread)).unwrap().trim().into()
    }
}

/// Runs `test` on a new thread. Each of its `calls`, and of any thread that it starts, first goes
/// to `judge`, which can fail it with an error number.
///
/// # Panics
/// If `test` does, or leaves a thread behind.
pub fn intercept(
    calls: &[c_long],
    mut judge: impl FnMut(Call) -> Option<i32>,
    test: impl FnOnce() + Send,
) {
    let (tell, told) = mpsc::channel();
    thread::scope(|threads| {
        let subject = threads.spawn(move || {
            // Without the second, a call that is interrupted while it is judged is judged again. The
            // kernel interrupts a thread when it tears down a ring that the thread has dropped.
            let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
                | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
            let listener = filter(calls, libc::SECCOMP_RET_USER_NOTIF, flags);
            let is_filtered = listener.is_ok();
            tell.send(listener).unwrap();
            is_filtered.then(test)
        });
        match told.recv().unwrap() {
            Ok(listener) => {
                // SAFETY: with that flag, `seccomp` returns a new descriptor.
                let listener = unsafe { OwnedFd::from_raw_fd(listener) };
                while has_call(&listener) {
                    answer(&listener, &mut judge);
                }
            }
            Err(error) => skip(&format!("seccomp cannot report system calls: {error}")),
        }
        subject.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
    });
}

/// Waits for a call. The kernel hangs up once every thread under the filter has gone.
fn has_call(listener: &OwnedFd) -> bool {
    let mut poll = libc::pollfd { fd: listener.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: it points to one `pollfd`.
    let ready = unsafe { libc::poll(&mut poll, 1, LONG.as_millis() as i32) };
    assert_ne!(ready, 0, "the test hangs, or has left a thread behind");
    if ready < 0 { has_call(listener) } else { poll.revents & libc::POLLHUP == 0 }
}

fn answer(listener: &OwnedFd, judge: impl FnOnce(Call) -> Option<i32>) {
    // SAFETY: it is all integers, and the kernel wants them zero.
    let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
    // SAFETY: the request fills in a `seccomp_notif`.
    if unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) } < 0 {
        // The call was interrupted, and will be made again.
        return;
    }
    let (error, flags) = match judge(Call { number: call.data.nr.into(), thread: call.pid }) {
        Some(number) => (-number, 0),
        None => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
    };
    let response = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
    // SAFETY: the request reads a `seccomp_notif_resp`.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
}

/// Applies `action` to each of `calls` from now on, and allows all else.
fn filter(calls: &[c_long], action: u32, flags: libc::c_ulong) -> io::Result<i32> {
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    // The call's number is the first word of what a filter is shown.
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1));
        steps.push(step(libc::BPF_RET, action, 0));
    }
    steps.push(step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the first call takes only integers, and the second copies `program`.
    let result = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64);
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
