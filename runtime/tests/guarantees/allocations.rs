//! What costs no allocation.

use crate::support::*;
use ringfence::observe::stats;
use ringfence::task::yield_now;
use ringfence::time::{idle_timeout, timeout, within};
use ringfence_testkit::*;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator, and the counter allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The allocations of 1,000 rounds, after as many have let the core's tables grow.
async fn allocations(round: impl AsyncFn() -> Outcome) -> u64 {
    let mut before = 0;
    for _ in 0..2 {
        before = ALLOCATIONS.get();
        for _ in 0..1_000 {
            round().await.unwrap();
        }
    }
    ALLOCATIONS.get() - before
}

#[test]
fn a_timeout_that_does_not_fire_allocates_and_submits_nothing() {
    on_real_backends(async || {
        let wait = async || Outcome::Ok(yield_now().await?);
        assert_eq!(allocations(async || timeout(LONG, wait()).await).await, 0);
        assert_eq!(allocations(async || within(LONG, timeout(LONG, wait())).await?).await, 0);
        let idle =
            async || idle_timeout(LONG, async |idle| wait().await.map(|()| idle.reset())).await;
        assert_eq!(allocations(idle).await, 0);
        assert_eq!(stats().operations_started, 0);
        let boxed = async || Box::pin(wait()).await;
        assert_eq!(allocations(boxed).await, 1_000, "the counter counts");
    });
}
