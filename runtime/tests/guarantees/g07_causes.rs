//! G7: errors keep their cause.

use crate::support::*;
use futures_util::FutureExt;
use ringfence::observe::stats;
use ringfence::sync::Event;
use ringfence::time::timeout;
use ringfence::{Failure, Fault, Reason, ReportKind, ScopeError, scope, shield};
use ringfence_testkit::*;
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;

/// Fails later than any task that does not wait, and is not told of a cancellation meanwhile.
async fn fail_late(message: &str) -> Outcome {
    shield("work", LONG, settle()).await?;
    fail(message).await
}

#[test]
fn every_failure_is_kept_with_its_name_first_cause_first() {
    on_every_backend(async || {
        let failed = job(async |s, _| {
            s.spawn("second", fail_late("later"));
            s.spawn("first", async { Err::<(), _>(ErrorKind::NotFound.into()) });
            Ok(())
        });
        let error = failed.await.unwrap_err();
        let order: Vec<_> = error.failures().iter().map(Failure::task).collect();
        assert_eq!((order, error.cancelled()), (vec!["first", "second"], None));
        assert_eq!(error.to_string(), "`first` failed: entity not found (and 1 more failure)");
        let error = io::Error::from(error);
        assert_eq!(error.kind(), ErrorKind::NotFound);
        let inside = error.downcast::<ScopeError<io::Error>>().unwrap();
        assert_eq!(inside.into_cause().kind(), ErrorKind::NotFound);
    });
}

