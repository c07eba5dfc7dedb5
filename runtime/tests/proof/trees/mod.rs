//! Random trees of scopes in the simulator, checked against G1 to G11.
//!
//! A seed makes a program and decides its races. The checks use the public API alone, against a
//! record that the test keeps for itself. `RINGFENCE_SEEDS` sets how many seeds run.

mod plan;
mod scopes;
mod shadow;
mod steps;
mod waits;
mod wire;
mod world;

use ringfence::observe::{Stats, stats};
use ringfence::time::sleep;
use ringfence::{ReportKind, Runtime, sim};
use shadow::OnDrop;
use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, thread};
use world::{Trace, World};

/// By then all that can end by itself has.
const AT_REST: Duration = Duration::from_secs(10);

/// Runs the program that `program` makes, with the races that `seed` decides.
fn run(program: u64, seed: u64) -> (Trace, Stats, Vec<ReportKind>) {
    let random = &mut fastrand::Rng::with_seed(!program);
    let plan = plan::program(random, AT_REST * 2);
    let _show = OnDrop(|| {
        if thread::panicking() {
            println!("{plan:?}");
        }
    });
    let reports = Arc::new(Mutex::new(Vec::new()));
    let hook = reports.clone();
    let runtime = Runtime::builder()
        .simulate(seed)
        .queue_sizes(random.u32(1..16), 16)
        .buffers(random.usize(1..8))
        .buffer_size(random.usize(1..128))
        .on_report(move |report| hook.lock().unwrap().push(report.clone()))
        .build()
        .unwrap();
    let (capacity, may_be_reset) = (random.usize(1..256), random.u32(..8) == 0);
    let latency = Duration::from_micros(if random.bool() { 0 } else { random.u64(..100) });
    let network = sim::Network::new().capacity(capacity).latency(Duration::ZERO..=latency);

    let trace = runtime.block_on(async {
        sim::set_network(network.resets(if may_be_reset { 0.05 } else { 0.0 }));
        let world = World::new(capacity, may_be_reset).await;
        let watch = async {
            sleep(AT_REST).await.unwrap();
            world.check_at_rest();
            assert_eq!(*world.violations.borrow(), [""; 0]);
        };
        let _ = crate::combinators::join(scopes::run_scope(&world, None, &plan), watch).await;
        let left = stats();
        assert_eq!((left.tasks, left.operations, left.buffers), (0, 0, 0), "G1: left over");
        world.audit().await
    });
    let reports = reports.lock().unwrap();
    for report in reports.iter() {
        assert_ne!(report.kind(), ReportKind::ForgottenScope);
        assert!(report.detail().is_none_or(|detail| detail == steps::PLANNED), "{report}");
    }
    (trace, runtime.block_on(async { stats() }), reports.iter().map(|it| it.kind()).collect())
}

#[test]
fn random_trees_keep_the_guarantees() {
    let count = env::var("RINGFENCE_SEEDS")
        .map_or(3000, |count| count.parse().expect("RINGFENCE_SEEDS is a whole number"));
    let (mut runs, mut outcomes, mut reports) = (0, BTreeSet::new(), HashSet::new());
    let mut kernel = [0; 4];
    sim::for_each_seed(0..count, |seed| {
        let (trace, stats, reported) = run(seed, seed);
        runs += 1;
        outcomes.extend(trace.into_iter().map(|(.., what)| what));
        reports.extend(reported);
        let Stats { cancels_won, cancels_lost, empty_buffer_rings, queue_overflows, .. } = stats;
        let counts = [cancels_won, cancels_lost, empty_buffer_rings, queue_overflows];
        kernel.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
    });
    println!("{runs} seeds; cancels won, cancels lost, empty rings, full queues: {kernel:?}");
    // The programs must reach the hard cases, or the checks prove nothing.
    if runs >= 1000 {
        assert!(kernel.iter().all(|&total| total >= runs / 20), "{kernel:?}");
        assert_eq!((outcomes.len(), reports.len()), (6, 5), "{outcomes:?} {reports:?}");
    }
}

#[test]
fn one_seed_gives_one_run() {
    let (mut programs, mut varied) = (0, 0);
    sim::for_each_seed(0..200, |seed| {
        let first = run(seed, seed);
        assert_eq!(first, run(seed, seed));
        programs += 1;
        varied += u32::from(first.0 != run(seed, !seed).0);
    });
    assert!(varied >= programs * 9 / 10, "another seed changed only {varied} of {programs} runs");
}
