//! One cell of the matrix: bringing an operation to its moment, and interrupting it there.

use super::{Manner, Moment, Needs, Row, Seen};
use crate::combinators::{join, select};
use ringfence::buf::Pool;
use ringfence::observe::stats;
use ringfence::sync::Event;
use ringfence::task::{check_cancelled, yield_now};
use ringfence::time::now;
use ringfence::{Builder, Cancelled, Reason, ScopeError, scope};
use ringfence_testkit::{LONG, poll_once};
use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake};
use std::time::{Duration, Instant};

type Victim<'a> = Pin<Box<dyn Future<Output = Result<(), ScopeError<io::Error>>> + 'a>>;

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

struct Stage<R> {
    row: R,
    moment: Moment,
    manner: Manner,
    /// Tells the victim's tasks that the moment has come.
    cue: Event,
    sibling_failed: Cell<bool>,
    called: Cell<bool>,
    obliged: Cell<bool>,
    seen: Cell<Seen>,
}

pub(super) fn run<R: Row>(builder: &Builder, moment: Moment, manner: Manner) {
    // A deadline that passes before its moment has come is tried again, later.
    let mut budget = Duration::from_millis(2);
    while !attempt::<R>(builder, moment, manner, budget) {
        budget *= 4;
        assert!(budget < LONG, "the moment never came");
    }
}

/// Returns whether the interruption came at its moment.
fn attempt<R: Row>(builder: &Builder, moment: Moment, manner: Manner, budget: Duration) -> bool {
    let runtime = builder.clone().on_report(|_| {}).build().unwrap();
    let stage = Stage {
        row: runtime.block_on(R::new()),
        moment,
        manner,
        cue: Event::new(),
        sibling_failed: Cell::new(false),
        called: Cell::new(false),
        obliged: Cell::new(false),
        seen: Cell::new(Seen::Nothing),
    };
    if manner == Manner::RuntimeDropped {
        let mut victim = stage.victim(None);
        runtime.block_on(in_scope(async |pool| {
            stage.reach_moment(&mut victim, pool).await;
            if moment == Moment::Racing {
                let _ = poll_once(pin!(stage.oblige(pool))).await;
            }
        }));
        drop(runtime);
        drop(victim);
        stage.row.verify_without_runtime();
        return true;
    }
    runtime.block_on(async {
        let on_time = in_scope(async |pool| stage.perform(pool, budget).await).await;
        let left = stats();
        assert_eq!((left.tasks, left.operations, left.buffers), (0, 0, 0), "G1: left over");
        if !(on_time || stage.called.get()) {
            return false;
        }
        in_scope(async |pool| {
            if R::NEEDS == Needs::OneAct && !stage.obliged.get() {
                stage.oblige(pool).await;
            }
            stage.row.verify(pool, stage.seen.get()).await;
        })
        .await;
        on_time
    })
}

