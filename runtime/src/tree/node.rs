//! What the tree is made of.

use super::outcome::EndState;
use super::ready::Target;
use super::{NodeId, NodePtr, Stop};
use crate::driver::{Nanos, OpId, Tick};
use crate::error::Cancelled;
use crate::memory::PoolAccount;
use crate::tree::{TaskId, TraceContext};
use std::cell::Cell;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::{iter, ptr};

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
    Ready,
    Polling,
    /// A task was woken during its own poll.
    Rewoken,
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

/// Whether an error from a node is only the echo of its cancellation (G7).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Told {
    /// Its own code has not been cut short, though that of a child may have been.
    No,
    Yes,
    /// A scope or a shield inside it failed, so the error is more than an echo in any case.
    Blamed,
}

/// One cancellation, shared by all the nodes that it reached.
pub(crate) struct Cause {
    pub(crate) cancelled: Cancelled,
    pub(crate) at: Tick,
}

/// What few nodes have.
#[derive(Default)]
pub(crate) struct Extra {
    /// A scope's pool.
    pub(crate) pool: Weak<PoolAccount>,
    /// A shield's or a job's grace period.
    pub(crate) grace: Nanos,
    /// How to stop a job.
    pub(super) stop: Option<Arc<dyn Stop>>,
    /// It has been reported as forgotten.
    pub(crate) reported: bool,
    /// The trace that starts here.
    pub(crate) trace: Option<TraceContext>,
    /// The true parent, on another core.
    pub(crate) remote_parent: Option<TaskId>,
    pub(super) end_state: Option<Box<EndState>>,
}

/// Two cache lines, of which a wake or a poll touches only the first.
#[repr(C, align(64))]
pub(crate) struct Node {
    pub(crate) kind: Cell<Kind>,
    pub(crate) run: Cell<Run>,
    pub(crate) work: Cell<Work>,
    /// The body of a scope, or the root's future, needs a poll.
    pub(crate) woken: Cell<bool>,
    /// A future waits for this operation or job, or has yet to finish this scope.
    pub(crate) held: Cell<bool>,
    /// It has nothing left to do but wait for `busy` to reach 0.
    pub(crate) joining: Cell<bool>,
    /// In its last poll it waited for a task or yielded, neither of which takes a leaf.
    pub(crate) awaits_task: Cell<bool>,
    /// The cancellation cut a wait short or dropped a task, here or beneath (G6).
    pub(crate) cut: Cell<bool>,
    pub(super) told: Cell<Told>,
    /// Polls that it has been granted while it ignored its cancellation (G8).
    pub(super) extra_polls: Cell<u8>,
    /// Scopes from the root to here.
    pub(super) depth: Cell<u16>,
    /// How many nodes beneath are [`Work::Stopping`]. A scope cannot return until this is 0 (G1).
    pub(crate) busy: Cell<u32>,
    pub(super) id: Cell<NodeId>,
    pub(crate) parent: Cell<Option<NodePtr>>,
    pub(super) target: Cell<Target>,
    /// A scope's ready tasks form a ring. The scope points to the last, and each to the next.
    pub(super) ready: Cell<Option<NodePtr>>,
    /// One word, whose meaning goes by the kind. Its accessors are below.
    detail: Cell<*mut ()>,
    pub(super) cause: Cell<Option<Rc<Cause>>>,

    pub(super) first_child: Cell<Option<NodePtr>>,
    pub(super) previous: Cell<Option<NodePtr>>,
    /// The next older sibling, or the next free slot.
    pub(super) next: Cell<Option<NodePtr>>,
    pub(super) extra: Cell<Option<Box<Extra>>>,
    /// Its own deadline. The effective one is found by looking up.
    pub(crate) deadline: Cell<Tick>,
    pub(crate) born: Cell<Tick>,
    pub(crate) name: Cell<&'static str>,
}

// An idle connection has three.
const _: () = assert!(size_of::<Node>() == 128);

impl Node {
    pub(super) fn free(id: NodeId) -> Node {
        Node {
            kind: Cell::new(Kind::Free),
            run: Cell::new(Run::Idle),
            work: Cell::new(Work::None),
            woken: Cell::new(false),
            held: Cell::new(false),
            joining: Cell::new(false),
            awaits_task: Cell::new(false),
            cut: Cell::new(false),
            told: Cell::new(Told::No),
            extra_polls: Cell::new(0),
            depth: Cell::new(0),
            busy: Cell::new(0),
            id: Cell::new(id),
            parent: Cell::new(None),
            target: Cell::new(Target::NOBODY),
            ready: Cell::new(None),
            detail: Cell::new(ptr::null_mut()),
            cause: Cell::new(None),
            first_child: Cell::new(None),
            previous: Cell::new(None),
            next: Cell::new(None),
            extra: Cell::new(None),
            deadline: Cell::new(Tick::NEVER),
            born: Cell::default(),
            name: Cell::new(""),
        }
    }

