//! What costs no allocation.

use crate::support::*;
use ringfence::observe::stats;
use ringfence::scope;
use ringfence::task::yield_now;
use ringfence::time::{idle_timeout, timeout, within};
use ringfence_testkit::*;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    /// The size of the largest so far.
    static LARGEST: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator, and the counter allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LARGEST.set(LARGEST.get().max(layout.size()));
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

#[test]
fn a_scope_with_children_allocates_nothing() {
    if cfg!(ringfence_sanitize) {
        return skip("under a sanitizer no allocation is used again");
    }
    on_real_backends(async || {
        let round = async || {
            let all = scope("all").timeout(LONG).fail_fast(async |s| {
                let tasks = [1, 2, 3].map(|number| s.spawn("kept", async move { Ok(number) }));
                s.spawn("dropped", async { Outcome::Ok(yield_now().await?) });
                for task in tasks {
                    task.await?;
                }
                Ok(())
            });
            Ok(all.await?)
        };
        assert_eq!(allocations(round).await, 0);
    });
}

#[test]
fn nor_do_children_that_are_many_and_large_or_aligned_to_16_bytes() {
    if cfg!(ringfence_sanitize) {
        return skip("under a sanitizer no allocation is used again");
    }
    async fn hundred<T: Copy>(held: T) -> Outcome {
        let all = scope("all").fail_fast(async |s| {
            for _ in 0..100 {
                s.spawn("child", async move { Outcome::Ok(_ = std::hint::black_box(held)) });
            }
            Ok(())
        });
        Ok(all.await?)
    }
    on_real_backends(async || {
        assert_eq!(allocations(async || hundred(1_u128).await).await, 0);
        assert_eq!(allocations(async || hundred([1_u8; 1536]).await).await, 0);
    });
}

/// More than a receive buffer, and less than a list of the rounds below would take, at a word each.
const SMALL: usize = 32 * 1024;

#[test]
fn resets_of_an_idle_timer_do_not_pile_up_within_a_poll() {
    on_every_backend(async || {
        let resetting = idle_timeout(LONG, async |idle| {
            LARGEST.set(0);
            (0..10_000).for_each(|_| idle.reset());
            Outcome::Ok(LARGEST.get())
        });
        assert!(resetting.await.unwrap() < SMALL);
    });
}

#[test]
fn queued_children_that_were_cancelled_do_not_pile_up_and_the_rest_keep_their_order() {
    on_every_backend(async || {
        let log = Log::default();
        let limited = scope("limited").limit(1).fail_fast(async |s| {
            let running = s.spawn("running", forever());
            s.spawn("first", log.run("first"));
            LARGEST.set(0);
            for round in 0..5_000 {
                let queued = s.spawn("queued", log.run("cancelled"));
                if round == 2_500 {
                    s.spawn("second", log.run("second"));
                }
                queued.cancel();
                queued.await.unwrap_err();
            }
            s.spawn("third", log.run("third"));
            running.cancel();
            Ok(LARGEST.get())
        });
        assert!(limited.await.unwrap() < SMALL);
        assert_eq!(log.events(), ["first", "second", "third"]);
    });
}

#[test]
fn waiting_in_line_allocates_nothing() {
    if cfg!(ringfence_sanitize) {
        return skip("under a sanitizer no allocation is used again");
    }
    on_virtual_clock(async || {
        let one = ringfence::sync::Mutex::new(());
        let count = allocations(async || {
            let waiting = scope("waiting").fail_fast(async |s| {
                for _ in 0..40 {
                    s.spawn("waiter", async {
                        let _held = one.lock().await?;
                        Ok(yield_now().await?)
                    });
                }
                Ok(())
            });
            waiting.await.map_err(ringfence::ScopeError::into_cause)
        });
        assert_eq!(count.await, 0);
    });
}
