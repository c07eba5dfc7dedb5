//! One arm of a `select!`.

use super::NAME;
use crate::context::{Core, Loser};
use crate::driver::Nanos;
use crate::error::{Cancelled, Reason, Unclaimed, discard, discarding};
use crate::scope::{TimeoutFuture, TimeoutKind};
use crate::tree::Waiting;
use pin_project_lite::pin_project;
use std::cell::Cell;
use std::marker::PhantomData;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// Where an arm leaves its output.
#[expect(missing_debug_implementations, reason = "users never hold one")]
pub struct Slot<T> {
    output: Cell<Unclaimed<T>>,
    has_won: Cell<bool>,
    has_late_handler: bool,
}

impl<T> Slot<T> {
    pub fn new(has_late_handler: bool) -> Slot<T> {
        Slot { output: Cell::default(), has_won: Cell::new(false), has_late_handler }
    }

    /// The output, if this is a loser that has finished all the same.
    pub fn take_late(&self) -> Option<T> {
        if self.has_won.get() { None } else { self.output.take().0.take() }
    }

    /// The output, if this is the winner.
    pub fn into_won(self) -> Option<T> {
        if self.has_won.get() { self.output.take().0.take() } else { None }
    }
}

/// Whose an arm's future is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArmKind {
    /// The arm's own. It runs in a node of its own, which is cancelled if it loses.
    Owned,
    /// The caller's, through a `&mut`.
    Lent,
    /// It has no destructor, so any wait that it polls belongs to something else, such as a stream.
    View,
}

/// Picks the [`ArmKind`] of a future: a call on `&TypeOf` finds [`IsReference`] before [`IsOwned`].
#[expect(missing_debug_implementations, reason = "users never hold one")]
pub struct TypeOf<F>(PhantomData<F>);

impl<F> TypeOf<F> {
    pub fn new(_: &Option<F>) -> TypeOf<F> {
        TypeOf(PhantomData)
    }
}

pub trait IsReference {
    fn arm_kind(&self) -> ArmKind {
        ArmKind::Lent
    }
}

impl<F: ?Sized> IsReference for TypeOf<&mut F> {}
impl<F: ?Sized> IsReference for TypeOf<Pin<&mut F>> {}

pub trait IsOwned {
    fn arm_kind(&self) -> ArmKind;
}

