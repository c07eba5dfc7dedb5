//! What the tree is made of.

use super::outcome::{EndState, Interruption};
use super::ready::Target;
use super::{Kind, Life, NodeId, NodePtr, Run, Stop, TaskId, TraceContext, Waiting, Work};
use crate::driver::{Nanos, OpId, Tick};
use crate::error::Cancelled;
use crate::memory::PoolAccount;
use std::cell::Cell;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;
use std::{iter, ptr};

/// One cancellation, shared by all the nodes that it reached.
pub(crate) struct Cause {
    pub(crate) cancelled: Cancelled,
    pub(crate) at: Tick,
}

/// What few nodes have.
#[derive(Default)]
pub(super) struct Extra {
    /// A scope's pool.
    pool: Weak<PoolAccount>,
    /// A shield's or a job's grace period.
    pub(super) grace: Nanos,
    /// How to stop a job.
    pub(super) stop: Option<Arc<dyn Stop>>,
    /// It has been reported as forgotten.
    pub(super) reported: bool,
    /// The trace that starts here.
    pub(super) trace: Option<TraceContext>,
    /// The true parent, on another core.
    pub(super) remote_parent: Option<TaskId>,
    /// A scope's weight, if it was given one, and the time that its polls have taken.
    pub(super) share: Option<(u32, Duration)>,
    pub(super) end_state: Option<Box<EndState>>,
}

/// Two cache lines, of which a wake or a poll touches only the first. Only the tree writes to it:
/// `state.rs` says which states each kind has, and who may ask for what. A new one is all zeros.
#[repr(C, align(64))]
pub(crate) struct Node {
    pub(super) kind: Cell<Kind>,
    pub(super) life: Cell<Life>,
    pub(super) run: Cell<Run>,
    pub(super) work: Cell<Work>,
    pub(super) waiting: Cell<Waiting>,
    pub(super) interruption: Cell<Interruption>,
    /// Polls that it has been granted while it ignored its cancellation (G8).
    pub(super) extra_polls: Cell<u8>,
    /// Scopes from the root to here.
    pub(super) depth: Cell<u16>,
    /// How many nodes beneath are [`Work::Stopping`]. A scope cannot return until this is 0 (G1).
    pub(super) busy: Cell<u32>,
    pub(super) id: Cell<NodeId>,
    pub(super) parent: Cell<Option<NodePtr>>,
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
    pub(super) deadline: Cell<Tick>,
    pub(super) born: Cell<Tick>,
    pub(super) name: Cell<Option<&'static str>>,
}

// An idle connection has three.
const _: () = assert!(size_of::<Node>() == 128);

/// Methods that read the fields of the same names.
macro_rules! readers {
    ($($field:ident: $type:ty),+) => {$(
        #[inline]
        pub(crate) fn $field(&self) -> $type {
            self.$field.get()
        }
    )+};
}

impl Node {
    /// Clears what the slot's last node may have left, though it was [bare](Self::is_bare).
    #[inline]
    pub(super) fn renew(&self, kind: Kind, name: &'static str) {
        self.kind.set(kind);
        self.life.set(Life::Open);
        self.run.set(Run::Idle);
        self.work.set(Work::None);
        self.waiting.set(Waiting::Other);
        self.interruption.set(Interruption::None);
        self.extra_polls.set(0);
        self.target.set(Target::NOBODY);
        self.ready.set(None);
        self.detail.set(ptr::null_mut());
        self.deadline.set(Tick::NEVER);
        self.name.set(Some(name));
    }

    /// Whether it can be freed as it is.
    #[inline]
    pub(super) fn is_bare(&self) -> bool {
        let owns = self.has_children() | self.is_cancelled() | self.extra(|_| ()).is_some();
        !owns && self.work.get() != Work::Stopping && self.target.get().foreign().is_none()
    }

    readers!(kind: Kind, life: Life, run: Run, work: Work, waiting: Waiting, busy: u32, id: NodeId);
    readers!(parent: Option<NodePtr>, deadline: Tick, born: Tick);

