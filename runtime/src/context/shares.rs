//! Dividing a busy core between scopes by their weights.
//!
//! The root and each weighted scope have a [`Division`]. Its members are the weighted scopes that
//! are polled directly inside, and *the rest*. Each has used some time, counted in inverse
//! proportion to its weight. A weighted scope that has work does not run at once: it waits in its
//! division, whose owner gives each of its own polls to the member that has used least.

use super::Core;
use super::pace::Slowness;
use crate::driver::Tick;
use crate::tree::{NodeId, NodePtr};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

/// The weight of what is in no weighted scope, beside those that are.
pub(crate) const DEFAULT_WEIGHT: u32 = 100;
pub(crate) const MAX_WEIGHT: u32 = 10_000;

#[derive(Default)]
pub(crate) struct Shares {
    root: Rc<Division>,
    /// That of the innermost weighted scope which is being polled.
    current: RefCell<Option<Rc<Division>>>,
    /// The scope that this poll was given to. The scopes above it run only the way to it.
    chosen: Cell<Option<NodeId>>,
    /// How many weighted scopes the core has.
    count: Cell<usize>,
}

#[derive(Default)]
struct Division {
    /// By the time that they have used.
    waiting: RefCell<BTreeMap<(u128, u64), Rc<Share>>>,
    used_by_rest: Cell<u128>,
    /// What the last to be chosen had used. Nobody counts as less, so idle time is not saved up.
    least_used: Cell<u128>,
}

struct Share {
    scope: NodeId,
    weight: u32,
    used: Cell<u128>,
    standing: Cell<Standing>,
    /// Where it was last polled.
    member_of: RefCell<Rc<Division>>,
    inner: Rc<Division>,
    /// Whether its last poll left it with work of its own.
    has_work: Cell<bool>,
    slowness: Cell<Slowness>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Idle,
    Waiting,
    Chosen,
}

/// Never zero, or in the simulator a member whose work takes no time would always come first.
fn weigh(time: Duration, weight: u32) -> u128 {
    time.as_nanos().max(1) * u128::from(MAX_WEIGHT) / u128::from(weight)
}

impl Shares {
    #[inline]
    pub(crate) fn are_used(&self) -> bool {
        self.count.get() > 0
    }

    /// Whether a weighted scope waits for the root to be polled.
    #[inline]
    pub(crate) fn has_waiting(&self) -> bool {
        self.are_used() && !self.root.waiting.borrow().is_empty()
    }

    #[inline]
    pub(crate) fn chosen(&self) -> Option<NodeId> {
        self.chosen.get()
    }

    /// Whether the poll in progress is inside a weighted scope.
    pub(super) fn is_inside(&self) -> bool {
        self.current.borrow().is_some()
    }
}

impl Share {
    fn key(&self) -> (u128, u64) {
        (self.used.get(), self.scope.0)
    }

    fn wait(self: &Rc<Self>) {
        let division = self.member_of.borrow();
        self.used.update(|used| used.max(division.least_used.get()));
        self.standing.set(Standing::Waiting);
        division.waiting.borrow_mut().insert(self.key(), self.clone());
    }

    fn stop_waiting(&self) {
        if self.standing.replace(Standing::Idle) == Standing::Waiting {
            self.member_of.borrow().waiting.borrow_mut().remove(&self.key());
        }
    }

    fn choose(&self, core: &Core) {
        self.standing.set(Standing::Chosen);
        core.tree.resolve(self.scope).into_iter().for_each(|scope| core.tree.schedule(scope));
    }
}

/// One poll of a division's owner, until it is dropped.
pub(crate) struct Dividing<'a> {
    core: &'a Core,
    division: Rc<Division>,
    began: Tick,
    outer_chosen: Option<NodeId>,
}

