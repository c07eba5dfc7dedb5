//! An adaptive limit in front of a backend that finishes abandoned work.

use crate::{OVERLOADS, SHAPES, USUAL, ms};
use ringfence::observe::Observer;
use ringfence::sync::{AdaptiveLimit, LimitError};
use ringfence::time::{now, sleep, within};
use ringfence::{Cancelled, Runtime, scope, sim};
use ringfence_testkit::{Backend, Patience, Tally, Verdict, exponential, offer, seeds};
use std::cell::Cell;
use std::io;
use std::time::Duration;

async fn call(limit: &AdaptiveLimit, backend: &Backend) -> bool {
    limit.run(backend.call()).await == Ok(Ok(()))
}

/// Offers `phases` to `backend` through a new limit, and runs `meanwhile`.
async fn offer_while(
    backend: &Backend,
    phases: &[(f64, f64)],
    patience: Patience,
    meanwhile: impl AsyncFnOnce(&AdaptiveLimit) -> Result<(), Cancelled>,
) -> Tally {
    let limit = AdaptiveLimit::new();
    let tally = scope("test").fail_fast(async |s| {
        s.spawn("meanwhile", meanwhile(&limit));
        Ok(offer(phases, patience, async || call(&limit, backend).await).await)
    });
    tally.await.unwrap()
}

#[test]
fn without_a_limit_such_a_backend_collapses() {
    sim::run(seeds(1), async || {
        let backend = USUAL.backend();
        let tally = offer(&[(600.0, 4.0)], USUAL.patience, async || backend.call().await.is_ok());
        assert_eq!(tally.await.count(Verdict::Useful, 2.0..4.0), 0);
    });
}

#[test]
fn nine_tenths_of_capacity_stay_useful_and_nothing_is_refused_before_or_two_seconds_after() {
    sim::run(seeds(1), async || {
        for (shape, times) in SHAPES.iter().flat_map(|shape| OVERLOADS.map(|it| (shape, it))) {
            let backend = shape.backend();
            let capacity = backend.capacity();
            let phases = [(capacity * 0.7, 1.0), (capacity * times, 8.0), (capacity * 0.7, 3.0)];
            let tally = offer_while(&backend, &phases, shape.patience, async |_| Ok(())).await;
            // What was sent before the first miss has to drain, and no limit can hasten that.
            let share = tally.share_of(capacity, 5.0..9.0);
            let refused = [0.0..1.0, 11.0..12.0].map(|when| tally.count(Verdict::Refused, when));
            println!("{share:.3} at {times} times {shape:?}");
            assert!(share >= 0.9, "{share} at {times} times {shape:?}");
            assert_eq!(refused, [0, 0], "at {times} times {shape:?}");
        }
    });
}

#[test]
fn the_limit_ends_after_an_overload() {
    sim::run(seeds(2), async || {
        let look = async |limit: &AdaptiveLimit| {
            sleep(ms(2000)).await?;
            assert!(limit.limit().is_some_and(|calls| (10..50).contains(&calls)));
            sleep(ms(6000)).await?;
            assert_eq!(limit.limit(), None);
            Ok(())
        };
        offer_while(&USUAL.backend(), &[(1000.0, 2.0), (350.0, 6.0)], USUAL.patience, look).await;
    });
}

#[test]
fn an_overload_from_the_first_call_on_is_met_even_if_others_have_filled_the_backend() {
    sim::run(seeds(2), async || {
        for others in [0, 200] {
            let backend = USUAL.backend();
            for _ in 0..others {
                _ = within(Duration::from_nanos(1), backend.call()).await;
            }
            let tally = offer_while(&backend, &[(5000.0, 5.0)], USUAL.patience, async |_| Ok(()));
            let share = tally.await.share_of(500.0, 3.0..5.0);
            assert!(share >= 0.9, "{share} behind {others} calls");
        }
    });
}

#[test]
fn a_few_quick_answers_do_not_hide_an_overload() {
    sim::run(seeds(2), async || {
        for times in [1.2, 3.0] {
            let (limit, backend) = (AdaptiveLimit::new(), USUAL.backend());
            let request = async || match sim::random() % 20 {
                0 => {
                    _ = limit.run(sleep(ms(1))).await;
                    false
                }
                _ => call(&limit, &backend).await,
            };
            let phases = [(300.0, 1.0), (530.0 * times, 5.0)];
            let share = offer(&phases, USUAL.patience, request).await.share_of(500.0, 3.0..6.0);
            assert!(share >= 0.9, "{share} at {times} times");
        }
    });
}

#[test]
fn the_limits_of_four_cores_share_one_backend() {
    sim::run(seeds(1), async || {
        for times in [1.2, 4.0] {
            let backend = Backend::new(30, ms(20));
            let limits = [(); 4].map(|()| AdaptiveLimit::new());
            let request = async || call(&limits[sim::random() as usize % 4], &backend).await;
            let tally =
                offer(&[(750.0, 1.0), (1500.0 * times, 5.0)], USUAL.patience, request).await;
            let share = tally.share_of(1500.0, 3.0..6.0);
            assert!(share >= 0.9, "{share} at {times} times");
        }
    });
}

#[test]
fn a_backend_that_loses_most_of_its_speed_stays_useful() {
    sim::run(seeds(2), async || {
        let backend = Backend::new(20, ms(10));
        let slow_down = async |_: &_| sleep(ms(2000)).await.map(|()| backend.work.set(ms(40)));
        let tally = offer_while(&backend, &[(1500.0, 8.0)], USUAL.patience, slow_down).await;
        let share = tally.share_of(500.0, 4.0..8.0);
        assert!(share >= 0.9, "{share}");
    });
}

