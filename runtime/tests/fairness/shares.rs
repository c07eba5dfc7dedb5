use crate::{compute_for_ever, ms, us};
use ringfence::observe::Observer;
use ringfence::task::yield_now;
use ringfence::time::{now, sleep};
use ringfence::{Cancelled, Runtime, ScopeError, scope, sim};
use ringfence_testkit::{LONG, on_every_backend, on_virtual_clock};
use std::cell::Cell;
use std::time::Duration;

type Total = Cell<Duration>;

/// A scope whose `tasks` compute until they are cancelled.
async fn busy(weight: u32, tasks: usize, step: Duration, total: &Total) -> Result<(), Cancelled> {
    let name = if weight == 1 { "light" } else { "heavy" };
    let busy = scope(name).weight(weight).fail_fast(async |s| {
        (0..tasks).for_each(|_| drop(s.spawn("busy", compute_for_ever(step, total))));
        Ok(())
    });
    busy.await.map_err(ScopeError::into_cause)
}

#[track_caller]
fn assert_ratio(one: &Total, other: &Total, expected: f64) {
    let ratio = one.get().div_duration_f64(other.get());
    assert!((ratio / expected - 1.0).abs() < 0.05, "the ratio is {ratio}, and not {expected}");
}

#[test]
fn two_busy_scopes_get_the_core_by_weight_whatever_their_tasks() {
    for (light_step, heavy_step) in [(us(200), us(200)), (us(10), us(700)), (us(900), us(20))] {
        on_virtual_clock(async || {
            let (light, heavy) = Default::default();
            let test = scope("test").fail_fast(async |s| {
                s.spawn_background("light", busy(1, 100, light_step, &light));
                s.spawn_background("heavy", busy(4, 1, heavy_step, &heavy));
                sleep(ms(400)).await?;
                assert_ratio(&heavy, &light, 4.0);
                assert!(light.get() + heavy.get() > ms(300), "the core was left idle");
                Ok::<_, Cancelled>(())
            });
            test.await.unwrap();
        });
    }
}

#[test]
fn what_has_no_weight_counts_as_one_scope_of_100() {
    on_virtual_clock(async || {
        let (rest, less, more) = Default::default();
        let test = scope("test").fail_fast(async |s| {
            s.spawn_background("less", busy(25, 50, us(200), &less));
            s.spawn_background("more", busy(400, 1, us(200), &more));
            yield_now().await?;
            (0..200)
                .for_each(|_| drop(s.spawn_background("rest", compute_for_ever(us(200), &rest))));
            sleep(ms(1000)).await?;
            assert_ratio(&rest, &less, 4.0);
            assert_ratio(&more, &rest, 4.0);
            Ok::<_, Cancelled>(())
        });
        test.await.unwrap();
    });
}

#[test]
fn weighted_scopes_inside_one_divide_its_share() {
    on_virtual_clock(async || {
        let (outside, first, second) = Default::default();
        let tenant = scope("tenant").weight(3).fail_fast(async |s| {
            s.spawn("first", busy(1000, 30, us(200), &first));
            s.spawn("second", busy(2000, 1, us(200), &second));
            Ok(())
        });
        let test = scope("test").fail_fast(async |s| {
            s.spawn_background("outside", busy(1, 10, us(200), &outside));
            s.spawn_background("tenant", async { tenant.await.map_err(ScopeError::into_cause) });
            sleep(ms(400)).await?;
            assert_ratio(&first, &outside, 1.0);
            assert_ratio(&second, &outside, 2.0);
            Ok::<_, Cancelled>(())
        });
        test.await.unwrap();
    });
}

#[test]
fn a_scope_alone_gets_the_whole_core_and_an_idle_one_saves_nothing_up() {
    on_virtual_clock(async || {
        let (early, late): (Total, Total) = Default::default();
        let test = scope("test").fail_fast(async |s| {
            s.spawn_background("early", busy(1, 3, us(200), &early));
            s.spawn_background("late", async {
                let late = scope("late").weight(1).fail_fast(async |_| {
                    sleep(ms(200)).await?;
                    assert!(early.take() > ms(180));
                    compute_for_ever(us(200), &late).await
                });
                late.await.map_err(ScopeError::into_cause)
            });
            sleep(ms(300)).await?;
            assert_ratio(&late, &early, 1.0);
            Ok::<_, Cancelled>(())
        });
        test.await.unwrap();
    });
}

