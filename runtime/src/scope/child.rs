//! A spawned child, in one allocation that its scope and its [`Task`](super::Task) share.
//!
//! # Rules
//! Unsafe blocks cite these by number.
//!
//! 1. The allocation is a [`Whole`], and stays in place until its last [`Hold`] is dropped.
//! 2. There are two holds: the scope's [`Child`] and the task's [`OutputHandle`]. Only through the first,
//!    borrowed `&mut`, is the future polled or given up. While the child runs, that hold is kept in
//!    the task's node, where only the scope's `Runner` reaches it.
//! 3. A hold has the scope's lifetime, which the future and its value outlive. One that is in a
//!    node is taken out before the `Runner` is gone, or never.

use super::state::ScopeState;
use crate::context::OwnWaker;
use crate::context::span::Span;
use crate::error::{Cancelled, discarding};
use crate::memory::{Recycler, prefetch};
use crate::tree::{NodeId, NodePtr};
use crate::util::OnDrop;
use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::ptr::{self, NonNull};
use std::task::Poll;

/// A child that is smaller than this gains nothing from a prefetch.
const LARGE: usize = 256;

/// The part of a child that does not depend on its types.
pub(super) struct Header {
    calls: &'static Calls,
    holds: Cell<u8>,
    pub(super) is_background: bool,
    /// The scope was not open, so the child never started.
    pub(super) was_refused: Cell<bool>,
    /// It ended after it was told of a cancellation.
    pub(super) saw_cancel: Cell<bool>,
    /// `None` once the child has ended, or if it never started.
    pub(super) node: Cell<Option<NodePtr>>,
    /// What to wake for whoever awaits the task.
    pub(super) joiner: Cell<NodeId>,
    pub(super) span: Cell<Span>,
}

#[repr(C)]
struct WithOutcome<T> {
    header: Header,
    outcome: Cell<Option<Result<T, Cancelled>>>,
}

#[repr(C)]
struct Whole<T, F, U> {
    front: WithOutcome<T>,
    /// Takes a value that nobody awaited.
    on_unclaimed: U,
    future: UnsafeCell<Option<F>>,
}

/// The functions of one kind of [`Whole`]. Each must be given a live one of that kind.
struct Calls {
    /// Its last argument is an `&mut Option<E>`.
    poll: unsafe fn(NonNull<Header>, OwnWaker, NonNull<()>) -> Poll<()>,
    give_up: unsafe fn(NonNull<Header>, Cancelled),
    destroy: unsafe fn(NonNull<Header>, &Recycler),
    size: usize,
}

impl<T, E, F: Future<Output = Result<T, E>>, U: Fn(T, &Header)> Whole<T, F, U> {
    const CALLS: &'static Calls = &Calls {
        poll: Self::poll,
        give_up: Self::give_up,
        destroy: Self::destroy,
        size: size_of::<Self>(),
    };

    unsafe fn poll(this: NonNull<Header>, waker: OwnWaker, error: NonNull<()>) -> Poll<()> {
        // SAFETY: the caller's promises. The future is pinned (rule 1) and is ours alone (rule 2).
        let (front, mut slot, error) = unsafe {
            let Whole { front, future, .. } = this.cast::<Self>().as_ref();
            (front, Pin::new_unchecked(&mut *future.get()), error.cast::<Option<E>>().as_mut())
        };
        let future = slot.as_mut().as_pin_mut().expect("an ended child is not polled");
        let span = Span::peek(&front.header.span);
        span.in_scope(|| waker.lend(|cx| future.poll(cx))).map(|result| {
            match result {
                Ok(value) => front.outcome.set(Some(Ok(value))),
                Err(own) => *error = Some(own),
            }
            slot.set(None);
        })
    }

    unsafe fn give_up(this: NonNull<Header>, instead: Cancelled) {
        // SAFETY: as in `poll`.
        let (front, mut slot) = unsafe {
            let Whole { front, future, .. } = this.cast::<Self>().as_ref();
            (front, Pin::new_unchecked(&mut *future.get()))
        };
        front.outcome.set(front.outcome.take().or(Some(Err(instead))));
        let _discarding = discarding();
        slot.set(None);
    }

    unsafe fn destroy(this: NonNull<Header>, recycler: &Recycler) {
        // SAFETY: `spawn` took this room for this type, and the last hold is going.
        let _free = OnDrop(|| unsafe { recycler.give(this.cast::<Self>()) });
        // SAFETY: nothing else points to it, and what it borrows is alive (rule 3).
        let _drop = OnDrop(|| unsafe { this.cast::<Self>().drop_in_place() });
        // SAFETY: it is alive until those two run.
        let Whole { front, on_unclaimed, .. } = unsafe { this.cast::<Self>().as_ref() };
        if let Some(Ok(value)) = front.outcome.take() {
            on_unclaimed(value, &front.header);
        }
    }
}

/// A share in a child's allocation. Dropping the last can run user code.
struct Hold<'s> {
    header: NonNull<Header>,
    state: &'s ScopeState,
}

impl Hold<'_> {
    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: rule 1.
        unsafe { self.header.as_ref() }
    }
}

