//! `collect_all`.

use crate::{Gauge, Log, fail, forever, ms, on_virtual_clock, panic_of, turns};
use ringfence::time::sleep;
use ringfence::{CancelHandle, Cancelled, Reason, scope};
use ringfence_testkit::{SHORT, on_every_backend, run, with_epoll};
use std::io;
use std::time::Duration;

#[test]
fn outcomes_are_in_input_order_and_a_failure_stops_nobody() {
    on_every_backend(async || {
        let job = async |index: usize| {
            turns(2 * (4 - index)).await.unwrap();
            if index % 2 == 1 { Err(index) } else { Ok(index) }
        };
        let outcomes = scope("all").collect_all((0..4).map(job)).await.unwrap();
        assert_eq!(outcomes, [Ok(0), Err(1), Ok(2), Err(3)]);
        assert_eq!(scope("none").collect_all((0..0).map(job)).await.unwrap(), []);
    });
}

#[test]
fn cancellation_keeps_what_had_finished_and_marks_the_rest() {
    on_every_backend(async || {
        let handle = CancelHandle::new();
        let job = async |index| match index {
            0 => Ok("whole"),
            1 => fail("broken"),
            2 => forever().await,
            3 => forever().await.or(Ok("half, passed off as whole")),
            4 => std::future::pending().await,
            _ => {
                turns(3).await?;
                handle.cancel();
                Ok("just in time")
            }
        };
        let all = scope("all").cancel_on(&handle).collect_all((0..6).map(job));
        let incomplete = all.await.unwrap_err();
        assert_eq!(
            incomplete.to_string(),
            "`all` was cancelled on request (jobs started: 6, finished: 3, failed: 1, the first with: broken)"
        );
        let outcomes = incomplete.into_outcomes().into_iter();
        let outcomes = Vec::from_iter(outcomes.map(|outcome| outcome.map(Result::ok)));
        assert_eq!(
            outcomes,
            [Some(Some("whole")), Some(None), None, None, None, Some(Some("just in time"))]
        );
    });
}

#[test]
fn a_deadline_leaves_the_jobs_that_never_started_in_the_iterator() {
    on_virtual_clock(async || {
        let mut inputs = 1..100;
        let jobs = inputs.by_ref().map(async |id| sleep(ms(100)).await.map(|()| id));
        let all = scope("all").timeout(ms(250)).limit(2).collect_all(jobs);
        let incomplete = all.await.unwrap_err();
        assert_eq!(incomplete.cancelled().reason(), Reason::Deadline);
        assert_eq!(
            incomplete.outcomes(),
            [Some(Ok(1)), Some(Ok(2)), Some(Ok(3)), Some(Ok(4)), None, None]
        );
        assert_eq!(inputs.next(), Some(7));
    });
}

#[test]
fn an_endless_iterator_or_no_budget_is_never_complete() {
    on_every_backend(async || {
        for budget in [Duration::ZERO, SHORT] {
            let jobs = std::iter::repeat_with(|| turns(0));
            let incomplete = scope("all").timeout(budget).collect_all(jobs).await.unwrap_err();
            assert!(incomplete.outcomes().is_empty() || !budget.is_zero());
            assert_eq!(io::Error::from(incomplete).kind(), io::ErrorKind::TimedOut);
        }
    });
}

async fn peak_of_live_futures(jobs: usize) -> usize {
    let alive = Gauge::default();
    let futures = (0..jobs).map(|index| {
        let alive = alive.enter();
        async move {
            let _alive = alive;
            turns(usize::from(index < 1000) * 3).await?;
            Ok::<_, Cancelled>(index)
        }
    });
    let outcomes = scope("all").limit(100).collect_all(futures).await.unwrap();
    assert!(outcomes.into_iter().eq((0..jobs).map(Ok)));
    alive.peak.get()
}

#[test]
fn a_limit_pulls_jobs_lazily() {
    on_every_backend(async || assert_eq!(peak_of_live_futures(2000).await, 100));
}

#[test]
fn a_million_jobs_at_limit_100_keep_100_futures_alive() {
    let test = async || assert_eq!(peak_of_live_futures(1_000_000).await, 100);
    with_epoll(|builder| run(&builder, test()));
}

#[test]
fn a_panic_resumes_after_the_other_jobs_have_stopped() {
    on_every_backend(async || {
        let log = Log::default();
        let job =
            async |name| if name == "bad" { panic!("bug") } else { log.hang::<()>(name).await };
        assert_eq!(panic_of(scope("all").collect_all(["slow", "bad"].map(job))).await, "bug");
        assert_eq!(log.take(), ["slow stopped"]);
    });
}
