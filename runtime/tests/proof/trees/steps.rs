//! Running a program's steps.

use super::failures::{Stop, name};
use super::plan::{Step, Steps};
use super::scopes::{Ledger, run_scope};
use super::shadow::{Belief, Frame, Kind, OnDrop};
use super::world::{World, check};
use crate::combinators::{catch, join, rewrap, select};
use ringfence::task::yield_now;
use ringfence::time::{self, sleep, timeout, within};
use ringfence::{Scope, scope, select, shield};
use ringfence_testkit::poll_once;
use std::cell::Cell;
use std::future::pending;
use std::mem;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Bound {
    Timeout,
    Within,
    Shield,
}

/// A result that the program holds. Unless it is passed on, the program has received it.
struct Kept<'a>(&'a World, &'a Rc<Frame>, Result<(), Stop>);

impl Kept<'_> {
    fn take(&mut self) -> Result<(), Stop> {
        mem::replace(&mut self.2, Ok(()))
    }
}

impl Drop for Kept<'_> {
    fn drop(&mut self) {
        if let Err(error) = &self.2 {
            self.0.failures.handle(self.1, error);
        }
    }
}

/// Where steps run.
#[derive(Clone)]
pub(super) struct Place<'s, 'env> {
    pub world: &'env World,
    pub scope: &'s Scope<'s, 'env, Stop>,
    pub ledger: Rc<Ledger>,
    pub frame: Rc<Frame>,
}

impl<'s, 'env> Place<'s, 'env> {
    pub(super) fn within(&self, frame: &Rc<Frame>) -> Place<'s, 'env> {
        Place { frame: frame.clone(), ..self.clone() }
    }

