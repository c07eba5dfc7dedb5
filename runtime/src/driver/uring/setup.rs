//! Creating a ring, and finding out what its kernel can do.

use super::buffers;
use crate::driver::Config;
use io_uring::types::Fd;
use io_uring::{IoUring, opcode};
use std::time::Duration;
use std::{io, thread};

/// Creates a ring whose completions run only when this thread asks for them.
pub(super) fn ring(config: &Config) -> io::Result<IoUring> {
    let build = |submissions, completions| {
        let mut builder = IoUring::builder();
        builder.setup_single_issuer().setup_defer_taskrun().setup_taskrun_flag().setup_submit_all();
        builder.setup_cqsize(completions).build(submissions)
    };
    let (mut submissions, mut completions) = (config.submission_entries, config.completion_entries);
    let mut ring = patiently(|| build(submissions, completions));
    while lacks_memory(&ring) && completions > 256 {
        completions /= 2;
        submissions = submissions.min(completions / 4);
        ring = build(submissions, completions);
    }
    ring
}

/// Repeats a call that lacks memory, for a moment. Some kernels count rings against
/// `RLIMIT_MEMLOCK`, and free a closed one in the background, so those of an earlier runtime
/// or process may still count.
pub(super) fn patiently<T>(call: impl Fn() -> io::Result<T>) -> io::Result<T> {
    for pause in [10, 20, 40, 80].map(Duration::from_millis) {
        match call() {
            result if lacks_memory(&result) => thread::sleep(pause),
            result => return result,
        }
    }
    call()
}

fn lacks_memory<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENOMEM))
}

/// What is newer than Linux 6.1.
#[derive(Default)]
pub(super) struct Features {
    /// A multishot receive can be capped in bytes (6.17).
    pub(super) capped_multishot: bool,
    /// Waiting need not count as iowait (6.15).
    pub(super) no_iowait: bool,
}

impl Features {
    pub(super) fn probe(ring: &mut IoUring) -> io::Result<Features> {
        // A kernel that knows the cap gets as far as the descriptor; an older one says EINVAL.
        let probe = opcode::RecvMulti::new(Fd(-1), buffers::GROUP).total_len(1).build();
        // SAFETY: the entry points to nothing.
        unsafe { ring.submission().push(&probe) }.expect("a new ring has room");
        let answer = loop {
            match ring.submit_and_wait(1) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            if let Some(completion) = ring.completion().next() {
                break completion.result();
            }
        };
        Ok(Features {
            capped_multishot: answer == -libc::EBADF,
            no_iowait: ring.params().is_feature_no_iowait(),
        })
    }
}