impl<F> IsOwned for &TypeOf<F> {
    fn arm_kind(&self) -> ArmKind {
        if mem::needs_drop::<F>() { ArmKind::Owned } else { ArmKind::View }
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F: Future> {
        Owned { #[pin] timeout: TimeoutFuture<F> },
        Borrowed { #[pin] future: F },
        // It is disabled, or has been joined.
        Idle,
    }
}

pin_project! {
    pub struct Arm<'a, F: Future> {
        #[pin]
        state: State<F>,
        kind: ArmKind,
        has_lost: bool,
        // How many reports the caller held when a borrowed arm was first polled.
        earlier_reports: Option<usize>,
        slot: &'a Slot<F::Output>,
    }
}

impl<'a, F: Future> Arm<'a, F> {
    pub fn new(kind: ArmKind, future: Option<F>, slot: &'a Slot<F::Output>) -> Arm<'a, F> {
        let state = match (future, kind) {
            (None, _) => State::Idle,
            (Some(future), ArmKind::Owned) => State::Owned {
                timeout: TimeoutFuture::new(NAME, TimeoutKind::Timeout, Nanos::MAX, future),
            },
            (Some(future), ArmKind::Lent | ArmKind::View) => State::Borrowed { future },
        };
        Arm { state, kind, has_lost: false, earlier_reports: None, slot }
    }

    /// Runs and joins it, and leaves its output in its slot.
    fn advance(
        self: Pin<&mut Self>,
        core: &Core,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Cancelled>> {
        let mut this = self.project();
        let ended = match this.state.as_mut().project() {
            StateProjection::Owned { timeout } => ready!(timeout.poll(cx)).map(Some),
            StateProjection::Borrowed { future } => {
                let caller = core.node();
                let earlier = *this.earlier_reports.get_or_insert(caller.count_held_reports());
                let ((polled, is_cut), is_joining) =
                    core.watch_for_inner_join(|| caller.watch_for_interruption(|| future.poll(cx)));
                match polled {
                    Poll::Ready(output)
                        if is_cut || *this.has_lost && !this.slot.has_late_handler =>
                    {
                        discard(output);
                        core.send_held_reports(caller, earlier);
                        caller.check().map(|()| None)
                    }
                    Poll::Ready(output) => Ok(Some(output)),
                    // What is left in it is not ours, and might never end.
                    Poll::Pending if *this.has_lost && !is_joining && caller.busy() == 0 => {
                        Ok(None)
                    }
                    Poll::Pending => return Poll::Pending,
                }
            }
            StateProjection::Idle => unreachable!("an idle arm is not polled"),
        };
        this.state.set(State::Idle);
        Poll::Ready(ended.map(|output| this.slot.output.set(Unclaimed(output))))
    }

    fn timeout(&self) -> Option<&TimeoutFuture<F>> {
        if let State::Owned { timeout } = &self.state { Some(timeout) } else { None }
    }
}

/// An [`Arm`] of any type.
#[expect(private_interfaces, reason = "only the macro's expansion names this")]
pub trait Pinned {
    /// Whether it has yet to be joined.
    fn is_enabled(&self) -> bool;

    fn has_node(&self) -> bool;

    /// Whether its future has ended without being cut short, though it has yet to be joined.
    fn has_ended(&self) -> bool;

    /// Runs and joins it, and leaves its output in its slot. Fails if it was cut short.
    fn poll(self: Pin<&mut Self>, core: &Core, cx: &mut Context<'_>)
    -> Poll<Result<(), Cancelled>>;

    fn win(&self);

    /// Cancels it if it is owned. A lent one is left alone, unless `ends_lent`.
    fn lose(self: Pin<&mut Self>, core: &Core, ends_lent: bool);

    /// Drops its future.
    fn clear(self: Pin<&mut Self>);
}

#[expect(private_interfaces, reason = "as for the trait")]
impl<F: Future> Pinned for Arm<'_, F> {
    fn is_enabled(&self) -> bool {
        !matches!(self.state, State::Idle)
    }

    fn has_node(&self) -> bool {
        self.timeout().and_then(TimeoutFuture::node).is_some()
    }

    fn has_ended(&self) -> bool {
        self.timeout().is_some_and(|it| {
            it.has_ended() && it.node().is_some_and(|node| !node.is_interrupted())
        })
    }

    fn poll(
        self: Pin<&mut Self>,
        core: &Core,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Cancelled>> {
        match (self.has_lost, self.slot.has_late_handler) {
            (false, _) => self.advance(core, cx),
            (true, false) => core.poll_loser(Loser::Discarded, || self.advance(core, cx)),
            (true, true) => core.poll_loser(Loser::HandledLate, || self.advance(core, cx)),
        }
    }

    fn win(&self) {
        self.slot.has_won.set(true);
    }

    fn lose(mut self: Pin<&mut Self>, core: &Core, ends_lent: bool) {
        *self.as_mut().project().has_lost = true;
        let Some(node) = self.timeout().and_then(TimeoutFuture::node) else {
            if !(ends_lent && self.kind == ArmKind::Lent) {
                self.clear();
            }
            return;
        };
        if !node.has_children() && node.waiting() == Waiting::Other {
            // It waits only for futures from elsewhere, which another poll could make take something.
            return self.clear();
        }
        core.with_tree(|tree| tree.cancel(node, Reason::Request));
        if !self.slot.has_late_handler {
            // Nobody wants its output, so it counts as cut short.
            node.interrupt();
        }
    }

    fn clear(self: Pin<&mut Self>) {
        let mut state = self.project().state;
        if let StateProjection::Owned { timeout } = state.as_mut().project() {
            timeout.finish_early();
        }
        let _discarding = discarding();
        state.set(State::Idle);
    }
}
