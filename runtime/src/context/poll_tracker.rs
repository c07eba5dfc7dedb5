//! The path of the poll in progress, where another thread can read it.

use crate::tree::{Kind, NodePtr};
use crate::util::lock;
use std::sync::{Mutex, MutexGuard};

/// Kept only for a core that has a stall detector.
#[derive(Default)]
pub(crate) struct PollTracker(Mutex<Progress>);

#[derive(Clone, Default)]
pub(crate) struct Progress {
    /// The names from the root down. It is empty between polls.
    pub(crate) path: Vec<&'static str>,
    /// Changes whenever the poll of a task begins or ends.
    pub(crate) step: u64,
    /// For each poll in progress, the path's length before it, and what it added to `step`.
    entered: Vec<(usize, u64)>,
}

impl PollTracker {
    /// Stands for all of tokio's tasks, which have no names.
    pub(crate) const GUEST: &str = "tokio";

    pub(crate) fn polling(&self) -> MutexGuard<'_, Progress> {
        lock(&self.0)
    }

    /// Notes that `node` is being polled.
    #[cold]
    pub(super) fn enter(&self, node: NodePtr) {
        let (mut polling, kind) = (self.polling(), node.kind());
        // Passing through a timeout is not progress: the task still has not yielded.
        let step = u64::from(matches!(kind, Kind::Root | Kind::Scope | Kind::Task));
        let depth = polling.path.len();
        polling.entered.push((depth, step));
        polling.step += step;
        // A scope polls its tasks from outside its own body.
        let scope = node.parent().filter(|_| kind == Kind::Task);
        polling.path.extend(scope.into_iter().chain([node]).map(|node| node.name()));
    }

    /// Notes that tokio's tasks are being polled.
    #[cfg(feature = "tokio")]
    pub(crate) fn enter_guest(&self) {
        let mut polling = self.polling();
        polling.entered.push((0, 1));
        polling.step += 1;
        polling.path.extend(["root", PollTracker::GUEST]);
    }

    #[cold]
    pub(crate) fn leave(&self) {
        let mut polling = self.polling();
        let (depth, step) = polling.entered.pop().expect("a poll ends after it began");
        polling.path.truncate(depth);
        polling.step += step;
    }
}