#[test]
fn two_seconds_after_a_hung_backend_is_back_nothing_is_refused_even_if_it_is_slower() {
    sim::run(seeds(2), async || {
        for (patience, work_after) in [(100, 20), (100, 60), (3000, 20), (3000, 200)] {
            let backend = Backend::new(200, ms(20));
            let hang = async |limit: &AdaptiveLimit| {
                sleep(ms(1000)).await?;
                backend.hangs.set(true);
                sleep(ms(6000)).await?;
                assert_eq!(limit.limit(), Some(0));
                backend.hangs.set(false);
                backend.work.set(ms(work_after));
                Ok(())
            };
            let tally =
                offer_while(&backend, &[(400.0, 13.0)], Patience::Stated(ms(patience)), hang);
            let tally = tally.await;
            let failed = [Verdict::Refused, Verdict::Late].map(|it| tally.count(it, 9.0..13.0));
            assert_eq!(failed, [0, 0], "patience {patience} ms, then {work_after} ms a call");
        }
    });
}

#[test]
fn long_polls_that_run_into_their_deadlines_trigger_nothing() {
    sim::run(seeds(8), async || {
        let (limit, start) = (AdaptiveLimit::new(), now());
        let (answered, given_up) = (Cell::new(0), Cell::new(0));
        let poll = async || -> Result<(), Cancelled> {
            while now() - start < ms(20_000) {
                // Events are frequent, then there are none, and then they are rare.
                let gap = [50, 1_000_000, 2000, 2000][(now() - start).as_secs() as usize / 5];
                let polled = within(ms(500), limit.run(sleep(exponential(ms(gap))))).await;
                (if polled.is_ok() { &answered } else { &given_up }).update(|count| count + 1);
                assert_eq!(limit.limit(), None);
            }
            Ok(())
        };
        let polls = scope("polls").fail_fast(async |s| {
            (0..100).for_each(|_| _ = s.spawn("poll", poll()));
            Ok(())
        });
        polls.await.unwrap();
        assert!(answered.get() > 1000 && given_up.get() > 1000);
    });
}

#[test]
fn a_mix_of_quick_slow_and_hanging_calls_triggers_nothing() {
    sim::run(seeds(8), async || {
        let limit = AdaptiveLimit::new();
        let request = async || {
            let work = [1, 1, 1, 2, 5, 80, 80, 1_000_000][sim::random() as usize % 8];
            let answer = limit.run(sleep(ms(work))).await;
            assert_eq!(limit.limit(), None);
            answer.is_ok()
        };
        let tally = offer(&[(200.0, 3.0), (1000.0, 3.0)], USUAL.patience, request).await;
        assert!(tally.count(Verdict::Late, 0.0..6.0) > 300);
    });
}

#[test]
fn calls_that_are_all_cancelled_at_once_trigger_nothing() {
    sim::run(seeds(2), async || {
        let limit = AdaptiveLimit::new();
        for _ in 0..20 {
            limit.run(sleep(ms(1))).await.unwrap().unwrap();
        }
        let batch = scope("batch").timeout(ms(50)).fail_fast(async |s| {
            (0..100).for_each(|_| _ = s.spawn("call", limit.run(sleep(ms(100)))));
            Ok(())
        });
        assert!(batch.await.is_err());
        assert_eq!(limit.limit(), None);
    });
}

#[test]
fn a_caller_with_no_deadline_is_served_at_once_under_overload() {
    sim::run(seeds(2), async || {
        let backend = USUAL.backend();
        let patient = async |limit: &AdaptiveLimit| {
            sleep(ms(2000)).await?;
            for _ in 0..20 {
                let came = now();
                assert!(call(limit, &backend).await && limit.limit().is_some());
                assert!(now() - came <= ms(100));
            }
            Ok(())
        };
        offer_while(&backend, &[(1500.0, 5.0)], USUAL.patience, patient).await;
    });
}

#[test]
fn a_caller_with_no_deadline_gets_the_next_probe_of_a_hung_backend() {
    sim::run(seeds(2), async || {
        let backend = USUAL.backend();
        let patient = async |limit: &AdaptiveLimit| {
            sleep(ms(500)).await?;
            backend.hangs.set(true);
            sleep(ms(1000)).await?;
            for _ in 0..5 {
                let came = now();
                let _probe = limit.acquire().await.unwrap();
                assert!(limit.limit() == Some(0) && now() - came <= ms(100));
                sleep(ms(110)).await?;
            }
            Ok(())
        };
        offer_while(&backend, &[(400.0, 3.0)], USUAL.patience, patient).await;
    });
}

#[test]
fn a_refusal_says_why_and_is_counted() {
    let observer = Observer::new();
    let runtime = Runtime::builder().simulate(0).observer(&observer).build().unwrap();
    runtime.block_on(async {
        let (limit, backend, refused) = (AdaptiveLimit::new(), USUAL.backend(), Cell::new(0));
        let request = async || {
            let answer = limit.run(backend.call()).await;
            refused.update(|count| count + u64::from(answer == Err(LimitError::Overloaded)));
            answer.is_ok()
        };
        offer(&[(1500.0, 2.0)], USUAL.patience, request).await;
        let snapshot = observer.snapshot(ms(1000)).await.unwrap();
        let scopes = snapshot.cores[0].metrics.scopes.values();
        let counted: u64 = scopes.filter_map(|it| it.refusals.get("backend_overloaded")).sum();
        assert!(counted > 1000);
        assert_eq!(counted, refused.get());
    });
    let error = io::Error::from(LimitError::Overloaded);
    assert_eq!(error.kind(), io::ErrorKind::ResourceBusy);
    assert!(error.to_string().contains("overloaded"));
}
