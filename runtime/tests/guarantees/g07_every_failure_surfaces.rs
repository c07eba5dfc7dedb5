//! G7: whichever way work ends, each failure is returned to a caller or reported, once.

use crate::support::*;
use futures_util::future::join;
use ringfence::task::yield_now;
use ringfence::time::{idle_timeout, sleep, timeout, within};
use ringfence::{Cancelled, QuorumError, ReportKind, Restart, Runtime, Scope, ScopeError};
use ringfence::{scope, shield};
use ringfence_testkit::*;
use std::error::Error;
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{env, iter};

const FULL: &str = "disk full";

/// Runs `test`, which gives what its caller can print. `FULL` must be there, or else in one report.
fn surfaces(backends: Backends, reported_as: Option<ReportKind>, test: impl AsyncFn() -> String) {
    backends.each(|builder| {
        let reports = Arc::new(Mutex::new(Vec::new()));
        let sink = reports.clone();
        let builder = builder.on_report(move |report| sink.lock().unwrap().push(report.clone()));
        run(&builder, async {
            let returned = test().await;
            assert_eq!(returned.contains(FULL), reported_as.is_none(), "{returned}");
        });
        let reports = reports.lock().unwrap();
        let seen = reports.iter().map(|it| (it.kind(), it.to_string().contains(FULL)));
        assert_eq!(
            Vec::from_iter(seen),
            Vec::from_iter(reported_as.zip(Some(true))),
            "{reports:?}"
        );
    });
}

fn is_returned(test: impl AsyncFn() -> String) {
    surfaces(Backends::Every, None, test);
}

fn is_reported(test: impl AsyncFn() -> String) {
    surfaces(Backends::Every, Some(ReportKind::LostError), test);
}

fn is_returned_on_virtual_clock(test: impl AsyncFn() -> String) {
    surfaces(Backends::Simulator, None, test);
}

fn is_reported_on_virtual_clock(test: impl AsyncFn() -> String) {
    surfaces(Backends::Simulator, Some(ReportKind::LostError), test);
}

fn printed<T, E: std::fmt::Display>(result: Result<T, E>) -> String {
    result.map_or_else(|error| format!("{error:#}"), |_| "Ok".to_owned())
}

/// The ways in which work can fail once it has been cancelled.
#[derive(Clone, Copy)]
enum Late {
    Defer,
    Shield,
    Child,
    ShieldInChild,
}

const ALL: [Late; 4] = [Late::Defer, Late::Shield, Late::Child, Late::ShieldInChild];

/// Waits until it is cancelled, and then fails with `FULL`.
async fn fails_late(how: Late) -> Outcome {
    let shielded = async || {
        forever().await.unwrap_err();
        shield("flush", LONG, fail(FULL)).await
    };
    let inner = scope("inner").fail_fast(async |s| {
        match how {
            Late::Defer => s.defer("flush", LONG, fail(FULL)),
            Late::Shield => return Ok(()),
            Late::ShieldInChild => drop(s.spawn("child", shielded())),
            Late::Child => {
                let (tell, told) = futures_channel::oneshot::channel::<()>();
                s.spawn("child", async {
                    shield("work", LONG, async { Outcome::Ok(told.await) }).await?.unwrap_err();
                    fail(FULL).await
                });
                return holding(tell, forever()).await;
            }
        }
        forever().await
    });
    inner.await?;
    shielded().await
}

#[test]
fn a_failure_of_a_child_that_was_stopped_alone_reaches_the_caller() {
    for (how, way) in ALL.into_iter().flat_map(|how| (0..3).map(move |way| (how, way))) {
        is_returned(async || {
            let stopped = job(async |s, _| {
                let task = match way {
                    0 => s.spawn_background("stopped", fails_late(how)),
                    _ => s.spawn("stopped", fails_late(how)),
                };
                settle().await?;
                match way {
                    1 => task.cancel(),
                    2 => s.cancel_children(),
                    _ => {}
                }
                Ok(())
            });
            printed(stopped.await)
        });
    }
}

