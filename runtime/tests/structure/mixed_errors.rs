//! Children and scopes whose error is not the caller's.

use crate::{fail, turns};
use ringfence::time::sleep;
use ringfence::{ScopeError, scope};
use ringfence_testkit::*;
use std::io::{self, ErrorKind};

#[test]
fn a_sleep_runs_beside_an_io_child_and_its_cancellation_is_no_failure() {
    on_every_backend(async || {
        let both = scope("both").fail_fast(async |s| {
            s.spawn_into("long", sleep(LONG));
            s.spawn_into("short", sleep(SHORT)).await?;
            Ok(s.spawn("io", async { fail::<()>("no") }).await?)
        });
        let error = both.await.unwrap_err();
        assert_eq!(Vec::from_iter(error.failures().iter().map(|it| it.task())), ["io"]);
    });
}

/// The first scope compiles only while `io::Error` converts from one kind of `ScopeError` alone.
#[test]
fn a_question_mark_decides_a_scopes_error_and_into_cause_converts_any_other() {
    async fn run() -> io::Result<()> {
        scope("inferred").fail_fast(async |_| Ok(turns(1).await?)).await?;
        let late = scope("late").timeout(SHORT).fail_fast(async |_| sleep(LONG).await);
        Ok(late.await.map_err(ScopeError::into_cause)?)
    }
    on_every_backend(async || assert_eq!(run().await.unwrap_err().kind(), ErrorKind::TimedOut));
}