impl<'a> Dividing<'a> {
    /// Chooses whom the poll is for. A [flush](Core::flush) must follow.
    fn begin(core: &'a Core, division: Rc<Division>, rest_has_work: bool) -> Dividing<'a> {
        let Division { waiting, used_by_rest, least_used } = &*division;
        used_by_rest.update(|used| used.max(least_used.get()));
        let goes_first = |used: u128| !rest_has_work || used < used_by_rest.get();
        let chosen = {
            let mut waiting = waiting.borrow_mut();
            waiting.first_entry().filter(|it| goes_first(it.key().0)).map(|it| it.remove())
        };
        least_used.set(chosen.as_ref().map_or(used_by_rest.get(), |share| share.used.get()));
        chosen.iter().for_each(|share| share.choose(core));
        let outer_chosen = core.shares.chosen.replace(chosen.map(|share| share.scope));
        Dividing { core, division, began: core.clock.now(), outer_chosen }
    }

    /// For a poll of the root.
    #[cold]
    pub(crate) fn root(core: &'a Core, is_woken: bool) -> Dividing<'a> {
        let dividing = Dividing::begin(core, core.shares.root.clone(), is_woken);
        core.flush();
        dividing
    }
}

impl Drop for Dividing<'_> {
    fn drop(&mut self) {
        if self.core.shares.chosen.replace(self.outer_chosen).is_none() {
            let took = self.core.clock.now().since(self.began);
            self.division.used_by_rest.update(|used| used + weigh(took, DEFAULT_WEIGHT));
        }
    }
}

/// A scope's place in the shares, for as long as it lives.
pub(crate) struct Weighted {
    core: Rc<Core>,
    scope: NodePtr,
    share: Rc<Share>,
}

impl Weighted {
    /// It must be dropped before `scope` is removed.
    #[cold]
    pub(crate) fn new(core: &Rc<Core>, scope: NodePtr, weight: u32) -> Rc<Weighted> {
        core.shares.count.update(|count| count + 1);
        scope.set_weight(weight);
        let share = Rc::new(Share {
            scope: scope.id(),
            weight,
            used: Cell::new(0),
            standing: Cell::new(Standing::Idle),
            member_of: RefCell::new(core.shares.root.clone()),
            inner: Rc::default(),
            has_work: Cell::new(true),
            slowness: Cell::new(Slowness::UNKNOWN),
        });
        Rc::new(Weighted { core: core.clone(), scope, share })
    }

    /// Runs `poll` if the scope has been chosen, or is cancelled. Otherwise the scope waits, and
    /// `waker` is woken when it is chosen. `poll` returns whether the scope still has work.
    #[cold]
    pub(crate) fn poll(&self, waker: &Waker, poll: &mut dyn FnMut() -> bool) {
        let (core, scope, share) = (&*self.core, self.scope, &self.share);
        let notify = core.notify(waker);
        self.join_current_division();
        if share.standing.get() == Standing::Chosen || scope.is_cancelled() {
            share.stop_waiting();
            let _running = Running::begin(self);
            let has_work = share.has_work.get() || scope.has_work();
            let _dividing = Dividing::begin(core, share.inner.clone(), has_work);
            core.flush();
            share.has_work.set(poll());
        }
        let has_work =
            share.has_work.get() || scope.has_work() || !share.inner.waiting.borrow().is_empty();
        // Idle even if it has work, so that a cancellation gets it polled.
        core.tree.idle_scope(scope, notify);
        if has_work && scope.is_cancelled() {
            core.tree.schedule(scope);
        } else if has_work && share.standing.get() == Standing::Idle {
            share.wait();
            core.guest.recall();
        }
        core.flush();
    }

    /// A scope's future may be moved, so where it belongs shows only when it is polled.
    fn join_current_division(&self) {
        let (shares, share) = (&self.core.shares, &self.share);
        let current = shares.current.borrow().clone().unwrap_or_else(|| shares.root.clone());
        if !Rc::ptr_eq(&current, &share.member_of.borrow()) {
            share.stop_waiting();
            share.used.set(0);
            share.member_of.replace(current);
        }
    }
}

impl Drop for Weighted {
    fn drop(&mut self) {
        let core = &*self.core;
        core.shares.count.update(|count| count - 1);
        self.share.stop_waiting();
        // Their futures were moved out of it. The removal of its node is followed by a flush.
        self.share.inner.waiting.take().into_values().for_each(|share| share.choose(core));
    }
}

/// One poll of a weighted scope, until it is dropped.
struct Running<'a> {
    weighted: &'a Weighted,
    began: Tick,
    outer: Option<Rc<Division>>,
}

impl<'a> Running<'a> {
    fn begin(weighted: &'a Weighted) -> Running<'a> {
        let Weighted { core, scope, share } = weighted;
        scope.begin_scope();
        core.pace.recall(share.slowness.get());
        let outer = core.shares.current.replace(Some(share.inner.clone()));
        Running { weighted, began: core.clock.now(), outer }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let Weighted { core, scope, share } = self.weighted;
        core.shares.current.replace(self.outer.take());
        let now = core.clock.now();
        core.pace.read(now);
        share.slowness.set(core.pace.slowness());
        share.used.update(|used| used + weigh(now.since(self.began), share.weight));
        core.tree.count_cpu_time(*scope, now.since(self.began));
    }
}