    /// Clears what the slot's last node may have left, though it was [bare](Self::is_bare).
    #[inline(always)]
    pub(super) fn renew(&self, kind: Kind, name: &'static str) {
        self.kind.set(kind);
        self.run.set(Run::Idle);
        self.work.set(Work::None);
        for flag in [&self.woken, &self.held, &self.joining, &self.awaits_task, &self.cut] {
            flag.set(false);
        }
        self.target.set(Target::NOBODY);
        self.ready.set(None);
        self.detail.set(ptr::null_mut());
        self.deadline.set(Tick::NEVER);
        self.name.set(name);
    }

    /// Whether it can be freed as it is. Only a node that is not has ever been told or struck.
    #[inline(always)]
    pub(super) fn is_bare(&self) -> bool {
        let owns = self.has_children() | self.is_cancelled() | self.extra(|_| ()).is_some();
        !owns && self.work.get() != Work::Stopping && self.target.get().foreign().is_none()
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> NodeId {
        self.id.get()
    }

    #[inline(always)]
    pub(crate) fn has_children(&self) -> bool {
        self.first_child.get().is_some()
    }

    /// Newest first. The one that was yielded last may be moved or removed.
    pub(crate) fn children(&self) -> impl Iterator<Item = NodePtr> + use<> {
        iter::successors(self.first_child.get(), |child| child.next.get())
    }

    #[inline(always)]
    pub(crate) fn is_cancelled(&self) -> bool {
        look(&self.cause, |_| ()).is_some()
    }

    #[inline]
    pub(crate) fn cancelled(&self) -> Option<Cancelled> {
        look(&self.cause, |cause| cause.cancelled)
    }

    #[inline]
    pub(crate) fn cause(&self) -> Option<Rc<Cause>> {
        look(&self.cause, |cause| cause.clone())
    }

    /// Whether its cancellation has been passed on to its code.
    #[inline]
    pub(crate) fn saw_cancel(&self) -> bool {
        self.told.get() == Told::Yes
    }

    pub(crate) fn has_inner_failure(&self) -> bool {
        self.told.get() == Told::Blamed
    }

    /// Works on its [`Extra`], if it has one.
    #[inline(always)]
    pub(crate) fn extra<T>(&self, work: impl FnOnce(&mut Extra) -> T) -> Option<T> {
        look(&self.extra, |extra| work(extra))
    }

    /// Works on its [`Extra`], which it is given if it has none.
    pub(crate) fn add_extra<T>(&self, work: impl FnOnce(&mut Extra) -> T) -> T {
        self.extra.set(Some(self.extra.take().unwrap_or_default()));
        self.extra(work).expect("it was just added")
    }

    pub(super) fn grace(&self) -> Nanos {
        self.extra(|extra| extra.grace).unwrap_or_default()
    }
}

/// The detail.
impl Node {
    /// A task's child, which only its scope looks into.
    #[inline(always)]
    pub(crate) fn child(&self) -> &Cell<*mut ()> {
        debug_assert_eq!(self.kind.get(), Kind::Task);
        &self.detail
    }

    /// How many children a scope has had.
    #[inline(always)]
    pub(crate) fn fan_out(&self) -> u64 {
        self.detail.get().addr() as u64
    }

    /// Makes it the node of a request that a future waits for.
    #[inline(always)]
    pub(crate) fn set_in_flight(&self, op: OpId) {
        self.set_detail(op.to_bits());
        self.work.set(Work::InFlight);
        self.held.set(true);
    }

    /// The request of an operation that is in flight.
    pub(super) fn op(&self) -> OpId {
        OpId::from_bits(self.detail.get().addr() as u64)
    }

    /// The count or the negated error number of an operation that is done.
    #[inline(always)]
    pub(crate) fn result(&self) -> Option<i32> {
        (self.work.get() == Work::Done).then(|| self.detail.get().addr() as i32)
    }

    #[inline(always)]
    pub(super) fn set_detail(&self, bits: u64) {
        debug_assert_ne!(self.kind.get(), Kind::Task);
        self.detail.set(ptr::without_provenance_mut(bits as usize));
    }
}

impl NodePtr {
    /// From the node itself up to the root.
    pub(crate) fn ancestry(self) -> impl Iterator<Item = NodePtr> {
        iter::successors(Some(self), |node| node.parent.get())
    }

    /// The names from beneath the root down to the node.
    pub(crate) fn path(self) -> Vec<&'static str> {
        let beneath_root = self.ancestry().filter(|node| node.kind.get() != Kind::Root);
        let mut path: Vec<_> = beneath_root.map(|node| node.name.get()).collect();
        path.reverse();
        path
    }
}

/// Looks into a cell whose content is not `Copy`.
#[inline(always)]
fn look<C, T>(cell: &Cell<Option<C>>, work: impl FnOnce(&mut C) -> T) -> Option<T> {
    let mut content = cell.take();
    let seen = content.as_mut().map(work);
    // What comes out is the `None` of a moment ago.
    std::mem::forget(cell.replace(content));
    seen
}