#[test]
fn a_deadline_that_came_first_is_the_cause_and_a_later_failure_is_kept() {
    on_every_backend(async || {
        let late = scope("late").timeout(SHORT / 5).fail_fast(async |s| {
            s.spawn("told", forever());
            s.spawn("untold", async {
                shield("work", LONG, async {
                    Outcome::Ok(wait_until(|| stats().tasks == 1).await)
                })
                .await?;
                fail("its own").await
            });
            Ok(())
        });
        let error = late.await.unwrap_err();
        assert_eq!(
            (names(error.failures()), names(error.after_cancel())),
            (vec!["untold"], vec!["told"])
        );
        assert_eq!(error.into_cause().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn what_a_task_returns_once_told_is_kept_apart() {
    on_every_backend(async || {
        let failed = job(async |s, _| {
            s.spawn("echo", forever());
            s.spawn("reworded", forever().then(|_| fail("the connection broke")));
            Ok(s.spawn("cause", fail("no")).await?)
        });
        let error = failed.await.unwrap_err();
        assert_eq!(names(error.failures()), ["cause"]);
        assert_eq!(names(error.after_cancel()), ["echo", "job", "reworded"]);
    });
}

#[test]
fn a_body_that_was_not_told_keeps_its_failure_though_a_child_was() {
    on_every_backend(async || {
        let failed = job(async |s, _| {
            s.spawn("echo", forever());
            s.spawn("cause", fail("no"));
            fail_late("its own").await
        });
        assert_eq!(names(failed.await.unwrap_err().failures()), ["cause", "job"]);
    });
}

#[test]
fn failures_of_cleanup_are_kept_apart_and_can_be_the_only_cause() {
    on_every_backend(async || {
        let both = job(async |s, _| {
            s.defer("cleanup", LONG, fail("cannot flush"));
            fail("the cause").await
        });
        let error = both.await.unwrap_err();
        assert_eq!(
            (names(error.failures()), names(error.cleanup_failures())),
            (vec!["job"], vec!["cleanup"])
        );
        assert_eq!(error.into_cause().to_string(), "the cause");
        let alone = job(async |s, _| Ok(s.defer("cleanup", LONG, fail("cannot flush"))));
        assert_eq!(alone.await.unwrap_err().into_cause().to_string(), "cannot flush");
    });
}

#[test]
fn an_inner_and_an_outer_failure_of_the_same_turn_can_both_be_seen() {
    on_every_backend(async || {
        for under_a_timeout in [false, true] {
            let (tell, told) = futures_channel::oneshot::channel::<()>();
            let inner = job(async |s, _| {
                s.spawn("inner", told.then(|_| fail("inner error")));
                forever().await
            });
            let inner = async { Outcome::Ok(inner.await?) };
            let outer = job(async |s, _| {
                s.spawn("nested", async {
                    if under_a_timeout { timeout(LONG, inner).await } else { inner.await }
                });
                settle().await?;
                s.spawn("outer", holding(tell, fail("outer error")));
                Ok(())
            });
            let failures = outer.await.unwrap_err().into_failures();
            let said: Vec<_> = failures.iter().map(ToString::to_string).collect();
            let inner = "`nested` failed: `inner` failed: inner error";
            assert_eq!(said, ["`outer` failed: outer error", inner]);
        }
    });
}

#[test]
fn a_shield_that_overruns_keeps_the_failures_inside_it() {
    on_every_backend(async || {
        let (tell, told) = futures_channel::oneshot::channel::<()>();
        let inner = job(async |s, _| {
            s.spawn("flush", async {
                shield("last", LONG, told.map(|_| Outcome::Ok(()))).await?;
                fail("disk full").await
            });
            holding(tell, forever()).await
        });
        let mut seen = None;
        let cancelled = timeout(SHORT, async {
            seen = shield("cleanup", SHORT, async { Outcome::Ok(inner.await?) }).await.err();
            Outcome::Ok(())
        });
        cancelled.await.unwrap_err();
        let said = seen.unwrap().to_string();
        assert_eq!(said, "`cleanup` ran out of time (and 1 more failure)");
    });
}

#[test]
fn a_panic_resumes_in_the_parent_after_the_join() {
    on_every_backend(async || {
        let (log, (client, _server)) = (Log::default(), pair().await);
        let panicking = job(async |s, _| {
            s.spawn("sibling", holding(log.on_drop("sibling"), client.recv(s.pool())));
            s.defer("cleanup", LONG, log.run("cleanup"));
            settle().await?;
            Ok(drop(s.spawn("panicking", panics("boom"))))
        });
        assert_eq!(panic_of(panicking).await, "boom");
        assert_eq!((log.events(), stats().operations), (vec!["sibling", "cleanup"], 0));
    });
}

#[test]
fn a_panic_with_a_read_in_flight_and_one_in_a_destructor_are_both_seen() {
    reporting(&[(ReportKind::Panic, "job/destructor")], async || {
        let (client, _server) = pair().await;
        let panicking = job(async |s, _| {
            s.spawn("destructor", holding(OnDrop(|| panic!("second")), foreign()));
            s.spawn("reading", async {
                let mut recv = std::pin::pin!(client.recv(s.pool()));
                assert!(poll_once(recv.as_mut()).await.is_pending());
                settle().await?;
                panics("first").await
            });
            Ok(())
        });
        assert_eq!(panic_of(panicking).await, "first");
        assert_eq!(stats().operations, 0);
    });
}

#[test]
fn an_error_that_a_panic_displaces_is_reported() {
    reporting(&[(ReportKind::LostError, "job/failing")], async || {
        let panicking = job(async |s, _| {
            s.spawn("failing", fail("no")).await.unwrap_err();
            panics("boom").await
        });
        assert_eq!(panic_of(panicking).await, "boom");
    });
}

#[test]
fn failures_in_a_scope_that_is_dropped_before_it_can_return_them_are_reported() {
    let expected = [
        (ReportKind::SkippedCleanup, "job/linger"),
        (ReportKind::LostError, "job/failing"),
        (ReportKind::Panic, "job/panicking"),
    ];
    reporting(&expected, async || {
        let mut joining = Box::pin(job(async |s, _| {
            s.spawn("failing", fail("no"));
            s.spawn("panicking", forever().then(|_| panics("boom")));
            shield("linger", LONG, forever()).await
        }));
        for _ in 0..3 {
            assert!(poll_once(joining.as_mut()).await.is_pending());
        }
    });
}

#[test]
fn a_supervisor_takes_errors_and_panics_and_the_others_go_on() {
    on_every_backend(async || {
        let (mut taken, both_failed) = (Vec::new(), Event::new());
        let take = |failure: Failure<io::Error>| {
            taken.push((failure.to_string(), matches!(failure.fault(), Fault::Panic(_))));
            ControlFlow::Continue(())
        };
        let supervised = scope("supervised").supervise(take, async |s| {
            let survivor = s.spawn("survivor", async { Ok(both_failed.wait().await?) });
            s.spawn("a", fail("no")).await.unwrap_err();
            s.spawn("b", panics("boom")).await.unwrap_err();
            both_failed.set();
            Ok(survivor.await?)
        });
        supervised.await.unwrap();
        assert_eq!(taken, [("`a` failed: no".into(), false), ("`b` panicked: boom".into(), true)]);
    });
}

#[test]
fn a_supervisor_that_breaks_or_panics_escalates() {
    on_every_backend(async || {
        let escalated = scope("supervised").supervise(ControlFlow::Break, async |s| {
            s.spawn("failing", fail("no"));
            assert_eq!(cancellation(forever().await), (Reason::Failure, "supervised"));
            Ok(())
        });
        assert_eq!(names(escalated.await.unwrap_err().failures()), ["failing"]);
        let broken = scope("supervised").supervise(
            |_| panic!("supervisor"),
            async |s| {
                s.spawn("failing", fail("no"));
                forever().await
            },
        );
        assert_eq!(panic_of(broken).await, "supervisor");
    });
}

#[test]
fn a_supervisor_sees_neither_the_body_nor_the_echoes_of_a_cancellation() {
    on_every_backend(async || {
        let supervised = scope("body").supervise(
            |failure| panic!("it saw {failure}"),
            async |s| {
                s.spawn("echo", forever());
                fail("no").await
            },
        );
        assert_eq!(names(supervised.await.unwrap_err().failures()), ["body"]);
    });
}

#[test]
fn an_overrun_is_the_same_cancellation_whichever_way_it_becomes_an_io_error() {
    on_every_backend(async || {
        for convert in [io::Error::from, ScopeError::into_cause] {
            let overran = scope("job").fail_fast(async |s| {
                s.defer("stuck", SHORT, forever());
                Ok(())
            });
            let error = convert(overran.await.unwrap_err());
            assert_eq!(cancellation::<()>(Err(error)), (Reason::Deadline, "stuck"));
        }
    });
}

#[test]
fn the_message_has_the_causes_that_an_error_shows_only_on_request() {
    #[derive(Debug)]
    struct Chain;
    impl std::fmt::Display for Chain {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str(if f.alternate() { "loading: no disk" } else { "loading" })
        }
    }
    on_every_backend(async || {
        let error = scope("load").fail_fast(async |_| Err::<(), _>(Chain)).await.unwrap_err();
        assert_eq!(error.to_string(), "`load` failed: loading: no disk");
    });
}
