//! Running a program's steps.

use super::plan::{Step, Steps};
use super::scopes::{Ledger, run_scope};
use super::shadow::{Belief, Frame, Kind};
use super::world::{World, check};
use crate::combinators::{join, rewrap, select};
use ringfence::time::{self, sleep, timeout, within};
use ringfence::{Cancelled, Scope, shield};
use ringfence_testkit::poll_once;
use std::cell::Cell;
use std::future::pending;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

/// The payload of the panics that a program asks for.
pub(super) const PLANNED: &str = "a planned panic";

/// An error. Each task's gets a number of its own as the task ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stop(pub u32);

impl From<Cancelled> for Stop {
    fn from(_: Cancelled) -> Stop {
        Stop::default()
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
        let unless = |swallow: bool, result| if swallow { Ok(()) } else { result };
        match step {
            &Step::Wait { wait, swallow } => unless(swallow, self.wait(wait).await)?,
            Step::Fail => return Err(Stop::default()),
            // Unlike `panic!`, this prints nothing.
            Step::Panic => resume_unwind(Box::new(PLANNED)),
            Step::Hang => {
                let _waiting = self.announce(None);
                pending().await
            }
            Step::Resist => {
                let _waiting = self.announce(None);
                sleep(Duration::MAX).await.unwrap_err();
                self.frame.note_cut();
                loop {
                    let _ = sleep(Duration::MAX).await;
                }
            }
            Step::Timeout { budget, steps, swallow } => {
                unless(*swallow, self.bounded(Kind::Timeout, *budget, steps).await)?
            }
            Step::Shield { grace, steps } => {
                return self.bounded(Kind::Shield, *grace, steps).await;
            }
            &Step::Outlive { budget, wait } => {
                let mut wait = Box::pin(self.wait(wait));
                return match within(budget, poll_once(wait.as_mut())).await {
                    Ok(Poll::Ready(result)) => result,
                    Ok(Poll::Pending) => wait.await,
                    Err(_) => {
                        self.frame.disturb();
                        Err(Stop::default())
                    }
                };
            }
            Step::Select(a, b) => return select(run(a), run(b)).await,
            Step::Join(a, b) => {
                let (a, b) = join(run(a), run(b)).await;
                return a.and(b);
            }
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

    /// Runs steps in a timeout or a shield.
    async fn bounded(&self, kind: Kind, time: Duration, steps: &'env Steps) -> Result<(), Stop> {
        let (world, is_shield) = (self.world, kind == Kind::Shield);
        let (started, inner) = (Cell::new(None), Cell::new(None));
        let body = async {
            let budget = if is_shield { Duration::MAX } else { time };
            let frame = Frame::new(kind, Some(&self.frame), budget);
            check!(world, frame.cancellation() < Belief::Yes, "G3, G9: a cancelled body started");
            started.set(Some(frame.clone()));
            inner.set(Some(self.within(&frame).run(steps).await));
            inner.get().unwrap()
        };
        let result =
            if is_shield { shield("shield", time, body).await } else { timeout(time, body).await };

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
        match inner.get() {
            None => {
                check!(world, frame.cancellation() > Belief::No, "G8: dropped, and not cancelled");
                check!(world, result.is_err(), "G6: a {kind:?} dropped its future and succeeded");
            }
            Some(_) if frame.cut.get() => {
                check!(world, result.is_err(), "G6: a {kind:?} was cut short and succeeded");
            }
            Some(inner) if !frame.disturbed.get() => {
                check!(world, result == inner, "G4: a {kind:?} discarded a result");
            }
            Some(_) => {}
        }
        result
    }
}
