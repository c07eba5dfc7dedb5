//! Random trees of scopes in the simulator, checked against G1 to G11.
//!
//! A seed makes a program and decides its races. The checks use the public API alone, against a
//! record that the test keeps for itself. `RINGFENCE_SEEDS` sets how many seeds run.
//!
//! # What the checks allow
//! They allow more than one outcome only where the guarantees do, or where the record cannot see.
//!
//! | Allowance | Why |
//! |---|---|
//! | A background child, a losing arm or job, a `defer` and a shield *may* be cancelled | When the last sibling ends, an arm wins or a grace period starts is the runtime's to know |
//! | The error of a task that may have been told is a failure or not | G7 goes by whether it was told. Its number must still not show twice |
//! | An inner timeout, `select!` or scope that failed may have cut the task around it | G6 counts an outer cancellation and not an inner one, and the error looks the same |
//! | A receive that has returned may leave an operation until its pool's scope ends | G1 gives a standing receive to the pool's scope |
//! | An arm with no `late` handler may be refused the value of a finished task | G3 leaves that with the task if the arm has lost |
//! | A wait on a pool may go on at rest, while buffers are held or reserved | A limit can deadlock |
//! | A call may fail, and a wire be cut, in the runs that inject resets | The peer really has reset |
//! | No deadline is checked beneath a shield | It depends on when the grace period started |
//! | An error that only passes on a scope's failures need not show its own number | Those failures must show theirs |
//! | A bare error that the program kept across a wait need not surface again | It was returned to a caller, which is what G7 promises |
//! | A bare error that was handled inside a cancelled `within` or arm, or in a cancelled future that is then dropped, may be reported too | The runtime drops what it cannot look into, and would rather repeat a failure than lose it |

mod failures;
mod plan;
mod scopes;
mod shadow;
mod steps;
mod waits;
mod wire;
mod world;

use failures::{Failures, PLANNED};
use ringfence::observe::{Stats, stats};
use ringfence::time::sleep;
use ringfence::{ReportKind, Runtime, sim};
use shadow::OnDrop;
use std::collections::{BTreeSet, HashSet};
use std::thread;
use std::time::Duration;
use world::{Trace, World};

/// By then all that can end by itself has.
const AT_REST: Duration = Duration::from_secs(10);

/// Runs the program that `program` makes, with the races that `seed` decides.
fn run(program: u64, seed: u64) -> (Trace, Stats, Vec<ReportKind>, [u64; 2]) {
    let random = &mut fastrand::Rng::with_seed(!program);
    let plan = plan::program(random, AT_REST * 2);
    let _show = OnDrop(|| {
        if thread::panicking() {
            println!("{plan:?}");
        }
    });
    let failures = Failures::default();
    let (reports, hook) = (failures.reports.clone(), failures.reports.clone());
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

    let (trace, surfaced) = runtime.block_on(async {
        sim::set_network(network.resets(if may_be_reset { 0.05 } else { 0.0 }));
        let world = World::new(capacity, may_be_reset, failures).await;
        let watch = async {
            sleep(AT_REST).await.unwrap();
            world.check_at_rest();
            assert_eq!(*world.violations.borrow(), [""; 0]);
        };
        let all = crate::combinators::join(scopes::run_scope(&world, None, &plan), watch);
        world.failures.receive(&all.await.0);
        let left = stats();
        assert_eq!((left.tasks, left.operations, left.buffers), (0, 0, 0), "G1: left over");
        let surfaced = world.failures.audit();
        (world.audit().await, surfaced)
    });
    let reports = reports.lock().unwrap();
    for report in reports.iter() {
        assert_ne!(report.kind(), ReportKind::ForgottenScope);
        let is_planned = report.detail().is_some_and(|detail| detail.starts_with(PLANNED));
        assert!(report.kind() != ReportKind::Panic || is_planned, "{report}");
    }
    let kinds = reports.iter().map(|it| it.kind()).collect();
    (trace, runtime.block_on(async { stats() }), kinds, surfaced)
}

#[test]
fn random_trees_keep_the_guarantees() {
    let count = ringfence_testkit::seeds(3000).end;
    let (mut runs, mut outcomes, mut reports) = (0, BTreeSet::new(), HashSet::new());
    let mut kernel = [0; 6];
    sim::for_each_seed(0..count, |seed| {
        let (trace, stats, reported, [returned, lost]) = run(seed, seed);
        runs += 1;
        outcomes.extend(trace.into_iter().map(|(.., what)| what));
        reports.extend(reported);
        let Stats { cancels_won, cancels_lost, empty_buffer_rings, queue_overflows, .. } = stats;
        let counts =
            [cancels_won, cancels_lost, empty_buffer_rings, queue_overflows, returned, lost];
        kernel.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
    });
    println!(
        "{runs} seeds; cancels won and lost, empty rings, full queues, failures returned and reported: {kernel:?}"
    );
    // The programs must reach the hard cases, or the checks prove nothing.
    if runs >= 1000 {
        assert!(kernel.iter().all(|&total| total >= runs / 20), "{kernel:?}");
        assert_eq!((outcomes.len(), reports.len()), (6, 6), "{outcomes:?} {reports:?}");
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
