//! G11: a scope takes children only while it is open, and no more at once than its limit.

use crate::support::*;
use ringfence::observe::stats;
use ringfence::time::timeout;
use ringfence::{Reason, Scope, scope, shield};
use ringfence_testkit::*;
use std::cell::{Cell, RefCell};
use std::io;

/// Spawns into a scope that must refuse.
async fn refusal<'s>(s: &'s Scope<'s, '_, io::Error>, log: &'s Log) -> Outcome {
    let task = s.spawn("late", holding(log.on_drop("dropped"), log.run("polled")));
    assert_eq!((log.events(), task.is_finished()), (vec!["dropped"], true));
    task.await.unwrap_err();
    log.run("refused").await
}

#[test]
fn a_cancelled_scope_drops_a_new_child_unpolled() {
    on_every_backend(async || {
        let log = Log::default();
        let cancelled = job(async |s, cancel| {
            cancel();
            refusal(s, &log).await
        });
        cancelled.await.unwrap_err();
        assert_eq!(log.events(), ["dropped", "refused"]);
    });
}

#[test]
fn a_scope_that_is_cleaning_up_drops_a_new_child_unpolled() {
    on_every_backend(async || {
        let log = Log::default();
        job(async |s, _| Ok(s.defer("cleanup", LONG, refusal(s, &log)))).await.unwrap();
        assert_eq!(log.events(), ["dropped", "refused"]);
    });
}

#[test]
fn a_scope_in_which_only_cancelled_children_run_is_not_open() {
    on_every_backend(async || {
        let log = Log::default();
        let closing = job(async |s, _| {
            s.spawn_background("background", async {
                forever().await.unwrap_err();
                shield("last words", LONG, refusal(s, &log)).await
            });
            Ok(())
        });
        closing.await.unwrap();
        assert_eq!(log.events(), ["dropped", "refused"]);
    });
}

#[test]
fn a_child_keeps_the_scope_open_after_the_body_has_ended() {
    fn relay<'s>(s: &'s Scope<'s, '_, io::Error>, runs: &'s Cell<u32>) {
        s.spawn("relay", async {
            runs.update(|count| count + 1);
            Ok(if runs.get() < 1_000 {
                relay(s, runs)
            })
        });
    }
    on_every_backend(async || {
        let runs = Cell::new(0);
        job(async |s, _| Ok(relay(s, &runs))).await.unwrap();
        assert_eq!(runs.get(), 1_000);
    });
}

#[test]
fn a_destructor_that_spawns_into_a_scope_being_dropped_starts_nothing() {
    on_every_backend(async || {
        let mut dropped = Box::pin(job(async |s, _| {
            let spawns = || OnDrop(|| drop(s.spawn("late", panics("it ran"))));
            s.spawn("child", holding(spawns(), forever()));
            holding(spawns(), forever()).await
        }));
        assert!(poll_once(dropped.as_mut()).await.is_pending());
        drop(dropped);
        assert_eq!(stats().tasks, 0);
    });
}

#[test]
fn the_parent_resumes_once_when_every_cause_strikes_together() {
    on_every_backend(async || {
        let log = Log::default();
        let parent = job(async |s, _| {
            let inner = job(async |s, cancel| {
                s.spawn("failing", fail("no"));
                s.spawn("cancelling", async { Ok(cancel()) });
                s.spawn("withdrawing", async { Ok(s.cancel_children()) });
                forever().await
            });
            s.spawn("parent", async {
                inner.await.map(|()| unreachable!()).or_else(|_| Ok(log.note("resumed")))
            });
            Ok(settle().await?)
        });
        parent.await.unwrap();
        assert_eq!(log.events(), ["resumed"]);
    });
}

#[test]
fn children_past_the_limit_queue_unpolled_and_start_in_order() {
    on_every_backend(async || {
        let (started, running) = (&RefCell::new(Vec::new()), &Cell::new(0));
        let limited = scope("limited").limit(1).fail_fast(async |s| {
            let tasks = [0, 1, 2, 3, 4].map(|index| {
                s.spawn("child", async move {
                    started.borrow_mut().push(index);
                    assert_eq!(running.replace(1), 0);
                    settle().await?;
                    Outcome::Ok(running.set(0))
                })
            });
            Ok(tasks[1].cancel())
        });
        limited.await.unwrap();
        assert_eq!(started.take(), [0, 2, 3, 4]);
    });
}

#[test]
fn ready_pushes_back_on_every_producer() {
    on_every_backend(async || {
        let (alive, most, done) = (&Cell::new(0), &Cell::new(0), &Cell::new(0));
        let limited = scope("limited").limit(3).fail_fast(async |s| {
            let produce = async || {
                for _ in 0..5 {
                    s.ready().await?;
                    alive.update(|count| count + 1);
                    most.set(most.get().max(alive.get()));
                    s.spawn("child", async {
                        settle().await?;
                        alive.update(|count| count - 1);
                        Ok(done.update(|count| count + 1))
                    });
                }
                Outcome::Ok(())
            };
            futures_util::future::try_join_all((0..40).map(|_| produce())).await
        });
        limited.await.unwrap();
        assert_eq!((most.get(), done.get()), (3, 200));
    });
}

#[test]
fn waiting_for_room_or_for_a_task_can_time_out_and_be_repeated() {
    on_every_backend(async || {
        let (tell, told) = futures_channel::oneshot::channel();
        let limited = scope("limited").limit(1).fail_fast(async |s| {
            let mut task = s.spawn("child", async { Outcome::Ok(told.await.unwrap()) });
            assert_eq!(cancellation(timeout(SHORT, s.ready()).await).0, Reason::Deadline);
            assert_eq!(cancellation(timeout(SHORT, &mut task).await).0, Reason::Deadline);
            tell.send(7).unwrap();
            s.ready().await?;
            Ok(task.await?)
        });
        assert_eq!(limited.await.unwrap(), 7);
    });
}

#[test]
#[should_panic = "use 1 or more"]
fn a_limit_of_zero_is_refused() {
    let _ = scope("stuck").limit(0);
}
