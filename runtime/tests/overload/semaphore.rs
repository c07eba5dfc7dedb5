//! A semaphore as the bottleneck.

use crate::{OVERLOADS, SHAPES, USUAL, ms};
use ringfence::sync::Semaphore;
use ringfence::time::{now, sleep, within};
use ringfence::{Cancelled, scope, sim};
use ringfence_testkit::{Backend, Patience, Verdict, offer, seeds};
use std::cell::{Cell, RefCell};
use std::time::Duration;

/// Holds a permit for the time of a call.
async fn work(permits: &Semaphore, backend: &Backend) -> bool {
    let Ok(_permit) = permits.acquire().await else { return false };
    sleep(backend.next_work()).await.is_ok()
}

#[test]
fn nine_tenths_of_capacity_stay_useful() {
    sim::run(seeds(1), async || {
        for (shape, times) in SHAPES.iter().flat_map(|shape| OVERLOADS.map(|it| (shape, it))) {
            let (permits, backend) = (Semaphore::new(shape.workers), shape.backend());
            let phases = [(backend.capacity() * times, 4.0)];
            let tally = offer(&phases, shape.patience, async || work(&permits, &backend).await);
            let share = tally.await.share_of(backend.capacity(), 0.0..4.0);
            println!("{share:.3} at {times} times {shape:?}");
            assert!(share >= 0.9, "{share} at {times} times {shape:?}");
        }
    });
}

#[test]
fn strict_order_is_kept_on_request_and_by_a_single_permit_whatever_it_costs() {
    sim::run(seeds(1), async || {
        for (permits, workers) in [(Semaphore::in_order(10), 10), (Semaphore::new(1), 1)] {
            let (backend, order) = (Backend::new(workers, USUAL.work), Order::default());
            let phases = [(backend.capacity() * 3.0, 2.0)];
            let tally = offer(&phases, USUAL.patience, async || order.work(&permits).await).await;
            assert_eq!(*order.passed_at.borrow(), []);
            assert!(tally.share_of(backend.capacity(), 1.0..1.8) < 0.5);
        }
    });
}

/// Notes when a permit goes to a caller who came before another that already has had one.
#[derive(Default)]
struct Order {
    arrivals: Cell<u64>,
    latest_served: Cell<u64>,
    passed_at: RefCell<Vec<std::time::Instant>>,
}

impl Order {
    async fn work(&self, permits: &Semaphore) -> bool {
        self.arrivals.update(|count| count + 1);
        let (number, came) = (self.arrivals.get(), now());
        let Ok(_permit) = permits.acquire().await else { return false };
        // Those that are granted at one instant may run in any order.
        if number < self.latest_served.get() && came != now() {
            self.passed_at.borrow_mut().push(now());
        }
        let served = sleep(Duration::from_micros(1)).await;
        self.latest_served.update(|latest| latest.max(number));
        served.is_ok() && sleep(USUAL.work).await.is_ok()
    }
}

#[test]
fn nobody_is_passed_below_capacity_or_two_seconds_after_an_overload() {
    sim::run(seeds(4), async || {
        let (permits, order, start) = (Semaphore::new(10), Order::default(), now());
        let phases = [(400.0, 5.0), (1500.0, 2.0), (350.0, 6.0)];
        let tally = offer(&phases, USUAL.patience, async || order.work(&permits).await).await;
        let passed = order.passed_at.take().into_iter().map(|at| (at - start).as_secs_f64());
        let (during, outside): (Vec<_>, Vec<_>) = passed.partition(|at| (5.0..9.0).contains(at));
        assert!(during.len() > 10);
        assert_eq!(outside, [0.0; 0]);
        assert_eq!(tally.count(Verdict::Late, 9.0..13.0), 0);
    });
}

#[test]
fn work_that_hangs_now_and_then_changes_no_order() {
    sim::run(seeds(4), async || {
        let (permits, order) = (Semaphore::new(10), Order::default());
        let request = async || match sim::random() % 50 {
            0 => {
                let _permit = permits.acquire().await;
                sleep(Duration::MAX).await.is_ok()
            }
            _ => order.work(&permits).await,
        };
        let tally = offer(&[(350.0, 10.0)], USUAL.patience, request).await;
        assert!(tally.count(Verdict::Late, 0.0..10.0) > 30);
        assert_eq!(*order.passed_at.borrow(), []);
    });
}

#[test]
fn a_waiter_with_no_deadline_or_a_far_one_or_many_permits_to_take_is_not_starved() {
    sim::run(seeds(4), async || {
        let (permits, backend) = (Semaphore::new(10), USUAL.backend());
        let longest = Cell::new(Duration::ZERO);
        let patient = async |budget: Duration, count: usize| -> Result<(), Cancelled> {
            for _ in 0..20 {
                sleep(ms(130)).await?;
                let came = now();
                drop(within(budget, permits.acquire_many(count)).await??);
                longest.update(|longest| longest.max(now() - came));
            }
            Ok(())
        };
        let tally = scope("test").fail_fast(async |s| {
            s.spawn("no deadline", patient(Duration::MAX, 1));
            s.spawn("far deadline", async {
                sleep(ms(300)).await?;
                patient(ms(5000), 1).await
            });
            s.spawn("many", patient(ms(500), 3));
            let request = async || work(&permits, &backend).await;
            Ok(offer(&[(1500.0, 5.0)], Patience::Stated(ms(100)), request).await)
        });
        assert!(tally.await.unwrap().share_of(500.0, 1.0..5.0) >= 0.9);
        assert!(longest.get() <= ms(110), "{:?}", longest.get());
    });
}
