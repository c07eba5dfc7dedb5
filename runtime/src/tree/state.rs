//! The states of a node, and the changes that code outside the tree may make to them.
//!
//! | Kind | [`Life`] | [`Run`] | [`Work`] | [`Waiting`] |
//! |---|---|---|---|---|
//! | Root | `Open` ⇄ `Joining` | always `Polling` | `None` | any |
//! | Scope | `Open` ⇄ `Joining` → `Finished` | `Idle` → `Ready` → `Polling` → … | `None` | any |
//! | Timeout, idle timeout | as a scope | unused | `None` | not `Woken` |
//! | Shield | as a scope | unused | `None` → `Stopping` → `None` | not `Woken` |
//! | Task | `Open` | as a scope, `Rewoken` or `SetAside` | `Queued` → `None` | not `Woken` |
//! | Wait | `Open` | unused | `None` → `Done` | unused |
//! | Op, job | `Awaited` ⇄ `Detached` | unused | `InFlight` → `Stopping` → `Done` | unused |
//!
//! | Who | Adds and removes | And may call |
//! |---|---|---|
//! | `ScopeNode` | A scope, a timeout or a shield | `finish`, `Tree::settle` |
//! | A scope's `Runner` and `ScopeState` | Its tasks | `queue`, the calls of a pass, `set_child` |
//! | `Wait`, `Op`, `Job` | Its own leaf | `Tree::resume`, `Tree::detach`, `Tree::release` |
//! | The future being polled | | `wait_for`, and the calls of `outcome.rs`, on the current node |
//! | Anyone, on the core's thread | | `Tree::wake`, `Tree::cancel`, and all that only reads |

use super::{Node, NodePtr, Notify, Tree};
use crate::driver::OpId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Free,
    /// The future given to `block_on`.
    Root,
    /// A scope with children.
    Scope,
    /// A scope around one future: `timeout`, `within` or an arm of `select!`.
    Timeout,
    /// A timeout whose deadline moves, and so is not inherited.
    IdleTimeout,
    /// A timeout that outer cancellation does not enter, but starts the clock of.
    Shield,
    Task,
    /// A leaf: a wait in user space, such as a sleep.
    Wait,
    /// A leaf: a kernel operation.
    Op,
    /// A leaf: work on another thread.
    Job,
}

impl Kind {
    pub(crate) fn is_leaf(self) -> bool {
        matches!(self, Kind::Wait | Kind::Op | Kind::Job)
    }
}

/// How far a scope has got, or whether a future waits for a leaf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Life {
    Open,
    /// A scope has nothing left to do but wait for what is stopping beneath it.
    Joining,
    /// A scope has ended normally, so what lives on beneath it is not cancelled.
    Finished,
    /// A future waits for this operation or job.
    Awaited,
    /// None does, so the node is removed when the work ends.
    Detached,
}

/// Where a task or a scope stands with whoever polls it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Run {
    Idle,
    /// A task is in its scope's ready list; a scope has called its waker.
    Ready,
    Polling,
    /// A task was woken during its own poll.
    Rewoken,
    /// A task has yielded while polls were slow. It runs when it is
    /// [brought back](Tree::bring_back), and no wake makes that sooner.
    SetAside,
}

/// What a node has outstanding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    None,
    /// A task that waits for room under its scope's limit.
    Queued,
    /// An operation that the driver has, or a job that another thread has.
    InFlight,
    /// An operation or a job that was told to stop, or a shield whose grace period is running. Every
    /// ancestor counts it in [`Node::busy`].
    Stopping,
    /// An operation or a job that has ended, or a sleep that has elapsed.
    Done,
}

/// What a node's own future has waited for since its last poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waiting {
    /// The usual case: only the nodes beneath it, or futures from elsewhere.
    Other,
    /// A `Task`, which takes no leaf.
    Task,
    /// Its next turn, which takes no leaf either.
    Yield,
    /// Nothing any more: the body of a scope, or the root's future, needs a poll.
    Woken,
}

impl Node {
    #[inline]
    pub(crate) fn finish(&self) {
        debug_assert!(!self.kind().is_leaf());
        self.life.set(Life::Finished);
    }

    /// Makes a new task wait for room under its scope's limit.
    pub(crate) fn queue(&self) {
        debug_assert_eq!((self.kind(), self.run()), (Kind::Task, Run::Idle));
        self.work.set(Work::Queued);
    }

    /// Records what its future waits for, unless that is due for a poll already.
    #[inline]
    pub(crate) fn wait_for(&self, what: Waiting) {
        self.waiting.update(|old| if old == Waiting::Woken { old } else { what });
    }

    /// Whether a scope's body or the root's future needs a poll, which it is then taken to get.
    #[inline]
    pub(crate) fn take_woken(&self) -> bool {
        let is_woken = self.waiting() == Waiting::Woken;
        if is_woken {
            self.waiting.set(Waiting::Other);
        }
        is_woken
    }
}

impl Tree {
    /// Adds an operation that a future waits for. `submit` is given the node's slot, and returns the
    /// request's id and name.
    pub(crate) fn insert_op(
        &self,
        parent: NodePtr,
        notify: Notify,
        submit: impl FnOnce(u32) -> (OpId, &'static str),
    ) -> NodePtr {
        let op = self.insert(parent, Kind::Op, "");
        let (id, name) = submit(op.id().slot());
        op.name.set(Some(name));
        op.set_detail(id.to_bits());
        op.work.set(Work::InFlight);
        op.life.set(Life::Awaited);
        self.set_notify(op, notify);
        op
    }

    /// Has a future under `parent` wait for a [standing](Node::is_standing) operation.
    #[inline]
    pub(crate) fn resume(&self, op: NodePtr, parent: NodePtr, notify: Notify) {
        debug_assert!(op.is_standing());
        op.life.set(Life::Awaited);
        self.set_notify(op, notify);
        self.adopt(op, parent);
    }

    /// Says that no future waits for an operation or a job that is under way.
    #[inline]
    pub(crate) fn detach(&self, leaf: NodePtr) {
        debug_assert_eq!(leaf.life(), Life::Awaited);
        leaf.life.set(Life::Detached);
        self.set_notify(leaf, Notify::NOBODY);
    }

    /// The future of an operation or a job is gone. Work that is under way is told to stop.
    #[inline]
    pub(crate) fn release(&self, leaf: NodePtr) {
        if leaf.work() == Work::Done {
            return self.remove(leaf);
        }
        self.detach(leaf);
        self.stop(leaf);
    }
}