async fn in_scope<T>(body: impl AsyncFnOnce(Pool<'_>) -> T) -> T {
    let scope = scope("stage").timeout(LONG);
    scope.fail_fast(async |s| io::Result::Ok(body(s.pool()).await)).await.unwrap()
}

impl<R: Row> Stage<R> {
    /// A scope with the operation and a sibling.
    fn victim(&self, deadline: Option<Instant>) -> Victim<'_> {
        let builder = deadline.into_iter().fold(scope("victim"), |scope, at| scope.deadline(at));
        Box::pin(builder.fail_fast(async move |s| {
            s.spawn("sibling", async move {
                self.cue.wait().await?;
                self.sibling_failed.set(self.manner == Manner::SiblingFailure);
                if self.sibling_failed.get() { Err(io::Error::other("planned")) } else { Ok(()) }
            });
            s.spawn("operation", self.operate(s.pool()));
            Ok(())
        }))
    }

    async fn operate(&self, pool: Pool<'_>) -> io::Result<()> {
        let mut call = pin!(async {
            self.called.set(true);
            let result = self.row.call(pool).await;
            self.seen.set(match &result {
                Ok(()) => Seen::Success,
                Err(error) if Cancelled::from_io(error).is_some() => Seen::Cancelled,
                Err(error) => panic!("the operation failed: {error}"),
            });
            result
        });
        let mut cue = pin!(self.cue.wait());
        poll_fn(|cx| match self.manner {
            Manner::FutureDropped if cue.as_mut().poll(cx).is_ready() => Poll::Ready(Ok(())),
            // The sibling goes first, whatever the order of the pass.
            Manner::SiblingFailure if self.cue.is_set() && !self.sibling_failed.get() => {
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            _ => call.as_mut().poll(cx),
        })
        .await
    }

    async fn oblige(&self, pool: Pool<'_>) {
        self.obliged.set(true);
        self.row.oblige(pool).await;
    }

    /// Polls the victim until it has made its call, and then lets the driver get on without it. Returns false if the
    /// victim has ended, as it does when its deadline has passed already.
    async fn reach_moment(&self, victim: &mut Victim<'_>, pool: Pool<'_>) -> bool {
        let woken = Arc::new(Woken(AtomicBool::new(false)));
        // A pass pauses when the turn's time is up.
        while !self.called.get() {
            woken.0.store(false, Ordering::Relaxed);
            if victim.as_mut().poll(&mut Context::from_waker(&woken.clone().into())).is_ready() {
                return false;
            }
        }
        if self.moment == Moment::BeforeSubmission {
            return true;
        }
        for _ in 0..4 {
            yield_now().await.unwrap();
        }
        if self.moment == Moment::Completed {
            let peer = async {
                loop {
                    match R::NEEDS {
                        Needs::Draining => self.oblige(pool).await,
                        _ => pending().await,
                    }
                }
            };
            let completion = async {
                while !woken.0.load(Ordering::Relaxed) && self.seen.get() == Seen::Nothing {
                    yield_now().await.expect("it never completed");
                }
            };
            if R::NEEDS == Needs::OneAct {
                self.oblige(pool).await;
            }
            select(completion, peer).await;
        }
        true
    }

    async fn perform(&self, pool: Pool<'_>, budget: Duration) -> bool {
        let deadline = (self.manner == Manner::Deadline).then(|| now() + budget);
        let mut victim = self.victim(deadline);
        if !self.reach_moment(&mut victim, pool).await {
            return false;
        }
        let on_time = deadline.is_none_or(|deadline| now() < deadline);
        let mut peer = pin!(async {
            if self.moment == Moment::Racing && on_time {
                self.oblige(pool).await;
            }
        });
        let peer_is_done = poll_once(peer.as_mut()).await.is_ready();
        let peer = async {
            if !peer_is_done {
                peer.await;
            }
        };

        match deadline {
            // This fires the deadline without giving the driver a turn.
            Some(deadline) => while (now(), check_cancelled().unwrap()).0 < deadline {},
            None if self.manner == Manner::ScopeDropped => {
                drop(victim);
                peer.await;
                return true;
            }
            None => self.cue.set(),
        }
        let victim = async { (victim.await, stats().operations) };
        let ((result, in_flight), ()) = join(victim, peer).await;
        if !self.obliged.get() {
            assert_eq!(in_flight, 0, "G1: the scope returned before its operation");
        }
        if on_time {
            self.check_result(result);
        }
        on_time
    }

    fn check_result(&self, result: Result<(), ScopeError<io::Error>>) {
        match self.manner {
            Manner::FutureDropped => return result.unwrap(),
            Manner::Deadline => {
                assert_eq!(result.unwrap_err().cancelled().unwrap().reason(), Reason::Deadline);
            }
            _ => {
                let error = result.unwrap_err();
                let tasks: Vec<_> = error.failures().iter().map(|it| it.task()).collect();
                assert_eq!(tasks, ["sibling"], "G7");
            }
        }
        match (self.moment, self.seen.get()) {
            (_, Seen::Nothing) => panic!("G3: the operation was dropped, and not told"),
            (Moment::Completed, seen) if R::ANSWER_STANDS => assert_eq!(seen, Seen::Success, "G4"),
            (Moment::BeforeSubmission | Moment::InFlight, seen) if R::NEEDS != Needs::Nothing => {
                assert_eq!(seen, Seen::Cancelled, "G6");
            }
            _ => {}
        }
    }
}
