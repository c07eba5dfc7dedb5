//! hyper's executor and timer, tied to a scope.

use super::poll_on_wake::PollOnWake;
use hyper::rt;
use ringfence::time::{now, sleep_until};
use ringfence::{Cancelled, Local, Spawner};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

/// hyper's executor and timer, for those who drive hyper's connections themselves over an
/// [`Adapter`](crate::Adapter). Its tasks and sleeps belong to one scope, whoever starts them.
///
/// Once that scope is closing, tasks are dropped unpolled and sleeps never end. It is `Send`, as
/// hyper demands, and panics if it is used on another thread.
#[derive(Clone, Debug)]
pub struct Executor(Local<Spawner>);

impl Executor {
    /// Ties hyper's tasks and sleeps to `scope`.
    #[must_use]
    pub fn new(scope: &Spawner) -> Executor {
        Executor(Local::new(scope.clone()))
    }
}

impl<F: Future + 'static> rt::Executor<F> for Executor {
    fn execute(&self, future: F) {
        // hyper learns of a refusal from the drop.
        let _ = self.0.spawn("hyper", async { _ = future.await });
    }
}

impl rt::Timer for Executor {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn rt::Sleep>> {
        Sleep::boxed(&self.0, now().checked_add(duration))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn rt::Sleep>> {
        Sleep::boxed(&self.0, Some(deadline))
    }

    fn now(&self) -> Instant {
        now()
    }

    fn reset(&self, sleep: &mut Pin<Box<dyn rt::Sleep>>, deadline: Instant) {
        match sleep.as_mut().downcast_mut_pin::<Sleep>() {
            Some(own) => own.get_mut().deadline = Some(deadline),
            None => *sleep = self.sleep_until(deadline),
        }
    }
}

/// hyper moves a deadline for each request. That only changes a field here: the alarm stays where
/// it was, and is set again if it rings too early.
struct Sleep {
    /// `None` is never.
    deadline: Option<Instant>,
    alarm: Option<(Instant, PollOnWake<Alarm>)>,
    scope: Local<Spawner>,
}

type Alarm = Local<Pin<Box<dyn Future<Output = Result<(), Cancelled>>>>>;

impl Sleep {
    fn boxed(scope: &Local<Spawner>, deadline: Option<Instant>) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(Sleep { deadline, alarm: None, scope: scope.clone() })
    }
}

impl rt::Sleep for Sleep {}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let sleep = self.get_mut();
        while let Some(deadline) = sleep.deadline {
            sleep.alarm.take_if(|(at, _)| *at > deadline);
            let set = || (deadline, PollOnWake::new(alarm(&sleep.scope, deadline)));
            let (at, alarm) = sleep.alarm.get_or_insert_with(set);
            let (is_due, rang) = (*at == deadline, ready!(Pin::new(alarm).poll(cx)));
            sleep.alarm = None;
            match rang {
                Ok(()) if is_due => return Poll::Ready(()),
                Ok(()) => {}
                Err(_) => sleep.deadline = None,
            }
        }
        Poll::Pending
    }
}

fn alarm(scope: &Spawner, at: Instant) -> Alarm {
    let ringing = scope.run(sleep_until(at));
    Local::new(Box::pin(async { ringing.await? }))
}