#[test]
fn it_does_so_through_into_cause_and_to_a_supervisor() {
    is_returned(async || {
        let mut taken = String::new();
        let take =
            |failure: ringfence::Failure<_>| ControlFlow::Continue(taken = failure.to_string());
        let supervised = scope("outer").supervise(take, async |s| {
            let inner = job(async |s, _| {
                s.defer("flush", LONG, fail(FULL));
                forever().await
            });
            s.spawn_background("stopped", async { inner.await.map_err(ScopeError::into_cause) });
            Outcome::Ok(settle().await?)
        });
        supervised.await.unwrap();
        taken
    });
}

#[test]
fn a_stopped_child_that_handles_its_failure_fails_nothing() {
    reporting(&[], async || {
        let handled = job(async |s, _| {
            s.spawn_background("stopped", async {
                fails_late(Late::Defer).await.unwrap_err();
                Outcome::Ok(yield_now().await?)
            });
            Outcome::Ok(settle().await?)
        });
        handled.await.unwrap();
    });
}

#[test]
fn a_timeout_returns_a_failure_that_follows_its_deadline_and_within_reports_it() {
    for how in ALL {
        is_returned_on_virtual_clock(async || printed(timeout(SHORT * 10, fails_late(how)).await));
        is_returned_on_virtual_clock(async || {
            printed(idle_timeout(SHORT * 10, async |_| fails_late(how).await).await)
        });
        is_returned_on_virtual_clock(async || {
            printed(timeout(SHORT * 10, timeout(LONG, fails_late(how))).await)
        });
        is_reported_on_virtual_clock(async || printed(within(SHORT * 10, fails_late(how)).await));
        is_reported_on_virtual_clock(async || {
            printed(within(SHORT * 10, timeout(LONG, fails_late(how))).await)
        });
        is_reported_on_virtual_clock(async || {
            printed(within(SHORT * 10, within(LONG, fails_late(how))).await)
        });
    }
}

#[test]
fn a_failure_from_before_the_deadline_is_reported_with_the_output_that_held_it() {
    let failing = || job(async |s, _| Ok(drop(s.spawn("child", fail(FULL)))));
    is_reported_on_virtual_clock(async || printed(within(SHORT, join(failing(), forever())).await));
    is_reported_on_virtual_clock(async || printed(within(SHORT, join(failing(), foreign())).await));
    is_reported_on_virtual_clock(async || {
        let both = async { Outcome::Ok(join(failing(), forever()).await.0?) };
        printed(timeout(SHORT, both).await)
    });
    is_reported_on_virtual_clock(async || {
        let late = scope("late").timeout(SHORT);
        printed(late.fail_fast(async |_| Outcome::Ok(join(failing(), forever()).await)).await)
    });
}

#[test]
fn into_cause_and_into_failures_report_what_they_leave_unless_it_was_looked_at() {
    let failed = async || {
        let both = job(async |s, _| {
            s.defer("flush", LONG, fail(FULL));
            fail("first").await
        });
        both.await.unwrap_err()
    };
    is_reported(async || failed().await.into_cause().to_string());
    is_reported(async || {
        let error = failed().await;
        let first = error.failures()[0].to_string();
        error.report();
        first
    });
    is_reported(async || failed().await.into_failures()[0].to_string());
    is_returned(async || {
        let error = failed().await;
        let printed = error.cleanup_failures()[0].to_string();
        assert_eq!(error.into_cause().to_string(), "first");
        printed
    });
    is_reported_on_virtual_clock(async || {
        let inner = scope("inner").fail_fast(async |s| {
            s.defer("flush", LONG, fail(FULL));
            forever().await
        });
        printed(within(SHORT, async { inner.await.map_err(ScopeError::into_cause) }).await)
    });
}