    #[inline]
    pub(crate) fn name(&self) -> &'static str {
        self.name.get().unwrap_or_default()
    }

    /// Whether it is an operation in flight that nobody waits for, and that is not stopping.
    #[inline]
    pub(crate) fn is_standing(&self) -> bool {
        (self.life(), self.work()) == (Life::Detached, Work::InFlight)
    }

    #[inline]
    pub(crate) fn has_children(&self) -> bool {
        self.first_child.get().is_some()
    }

    /// Newest first. The one that was yielded last may be moved or removed.
    pub(crate) fn children(&self) -> impl Iterator<Item = NodePtr> + use<> {
        iter::successors(self.first_child.get(), |child| child.next.get())
    }

    #[inline]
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

    /// A scope's pool, while that is open.
    pub(crate) fn pool(&self) -> Option<Rc<PoolAccount>> {
        self.extra(|extra| extra.pool.upgrade())?
    }

    pub(crate) fn set_pool(&self, pool: &Rc<PoolAccount>) {
        self.add_extra(|extra| extra.pool = Rc::downgrade(pool));
    }

    pub(crate) fn set_weight(&self, weight: u32) {
        self.add_extra(|extra| extra.share = Some((weight, Duration::ZERO)));
    }

    /// A scope's weight, if it was given one, and the time that its polls have taken.
    pub(crate) fn share(&self) -> Option<(u32, Duration)> {
        self.extra(|extra| extra.share)?
    }

    /// Starts a trace here, or gives it a parent on another core.
    pub(crate) fn set_trace(&self, trace: Option<TraceContext>, remote_parent: Option<TaskId>) {
        self.add_extra(|extra| (extra.trace, extra.remote_parent) = (trace, remote_parent));
    }

    /// Works on its [`Extra`], if it has one.
    pub(super) fn extra<T>(&self, work: impl FnOnce(&mut Extra) -> T) -> Option<T> {
        look(&self.extra, |extra| work(extra))
    }

    /// Works on its [`Extra`], which it is given if it has none.
    pub(super) fn add_extra<T>(&self, work: impl FnOnce(&mut Extra) -> T) -> T {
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
    #[inline]
    pub(crate) fn child(&self) -> *mut () {
        debug_assert_eq!(self.kind.get(), Kind::Task);
        self.detail.get()
    }

    #[inline]
    pub(crate) fn set_child(&self, child: *mut ()) {
        debug_assert_eq!(self.kind.get(), Kind::Task);
        self.detail.set(child);
    }

    /// How many children a scope has had.
    #[inline]
    pub(crate) fn fan_out(&self) -> u64 {
        self.detail.get().addr() as u64
    }

    /// The request of an operation that is in flight.
    pub(crate) fn op(&self) -> OpId {
        OpId::from_bits(self.detail.get().addr() as u64)
    }

    /// The count or the negated error number of an operation that is done.
    #[inline]
    pub(crate) fn result(&self) -> Option<i32> {
        (self.work.get() == Work::Done).then(|| self.detail.get().addr() as i32)
    }

    #[inline]
    pub(super) fn set_detail(&self, bits: u64) {
        debug_assert_ne!(self.kind.get(), Kind::Task);
        self.detail.set(ptr::without_provenance_mut(bits as usize));
    }
}

impl NodePtr {
    /// From the node itself up to the root.
    pub(crate) fn ancestry(self) -> impl Iterator<Item = NodePtr> {
        iter::successors(Some(self), |node| node.parent())
    }

    /// The names from beneath the root down to the node.
    pub(crate) fn path(self) -> Vec<&'static str> {
        let beneath_root = self.ancestry().filter(|node| node.kind() != Kind::Root);
        let mut path: Vec<_> = beneath_root.map(|node| node.name()).collect();
        path.reverse();
        path
    }
}

/// Looks into a cell whose content is not `Copy`.
fn look<C, T>(cell: &Cell<Option<C>>, work: impl FnOnce(&mut C) -> T) -> Option<T> {
    let mut content = cell.take();
    let seen = content.as_mut().map(work);
    // What comes out is the `None` of a moment ago.
    std::mem::forget(cell.replace(content));
    seen
}
