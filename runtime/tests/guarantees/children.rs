//! Children of every size and alignment, and those that a panic leaves in a pass.

use crate::support::*;
use ringfence::Runtime;
use ringfence::task::yield_now;
use ringfence_testkit::*;
use std::cell::Cell;
use std::fmt::Debug;
use std::hint::black_box;
use std::marker::PhantomPinned;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::{future, ptr, thread};

/// Yields its value at the second poll. It must stay in one aligned place until it is dropped.
struct Placed<'a, T> {
    value: T,
    place: Cell<usize>,
    drops: &'a Cell<usize>,
    _pinned: PhantomPinned,
}

impl<T> Placed<'_, T> {
    /// Returns whether this is the first look.
    fn check_place(&self) -> bool {
        let here = black_box(ptr::from_ref(self));
        let before = self.place.replace(here.addr());
        assert!(here.is_aligned() && [0, here.addr()].contains(&before));
        before == 0
    }
}

impl<T: Copy> Future for Placed<'_, T> {
    type Output = Outcome<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome<T>> {
        if self.check_place() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(Ok(self.value))
    }
}

impl<T> Drop for Placed<'_, T> {
    fn drop(&mut self) {
        self.check_place();
        self.drops.update(|drops| drops + 1);
    }
}

/// Children with this value are awaited, left alone, cancelled and refused.
async fn exercise<T: Copy + PartialEq + Debug>(value: T) {
    let drops = &Cell::new(0);
    let child = || Placed { value, place: Cell::new(0), drops, _pinned: PhantomPinned };
    let all = job(async |s, cancel| {
        for _ in 0..3 {
            let kept = [s.spawn("kept", child()), s.spawn("kept", child())];
            s.spawn("left", child());
            s.spawn("cancelled", child()).cancel();
            for task in kept {
                assert_eq!(task.await?, value);
            }
        }
        cancel();
        Ok(s.spawn("refused", child()).await.map(drop)?)
    });
    Box::pin(all).await.unwrap_err();
    assert_eq!(drops.get(), 13);
}

#[test]
fn a_child_of_any_layout_stays_in_place_and_is_dropped_once() {
    #[derive(Clone, Copy, Debug, PartialEq)]
    #[repr(align(256))]
    struct Aligned<T>(T);
    on_every_backend(async || {
        exercise(()).await;
        exercise(7_u8).await;
        // The same size in two alignments.
        exercise([7_u64; 2]).await;
        exercise(7_u128).await;
        exercise(Aligned(())).await;
        exercise(Aligned(7_u8)).await;
        exercise([7_u8; 960]).await;
        exercise([7_u8; 8000]).await;
    });
}

#[test]
fn a_child_may_have_no_size_at_all() {
    on_every_backend(async || {
        let all = job(async |s, _| {
            let child = future::poll_fn(|_| Poll::Ready(Ok(())));
            assert_eq!(size_of_val(&child), 0);
            let never = s.spawn("never", future::pending::<Outcome>());
            never.cancel();
            Ok((s.spawn("empty", child).await.is_ok(), never.await.is_ok()))
        });
        assert_eq!(all.await.unwrap(), (true, false));
    });
}

#[test]
fn room_for_many_children_is_not_built_on_the_stack() {
    if cfg!(ringfence_sanitize) {
        return skip("a sanitizer multiplies the use of stack");
    }
    let spawn_many = || {
        let all = job(async |s, _| {
            Ok((0..1_000).for_each(|_| drop(s.spawn("child", async { Ok(yield_now().await?) }))))
        });
        Runtime::new().unwrap().block_on(all).unwrap();
    };
    in_own_process(|| {
        thread::Builder::new().stack_size(64 * 1024).spawn(spawn_many).unwrap().join().unwrap();
    });
}

#[test]
fn a_panic_out_of_a_pass_drops_the_children_that_were_still_to_run() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("waker");
        }
    }
    on_real_backends(async || {
        let (log, waker) = (Log::default(), Waker::from(Arc::new(Panics)));
        let all = job(async |s, _| {
            // The end of this child calls the waker, from the scope's own code.
            let first = pin!(s.spawn("first", log.run("first")));
            assert!(first.poll(&mut Context::from_waker(&waker)).is_pending());
            let rest =
                [(); 2].map(|()| s.spawn("rest", holding(log.on_drop("dropped"), log.run("ran"))));
            let _meddle = OnDrop(|| {
                rest[0].cancel();
                s.spawn("late", holding(log.on_drop("dropped"), log.run("ran")));
            });
            foreign().await
        });
        assert_eq!(panic_of(all).await, "waker");
        assert_eq!(log.events(), ["first", "dropped", "dropped", "dropped"]);
    });
}

/// If each call walked over all the earlier children, this would take an hour.
#[test]
fn cancelling_and_spawning_in_a_loop_that_never_yields_is_linear() {
    with_epoll(|builder| {
        run(&builder, async {
            let told = std::cell::Cell::new(0);
            let restless = job(async |s, _| {
                for _ in 0..300_000 {
                    s.cancel_children();
                    s.spawn("child", async {
                        told.update(|told| {
                            told + u32::from(ringfence::task::check_cancelled().is_err())
                        });
                        Ok(())
                    });
                }
                Ok(())
            });
            restless.await.unwrap();
            assert_eq!(told.get(), 299_999);
        });
    });
}