#[test]
fn a_failed_job_of_an_incomplete_batch_is_in_the_error_or_reported() {
    let jobs =
        || [true, false].map(async |fails| if fails { fail(FULL).await } else { forever().await });
    let batch = || scope("batch").timeout(SHORT * 10).collect_all(jobs());
    is_returned_on_virtual_clock(async || printed(batch().await));
    is_reported_on_virtual_clock(async || printed(batch().await.map_err(io::Error::from)));
    is_reported_on_virtual_clock(async || {
        printed(within(SHORT * 10, scope("batch").collect_all(jobs())).await)
    });
    is_reported(async || {
        let mut dropped = Box::pin(scope("batch").collect_all(jobs()));
        format!("{:?}", poll_once(dropped.as_mut()).await)
    });
}

#[test]
fn the_failure_of_a_loser_is_reported_unless_failures_are_expected() {
    let replica = async |loser: Option<Option<Late>>| match loser {
        Some(Some(how)) => fails_late(how).await,
        Some(None) => fail(FULL).await,
        None => Ok(settle().await?),
    };
    for loser in iter::once(None).chain(ALL.map(Some)) {
        surfaces(Backends::Every, Some(ReportKind::Tolerated), async || {
            printed(scope("race").race([Some(loser), None].map(replica)).await)
        });
    }
    reporting(&[], async || {
        scope("race").expect_failures().race([Some(None), None].map(replica)).await.unwrap();
    });
    surfaces(Backends::Every, Some(ReportKind::Tolerated), async || {
        let jobs = [Some(Some(Late::Defer)), None].map(replica);
        printed(scope("race").expect_failures().race(jobs).await)
    });
    is_reported(async || {
        let mut dropped = Box::pin(scope("race").race([Some(None), None].map(replica)));
        format!("{:?}", poll_once(dropped.as_mut()).await)
    });
}

#[test]
fn a_stopped_restart_returns_the_failure_of_its_attempt_but_not_one_that_it_had_accepted() {
    let plan = Restart::at_most(3, LONG).backoff(LONG, LONG);
    let stopped = async |is_accepted| {
        let attempt = async |_: &Scope<'_, '_, _>| match is_accepted {
            true => fail(FULL).await,
            false => fails_late(Late::Defer).await,
        };
        let restarts = async { Ok(scope("again").restart(plan, |_| true, attempt).await?) };
        let outer = job(async |s, _| {
            s.spawn_background("stopped", restarts);
            Outcome::Ok(settle().await?)
        });
        outer.await
    };
    is_returned(async || printed(stopped(false).await));
    reporting(&[], async || stopped(true).await.unwrap());
}

#[test]
fn the_error_of_an_optional_child_is_reported_if_nobody_awaits_it() {
    is_reported(async || {
        printed(job(async |s, _| Ok(drop(s.spawn_optional("a", fail(FULL))))).await)
    });
    is_reported(async || {
        let held = job(async |s, _| {
            let _task = s.spawn_optional("a", fail(FULL));
            Outcome::Ok(settle().await?)
        });
        printed(held.await)
    });
    is_returned(async || printed(job(async |s, _| s.spawn_optional("a", fail(FULL)).await?).await));
    reporting(&[], async || {
        job(async |s, _| Ok(s.spawn_optional("told", forever()).cancel())).await.unwrap();
    });
}

#[test]
fn a_failure_in_a_value_that_nobody_awaits_is_reported() {
    is_reported(async || {
        let value = async { Ok(job(async |_, _| fail(FULL).await).await) };
        printed(job(async |s, _| Ok(drop(s.spawn("child", value)))).await)
    });
}

#[test]
fn a_defer_that_overruns_keeps_the_failure_inside_it() {
    on_virtual_clock(async || {
        let overrun = job(async |s, _| Ok(s.defer("last", SHORT * 10, fails_late(Late::Shield))));
        assert!(printed(overrun.await).contains(FULL));
    });
}

