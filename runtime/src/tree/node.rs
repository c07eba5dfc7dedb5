//! What the tree is made of.

use super::Stop;
use crate::driver::{OpId, Tick};
use crate::error::Cancelled;
use crate::ids::{TaskId, TraceId};
use crate::memory::Share;
use std::num::NonZeroU32;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

/// A node that its holder knows to be alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeId(NonZeroU32);

impl NodeId {
    pub(crate) const ROOT: NodeId = NodeId(NonZeroU32::MIN);

    #[inline]
    pub(crate) fn index(self) -> u32 {
        self.0.get()
    }

    #[inline]
    pub(crate) fn from_index(index: u32) -> NodeId {
        NodeId(NonZeroU32::new(index).expect("slot 0 is never used"))
    }
}

/// A node that may have ended: a slot and its generation, in the low 52 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeRef(pub(crate) u64);

impl NodeRef {
    pub(super) const SLOT_BITS: u32 = 26;
    pub(crate) const BITS: u32 = 2 * NodeRef::SLOT_BITS;
    pub(super) const MASK: u32 = (1 << NodeRef::SLOT_BITS) - 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Free,
    /// The future given to `block_on`.
    Root,
    /// A scope with children.
    Scope,
    /// A scope around one future: `timeout` or `within`.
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

/// Where a task or a scope stands with whoever polls it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Run {
    Idle,
    /// A task is in its scope's ready list; a scope has called its waker.
    Queued,
    Polling,
    /// A task was woken during its own poll.
    Rewoken,
}

/// What a leaf or a shield has outstanding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    None,
    InFlight(OpId),
    /// A job that is queued or running on another thread.
    Away,
    /// An operation or a job that was told to stop, or a shield whose grace period is running. Every
    /// ancestor counts it in [`Node::busy`].
    Stopping,
    /// An operation's result, or 0 for a sleep that has elapsed.
    Done(i32),
}

/// Whether an error from a node is only the echo of its cancellation (G7).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Told {
    /// Its own code has not been cut short, though that of a child may have been.
    No,
    Yes,
    /// A scope inside it had failures, so the error is more than an echo in any case.
    Blamed,
}

/// One cancellation, shared by all the nodes that it reached.
pub(crate) struct Cause {
    pub(crate) cancelled: Cancelled,
    pub(crate) at: Tick,
}

/// Whom a node wakes: the waker that its future was last polled with.
pub(crate) enum Notify {
    /// One of this core's own wakers, or nobody if the node has ended.
    Node(NodeRef),
    Foreign(Waker),
}

impl Notify {
    pub(crate) const NOBODY: Notify = Notify::Node(NodeRef(0));
}

/// What few nodes have.
#[derive(Default)]
pub(crate) struct Extra {
    /// A scope's pool.
    pub(crate) pool: Weak<Share>,
    /// A shield's or a job's grace period.
    pub(crate) grace: Duration,
    /// How to stop a job.
    pub(super) stop: Option<Arc<dyn Stop>>,
    /// It has been reported as forgotten.
    pub(crate) reported: bool,
    /// The trace that starts here.
    pub(crate) trace: Option<TraceId>,
    /// The true parent, on another core.
    pub(crate) remote_parent: Option<TaskId>,
    /// A shield has cost this cancelled node a strike in the poll in progress.
    pub(super) shielding: bool,
}

/// An idle connection has three of these, so its size is asserted below.
pub(crate) struct Node {
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    pub(super) generation: u32,
    /// Scopes from the root to here.
    pub(super) depth: u16,

    pub(crate) parent: Option<NodeId>,
    pub(super) first_child: Option<NodeId>,
    pub(super) previous: Option<NodeId>,
    /// The next older sibling, or the next free slot.
    pub(super) next: Option<NodeId>,

    pub(crate) notify: Notify,
    pub(crate) run: Run,
    /// A scope's ready tasks: first and last.
    pub(super) ready: Option<(NodeId, NodeId)>,
    pub(super) next_ready: Option<NodeId>,
    /// The body of a scope, or the root's future, needs a poll.
    pub(crate) woken: bool,
    /// A task's key among its scope's children, or how many children a scope has had.
    pub(crate) key: u32,
    /// A task waits for room under its scope's limit.
    pub(crate) queued: bool,
    pub(crate) born: Tick,

    /// Its own deadline. The effective one is found by looking up.
    pub(crate) deadline: Tick,
    pub(crate) cause: Option<Rc<Cause>>,
    /// The cancellation cut a wait short or dropped a task, here or beneath (G6).
    pub(crate) cut: bool,
    pub(super) told: Told,
    /// Polls that it has been granted while it ignored its cancellation (G8).
    pub(super) strikes: u8,

    pub(crate) work: Work,
    /// A future is waiting on this operation.
    pub(crate) held: bool,
    /// How many nodes beneath are [`Work::Stopping`]. A scope cannot return until this is 0 (G1).
    pub(crate) busy: u32,
    /// It has nothing left to do but wait for `busy` to reach 0.
    pub(crate) joining: bool,
    /// In its last poll it waited for a task, which takes no leaf.
    pub(crate) awaits_task: bool,

    pub(crate) extra: Option<Box<Extra>>,
}

const _: () = assert!(size_of::<Node>() == 128);

impl Node {
    #[inline]
    pub(super) fn new(kind: Kind, name: &'static str, generation: u32) -> Node {
        Node {
            name,
            kind,
            generation,
            depth: 0,
            parent: None,
            first_child: None,
            previous: None,
            next: None,
            notify: Notify::NOBODY,
            run: Run::Idle,
            ready: None,
            next_ready: None,
            woken: false,
            key: 0,
            queued: false,
            born: Tick::default(),
            deadline: Tick::NEVER,
            cause: None,
            cut: false,
            told: Told::No,
            strikes: 0,
            work: Work::None,
            held: false,
            busy: 0,
            joining: false,
            awaits_task: false,
            extra: None,
        }
    }

    /// Whether it can be freed as it is.
    #[inline]
    pub(super) fn is_bare(&self) -> bool {
        self.first_child.is_none()
            && !matches!(self.work, Work::Stopping)
            && matches!(self.notify, Notify::Node(_))
            && self.cause.is_none()
            && self.extra.is_none()
    }

    #[inline]
    pub(crate) fn cancelled(&self) -> Option<Cancelled> {
        self.cause.as_ref().map(|cause| cause.cancelled)
    }

    /// Whether its cancellation has been passed on to its code.
    #[inline]
    pub(crate) fn was_told(&self) -> bool {
        self.told == Told::Yes
    }

    pub(crate) fn is_blamed(&self) -> bool {
        self.told == Told::Blamed
    }

    pub(super) fn grace(&self) -> Duration {
        self.extra.as_ref().map_or(Duration::ZERO, |extra| extra.grace)
    }
}