impl Drop for Hold<'_> {
    #[inline]
    fn drop(&mut self) {
        let Header { calls, holds, .. } = self.header();
        if holds.replace(holds.get() - 1) == 1 {
            // SAFETY: these are its own calls, and this was the last hold.
            unsafe { (calls.destroy)(self.header, &self.state.core().recycler) };
        }
    }
}

/// Makes `future` a child that has not started.
pub(super) fn spawn<'s, T: 's, E>(
    state: &'s ScopeState,
    future: impl Future<Output = Result<T, E>> + 's,
    on_unclaimed: impl Fn(T, &Header) + 's,
    is_background: bool,
) -> (Child<'s, E>, OutputHandle<'s, T>) {
    fn calls<T, E, F, U>(_: NonNull<Whole<T, F, U>>) -> &'static Calls
    where
        F: Future<Output = Result<T, E>>,
        U: Fn(T, &Header),
    {
        Whole::<T, F, U>::CALLS
    }
    let whole = state.core().recycler.take();
    let header = Header {
        calls: calls(whole),
        holds: Cell::new(2),
        is_background,
        was_refused: Cell::new(false),
        saw_cancel: Cell::new(false),
        node: Cell::new(None),
        joiner: Cell::default(),
        span: Cell::new(Span::none()),
    };
    let front = WithOutcome { header, outcome: Cell::new(None) };
    // SAFETY: the room is for this type, and is ours.
    unsafe { whole.write(Whole { front, on_unclaimed, future: UnsafeCell::new(Some(future)) }) };
    let hold = || Hold { header: whole.cast(), state };
    (Child(hold(), PhantomData), OutputHandle(hold(), PhantomData))
}

/// The scope's hold, for a child that fails with an `E`.
pub(super) struct Child<'s, E>(Hold<'s>, PhantomData<fn(E) -> E>);

impl<'s, E> Child<'s, E> {
    pub(super) fn header(&self) -> &Header {
        self.0.header()
    }

    /// Leaves the hold in a new task's node.
    pub(super) fn put_in_node(self, task: NodePtr) {
        self.header().node.set(Some(task));
        task.set_child(ManuallyDrop::new(self).0.header.as_ptr().cast());
    }

    /// The hold in a task's node, which stays there unless it is [taken](ChildInNode::take).
    ///
    /// # Safety
    /// `task` must be a task of `state`'s scope, whose error type is `E`. The caller must be that
    /// scope's `Runner`, and must have no other [`ChildInNode`] of this task.
    pub(super) unsafe fn of(task: NodePtr, state: &'s ScopeState) -> ChildInNode<'s, E> {
        debug_assert_eq!(task.parent(), Some(state.node()));
        let header = NonNull::new(task.child().cast()).expect("a task has a child");
        ChildInNode { child: ManuallyDrop::new(Child(Hold { header, state }, PhantomData)), task }
    }

    /// Drops the future if that has not ended, and makes `instead` the outcome if there is none.
    pub(super) fn give_up(&mut self, instead: Cancelled) {
        // SAFETY: these are its own calls, and this is the scope's hold (rule 2).
        unsafe { (self.header().calls.give_up)(self.0.header, instead) }
    }
}

/// A [`Child`] that is still in its node.
pub(super) struct ChildInNode<'s, E> {
    child: ManuallyDrop<Child<'s, E>>,
    task: NodePtr,
}

impl<'s, E> ChildInNode<'s, E> {
    /// Polls the future, and drops it if it ends. Its value is kept for the task.
    pub(super) fn poll(&mut self, waker: OwnWaker, error: &mut Option<E>) -> Poll<()> {
        let hold = &self.child.0;
        // SAFETY: these are its own calls, which take this `E`, and this is the scope's hold.
        unsafe { (hold.header().calls.poll)(hold.header, waker, NonNull::from(error).cast()) }
    }

    /// Has the processor fetch the sibling that runs next, while this one runs. Among many large
    /// futures, a poll mostly waits for memory. Siblings tend to be alike, so this one's size is used.
    pub(super) fn prefetch(&self, next: Option<NodePtr>) {
        if let Some(next) = next
            && let size @ LARGE.. = self.child.header().calls.size
        {
            prefetch(next.child(), size);
        }
    }

    /// As [`Child::give_up`].
    pub(super) fn give_up(&mut self, instead: Cancelled) {
        self.child.give_up(instead);
    }

    pub(super) fn take(self) -> Child<'s, E> {
        self.task.set_child(ptr::null_mut());
        ManuallyDrop::into_inner(self.child)
    }
}

/// The task's hold, for a child whose value is a `T`.
pub(super) struct OutputHandle<'s, T>(Hold<'s>, PhantomData<fn(T) -> T>);

impl<'s, T> OutputHandle<'s, T> {
    pub(super) fn header(&self) -> &Header {
        self.0.header()
    }

    pub(super) fn state(&self) -> &'s ScopeState {
        self.0.state
    }

    pub(super) fn take_outcome(&self) -> Option<Result<T, Cancelled>> {
        // SAFETY: a `Whole` of this `T` begins with one (rule 1).
        unsafe { self.0.header.cast::<WithOutcome<T>>().as_ref() }.outcome.take()
    }
}
