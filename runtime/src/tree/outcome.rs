//! What a cancellation does to a node's result, and to a future that goes on regardless (G6 to G8).
//!
//! - **No false success (G6).** A wait that fails for a cancellation [interrupts](NodePtr::interrupt)
//!   its node, and all above it that the same cancellation reached. A scope that was interrupted fails.
//! - **Every failure surfaces (G7).** The error of a node whose own code saw the cancellation is only
//!   an effect of that. But if a scope or a shield inside it failed, the node is
//!   [marked](NodePtr::mark_inner_failure), and its error is a failure. Each timeout passes the mark on
//!   with its output. Cleanup that could not run is [left with](Tree::leave_skipped) the nearest scope.
//! - **Cancellation cannot be ignored (G8).** After each poll of a cancelled future that stays pending,
//!   the tree [decides](Tree::decide_drop) whether to drop it. It is kept while something of ours inside
//!   it is ending, and otherwise for a limited number of polls. Its new shields are limited by time.

use super::{Count, Kind, Node, NodePtr, Tree};
use crate::driver::{Nanos, Tick};
use crate::error::{Cancelled, HeldReport, is_only};
use crate::util::OnDrop;
use std::collections::BTreeSet;
use std::mem;
use std::rc::Rc;

/// Refusals in one poll before a task must yield, and such polls before it is dropped (G8).
pub(crate) const MAX_REFUSALS: u8 = 64;

/// What its cancellation has done to a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Interruption {
    None,
    /// It cut a child's wait short or dropped a child, but the node's own code has not seen it.
    OfChild,
    /// It cut a wait of the node's own code short.
    SawCancel,
    /// It has cut nothing short, and a scope or a shield inside the node has failed.
    InnerFailure,
    /// It has cut something short, and a scope or a shield inside the node has failed.
    InterruptedInnerFailure,
}

impl Interruption {
    /// Both together. Nothing is ever taken back.
    fn and(self, other: Interruption) -> Interruption {
        use Interruption::{InnerFailure, InterruptedInnerFailure, None, OfChild, SawCancel};
        match (self, other) {
            (None, either) | (either, None) => either,
            (OfChild, SawCancel) | (SawCancel, OfChild) => SawCancel,
            (OfChild, OfChild) | (SawCancel, SawCancel) | (InnerFailure, InnerFailure) => self,
            _ => InterruptedInnerFailure,
        }
    }
}

/// What becomes of a cancelled future that is still pending.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DropDecision {
    /// It waits for something of ours that will end.
    Keep,
    /// It waits only for futures from elsewhere.
    Drop,
    /// It keeps swallowing `Cancelled`.
    DropAndReport,
}

/// Tells a timer that is begun again from another: its call site or its `Interval`, and its waker.
pub(crate) type TimerKey = (usize, usize);

/// What is kept only for a node that is ending in an unusual way.
#[derive(Default)]
pub(super) struct EndState {
    /// The failures to report if the runtime drops the node's future or its output.
    held_reports: Vec<HeldReport>,
    /// A scope's: the cleanup beneath it that could not run.
    skipped: Vec<&'static str>,
    /// When it first asked for a shield after its cancellation.
    first_shield: Option<Tick>,
    /// The longest grace period that it has asked for, or that has run beneath it.
    longest_grace: Nanos,
    refused_shields: Vec<&'static str>,
    refused_timers: BTreeSet<TimerKey>,
    /// One of its waits was left pending for good, because refusing it again would be no use.
    is_ignoring: bool,
}

impl Tree {
    /// Decides on a cancelled node whose future returned `Pending` (G8). `swallowing` says that it was
    /// made to yield, and `inner` that a cancelled scope or task inside it has yet to end.
    pub(crate) fn decide_drop(&self, node: NodePtr, swallowing: bool, inner: bool) -> DropDecision {
        if swallowing {
            node.count_extra_poll();
            return DropDecision::Keep;
        }
        if inner || node.busy() > 0 {
            return DropDecision::Keep;
        }
        if node.has_children() && node.has_polls_left() {
            // A wait of ours was woken and not polled, as when a combinator yields half-way.
            node.count_extra_poll();
            self.wake(node);
            return DropDecision::Keep;
        }
        self.count(node, Count::ForcedDrop);
        node.interrupt();
        if node.is_ignoring() { DropDecision::DropAndReport } else { DropDecision::Drop }
    }

    /// Whether a cancelled node may open another shield. One after another would ignore the
    /// cancellation for ever, so they are granted for as long as the longest grace period named.
    pub(crate) fn grant_shield(&self, node: NodePtr, grace: Nanos) -> bool {
        let now = self.clock.now();
        let is_granted = node.add_end_state(|state| {
            state.longest_grace = state.longest_grace.max(grace);
            now <= state.first_shield.get_or_insert(now).after(state.longest_grace)
        });
        if is_granted {
            // Time bounds it now, however many waits were refused on the way.
            node.extra_polls.set(0);
        }
        is_granted
    }

    /// Leaves cleanup that could not run with the nearest scope at or above `node`, if there is one.
    pub(crate) fn leave_skipped(&self, node: NodePtr, name: &'static str) {
        if let Some(scope) = node.ancestry().find(|node| node.kind() == Kind::Scope) {
            scope.add_end_state(|state| state.skipped.push(name));
            self.wake(scope);
        }
    }
}

impl Node {
    /// Whether its cancellation cut a wait short or dropped a task, here or beneath (G6).
    #[inline]
    pub(crate) fn is_interrupted(&self) -> bool {
        !matches!(self.interruption.get(), Interruption::None | Interruption::InnerFailure)
    }

