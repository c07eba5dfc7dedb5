//! A thread pool on a simulated host. Each start of a host has its own, in place of the `static` one.

use super::ThreadPool;
use super::pool::Work;
use crate::driver::sim::{Thread, ThreadId};
use crate::error::Panic;
use crate::util::lock;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// The most that a thread takes to get round to a job.
const LONGEST_DELAY_MICROS: u64 = 50;

pub(super) struct Pool {
    real: &'static ThreadPool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    queue: BTreeMap<u64, Work>,
    threads: usize,
    idle: Vec<ThreadId>,
}

impl Pool {
    pub(super) fn of(real: &'static ThreadPool, caller: &Thread) -> Arc<Pool> {
        let pools = caller.global::<RefCell<Vec<Arc<Pool>>>>();
        let mut pools = pools.borrow_mut();
        pools.iter().find(|pool| ptr::eq(pool.real, real)).cloned().unwrap_or_else(|| {
            let pool = Arc::new(Pool { real, state: Mutex::default() });
            pools.push(pool.clone());
            pool
        })
    }

    pub(super) fn submit(self: &Arc<Self>, caller: &Thread, ticket: u64, work: Work) {
        let mut state = lock(&self.state);
        state.queue.insert(ticket, work);
        if let Some(idle) = state.idle.pop() {
            caller.wake(idle);
        } else if state.threads < self.real.limit {
            state.threads += 1;
            let pool = self.clone();
            caller.spawn(self.real.name, move |thread| pool.work(thread));
        }
    }

    /// Drops a job, if it has not started.
    pub(super) fn withdraw(&self, ticket: u64) {
        let work = lock(&self.state).queue.remove(&ticket);
        Panic::contain(|| drop(work));
    }

    fn work(&self, thread: &Thread) {
        while !thread.is_dead() {
            thread.spend(Duration::from_micros(thread.random() % LONGEST_DELAY_MICROS));
            let next = lock(&self.state).queue.pop_first();
            if let Some((_, work)) = next {
                Panic::contain(work);
                continue;
            }
            lock(&self.state).idle.push(thread.id);
            while thread.idle() && lock(&self.state).idle.contains(&thread.id) {}
        }
    }
}
