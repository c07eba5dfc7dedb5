//! Stopping the work behind another crate's future.

use futures_channel::oneshot;
use ringfence::time::{sleep, timeout};
use ringfence::{Fault, on_cancel, scope};
use ringfence_testkit::*;
use std::cell::Cell;
use std::future::pending;
use std::io;
use std::pin::pin;

#[test]
fn the_action_can_wait_and_see_the_future_end_before_the_cancellation_comes_out() {
    on_every_backend(async || {
        let ((answer, query), seen) = (oneshot::channel(), Cell::new(None));
        let query = on_cancel("query", LONG, query, async |query| {
            sleep(SHORT).await?;
            answer.send("stopped").unwrap();
            seen.set(query.await.ok());
            io::Result::Ok(())
        });
        assert_eq!(timeout(SHORT, query).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert_eq!(seen.get(), Some("stopped"));
    });
}

#[test]
fn the_action_does_not_run_for_a_future_that_ended_or_never_began() {
    on_every_backend(async || {
        let ended = on_cancel("ended", LONG, async { 7 }, async |_| -> io::Result<()> { panic!() });
        assert_eq!(ended.await.unwrap(), 7);
        let late = timeout(SHORT, async {
            sleep(LONG).await.unwrap_err();
            on_cancel("late", LONG, async { panic!() }, async |_| -> io::Result<()> { panic!() })
                .await
        });
        assert_eq!(late.await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    });
}

#[test]
fn a_failure_of_the_action_is_kept() {
    on_every_backend(async || {
        let request = scope("request").timeout(SHORT).fail_fast(async |_| {
            let refused = async |_: std::pin::Pin<&mut _>| Err(io::Error::other("refused"));
            on_cancel("query", LONG, pending::<()>(), refused).await
        });
        let error = request.await.unwrap_err();
        assert!(format!("{error:#}").contains("refused"), "{error:#}");
    });
}

#[test]
fn an_action_that_a_drop_skips_fails_the_scope() {
    with_every_backend(|builder| {
        run(&builder.on_report(|_| {}), async {
            let request = scope("request").fail_fast(async |_| {
                let query = on_cancel("query", LONG, pending::<()>(), async |_| io::Result::Ok(()));
                assert!(poll_once(pin!(query)).await.is_pending());
                io::Result::Ok(())
            });
            let error = request.await.unwrap_err();
            assert!(matches!(error.cleanup_failures()[0].fault(), Fault::Skipped(_)));
        });
    });
}
