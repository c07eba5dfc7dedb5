//! A fair counter that lives under its owner's [`Lock`], and the wait for one of its permits.

use super::{Lock, ToWake};
use crate::error::Cancelled;
use crate::task::cancellable;
use std::collections::BTreeMap;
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

impl Position {
    /// The ticket of the `number`th waiter. The lowest is served first.
    fn ticket(self, number: u64) -> u64 {
        match self {
            Position::Front => number,
            Position::Top => (1 << 63) - number,
            Position::Back => (1 << 63) + number,
        }
    }
}

/// Permits that are given back go straight to the first waiter once they are enough for it. So no
/// newcomer can snatch them, and a waiter that is not being polled holds up its own permits only.
#[derive(Default)]
pub(crate) struct FairPermits {
    free: usize,
    closed: bool,
    waits: u64,
    /// How many each waiter wants. A ticket that is no longer here has been granted them.
    waiting: BTreeMap<u64, (usize, Waker)>,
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
        let can_take = !self.closed && self.free >= count && self.waiting.is_empty();
        if can_take {
            self.free -= count;
        }
        can_take
    }

    #[inline]
    pub(crate) fn give(&mut self, count: usize, to_wake: &mut ToWake) {
        self.free = self.free.saturating_add(count);
        while let Some(first) = self.waiting.first_entry().filter(|it| it.get().0 <= self.free) {
            let (wanted, waker) = first.remove();
            self.free -= wanted;
            to_wake.push(waker);
        }
    }

    /// Refuses everybody from now on, those who wait included.
    pub(crate) fn close(&mut self, to_wake: &mut ToWake) {
        self.closed = true;
        mem::take(&mut self.waiting).into_values().for_each(|(_, waker)| to_wake.push(waker));
    }

    /// Gives true with `count` permits, and false if it is closed. Otherwise it queues `waker`, if
    /// there is one, and leaves in its place the one that it had.
    #[inline]
    fn poll_take(
        &mut self,
        count: usize,
        ticket: &mut Option<u64>,
        waker: &mut Option<Waker>,
        position: impl FnOnce() -> Position,
    ) -> Poll<bool> {
        let granted = match ticket {
            Some(ticket) => !self.waiting.contains_key(ticket),
            None => self.try_take(count),
        };
        if granted || self.closed {
            *ticket = None;
            return Poll::Ready(!self.closed);
        }
        if let Some(new) = waker.take() {
            self.waits += 1;
            let ticket = *ticket.get_or_insert_with(|| position().ticket(self.waits));
            *waker = self.waiting.insert(ticket, (count, new)).map(|(_, old)| old);
        }
        Poll::Pending
    }

    /// Gives up a ticket, and passes on its permits if it had them. Returns its waker, to drop.
    fn leave(&mut self, count: usize, ticket: u64, to_wake: &mut ToWake) -> Option<Waker> {
        let waker = self.waiting.remove(&ticket).map(|(_, waker)| waker);
        // Those behind a waiter that wanted many may be content with what is free.
        self.give(if waker.is_none() && !self.closed { count } else { 0 }, to_wake);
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
    let mut place = Place { state, permits, count, ticket: None };
    let turn = poll_fn(move |cx| {
        let Place { state, permits, ticket, .. } = &mut place;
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
    count: usize,
    ticket: Option<u64>,
}

impl<S, L: Lock<S>> Drop for Place<'_, S, L> {
    #[inline]
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.state
                .update(|state, to_wake| (self.permits)(state).leave(self.count, ticket, to_wake));
        }
    }
}
