//! Scopes and their children, and what each must return.

use super::failures::{PLANNED, Stop, name};
use super::plan::{ScopePlan, Steps, Then, Wait};
use super::shadow::{Belief, Frame, Kind, OnDrop, Token};
use super::steps::Place;
use super::world::{World, check};
use crate::combinators::catch;
use ringfence::{CancelHandle, Failure, Fault, ScopeError, scope};
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::ops::ControlFlow;
use std::panic::resume_unwind;
use std::rc::Rc;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    /// It has not ended, or it was dropped.
    Unfinished,
    Succeeded,
    /// With whether that is a failure, and not just the effect of a cancellation.
    Erred(Belief),
    Panicked,
}

/// A child, or the body.
struct Member {
    name: &'static str,
    frame: Rc<Frame>,
    ending: Cell<Ending>,
}

/// What is known of one scope.
pub(super) struct Ledger {
    pub frame: Rc<Frame>,
    handle: CancelHandle,
    supervised: bool,
    limit: usize,
    children: RefCell<Vec<Rc<Member>>>,
    /// The members that must be among its failures, in order.
    failures: RefCell<Vec<&'static str>>,
    /// A panic must resume in the parent.
    panicked: Cell<bool>,
    /// The futures of the body and the children, and their results.
    alive: Rc<Cell<usize>>,
    /// The children that count against the limit.
    running: Rc<Cell<usize>>,
    cleaning_up: Cell<bool>,
    /// The deferred futures that have not started, those that are not gone, and the owned values.
    unstarted: Cell<usize>,
    deferred: Rc<Cell<usize>>,
    owned: Cell<usize>,
}

impl Member {
    fn new(world: &World, frame: &Rc<Frame>) -> Member {
        let ending = Cell::new(Ending::Unfinished);
        Member { name: name(world.next_id()), frame: frame.clone(), ending }
    }
}

impl Ledger {
    fn has_dropped(&self, body: &Member) -> bool {
        let is_unfinished = |member: &Member| member.ending.get() == Ending::Unfinished;
        is_unfinished(body) || self.children.borrow().iter().any(|child| is_unfinished(child))
    }

    pub(super) fn cancel(&self) {
        self.frame.cancel(Belief::Yes);
        self.handle.cancel();
    }
}

fn check_planned(world: &World, panic: &(dyn Any + Send)) {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied());
    check!(world, text.is_some_and(|it| it.starts_with(PLANNED)), "an unplanned panic: {text:?}");
}

pub(super) async fn run_scope<'env>(
    world: &'env World,
    parent: Option<&Rc<Frame>>,
    plan: &'env ScopePlan,
) -> Result<(), Stop> {
    // The scope takes its deadline when it is admitted, which is now unless its task has to yield.
    let frame = Frame::new(Kind::Scope, parent, plan.budget);
    frame.buffer_limit.set(plan.buffer_limit);
    let ledger = Rc::new(Ledger {
        frame: frame.clone(),
        handle: CancelHandle::new(),
        supervised: plan.supervised,
        limit: plan.limit,
        children: RefCell::default(),
        failures: RefCell::default(),
        panicked: Cell::default(),
        alive: Rc::default(),
        running: Rc::default(),
        cleaning_up: Cell::default(),
        unstarted: Cell::default(),
        deferred: Rc::default(),
        owned: Cell::default(),
    });
    let body = Member::new(world, &frame);
    let supervised = RefCell::new(Vec::new());
    let policy = |failure: Failure<Stop>| {
        match failure.fault() {
            _ if !plan.supervised => return ControlFlow::Break(failure),
            Fault::Panic(panic) => check_planned(world, &panic.message().to_owned()),
            Fault::Skipped(_) => world.failures.answer_for(failure.task()),
            _ => supervised.borrow_mut().push(failure.task()),
        }
        world.failures.receive(&failure);
        ControlFlow::Continue(())
    };
    let _reserved = plan.reserve.then(|| Token::new(&world.reservations));
    let (alive, reserves) = (ledger.alive.clone(), plan.reserve);
    let _stall = world.may_stall("a scope", move || alive.get() > 0 || reserves);
    let builder = scope(body.name)
        .timeout(plan.budget)
        .limit(plan.limit)
        .buffer_limit(plan.buffer_limit)
        .reserve_buffers(plan.reserve.into())
        .cancel_on(&ledger.handle);
    let result = catch(builder.supervise(policy, async |scope| {
        let _alive = Token::new(&ledger.alive);
        let place = Place { world, scope, ledger: ledger.clone(), frame: frame.clone() };
        place.run_member(&body, &plan.body).await
    }))
    .await;

    world.check_joined(&frame);
    check!(world, ledger.alive.get() == 0, "G1: a scope returned before its children");
    let left = (ledger.unstarted.get(), ledger.deferred.get(), ledger.owned.get());
    check!(world, left == (0, 0, 0), "G10: a scope left cleanup undone: {left:?}");
    check!(world, result.is_err() == ledger.panicked.get(), "G7: panics and resumes differ");
    let must_have = world.failures.answer_for_skipped(body.name);
    let result = result.unwrap_or_else(|panic| {
        check_planned(world, &*panic);
        // G6 holds for the scopes around it, though the panic does not say that a task was dropped.
        if ledger.has_dropped(&body) {
            frame.disturb();
        }
        resume_unwind(panic)
    });
    world.log(0, if result.is_ok() { "scope succeeded" } else { "scope failed" });
    let cleanup = result.as_ref().err().map_or(&[][..], ScopeError::cleanup_failures);
    let has = |name: &&str| cleanup.iter().any(|it| it.task() == *name);
    check!(world, must_have.iter().all(has), "G6: a scope does not answer for {must_have:?}");
    check_result(world, &ledger, &body, supervised.into_inner(), &result);
    result.map_err(|error| {
        if error.failures().len() + error.cleanup_failures().len() > 0 {
            parent.iter().for_each(|parent| parent.blame());
        }
        if error.cancelled().is_some() {
            frame.disturb();
        }
        if plan.into_cause { error.into_cause() } else { error.into() }
    })
}

