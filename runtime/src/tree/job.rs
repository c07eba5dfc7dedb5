//! The leaves that stand for work on other threads.
//!
//! A job lives like a kernel operation: it is [`Work::Away`], then perhaps [`Work::Stopping`], and
//! only the other thread's message makes it [`Work::Done`].

use super::{Deferred, Extra, Kind, NodeId, NodeRef, Tree, Work};
use crate::error::{Cancelled, Reason};
use std::sync::Arc;
use std::time::Duration;

/// How a cancellation reaches a job. The tree drops this, so it must own nothing of the user's.
pub(crate) trait Stop {
    /// Called at most once, while the tree is not borrowed.
    fn stop(&self, why: Cancelled);
}

impl Tree {
    /// Adds a job that a future holds. Under the root, it is abandoned `grace` into a shutdown.
    pub(crate) fn insert_job(
        &mut self,
        parent: NodeId,
        name: &'static str,
        grace: Duration,
        stop: Arc<dyn Stop>,
    ) -> NodeId {
        let id = self.insert(parent, Kind::Job, name);
        let node = &mut self[id];
        (node.work, node.held) = (Work::Away, true);
        node.extra = Some(Box::new(Extra { grace, stop: Some(stop), ..Extra::default() }));
        id
    }

    #[cold]
    pub(super) fn tell_job(&mut self, id: NodeId) {
        let node = &mut self[id];
        let why = node.cancelled().unwrap_or(Cancelled::new(Reason::Request, node.name));
        let stop = node.extra.as_mut().and_then(|extra| extra.stop.take());
        self.deferred.extend(stop.map(|stop| Deferred::Stop(stop, why)));
    }

    /// Records the end of a job, which may have been abandoned.
    pub(crate) fn end_job(&mut self, job: NodeRef) {
        if let Some(id) = self.resolve(job) {
            self.end(id, 0);
        }
    }

    /// Starts the clock of the jobs that are stopping under the root.
    pub(crate) fn start_job_graces(&mut self) {
        self.for_each_child(NodeId::ROOT, |tree, id| {
            if tree[id].kind == Kind::Job && tree[id].work == Work::Stopping {
                tree.set_deadline(id, tree.clock.now().after(tree[id].grace()));
            }
        });
    }

    /// Stops waiting for a job whose grace period is over.
    pub(super) fn give_up_on(&mut self, id: NodeId) {
        self.set_work(id, Work::None);
        self.wake(NodeId::ROOT);
    }

    /// Ends the jobs that were given up on, and returns their names.
    pub(crate) fn abandon_jobs(&mut self) -> Vec<&'static str> {
        let is_given_up = |&id: &NodeId| self[id].kind == Kind::Job && self[id].work == Work::None;
        let jobs: Vec<_> = self.children(NodeId::ROOT).filter(is_given_up).collect();
        let names = jobs.iter().map(|&id| self[id].name).collect();
        jobs.into_iter().for_each(|id| self.end(id, 0));
        names
    }

    pub(crate) fn has_stopping_job(&self) -> bool {
        self.ids().any(|id| self[id].kind == Kind::Job && self[id].work == Work::Stopping)
    }
}
