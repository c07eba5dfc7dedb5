//! Tests that look at the whole process, and so cannot share it.

use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::process::Command;
use std::{env, fs, thread};

const ALONE: &str = "RINGFENCE_TEST_ALONE";

/// Runs the calling test again in a process of its own, and calls `test` there.
pub fn in_own_process(test: impl FnOnce()) {
    in_own_process_under(&[], test);
}

/// Like [`in_own_process`], through a program such as `unshare` and its arguments.
pub fn in_own_process_under(wrapper: &[&str], test: impl FnOnce()) {
    if env::var_os(ALONE).is_some() {
        return test();
    }
    let name = thread::current().name().expect("the harness names each test's thread").to_owned();
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap());
    command.args([&name, "--exact"]).env(ALONE, "1").stderr(std::process::Stdio::inherit());
    let ended = command.output().unwrap();
    let printed = String::from_utf8_lossy(&ended.stdout);
    assert!(printed.contains("test result: ok. 1 passed"), "{printed}");
    // A sanitizer reports leaks after the harness has printed its result.
    assert!(ended.status.success(), "the test passed, but its process ended with {}", ended.status);
}

/// A child of this process, which has only the thread that called [`fork`].
#[derive(Debug)]
#[must_use]
pub struct Forked(libc::pid_t);

/// Calls `child` in a child process, which then exits, or is ended after [`LONG`](crate::LONG). Call
/// it [in a process of its own](in_own_process), where no other test holds a lock.
pub fn fork(child: impl FnOnce()) -> Forked {
    // SAFETY: the child runs only `child`, on memory of its own, and never returns.
    unsafe {
        match libc::fork() {
            -1 => panic!("cannot fork: {}", io::Error::last_os_error()),
            0 => {
                libc::alarm(crate::LONG.as_secs() as u32);
                // Straight to the descriptor: what the harness captures would end with the child.
                panic::set_hook(Box::new(|panic| {
                    _ = writeln!(io::stderr(), "in a child: {panic}")
                }));
                libc::_exit(panic::catch_unwind(AssertUnwindSafe(child)).is_err().into())
            }
            id => Forked(id),
        }
    }
}

impl Forked {
    /// Waits for it, and checks that it succeeded.
    pub fn join(self) {
        assert_eq!(self.wait(), 0, "the child's status");
    }

    /// Ends it with `SIGKILL`, and waits for it.
    pub fn kill(self) {
        // SAFETY: it takes only integers.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
        assert_eq!(self.wait(), libc::SIGKILL, "the child's status");
    }

    fn wait(self) -> libc::c_int {
        let mut status = 0;
        // SAFETY: it writes one `int`.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        status
    }
}

/// How many descriptors the process has open.
pub fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}