/// G6 and G7.
fn check_result(
    world: &World,
    ledger: &Ledger,
    body: &Member,
    mut failures: Vec<&'static str>,
    result: &Result<(), ScopeError<Stop>>,
) {
    let children = ledger.children.borrow();
    let members = || children.iter().map(|child| &**child).chain([body]);
    let dropped = |child: &&Rc<Member>| child.ending.get() == Ending::Unfinished;
    match result {
        Ok(()) => {
            let mut lost = children.iter().filter(dropped);
            let lost = lost.any(|child| child.frame.own_cancellation() == Belief::No);
            check!(world, !lost, "G6: a scope dropped a child and succeeded");
            check!(world, !ledger.frame.cut.get(), "G6: a scope was cut short and succeeded");
            check!(world, body.ending.get() == Ending::Succeeded, "G6: its body did not succeed");
        }
        Err(error) => {
            let frame = &ledger.frame;
            let was_cut = frame.disturbed.get() || ledger.has_dropped(body);
            let has_failures = error.failures().len() + error.cleanup_failures().len() > 0;
            let was_cancelled = error.cancelled().is_some() && frame.cancellation() > Belief::No;
            check!(world, has_failures || was_cancelled && was_cut, "G4, G7: no cause: {error:?}");
            failures.extend(error.failures().iter().map(Failure::task));
        }
    }
    for &failure in &failures {
        let allowed = |belief| {
            members().any(|it| (it.name, it.ending.get()) == (failure, Ending::Erred(belief)))
        };
        check!(world, allowed(Belief::Yes) || allowed(Belief::Maybe), "G7: an effect is a failure");
    }
    let expected = ledger.failures.borrow();
    failures.retain(|failure| expected.contains(failure));
    if ledger.supervised {
        // The supervisor's come first here, whenever the body failed.
        let body_at = expected.iter().position(|&name| name == body.name);
        if let Some(at) = body_at.filter(|&at| at < failures.len()) {
            failures[at..].rotate_right(1);
        }
    }
    check!(world, failures == *expected, "G7: the failures are {failures:?}, not {expected:?}");
}

impl<'s, 'env> Place<'s, 'env> {
    /// Runs the body or a child, and records what its end means for the scope.
    async fn run_member(&self, member: &Member, steps: &'env Steps) -> Result<(), Stop> {
        let (frame, ledger) = (&member.frame, &self.ledger);
        let escalates = frame.kind == Kind::Scope || !ledger.supervised;
        let result = catch(self.within(frame).run(steps)).await.unwrap_or_else(|panic| {
            member.ending.set(Ending::Panicked);
            if escalates {
                ledger.panicked.set(true);
                ledger.frame.cancel(Belief::Yes);
            }
            resume_unwind(panic)
        });
        frame.is_opaque.set(false);
        let Err(error) = result else {
            member.ending.set(Ending::Succeeded);
            return Ok(());
        };
        let is_failure = frame.would_fail();
        if is_failure == Belief::Yes {
            ledger.failures.borrow_mut().push(member.name);
        }
        member.ending.set(Ending::Erred(is_failure));
        if escalates {
            ledger.frame.cancel(is_failure);
        }
        Err(self.world.failures.inject(self.world.next_id(), error, is_failure == Belief::Yes))
    }