    /// Whether its own code was told of the cancellation, and nothing inside it has failed.
    pub(crate) fn saw_cancel(&self) -> bool {
        self.interruption.get() == Interruption::SawCancel
    }

    pub(crate) fn has_inner_failure(&self) -> bool {
        use Interruption::{InnerFailure, InterruptedInnerFailure};
        matches!(self.interruption.get(), InnerFailure | InterruptedInnerFailure)
    }
}

impl NodePtr {
    /// Fails if the node is cancelled, which then counts as a wait cut short.
    #[inline]
    pub(crate) fn check(self) -> Result<(), Cancelled> {
        if self.is_cancelled() { Err(self.interrupt()) } else { Ok(()) }
    }

    /// Records that the node's cancellation cut something short, in every node that the same
    /// cancellation reached on the way up (G6).
    #[cold]
    pub(crate) fn interrupt(self) -> Cancelled {
        let cause = self.cause().expect("only a cancelled node is interrupted");
        let shares_it = |node: &NodePtr| node.cause().is_some_and(|own| Rc::ptr_eq(&own, &cause));
        let mut how = Interruption::SawCancel;
        for node in self.ancestry().take_while(shares_it) {
            let was_interrupted = node.is_interrupted();
            node.interruption.update(|old| old.and(how));
            if was_interrupted {
                break;
            }
            how = if node.kind() == Kind::Task {
                Interruption::OfChild
            } else {
                Interruption::SawCancel
            };
        }
        cause.cancelled
    }

    /// Runs `poll`, and says whether the node's cancellation cut something short in it.
    pub(crate) fn watch_for_interruption<T>(self, poll: impl FnOnce() -> T) -> (T, bool) {
        let before = self.interruption.replace(Interruption::None);
        let _restore = OnDrop(|| self.interruption.update(|now| now.and(before)));
        (poll(), self.is_interrupted())
    }

    /// Whether `error`, which the node's own code returned, is only the effect of its cancellation.
    pub(crate) fn is_effect_of_cancel<E>(self, error: &E) -> bool {
        self.saw_cancel()
            || self.has_inner_failure() && self.cancelled().is_some_and(|own| is_only(error, own))
    }

    /// Records that a scope or a shield has returned a failure to the node's own code (G7).
    /// `reports` may run user code. A shield needs none, since its own error gets one.
    pub(crate) fn mark_inner_failure(self, reports: impl IntoIterator<Item = HeldReport>) {
        if !self.is_cancelled() {
            return;
        }
        self.interruption.update(|old| old.and(Interruption::InnerFailure));
        if self.kind() != Kind::Shield {
            let reports = Vec::from_iter(reports);
            self.add_end_state(|state| state.held_reports.extend(reports));
        }
    }

    pub(crate) fn count_held_reports(self) -> usize {
        self.end_state(|state| state.held_reports.len()).unwrap_or(0)
    }

    pub(crate) fn take_held_reports(self, first: usize) -> Vec<HeldReport> {
        let first = first.min(self.count_held_reports());
        self.end_state(|state| state.held_reports.split_off(first)).unwrap_or_default()
    }

    #[inline]
    pub(crate) fn has_skipped(self) -> bool {
        self.end_state(|state| !state.skipped.is_empty()) == Some(true)
    }

    pub(crate) fn take_skipped(self) -> Vec<&'static str> {
        self.end_state(|state| mem::take(&mut state.skipped)).unwrap_or_default()
    }

    /// Lets the cancelled nodes around a shield open others for as long as its grace period.
    pub(super) fn note_grace(self) {
        for above in self.ancestry().skip(1).take_while(|node| node.is_cancelled()) {
            above
                .add_end_state(|state| state.longest_grace = state.longest_grace.max(self.grace()));
        }
    }

    /// Records that a shield was refused, and returns whether it is the first of its name.
    pub(crate) fn note_refused_shield(self, name: &'static str) -> bool {
        self.add_end_state(|state| {
            let is_first = !state.refused_shields.contains(&name);
            state.refused_shields.extend(is_first.then_some(name));
            is_first
        })
    }

    pub(crate) fn note_refused_timer(self, timer: TimerKey) {
        if self.is_cancelled() {
            self.add_end_state(|state| state.refused_timers.insert(timer));
        }
    }

    pub(crate) fn has_refused_timer(self, timer: TimerKey) -> bool {
        self.end_state(|state| state.refused_timers.contains(&timer)) == Some(true)
    }

    /// Records that one of its waits stays pending for good, so that its drop is reported.
    pub(crate) fn note_ignoring(self) {
        self.add_end_state(|state| state.is_ignoring = true);
    }

    pub(crate) fn is_ignoring(self) -> bool {
        self.end_state(|state| state.is_ignoring) == Some(true)
    }

    /// Whether a cancelled node may be polled again though nothing inside it is ending.
    pub(crate) fn has_polls_left(self) -> bool {
        self.extra_polls.get() < MAX_REFUSALS - 1
    }

    fn count_extra_poll(self) {
        self.extra_polls.update(|extra_polls| extra_polls.saturating_add(1));
    }

    fn end_state<T>(self, work: impl FnOnce(&mut EndState) -> T) -> Option<T> {
        self.extra(|extra| extra.end_state.as_deref_mut().map(work))?
    }

    fn add_end_state<T>(self, work: impl FnOnce(&mut EndState) -> T) -> T {
        self.add_extra(|extra| work(extra.end_state.get_or_insert_default()))
    }
}