    pub(super) fn run(
        self,
        steps: &'env Steps,
    ) -> Pin<Box<dyn Future<Output = Result<(), Stop>> + 's>> {
        Box::pin(async move {
            for step in steps {
                if let Some(expected) = self.frame.effective_deadline() {
                    check!(self.world, time::deadline() == expected, "G9: the effective deadline");
                }
                self.step(step).await?;
            }
            Ok(())
        })
    }

    async fn step(&self, step: &'env Step) -> Result<(), Stop> {
        let run = |steps| self.clone().run(steps);
        let failures = &self.world.failures;
        let unless = |swallow: bool, result| match result {
            Err(error) if swallow => {
                failures.handle(&self.frame, &error);
                Ok(())
            }
            result => result,
        };
        match step {
            &Step::Wait { wait, swallow } => unless(swallow, self.wait(wait).await)?,
            Step::Fail => return Err("a planned error".into()),
            // Unlike `panic!`, this prints nothing.
            Step::Panic => resume_unwind(Box::new(failures.inject_panic(self.world.next_id()))),
            Step::Hang => {
                let _waiting = self.announce(None);
                pending().await
            }
            Step::Resist { sleeps } => {
                let _waiting = self.announce(None);
                sleep(Duration::MAX).await.unwrap_err();
                self.frame.note_cut();
                loop {
                    let _ = if *sleeps { sleep(Duration::MAX).await } else { yield_now().await };
                }
            }
            Step::Timeout { budget, steps, swallow } => {
                unless(*swallow, self.bounded(Bound::Timeout, *budget, steps).await)?
            }
            Step::Within { budget, steps } => {
                return self.bounded(Bound::Within, *budget, steps).await;
            }
            Step::Shield { grace, steps } => {
                return self.bounded(Bound::Shield, *grace, steps).await;
            }
            &Step::Outlive { budget, wait } => {
                let mut wait = Box::pin(self.wait(wait));
                return match within(budget, poll_once(wait.as_mut())).await {
                    Ok(Poll::Ready(result)) => result,
                    Ok(Poll::Pending) => wait.await,
                    Err(cancelled) => {
                        self.frame.disturb();
                        Err(cancelled.into())
                    }
                };
            }
            Step::Select(a, b) => return select(run(a), run(b)).await,
            Step::Join(a, b) => {
                let kept = async |steps| {
                    Kept(
                        self.world,
                        &self.frame,
                        run(steps).await.inspect_err(|it| failures.keep(it)),
                    )
                };
                let (mut a, mut b) = join(kept(a), kept(b)).await;
                return a.take().and_then(|()| b.take());
            }
            Step::OwnSelect(a, b) => return self.own_select([a, b]).await,
            Step::Race(a, b) => return self.race([a, b]).await,
            Step::Rewrap(steps) => return rewrap(run(steps)).await,
            Step::Scope(plan) => unless(
                plan.swallow,
                Box::pin(run_scope(self.world, Some(&self.frame), plan)).await,
            )?,
            Step::Spawn { steps, background, then } => {
                return self.spawn(steps, *background, *then).await;
            }
            Step::Defer { grace, steps } => self.defer(*grace, steps),
            Step::Own => self.own(),
            Step::CancelChildren => self.cancel_children(),
            Step::CancelScope => self.ledger.cancel(),
        }
        Ok(())
    }

    /// Runs steps as a `defer`, a shield or a job, whose error is a failure unless it was told.
    pub(super) async fn run_failing(
        &self,
        frame: &Rc<Frame>,
        steps: &'env Steps,
    ) -> Result<(), Stop> {
        let result = self.within(frame).run(steps).await;
        let (id, is_certain) = (self.world.next_id(), frame.would_fail() == Belief::Yes);
        result.map_err(|error| self.world.failures.inject(id, error, is_certain))
    }

    /// Runs steps as the cleanup `name`.
    pub(super) async fn run_cleanup(
        &self,
        name: &'static str,
        frame: &Rc<Frame>,
        steps: &'env Steps,
    ) -> Result<(), Stop> {
        let result = catch(self.run_failing(frame, steps)).await;
        if !frame.cut.get() {
            self.world.failures.end_cleanup(name);
        }
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// A frame for an arm or a job, which may lose.
    fn contender(&self) -> Rc<Frame> {
        let frame = Frame::new(Kind::Timeout, Some(&self.frame), Duration::MAX);
        frame.cancel(Belief::Maybe);
        frame
    }

    async fn own_select(&self, [a, b]: [&'env Steps; 2]) -> Result<(), Stop> {
        let (frames, world) = ([self.contender(), self.contender()], self.world);
        frames[1].is_unwanted_arm.set(true);
        let is_decided = Cell::new(false);
        let arm = async |frame, steps| {
            let result = self.within(frame).run(steps).await;
            if let (false, Err(error)) = (is_decided.replace(true), &result) {
                // The winner's output is kept while the loser is joined.
                world.failures.keep(error);
            }
            result
        };
        let selected = catch(async {
            select! {
                result = arm(&frames[0], a) => result,
                    late result => drop(Kept(world, &self.frame, result)),
                result = arm(&frames[1], b) => result,
            }
        });
        // Also if it is dropped while it joins its arms, having seen a cancellation.
        let disturbed = OnDrop(|| self.frame.disturb());
        let selected = selected.await;
        drop(disturbed);
        let selected = selected.unwrap_or_else(|panic| resume_unwind(panic));
        frames.iter().for_each(|frame| frame.joined.set(true));
        world.check_joined(&frames[0]);
        check!(
            world,
            selected.is_ok() || self.frame.cancellation() > Belief::No,
            "a `select!` failed"
        );
        selected?
    }

    async fn race(&self, jobs: [&'env Steps; 2]) -> Result<(), Stop> {
        let (world, name) = (self.world, name(self.world.next_id()));
        let jobs = jobs.map(async |steps| self.run_failing(&self.contender(), steps).await);
        let disturbed = OnDrop(|| self.frame.disturb());
        let result = catch(scope(name).race(jobs)).await;
        let skipped = world.failures.answer_for_skipped(name);
        drop(disturbed);
        let result = result.unwrap_or_else(|panic| resume_unwind(panic));
        check!(
            world,
            skipped.is_empty() || result.is_err(),
            "G6: a race skipped cleanup and succeeded"
        );
        result.inspect_err(|_| self.frame.blame()).map_err(Stop::from)
    }

    /// Runs steps in a timeout or a shield.
    async fn bounded(&self, bound: Bound, time: Duration, steps: &'env Steps) -> Result<(), Stop> {
        let (world, is_shield) = (self.world, bound == Bound::Shield);
        let (kind, name) =
            (if is_shield { Kind::Shield } else { Kind::Timeout }, name(world.next_id()));
        let (started, inner) = (Cell::new(None), Cell::new(None));
        let body = async {
            let budget = if is_shield { Duration::MAX } else { time };
            let frame = Frame::new(kind, Some(&self.frame), budget);
            check!(world, frame.cancellation() < Belief::Yes, "G3, G9: a cancelled body started");
            started.set(Some(frame.clone()));
            let result = if is_shield {
                world.failures.begin_cleanup(name);
                self.run_cleanup(name, &frame, steps).await
            } else {
                self.within(&frame).run(steps).await
            };
            if let Err(error) = &result
                && !is_shield
                && frame.cancellation() < Belief::Yes
            {
                // The join may be a wait.
                world.failures.keep(error);
            }
            inner.set(Some(result.is_ok()));
            result
        };
        let result = match bound {
            Bound::Timeout => timeout(time, body).await,
            Bound::Within => within(time, body).await.unwrap_or_else(|why| Err(why.into())),
            Bound::Shield => shield(name, time, body).await.inspect_err(|_| self.frame.blame()),
        };

        let frame = started.take();
        if inner.get().is_none() || is_shield && result.is_err() {
            self.frame.disturb();
        }
        let Some(frame) = frame else {
            let excuse = time.is_zero() && !is_shield || self.frame.cancellation() > Belief::No;
            check!(world, excuse && result.is_err(), "a {kind:?} never started");
            return result;
        };
        world.check_joined(&frame);
        frame.is_opaque.set(bound == Bound::Within || inner.get().is_none());
        let was_replaced = result.as_ref().is_err_and(|error| error.is::<ringfence::Cancelled>());
        match inner.get() {
            None => {
                check!(world, frame.cancellation() > Belief::No, "G8: dropped, and not cancelled");
                check!(world, result.is_err(), "G6: a {kind:?} dropped its future and succeeded");
            }
            Some(_) if frame.cut.get() => {
                check!(world, result.is_err(), "G6: a {kind:?} was cut short and succeeded");
            }
            Some(was_ok) if !frame.disturbed.get() => {
                let stands = result.is_ok() == was_ok && (!was_replaced || frame.blamed.get());
                check!(world, stands, "G4: a {kind:?} discarded a result");
            }
            Some(_) => {}
        }
        result
    }
}