    pub(super) async fn spawn(
        &self,
        steps: &'env Steps,
        background: bool,
        then: Then,
    ) -> Result<(), Stop> {
        let (world, ledger) = (self.world, &self.ledger);
        let frame = Frame::new(Kind::Task, Some(&ledger.frame), Duration::MAX);
        if background {
            frame.cancel(Belief::Maybe);
        }
        let member = Rc::new(Member::new(world, &frame));
        let child = {
            let (place, member, alive) = (self.clone(), member.clone(), Token::new(&ledger.alive));
            let ledger = ledger.clone();
            let queued = world.may_stall("a queued child", move || {
                !background && ledger.running.get() == ledger.limit
            });
            async move {
                drop(queued);
                let ledger = &place.ledger;
                let _running = (!background).then(|| Token::new(&ledger.running));
                check!(world, ledger.running.get() <= ledger.limit, "a scope is over its limit");
                place.run_member(&member, steps).await.map(|()| alive)
            }
        };
        let alive = ledger.alive.get();
        let mut task = match background {
            true => self.scope.spawn_background(member.name, child),
            false => self.scope.spawn(member.name, child),
        };

        if task.is_finished() {
            let excuse = ledger.cleaning_up.get()
                || self.frame.ancestry().any(|frame| frame.own_cancellation() > Belief::No);
            check!(world, excuse, "G11: an open scope refused a child");
            check!(world, ledger.alive.get() < alive, "G11: a refused child was not dropped");
            check!(world, task.await.is_err(), "G11: a refused child has a value");
            self.frame.disturb();
            return Ok(());
        }
        let is_open = !ledger.cleaning_up.get() && ledger.frame.cancellation() < Belief::Yes;
        check!(world, is_open, "G11: a closed scope took a child");
        ledger.children.borrow_mut().push(member.clone());

        match then {
            Then::Drop => return Ok(()),
            Then::Await => {}
            Then::CancelAfter(time) => {
                self.wait(Wait::Sleep(time)).await?;
                frame.cancel(Belief::Yes);
                task.cancel();
            }
        }
        let (id, _waiting) = self.announce(None);
        let awaited = member.clone();
        let _stall = world.may_stall("a join", move || {
            awaited.ending.get() == Ending::Unfinished && awaited.frame.cancellation() < Belief::Yes
        });
        let value = (&mut task).await;
        world.log(id, "joined");
        let succeeded = member.ending.get() == Ending::Succeeded;
        let is_left = value.is_err() && self.frame.ancestry().any(|it| it.is_unwanted_arm.get());
        check!(
            world,
            value.is_ok() == succeeded || is_left,
            "G3: a finished task must yield its value"
        );
        value.map(drop).inspect_err(|_| self.frame.disturb()).map_err(Stop::from)
    }

    pub(super) fn cancel_children(&self) {
        self.ledger.children.borrow().iter().for_each(|child| child.frame.cancel(Belief::Yes));
        self.scope.cancel_children();
    }

    pub(super) fn defer(&self, grace: Duration, steps: &'env Steps) {
        if self.ledger.cleaning_up.get() {
            return;
        }
        let (place, world) = (self.clone(), self.world);
        let (position, deferred) = (self.ledger.unstarted.get(), Token::new(&self.ledger.deferred));
        self.ledger.unstarted.set(position + 1);
        let name = name(world.next_id());
        world.failures.begin_cleanup(name);
        self.scope.defer(name, grace, async move {
            let (ledger, _deferred) = (&place.ledger, deferred);
            ledger.cleaning_up.set(true);
            check!(world, ledger.alive.get() == 0, "G10: cleanup began before the join");
            check!(world, ledger.unstarted.replace(position) == position + 1, "G10: defers' order");
            check!(world, ledger.deferred.get() == position + 1, "G10: defers overlap");
            let frame = Frame::new(Kind::Shield, Some(&ledger.frame), Duration::MAX);
            frame.cancel(Belief::Maybe);
            catch(place.run_cleanup(name, &frame, steps)).await.unwrap_or_else(|panic| {
                ledger.panicked.set(true);
                resume_unwind(panic)
            })
        });
    }

    pub(super) fn own(&self) {
        let (ledger, world, position) = (self.ledger.clone(), self.world, self.ledger.owned.get());
        ledger.owned.set(position + 1);
        self.scope.own(OnDrop(move || {
            let users = ledger.alive.get() + ledger.deferred.get();
            check!(world, users == 0, "G10: an owned value was dropped before its users");
            check!(
                world,
                ledger.owned.replace(position) == position + 1,
                "G10: owned values' order"
            );
        }));
    }
}
