//! The limit on nesting, which must come before the end of the stack.

use crate::support::*;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use ringfence::time::{sleep, timeout};
use ringfence::{Cancelled, Reason, ScopeError, scope};
use ringfence_testkit::*;
use std::cell::Cell;
use std::thread;

type Nested<'a> = LocalBoxFuture<'a, Result<(), Cancelled>>;

#[derive(Clone, Copy)]
enum Through {
    Bodies,
    Children,
    Timeouts,
}

/// Runs `innermost` inside `levels` scopes.
fn nest(through: Through, levels: u32, innermost: Nested<'_>) -> Nested<'_> {
    if levels == 0 {
        return innermost;
    }
    let inner = async move { nest(through, levels - 1, innermost).await };
    let cause = |result: Result<_, _>| result.map_err(ScopeError::into_cause);
    let level = scope("level");
    match through {
        Through::Bodies => level.fail_fast(async |_| inner.await).map(cause).boxed_local(),
        Through::Children => {
            level.fail_fast(async |s| s.spawn("child", inner).await).map(cause).boxed_local()
        }
        Through::Timeouts => timeout(LONG, inner).boxed_local(),
    }
}

/// 2 MiB is what a new thread gets, and this is usually a debug build.
fn on_a_usual_stack(test: impl AsyncFn(Through) + Sync) {
    let all = [Through::Bodies, Through::Children, Through::Timeouts];
    thread::scope(|threads| {
        let each =
            || all.into_iter().for_each(|through| on_every_backend(async || test(through).await));
        thread::Builder::new().stack_size(2 << 20).spawn_scoped(threads, each).unwrap();
    });
}

#[test]
fn scopes_nest_256_deep_and_endless_recursion_is_an_error() {
    on_a_usual_stack(async |through| {
        nest(through, 256, sleep(SHORT).boxed_local()).await.unwrap();
        for levels in [257, u32::MAX] {
            let refused = nest(through, levels, sleep(SHORT).boxed_local()).await.unwrap_err();
            assert_eq!(refused.reason(), Reason::Nesting);
        }
    });
}

#[test]
fn the_deepest_nest_can_be_cancelled_or_dropped() {
    on_a_usual_stack(async |through| {
        let deep = |levels| nest(through, levels, std::future::pending().boxed_local());
        assert_eq!(cancellation(timeout(SHORT, deep(255)).await).0, Reason::Deadline);
        assert!(poll_once(deep(256).as_mut()).await.is_pending());
    });
}

#[test]
fn the_deepest_scope_still_runs_its_cleanup() {
    on_every_backend(async || {
        let cleaned = Cell::new(false);
        let deepest =
            job(async |s, _| Ok(s.defer("cleanup", LONG, async { Ok(cleaned.set(true)) })));
        nest(Through::Timeouts, 255, deepest.map(|_| Ok(())).boxed_local()).await.unwrap();
        assert!(cleaned.get());
    });
}
