//! The test's own record of the tree, kept from outside. Where it cannot know whether the runtime
//! has cancelled something it says so, and the checks allow both.

use ringfence::time::now;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::iter;
use std::rc::Rc;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Scope,
    Timeout,
    Shield,
    Task,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Belief {
    #[default]
    No,
    Maybe,
    Yes,
}

/// Something on which at most one kernel operation is in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Line {
    In(usize),
    Out(usize),
    Listener,
    Connect(u32),
}

/// A scope, a timeout, a shield or a task.
pub(super) struct Frame {
    pub kind: Kind,
    pub parent: Option<Rc<Frame>>,
    deadline: Option<Instant>,
    /// Whether it was cancelled itself, other than by its deadline.
    cancelled: Cell<Belief>,
    /// Its cancellation, or that of an ancestor, certainly cut a wait short.
    pub cut: Cell<bool>,
    /// That wait was one of its own code, and not a child's.
    pub told: Cell<bool>,
    /// Some cancellation may have cut something short in it.
    pub disturbed: Cell<bool>,
    /// A scope or a shield in it ended with failures.
    pub blamed: Cell<bool>,
    /// It is a `within` or an arm, whose output can be of any type, or it never returned.
    pub is_opaque: Cell<bool>,
    /// It is an arm of `select!` that has no `late` handler.
    pub is_unwanted_arm: Cell<bool>,
    pub buffer_limit: Cell<usize>,
    pub buffers: Cell<usize>,
    /// It has returned, so the operations left to it have ended.
    pub joined: Cell<bool>,
}

impl Frame {
    pub(super) fn new(kind: Kind, parent: Option<&Rc<Frame>>, budget: Duration) -> Rc<Frame> {
        Rc::new(Frame {
            kind,
            parent: parent.cloned(),
            deadline: now().checked_add(budget),
            cancelled: Cell::default(),
            cut: Cell::default(),
            told: Cell::default(),
            disturbed: Cell::default(),
            blamed: Cell::default(),
            is_opaque: Cell::new(true),
            is_unwanted_arm: Cell::default(),
            buffer_limit: Cell::new(usize::MAX),
            buffers: Cell::default(),
            joined: Cell::default(),
        })
    }

    pub(super) fn ancestry(&self) -> impl Iterator<Item = &Frame> {
        iter::successors(Some(self), |frame| frame.parent.as_deref())
    }

    pub(super) fn cancel(&self, belief: Belief) {
        self.cancelled.set(self.cancelled.get().max(belief));
    }

    /// Whether a cancellation started here.
    pub(super) fn own_cancellation(&self) -> Belief {
        let is_late = self.deadline.is_some_and(|deadline| deadline <= now());
        let grace_may_be_over = self.kind == Kind::Shield
            && self.parent.as_ref().is_some_and(|parent| parent.cancellation() > Belief::No);
        match self.cancelled.get() {
            _ if is_late => Belief::Yes,
            Belief::No if grace_may_be_over => Belief::Maybe,
            belief => belief,
        }
    }

    pub(super) fn cancellation(&self) -> Belief {
        let parent = self.parent.as_ref().filter(|_| self.kind != Kind::Shield);
        self.own_cancellation().max(parent.map_or(Belief::No, |parent| parent.cancellation()))
    }

    /// The earliest deadline, unless a shield is in the way.
    pub(super) fn effective_deadline(&self) -> Option<Option<Instant>> {
        let deadlines = self.ancestry().filter_map(|frame| frame.deadline);
        self.ancestry().all(|frame| frame.kind != Kind::Shield).then(|| deadlines.min())
    }

    /// A scope or a shield here has returned what may be a failure.
    pub(super) fn blame(&self) {
        self.ancestry().for_each(|frame| frame.blamed.set(true));
    }

    /// Whether an error that its code returns now is a failure, and not the effect of a cancellation.
    pub(super) fn would_fail(&self) -> Belief {
        if self.told.get() && !self.blamed.get() {
            Belief::No
        } else if self.cancellation() > Belief::No
            && (self.disturbed.get() || self.kind == Kind::Scope)
        {
            Belief::Maybe
        } else {
            Belief::Yes
        }
    }

    pub(super) fn disturb(&self) {
        self.ancestry().for_each(|frame| frame.disturbed.set(true));
    }

    /// A wait here was cut short, by a cancellation from no nearer than the first that is possible.
    pub(super) fn note_cut(&self) {
        self.disturb();
        let mut is_own = true;
        for frame in self.ancestry() {
            frame.cut.set(true);
            frame.told.update(|told| told || is_own);
            is_own &= frame.kind != Kind::Task;
            if frame.own_cancellation() > Belief::No {
                break;
            }
        }
    }
}

/// The lines on which an operation may be in flight though no wait is in progress, each with the
/// frame that has to await it.
#[derive(Default)]
pub(super) struct Leftovers(RefCell<Vec<(Line, Rc<Frame>)>>);

impl Leftovers {
    pub(super) fn leave(&self, line: Line, frame: &Rc<Frame>) {
        self.0.borrow_mut().push((line, frame.clone()));
    }

    pub(super) fn lines(&self) -> BTreeSet<Line> {
        let mut leftovers = self.0.borrow_mut();
        leftovers.retain(|(_, frame)| !frame.ancestry().any(|frame| frame.joined.get()));
        leftovers.iter().map(|&(line, _)| line).collect()
    }
}

/// Counts itself while it lives.
pub(super) struct Token(Rc<Cell<usize>>);

impl Token {
    pub(super) fn new(count: &Rc<Cell<usize>>) -> Token {
        count.update(|count| count + 1);
        Token(count.clone())
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

pub(super) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
