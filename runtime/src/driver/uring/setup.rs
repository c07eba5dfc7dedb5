//! Creating a ring, and finding out what its kernel can do.

use super::buffers;
use crate::driver::{Config, Queues, page_size};
use io_uring::types::Fd;
use io_uring::{IoUring, opcode};
use nix::sys::resource::{Resource, getrlimit};
use std::time::Duration;
use std::{io, iter, thread};

/// Creates a ring whose completions run only when this thread asks for them. For a core that hosts
/// tokio they run whenever it leaves the kernel: deferred ones would wake tokio milliseconds late.
pub(super) fn ring(config: &Config) -> io::Result<IoUring> {
    let build = |Queues { submissions, completions }| {
        let mut builder = IoUring::builder();
        builder.setup_single_issuer().setup_taskrun_flag().setup_submit_all();
        if config.hosts_tokio {
            builder.setup_coop_taskrun()
        } else {
            builder.setup_defer_taskrun()
        };
        // A call on a file takes two entries.
        builder.setup_cqsize(completions.max(2)).build(submissions.max(2))
    };
    let largest =
        config.queues.unwrap_or_else(|| fitting(locked_share(config), config.buffers, page_size()));
    let mut ring = patiently(|| build(largest));
    for smaller in shrinking(largest).skip(1) {
        if lacks_memory(&ring) {
            ring = build(smaller);
        }
    }
    ring
}

/// A runtime's share of `RLIMIT_MEMLOCK`, in bytes.
pub(super) fn locked_share(config: &Config) -> usize {
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(u64::MAX, |(soft, _)| soft);
    limit as usize / config.runtimes
}

/// `largest`, and then ever smaller queues that are still worth having.
fn shrinking(largest: Queues) -> impl Iterator<Item = Queues> {
    iter::successors(Some(largest), |larger| {
        let completions = (larger.completions > 256).then_some(larger.completions / 2)?;
        Some(Queues { submissions: larger.submissions.min(completions / 4), completions })
    })
}

/// The default queues for a runtime whose share of `RLIMIT_MEMLOCK` is `share` bytes. If each took
/// all that it could get, the last to start would get nothing.
fn fitting(share: usize, buffers: usize, page: usize) -> Queues {
    let locked = |queues: Queues| {
        let (submissions, completions) = (queues.submissions as usize, queues.completions as usize);
        // The completions with the ring's header and index, the submissions, and the buffer ring.
        let regions = [
            completions * 16 + submissions * 4 + 512,
            submissions * 64,
            buffers.next_power_of_two() * 16,
        ];
        regions.iter().map(|bytes| bytes.next_multiple_of(page)).sum::<usize>()
    };
    let sizes = || shrinking(Queues::default());
    let least = sizes().map(locked).min().expect("there is a first size");
    // A quarter is left for the user's other processes, where it can be spared.
    let budget = least.max(share - share / 4).min(share);
    // If nothing fits, only a kernel that does not count rings will run them, at any size.
    sizes().find(|&queues| locked(queues) <= budget).unwrap_or_default()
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

#[cfg(test)]
mod tests {
    #[test]
    fn the_queues_of_all_cores_fit_eight_mebibytes_together() {
        let completions =
            |cores: usize, page| super::fitting((8 << 20) / cores, 256, page).completions;
        // With pages of 4 KiB a core takes 88, 56, 40, 24 or 16 KiB.
        let small_pages = [1, 64, 96, 128, 256, 512].map(|cores| completions(cores, 4096));
        assert_eq!(small_pages, [4096, 4096, 2048, 1024, 512, 256]);
        // With pages of 64 KiB it takes 256 KiB, or 192 KiB at any smaller size.
        assert_eq!([24, 32, 42].map(|cores| completions(cores, 65_536)), [4096, 2048, 2048]);
    }
}