#[test]
fn a_scope_that_is_over_its_share_still_ends_at_its_deadline() {
    on_virtual_clock(async || {
        let (other, own) = Default::default();
        let test = scope("test").fail_fast(async |s| {
            s.spawn_background("other", busy(10_000, 1, us(200), &other));
            let began = now();
            let slight = scope("slight").weight(1).timeout(ms(50));
            slight.fail_fast(async |_| compute_for_ever(ms(5), &own).await).await.unwrap_err();
            assert!(now() - began < ms(57), "it took {:?}", now() - began);
            Ok::<_, Cancelled>(())
        });
        test.await.unwrap();
    });
}

#[test]
fn a_weighted_scope_that_leaves_the_one_around_it_goes_on() {
    on_every_backend(async || {
        let mut inner = Box::pin(scope("inner").weight(2).fail_fast(async |_| {
            sleep(ms(1)).await?;
            Ok::<_, Cancelled>(7)
        }));
        let outer = scope("outer").weight(1).fail_fast(async |_| {
            let first = std::future::poll_fn(|cx| inner.as_mut().poll(cx).is_pending().into());
            Ok::<bool, Cancelled>(first.await)
        });
        assert!(outer.await.unwrap());
        assert_eq!(inner.await.unwrap(), 7);
    });
}

#[test]
fn weighted_scopes_at_random_places_among_busy_tasks_all_finish() {
    async fn grow(depth: u32, ended: &Cell<u64>) -> Result<u64, Cancelled> {
        let settings = match sim::random() % 2 {
            0 => scope("plain"),
            _ => scope("weighted").weight(1 + sim::random() as u32 % 300),
        };
        let grown = settings.fail_fast(async |s| {
            let count = if depth == 0 { 0 } else { sim::random() % 5 };
            let children: Vec<_> =
                (0..count).map(|_| s.spawn("child", Box::pin(grow(depth - 1, ended)))).collect();
            for _ in 0..sim::random() % 4 {
                sim::compute(us(sim::random() % 150));
                match sim::random() % 2 {
                    0 => yield_now().await?,
                    _ => sleep(us(sim::random() % 300)).await?,
                }
            }
            let mut total = 1;
            for child in children {
                total += child.await?;
            }
            ended.update(|count| count + 1);
            Ok(total)
        });
        grown.await.map_err(ScopeError::into_cause)
    }
    sim::run(0..200, async || {
        let ended = Cell::new(0);
        assert_eq!(grow(4, &ended).await.unwrap(), ended.get());
    });
}

#[test]
fn the_observer_shows_each_weight_and_cpu_time() {
    let observer = Observer::new();
    let runtime = Runtime::builder().simulate(1).observer(&observer).build().unwrap();
    let (light, heavy) = Default::default();
    let test = scope("test").fail_fast(async |s| {
        s.spawn_background("first", busy(1, 5, us(200), &light));
        s.spawn_background("second", busy(4, 1, us(200), &heavy));
        sleep(ms(100)).await?;
        let snapshot = observer.snapshot(LONG).await?;
        let core = &snapshot.cores[0];
        for (name, weight, total) in [("light", 1, &light), ("heavy", 4, &heavy)] {
            let entry = core.entries.iter().find(|entry| entry.name == name).unwrap();
            let cpu_time = entry.cpu_time.unwrap();
            assert_eq!(
                (entry.weight, core.metrics.scopes[name].cpu_time),
                (Some(weight), cpu_time)
            );
            assert_ratio(&cpu_time.into(), total, 1.0);
            assert!(snapshot.to_string().contains(&format!("weight {weight}, cpu {cpu_time:.1?}")));
            let series =
                format!("ringfence_scope_cpu_seconds_total{{core=\"0\",scope=\"{name}\"}}");
            assert!(snapshot.to_prometheus().contains(&series));
        }
        Ok::<_, Cancelled>(())
    });
    runtime.block_on(test).unwrap();
}

#[test]
#[should_panic = "the weight is 0: choose 1 to 10000"]
fn a_weight_of_zero_is_refused() {
    let _ = scope("never").weight(0);
}
