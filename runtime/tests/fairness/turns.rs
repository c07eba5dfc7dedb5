use crate::{compute_for_ever, ms, us};
use ringfence::sync::Event;
use ringfence::task::{core_busy_time, core_delay, yield_now};
use ringfence::time::{now, sleep, within};
use ringfence::{Cancelled, scope, sim};
use ringfence_testkit::{on_real_backends, on_virtual_clock};
use std::cell::Cell;
use std::time::Duration;

#[test]
fn a_woken_task_waits_for_one_poll_and_not_for_a_round_of_those_that_yield() {
    on_virtual_clock(async || {
        let computed: [Cell<Duration>; 50] = std::array::from_fn(|_| Cell::default());
        let test = scope("test").fail_fast(async |s| {
            for total in &computed {
                s.spawn_background("busy", compute_for_ever(us(200), total));
            }
            sleep(ms(50)).await?;
            let light = s.spawn("light", async {
                for round in 0..100 {
                    let due = now() + us(1000 + round);
                    sleep(due - now()).await?;
                    assert!(now() - due <= us(420), "{:?} late", now() - due);
                }
                Ok::<_, Cancelled>(())
            });
            light.await
        });
        test.await.unwrap();
        let totals = computed.map(Cell::into_inner);
        let (least, most) = (totals.iter().min().unwrap(), totals.iter().max().unwrap());
        assert!(*most - *least <= us(400), "{totals:?}");
    });
}

#[test]
fn tasks_that_yield_are_not_starved_by_those_that_keep_each_other_awake() {
    on_virtual_clock(async || {
        let (computed, began) = (Cell::default(), now());
        let (give, take) = ringfence::sync::channel(1);
        let test = scope("test").fail_fast(async |s| {
            s.spawn_background("yields", compute_for_ever(us(100), &computed));
            s.spawn_background("gives", async {
                while give.send(()).await.is_ok() {}
                Ok(())
            });
            s.spawn_background("takes", async {
                while take.recv().await?.is_some() {
                    sim::compute(us(50));
                }
                Ok(())
            });
            sleep(ms(200)).await
        });
        test.await.unwrap();
        assert!(computed.get() >= (now() - began) / 7, "it got {:?}", computed.get());
    });
}

#[test]
fn a_deadline_fires_in_the_middle_of_a_long_pass() {
    on_virtual_clock(async || {
        let (go, computed) = (Event::new(), Cell::new(0));
        let test = scope("test").timeout(ms(100)).fail_fast(async |s| {
            for _ in 0..1000 {
                s.spawn("heavy", async {
                    go.wait().await?;
                    sim::compute(ms(1));
                    computed.update(|count| count + 1);
                    Ok::<_, Cancelled>(())
                });
            }
            go.set();
            Ok(())
        });
        test.await.unwrap_err();
        assert!((100..=101).contains(&computed.get()), "{} ran", computed.get());
    });
}

#[test]
fn a_paused_pass_runs_every_task_once_before_a_body_that_has_yielded() {
    on_virtual_clock(async || {
        let polls: [Cell<u32>; 100] = std::array::from_fn(|_| Cell::new(0));
        let test = scope("test").fail_fast(async |s| {
            for polls in &polls {
                s.spawn("heavy", async {
                    sim::compute(ms(1));
                    polls.update(|count| count + 1);
                    Ok(())
                });
            }
            yield_now().await?;
            assert!(polls.iter().all(|polls| polls.get() == 1));
            Ok::<_, Cancelled>(())
        });
        test.await.unwrap();
    });
}

#[test]
fn a_scope_that_is_dropped_in_a_paused_pass_leaves_nothing() {
    on_virtual_clock(async || {
        let ran = Cell::new(0);
        let mut test = Box::pin(scope("test").fail_fast(async |s| {
            for _ in 0..100 {
                s.spawn("heavy", async {
                    sim::compute(ms(1));
                    ran.update(|count| count + 1);
                    yield_now().await
                });
            }
            Ok(())
        }));
        while ran.get() < 50 {
            let poll = std::future::poll_fn(|cx| test.as_mut().poll(cx).is_pending().into());
            assert!(poll.await);
            yield_now().await.unwrap();
        }
        assert!(ran.get() < 100);
        drop(test);
        sleep(ms(1)).await.unwrap();
    });
}

#[test]
fn the_core_delay_is_the_time_that_a_task_was_ready_and_not_the_time_that_it_slept() {
    on_virtual_clock(async || {
        let test = scope("test").fail_fast(async |s| {
            let rested = s.spawn("rested", async { sleep(ms(500)).await.map(|()| core_delay()) });
            assert_eq!(rested.await?, Duration::ZERO);
            let began = now();
            for _ in 0..200 {
                s.spawn("heavy", async move {
                    let (delay, waited) = (core_delay(), now() - began);
                    assert!(delay <= waited && waited - delay <= ms(32), "{delay:?} of {waited:?}");
                    sim::compute(ms(1));
                    Ok(())
                });
            }
            Ok::<_, Cancelled>(())
        });
        test.await.unwrap();
        assert_eq!(core_busy_time(), ms(200));
    });
}

#[test]
fn a_real_core_counts_its_busy_time_and_not_its_sleep() {
    on_real_backends(async || {
        let before = core_busy_time();
        within(ms(100), std::future::pending::<()>()).await.unwrap_err();
        assert!(core_busy_time() - before < ms(50));
        // This ends only if computing counts.
        while core_busy_time() - before < ms(5) {}
    });
}
