//! Threads that come and go, over one queue.

use crate::error::Panic;
use crate::util::{Process, affinity, lock};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::Duration;
use std::{fmt, io, mem};

/// How long a thread waits for more work before it exits.
const LINGER: Duration = Duration::from_secs(10);

pub(super) type Work = Box<dyn FnOnce() + Send>;

/// A bounded set of threads for [`blocking`](crate::blocking) jobs, kept in a `static`. Jobs of one
/// pool cannot starve those of another.
///
/// Threads start on demand, and exit after 10 seconds without work. They may run on every CPU of
/// the process, though a pinned core started them. Jobs past the limit queue in order of arrival.
///
/// ```
/// use ringfence::ThreadPool;
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// static THUMBNAILS: ThreadPool = ThreadPool::new("thumbnails", 2);
/// assert_eq!(THUMBNAILS.run("resize", |_| 640 / 4).await?, 160);
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
pub struct ThreadPool {
    pub(super) name: &'static str,
    pub(super) limit: usize,
    tickets: AtomicU64,
    state: Mutex<State>,
    has_work: Condvar,
}

struct State {
    /// Where the threads were started.
    process: Option<Process>,
    queue: BTreeMap<u64, Work>,
    threads: usize,
    /// Threads that are running a job.
    busy: usize,
}

impl ThreadPool {
    /// A pool of at most `limit` threads, each called `name`.
    ///
    /// # Panics
    /// If `limit` is zero.
    #[track_caller]
    #[must_use]
    pub const fn new(name: &'static str, limit: usize) -> ThreadPool {
        assert!(limit > 0, "no job could run on 0 threads: use 1 or more");
        ThreadPool {
            name,
            limit,
            tickets: AtomicU64::new(0),
            state: Mutex::new(State { process: None, queue: BTreeMap::new(), threads: 0, busy: 0 }),
            has_work: Condvar::new(),
        }
    }

    pub(super) fn ticket(&self) -> u64 {
        self.tickets.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn submit(&'static self, ticket: u64, work: Work) -> io::Result<()> {
        let mut state = lock(&self.state);
        if !state.process.is_some_and(Process::is_current) {
            // After a fork the threads are gone, and the jobs are the parent's to run and to drop.
            mem::forget(mem::take(&mut state.queue));
            (state.process, state.threads, state.busy) = (Some(Process::current()), 0, 0);
        }
        if state.threads < self.limit && state.queue.len() >= state.threads - state.busy {
            match affinity::spawn_unpinned(self.name, move || self.work()) {
                Ok(()) => state.threads += 1,
                // The threads that exist will get to it.
                Err(_) if state.threads > 0 => {}
                Err(error) => return Err(error),
            }
        }
        state.queue.insert(ticket, work);
        drop(state);
        self.has_work.notify_one();
        Ok(())
    }

    /// Drops a job, if it has not started.
    pub(super) fn withdraw(&self, ticket: u64) {
        let work = lock(&self.state).queue.remove(&ticket);
        // A destructor's panic must not unwind into whoever happened to cancel the scope.
        Panic::contain(|| drop(work));
    }

    fn work(&self) {
        let mut state = lock(&self.state);
        loop {
            let waited = self.has_work.wait_timeout_while(state, LINGER, |s| s.queue.is_empty());
            state = waited.expect("nothing panics under this lock").0;
            let Some((_, work)) = state.queue.pop_first() else { break };
            state.busy += 1;
            drop(state);
            // The job's own panic is its outcome. This catches the destructor of an unclaimed value.
            Panic::contain(work);
            state = lock(&self.state);
            state.busy -= 1;
        }
        state.threads -= 1;
    }
}

impl fmt::Debug for ThreadPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadPool")
            .field("name", &self.name)
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}
