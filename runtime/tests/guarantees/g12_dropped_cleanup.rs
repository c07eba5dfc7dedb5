//! G6 and G12: cleanup that foreign code drops is reported at once, and is no success.

use crate::support::*;
use futures_util::future::{ready, select};
use ringfence::task::yield_now;
use ringfence::time::timeout;
use ringfence::{Failure, Fault, Reason, ReportKind, scope, shield};
use ringfence_testkit::*;
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::pin;
use std::task::Poll;

/// Polls `future` once, and drops it as a `select` from elsewhere does.
async fn lose(future: impl Future) {
    select(pin!(future), ready(())).await;
}

async fn with_defer() -> Outcome {
    let inner = scope("inner").fail_fast(async |s| {
        s.defer("flush", LONG, panics("it ran"));
        forever().await
    });
    Ok(inner.await?)
}

#[test]
fn the_nearest_scope_goes_on_and_then_fails_with_the_name_of_the_cleanup() {
    let reports = ["job/child/timeout/inner/flush", "job/unlock", "job/unlock"];
    reporting(&reports.map(|path| (ReportKind::SkippedCleanup, path)), async || {
        let log = Log::default();
        let parent = job(async |s, _| {
            let child = timeout(LONG, async { Outcome::Ok(lose(with_defer()).await) });
            s.spawn("child", child).await?;
            lose(shield("unlock", LONG, forever())).await;
            lose(shield("unlock", LONG, forever())).await;
            yield_now().await?;
            log.run("went on").await
        });
        let error = parent.await.unwrap_err();
        assert_eq!(
            (names(error.cleanup_failures()), log.events()),
            (vec!["flush", "unlock"], vec!["went on"])
        );
        assert!(matches!(error.cleanup_failures()[0].fault(), Fault::Skipped(_)));
        assert_eq!(error.to_string(), "`flush` is cleanup that could not run (and 1 more failure)");
        assert_eq!(cancellation::<()>(Err(error.into_cause())), (Reason::SkippedCleanup, "flush"));
    });
}

#[test]
fn a_supervisor_gets_it_while_it_runs() {
    reporting(&[(ReportKind::SkippedCleanup, "server/request/inner/flush")], async || {
        let log = Log::default();
        let take = |failure: Failure<_>| ControlFlow::Continue(log.note(failure.task()));
        let server = scope("server").supervise(take, async |s| {
            s.spawn("request", async { Outcome::Ok(lose(with_defer()).await) }).await?;
            Ok(wait_until(|| log.events() == ["flush"]).await)
        });
        server.await.unwrap();
    });
}

#[test]
fn it_passes_through_scopes_that_are_dropped_too() {
    for had_seen_it in [false, true] {
        reporting(&[(ReportKind::SkippedCleanup, "job/middle/inner/flush")], async || {
            let middle = scope("middle").fail_fast(async |_| {
                if had_seen_it {
                    lose(with_defer()).await
                } else {
                    with_defer().await?
                }
                forever().await
            });
            let parent = job(async |_, _| {
                let mut middle = pin!(middle);
                for _ in 0..2 {
                    assert!(poll_once(middle.as_mut()).await.is_pending());
                }
                Ok(())
            });
            assert_eq!(names(parent.await.unwrap_err().cleanup_failures()), ["flush"]);
        });
    }
}

#[test]
fn a_defer_that_is_dropped_while_it_runs_is_skipped() {
    reporting(&[(ReportKind::SkippedCleanup, "job/inner/flush")], async || {
        let inner = scope("inner").fail_fast(async |s| Ok(s.defer("flush", LONG, forever())));
        let parent = job(async |_, _| Ok(lose(inner).await));
        assert_eq!(names(parent.await.unwrap_err().cleanup_failures()), ["flush"]);
    });
}

#[test]
fn a_batch_and_a_race_fail_for_it_too() {
    let reports = ["batch/job/inner/flush", "race/job/inner/flush"];
    reporting(&reports.map(|path| (ReportKind::SkippedCleanup, path)), async || {
        let jobs = || [async { Outcome::Ok(lose(with_defer()).await) }];
        let incomplete = scope("batch").collect_all(jobs()).await.unwrap_err();
        assert_eq!(incomplete.cancelled().reason(), Reason::SkippedCleanup);
        assert!(matches!(incomplete.outcomes(), [Some(Ok(()))]));
        let error = scope("race").race(jobs()).await.unwrap_err();
        assert_eq!(error.to_string(), "`flush` is cleanup that could not run");
    });
}

#[test]
fn what_had_no_cleanup_under_way_is_dropped_in_silence() {
    reporting(&[], async || {
        let parent = job(async |_, _| {
            drop(shield("unpolled", LONG, forever()));
            lose(scope("plain").fail_fast(async |_| forever().await)).await;
            let panicking = poll_fn(|_| -> Poll<Outcome> { panic!("its own") });
            assert_eq!(panic_of(shield("panics", LONG, panicking)).await, "its own");
            Ok(())
        });
        parent.await.unwrap();
    });
}
