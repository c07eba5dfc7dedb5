//! G6: a scope returns `Ok` only if nothing in it failed or was cut short.

use crate::support::*;
use ringfence::buf::Pool;
use ringfence::time::{idle_timeout, sleep, timeout, within};
use ringfence::{Reason, scope, shield};
use ringfence_net::TcpStream;
use ringfence_testkit::*;
use std::io::ErrorKind;
use std::ops::ControlFlow;

async fn read_carelessly(stream: &TcpStream, pool: Pool<'_>) -> Outcome<usize> {
    let mut total = 0;
    while let Ok(Some(buf)) = stream.recv(pool).await {
        total += buf.len();
    }
    Ok(total)
}

#[test]
fn half_a_response_cannot_pass_as_whole() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        client.send_all("half").await.unwrap();
        with_pool(async |pool| {
            let read = || read_carelessly(&server, pool);
            let own = || scope("own").timeout(SHORT);
            assert_eq!(cancellation(timeout(SHORT, read()).await).1, "timeout");
            assert_eq!(cancellation(within(SHORT, read()).await).1, "within");
            assert_eq!(
                cancellation(idle_timeout(SHORT, async |_| read().await).await).1,
                "idle_timeout"
            );
            assert_eq!(cancellation(own().fail_fast(async |_| read().await).await).1, "own");
            let in_a_child = own().fail_fast(async |s| Ok(drop(s.spawn("child", read()))));
            assert_eq!(cancellation(in_a_child.await).1, "own");
            Ok(())
        })
        .await;
    });
}

#[test]
fn the_cancellation_of_an_ancestor_fails_every_scope_on_the_way() {
    on_every_backend(async || {
        let mut seen = Vec::new();
        let outer = scope("outer").timeout(SHORT).fail_fast(async |_| {
            let middle = timeout(LONG, async {
                let inner = job(async |_, _| Ok(forever().await.is_ok())).await;
                Outcome::Ok(seen.push(cancellation(inner)))
            });
            let middle = middle.await;
            Outcome::Ok(seen.push(cancellation(middle)))
        });
        let outer = outer.await;
        seen.push(cancellation(outer));
        assert_eq!(seen, [(Reason::Deadline, "outer"); 3]);
    });
}

#[test]
fn a_failed_child_fails_the_scope_though_nobody_awaits_it() {
    on_every_backend(async || {
        let required = job(async |s, _| Ok(drop(s.spawn("required", fail("no")))));
        assert_eq!(names(required.await.unwrap_err().failures()), ["required"]);
        let background = job(async |s, _| {
            s.spawn_background("background", fail("no"));
            forever().await
        });
        assert_eq!(names(background.await.unwrap_err().failures()), ["background"]);
    });
}

#[test]
fn a_task_that_was_dropped_fails_the_scope() {
    on_every_backend(async || {
        let waiting = job(async |s, cancel| {
            s.spawn("foreign", foreign());
            Ok(cancel())
        });
        assert_eq!(cancellation(waiting.await), (Reason::Request, "job"));
        let refused = job(async |s, cancel| {
            cancel();
            Ok(drop(s.spawn("refused", async { Ok(()) })))
        });
        assert_eq!(cancellation(refused.await), (Reason::Request, "job"));
        let queued = scope("queued").limit(1).timeout(SHORT).fail_fast(async |s| {
            s.spawn("running", shield("work", LONG, sleep(SHORT * 2)));
            Ok(drop(s.spawn("queued", async { Ok(()) })))
        });
        assert!(queued.await.unwrap_err().cancelled().is_some());
    });
}

#[test]
fn a_spawn_refused_after_the_body_has_ended_fails_the_scope() {
    on_every_backend(async || {
        let late = job(async |s, cancel| {
            let withdrawn = s.spawn("withdrawn", async { Ok(cancel()) });
            withdrawn.cancel();
            s.spawn("spawner", async {
                ringfence::shield("linger", LONG, settle()).await?;
                Ok(drop(s.spawn("refused", async { Ok(()) })))
            });
            Ok(())
        });
        assert_eq!(cancellation(late.await), (Reason::Request, "job"));
    });
}

#[test]
fn a_cancellation_that_cut_nothing_short_is_no_failure() {
    on_every_backend(async || {
        job(async |_, cancel| Ok(cancel())).await.unwrap();
        timeout(SHORT, shield("work", LONG, sleep(SHORT * 2))).await.unwrap();
    });
}

#[test]
fn an_inner_timeout_that_was_handled_does_not_count() {
    on_every_backend(async || {
        let handled = job(async |s, _| {
            let child = s.spawn("child", async { Ok(within(SHORT, foreign()).await.is_err()) });
            Ok(timeout(SHORT, forever()).await.is_err() && child.await?)
        });
        assert!(handled.await.unwrap());
    });
}

#[test]
fn the_error_of_an_optional_child_is_a_value() {
    on_every_backend(async || {
        let optional = job(async |s, _| {
            s.spawn_optional("ignored", async { Err::<(), _>("of another type") });
            Ok(s.spawn_optional("slow", timeout(SHORT, forever())).await?.unwrap_err().kind())
        });
        assert_eq!(optional.await.unwrap(), ErrorKind::TimedOut);
        let hanging = scope("page")
            .timeout(SHORT)
            .fail_fast(async |s| Outcome::Ok(drop(s.spawn_optional("hangs", forever()))));
        assert_eq!(cancellation(hanging.await), (Reason::Deadline, "page"));
    });
}

#[test]
fn a_failure_that_a_supervisor_took_does_not_count() {
    on_every_backend(async || {
        let supervised = scope("supervised").supervise(
            |_| ControlFlow::Continue(()),
            async |s| Ok(s.spawn("failing", fail("no")).await.unwrap_err().reason()),
        );
        assert_eq!(supervised.await.unwrap(), Reason::Failure);
    });
}

#[test]
fn after_cancel_children_the_body_goes_on_and_succeeds() {
    on_every_backend(async || {
        let first_wins = scope("race").limit(2).fail_fast(async |s| {
            let losers = [
                s.spawn("told", forever()),
                s.spawn("dropped", foreign()),
                s.spawn("queued", forever()),
            ];
            settle().await?;
            s.cancel_children();
            for loser in losers {
                assert_eq!(cancellation(loser.await), (Reason::Request, "race"));
            }
            Ok(s.spawn("later", async { Ok(sleep(SHORT).await.is_ok()) }).await?)
        });
        assert!(first_wins.await.unwrap());
    });
}

#[test]
fn cancel_children_never_masks_an_earlier_cause() {
    on_every_backend(async || {
        let deadline = scope("late").timeout(SHORT).fail_fast(async |s| {
            s.spawn("child", async {
                shield("linger", LONG, sleep(SHORT * 4)).await?;
                forever().await
            });
            shield("linger", LONG, sleep(SHORT * 2)).await?;
            Ok(s.cancel_children())
        });
        assert_eq!(cancellation(deadline.await), (Reason::Deadline, "late"));
        let failure = job(async |s, _| {
            s.spawn("failing", fail("no")).await.unwrap_err();
            Ok(s.cancel_children())
        });
        assert_eq!(names(failure.await.unwrap_err().failures()), ["failing"]);
    });
}
