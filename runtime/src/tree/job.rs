//! The leaves that stand for work on other threads.
//!
//! A job lives like a kernel operation: it is [`Work::InFlight`], then perhaps [`Work::Stopping`],
//! and only the other thread's message makes it [`Work::Done`].

use super::{Deferred, Kind, Life, NodeId, NodePtr, Tree, Work};
use crate::driver::Tick;
use crate::error::{Cancelled, Reason};
use std::sync::Arc;
use std::time::Duration;

/// How a cancellation reaches a job. The tree drops this, so it must own nothing of the user's.
pub(crate) trait Stop {
    /// Called at most once, and not during work on the tree.
    fn stop(&self, why: Cancelled);
}

impl Tree {
    /// Adds a job that a future holds. Under the root, it is abandoned `grace` into a shutdown.
    pub(crate) fn insert_job(
        &self,
        parent: NodePtr,
        name: &'static str,
        grace: Duration,
        stop: Arc<dyn Stop>,
    ) -> NodePtr {
        let job = self.insert(parent, Kind::Job, name);
        job.work.set(Work::InFlight);
        job.life.set(Life::Awaited);
        job.add_extra(|extra| (extra.grace, extra.stop) = (grace.into(), Some(stop)));
        job
    }

    #[cold]
    pub(super) fn stop_job(&self, job: NodePtr) {
        let why = job.cancelled().unwrap_or(Cancelled::new(Reason::Request, job.name()));
        if let Some(stop) = job.extra(|extra| extra.stop.take()).flatten() {
            self.defer(Deferred::Stop(stop, why));
        }
    }

    /// Records the end of a job, which may have been abandoned.
    pub(crate) fn end_job(&self, job: NodeId) {
        // After 67 million more nodes in its slot, the reference of an abandoned job is another's.
        if let Some(job) = self.resolve(job).filter(|job| job.kind() == Kind::Job) {
            self.end(job, 0);
        }
    }

    /// Starts the clock of the jobs that are stopping under the root.
    pub(crate) fn start_job_graces(&self) {
        for job in self.root.children().filter(is_job(Work::Stopping)) {
            self.set_deadline(job, self.clock.now().after(job.grace()));
        }
    }

    /// Stops waiting for a job whose grace period is over.
    pub(super) fn give_up_on(&self, job: NodePtr) {
        job.deadline.set(Tick::NEVER);
        self.set_work(job, Work::None);
        self.wake(self.root);
    }

    /// Ends the jobs that were given up on, and returns their names.
    pub(crate) fn abandon_jobs(&self) -> Vec<&'static str> {
        let jobs = self.root.children().filter(is_job(Work::None));
        jobs.map(|job| (job.name(), self.end(job, 0)).0).collect()
    }

    pub(crate) fn has_stopping_job(&self) -> bool {
        self.nodes().any(|node| is_job(Work::Stopping)(&node))
    }
}

fn is_job(work: Work) -> impl Fn(&NodePtr) -> bool {
    move |node| (node.kind(), node.work()) == (Kind::Job, work)
}