#[test]
fn a_report_names_the_type_of_an_error_that_it_cannot_print() {
    struct Opaque;
    let details = Arc::new(Mutex::new(Vec::new()));
    let sink = details.clone();
    let hook = move |report: &ringfence::Report| sink.lock().unwrap().push(report.to_string());
    let borrowed = String::from("borrowed");
    run(&Runtime::builder().on_report(hook), async {
        let unclaimed = job(async |s, _| {
            s.spawn_optional("opaque", async { Err::<(), _>(Opaque) });
            s.spawn_optional("text", async { Err::<(), _>(&*borrowed) });
            Ok(())
        });
        unclaimed.await.unwrap();
    });
    let details = details.lock().unwrap();
    assert!(details[0].starts_with("`job/opaque` failed") && details[0].ends_with("::Opaque\""));
    assert!(details[1].ends_with(": \"borrowed\""), "{details:?}");
}

#[test]
fn with_no_hook_and_no_logger_a_report_is_on_standard_error() {
    const CHILD: &str = "RINGFENCE_TEST_REPORTS";
    if env::var_os(CHILD).is_some() {
        let unclaimed = job(async |s, _| Ok(drop(s.spawn_optional("a", fail("disk\nfull")))));
        return Runtime::new().unwrap().block_on(unclaimed).unwrap();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(env::current_exe().unwrap());
    let output = command.args([&name, "--exact"]).env(CHILD, "1").output().unwrap();
    let line =
        "ringfence: `job/a` failed, and no caller was left to receive the error: \"disk\\nfull\"\n";
    assert_eq!(String::from_utf8_lossy(&output.stderr), line);
}

fn os_error(error: &(dyn Error + 'static)) -> Option<i32> {
    let mut chain = iter::successors(Some(error), |&error| error.source());
    chain.find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error())
}

async fn no_space<E: From<io::Error>>() -> Result<(), E> {
    Err(io::Error::from_raw_os_error(28).into())
}

async fn in_a_child<E: From<io::Error>>() -> ScopeError<E> {
    scope("job").fail_fast(async |s| Ok(drop(s.spawn("child", no_space())))).await.unwrap_err()
}

#[test]
fn the_chain_of_sources_leads_to_the_cause() {
    type Boxed = Box<dyn Error + Send + Sync>;
    on_every_backend(async || {
        let direct = io::Error::from(in_a_child::<io::Error>().await);
        assert_eq!((direct.kind(), os_error(&direct)), (ErrorKind::StorageFull, Some(28)));
        let nested = job(async |_, _| Err::<(), _>(direct)).await.unwrap_err();
        assert_eq!((os_error(&nested), os_error(&nested.failures()[0])), (Some(28), Some(28)));

        assert_eq!(os_error(&*Boxed::from(in_a_child::<io::Error>().await)), Some(28));
        assert_eq!(os_error(&*Boxed::from(in_a_child::<Boxed>().await)), Some(28));
        assert_eq!(os_error(&in_a_child::<Box<dyn Error>>().await), Some(28));
        assert_eq!(os_error(&*anyhow::Error::from(in_a_child::<io::Error>().await)), Some(28));
        assert_eq!(os_error(&*anyhow::Error::from(in_a_child::<anyhow::Error>().await)), Some(28));

        let lost: QuorumError<io::Error> = scope("race").race([no_space()]).await.unwrap_err();
        assert_eq!(os_error(&lost), Some(28));
        let late = scope("late").timeout(SHORT).fail_fast(async |_| sleep(LONG).await).await;
        assert!(late.unwrap_err().source().unwrap().is::<Cancelled>());
    });
}

#[test]
fn children_can_borrow_in_a_scope_of_boxed_errors() {
    async fn count(table: &str) -> Result<usize, Box<dyn Error + Send + Sync>> {
        let counted =
            scope("count").fail_fast(async |s| -> Result<_, Box<dyn Error + Send + Sync>> {
                Ok(s.spawn("rows", async { Ok(table.len()) }).await?)
            });
        Ok(counted.await?)
    }
    on_every_backend(async || assert_eq!(count(&String::from("orders")).await.unwrap(), 6));
}
