//! The path of the poll in progress, where another thread can read it.

use crate::tree::{Kind, NodeId, Tree};
use std::sync::{Mutex, MutexGuard};

/// Kept only for a core that has a stall detector.
#[derive(Default)]
pub(crate) struct Watch(Mutex<Polling>);

#[derive(Clone, Default)]
pub(crate) struct Polling {
    /// The names from the root down. It is empty between polls.
    pub(crate) path: Vec<&'static str>,
    /// Changes whenever the poll of a task begins or ends.
    pub(crate) step: u64,
}

impl Watch {
    pub(crate) fn polling(&self) -> MutexGuard<'_, Polling> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// Notes that `node` is being polled, and returns what to give to [`leave`](Self::leave).
    #[cold]
    pub(super) fn enter(&self, tree: &Tree, node: NodeId) -> (usize, u64) {
        let mut polling = self.polling();
        let depth = polling.path.len();
        let node = &tree[node];
        // A scope polls its tasks from outside its own body.
        polling
            .path
            .extend(node.parent.filter(|_| node.kind == Kind::Task).map(|scope| tree[scope].name));
        polling.path.push(node.name);
        // Passing through a timeout is not progress: the task still has not yielded.
        let step = u64::from(matches!(node.kind, Kind::Root | Kind::Scope | Kind::Task));
        polling.step += step;
        (depth, step)
    }

    #[cold]
    pub(super) fn leave(&self, (depth, step): (usize, u64)) {
        let mut polling = self.polling();
        polling.path.truncate(depth);
        polling.step += step;
    }
}
