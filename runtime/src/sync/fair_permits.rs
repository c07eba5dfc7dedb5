//! A fair counter that lives under its owner's [`Lock`], and the wait for one of its permits.

use super::{Lock, ToWake};
use crate::error::Cancelled;
use crate::task::cancellable;
use crate::util::{Line, Ticket};
use std::future::poll_fn;
use std::mem;
use std::task::{Poll, Waker};

/// Where a waiter joins the queue. Only a queue that is overloaded uses any but the back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Position {
    /// Ahead of all but those who joined here before.
    Front,
    /// Ahead of all but those at the front, so the newest is first.
    Top,
    Back,
}

/// Permits that are given back go straight to the first waiter once they are enough for it. So no
/// newcomer can snatch them, and a waiter that is not being polled holds up its own permits only.
#[derive(Default)]
pub(crate) struct FairPermits {
    free: usize,
    closed: bool,
    waiting: Line<Waiter>,
    /// The last in line of those who joined at the [front](Position::Front).
    last_at_front: Option<Ticket>,
}

struct Waiter {
    wanted: usize,
    /// `None` once it has stepped out of line, with its permits or because they are closed.
    waker: Option<Waker>,
}

impl FairPermits {
    pub(crate) fn new(free: usize) -> FairPermits {
        FairPermits { free, ..FairPermits::default() }
    }

    pub(crate) fn free(&self) -> usize {
        self.free
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    #[inline]
    pub(crate) fn try_take(&mut self, count: usize) -> bool {
        let can_take = !self.closed && self.free >= count && self.waiting.first().is_none();
        if can_take {
            self.free -= count;
        }
        can_take
    }

    #[inline]
    pub(crate) fn give(&mut self, count: usize, to_wake: &mut ToWake) {
        self.free = self.free.saturating_add(count);
        while let Some(first) = self.waiting.first()
            && let Some(left) = self.free.checked_sub(self.waiting.value(first).wanted)
        {
            self.free = left;
            self.call(first, to_wake);
        }
    }

    /// Refuses everybody from now on, those who wait included.
    pub(crate) fn close(&mut self, to_wake: &mut ToWake) {
        self.closed = true;
        while let Some(first) = self.waiting.first() {
            self.call(first, to_wake);
        }
    }

    #[inline]
    fn call(&mut self, first: Ticket, to_wake: &mut ToWake) {
        self.last_at_front.take_if(|last| *last == first);
        self.waiting.step_out(first);
        to_wake.push(self.waiting.value(first).waker.take().expect("it was in line"));
    }

    /// Gives true with `count` permits, and false if it is closed. Otherwise it queues `waker`, if
    /// there is one, and leaves in its place the one that it had.
    #[inline]
    fn poll_take(
        &mut self,
        count: usize,
        ticket: &mut Option<Ticket>,
        waker: &mut Option<Waker>,
        position: impl FnOnce() -> Position,
    ) -> Poll<bool> {
        match *ticket {
            None if self.try_take(count) || self.closed => return Poll::Ready(!self.closed),
            None if waker.is_some() => {
                *ticket =
                    Some(self.join(position(), Waiter { wanted: count, waker: waker.take() }));
            }
            Some(own) if self.waiting.value(own).waker.is_none() => {
                self.waiting.remove(own);
                *ticket = None;
                return Poll::Ready(!self.closed);
            }
            Some(own) if waker.is_some() => mem::swap(&mut self.waiting.value(own).waker, waker),
            None | Some(_) => {}
        }
        Poll::Pending
    }

    #[inline]
    fn join(&mut self, position: Position, waiter: Waiter) -> Ticket {
        let ahead =
            if position == Position::Back { self.waiting.last() } else { self.last_at_front };
        let ticket = self.waiting.insert(ahead, waiter);
        if position == Position::Front {
            self.last_at_front = Some(ticket);
        }
        ticket
    }

    /// Gives up a ticket, and passes on its permits if it had them. Returns its waker, to drop.
    fn leave(&mut self, ticket: Ticket, to_wake: &mut ToWake) -> Option<Waker> {
        if self.last_at_front == Some(ticket) {
            self.last_at_front = self.waiting.ahead_of(ticket);
        }
        let Waiter { wanted, waker } = self.waiting.remove(ticket);
        // Those behind a waiter that wanted many may be content with what is free.
        self.give(if waker.is_none() && !self.closed { wanted } else { 0 }, to_wake);
        waker
    }
}

/// Waits, as the wait `name`, for one of the `permits` in a state, and calls `spend` before it
/// unlocks. Gives `None` if they are closed.
#[inline]
pub(crate) fn with_permit<S, U>(
    name: &'static str,
    state: &impl Lock<S>,
    permits: fn(&mut S) -> &mut FairPermits,
    spend: impl FnMut(&mut S, &mut ToWake) -> U,
) -> impl Future<Output = Result<Option<U>, Cancelled>> {
    with_permits(name, 1, state, permits, || Position::Back, spend)
}

/// [`with_permit`], for `count` of them at once. If it has to wait, it asks for its `position`, once.
#[inline]
pub(super) fn with_permits<S, U>(
    name: &'static str,
    count: usize,
    state: &impl Lock<S>,
    permits: fn(&mut S) -> &mut FairPermits,
    mut position: impl FnMut() -> Position,
    mut spend: impl FnMut(&mut S, &mut ToWake) -> U,
) -> impl Future<Output = Result<Option<U>, Cancelled>> {
    let mut place = Place { state, permits, ticket: None };
    let turn = poll_fn(move |cx| {
        let Place { state, permits, ticket } = &mut place;
        let mut poll = |mut waker| {
            state.update(|state, to_wake| {
                let taken = permits(state).poll_take(count, ticket, &mut waker, &mut position);
                taken.map(|taken| taken.then(|| spend(state, to_wake)))
            })
        };
        // Only a wait that goes on pays for a waker.
        match poll(None) {
            Poll::Pending => poll(Some(cx.waker().clone())),
            ready => ready,
        }
    });
    cancellable(name, turn)
}

/// A waiter's place in line.
struct Place<'a, S, L: Lock<S>> {
    state: &'a L,
    permits: fn(&mut S) -> &mut FairPermits,
    ticket: Option<Ticket>,
}

impl<S, L: Lock<S>> Drop for Place<'_, S, L> {
    #[inline]
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.state.update(|state, to_wake| (self.permits)(state).leave(ticket, to_wake));
        }
    }
}
