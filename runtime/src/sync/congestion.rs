//! When a semaphore serves its newest waiters first.
//!
//! A queue that is longer than its waiters' patience makes every one of them late. Serving the newest
//! first leaves the lateness to those who could not have been served anyway.

use super::fair_permits::Position;
use super::give_ups::{Arrival, GiveUps};
use crate::time::now;
use std::cell::RefCell;
use std::time::{Duration, Instant};

/// How long the order stays reversed after a give-up, at least.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Congestion(RefCell<State>);

#[derive(Default)]
struct State {
    give_ups: GiveUps,
    reversed_until: Option<Instant>,
    waiters: usize,
    /// Waiters at the back who must not be passed over. Newcomers queue behind them.
    keeping_place: usize,
}

/// How long a permit was waited for.
#[derive(Clone, Copy)]
pub(super) struct Waited {
    arrival: Arrival,
    length: Duration,
}

/// A wait in progress. Dropping it is giving up.
pub(super) struct Waiter<'a> {
    congestion: &'a Congestion,
    arrival: Option<Arrival>,
    pub(super) position: Position,
    keeps_place: bool,
}

impl Congestion {
    /// Places a caller that has to wait for `count` permits.
    pub(super) fn join(&self, count: usize) -> Waiter<'_> {
        let (arrival, mut state) = (Arrival::now(), self.0.borrow_mut());
        if state.waiters == 0 {
            // Only a queue that never empties is evidence.
            state.give_ups.start_over();
        }
        // One that wants many would starve among those who want one.
        let is_patient = count != 1 || state.give_ups.is_patient(arrival);
        let position = match state.is_reversed(arrival.at) && state.keeping_place == 0 {
            true if !is_patient => Position::Top,
            true if count > 0 => Position::Front,
            _ => Position::Back,
        };
        let keeps_place = is_patient && position == Position::Back;
        state.waiters += 1;
        state.keeping_place += usize::from(keeps_place);
        Waiter { congestion: self, arrival: Some(arrival), position, keeps_place }
    }

    /// A permit that was waited for has been given back.
    pub(super) fn note_release(&self, waited: Waited, was_cancelled: bool) {
        let (now, mut state) = (now(), self.0.borrow_mut());
        // Work that hangs would have been late without the wait too.
        if was_cancelled && waited.length >= (now - waited.arrival.at) / 8 {
            state.note_give_up(waited.arrival, now);
        } else {
            state.give_ups.note_success();
        }
    }
}

impl State {
    fn is_reversed(&self, now: Instant) -> bool {
        self.reversed_until.is_some_and(|until| now < until)
    }

    fn note_give_up(&mut self, arrival: Arrival, now: Instant) {
        if self.give_ups.note_give_up(arrival, now) || self.is_reversed(now) {
            self.reversed_until = now.checked_add(LINGER.max(self.give_ups.patience()));
        }
    }
}

impl Waiter<'_> {
    pub(super) fn granted(mut self) -> Option<Waited> {
        self.arrival.take().map(|arrival| Waited { arrival, length: now() - arrival.at })
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut state = self.congestion.0.borrow_mut();
        state.waiters -= 1;
        state.keeping_place -= usize::from(self.keeps_place);
        if let Some(arrival) = self.arrival {
            state.note_give_up(arrival, now());
        }
    }
}
