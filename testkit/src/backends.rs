//! Running one test on several backends.

use ringfence::observe::stats;
use ringfence::{Builder, Driver, Runtime};
use std::io::Write;
use std::sync::OnceLock;

/// Says that a test cannot run here. In CI that is a failure.
pub fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    assert!(std::env::var_os("CI").is_none(), "{test} cannot run: {why}");
    // Straight to the descriptor, which the test harness does not capture.
    let _ = writeln!(std::io::stderr(), "SKIPPED {test}: {why}");
}

/// Calls `test` with a builder for io_uring, or skips aloud.
pub fn with_io_uring(test: impl Fn(Builder)) {
    let builder = Runtime::builder().driver(Driver::IoUring);
    static REFUSAL: OnceLock<Option<String>> = OnceLock::new();
    match REFUSAL.get_or_init(|| builder.build().err().map(|error| error.to_string())) {
        None => announced("io_uring", builder, test),
        Some(refusal) => skip(refusal),
    }
}

/// Calls `test` with a builder for epoll.
pub fn with_epoll(test: impl Fn(Builder)) {
    announced("epoll", Runtime::builder().driver(Driver::Epoll), test);
}

/// Names the backend in the output that the harness shows if the test fails.
fn announced(backend: &str, builder: Builder, test: impl Fn(Builder)) {
    println!("on {backend}");
    test(builder);
}

/// Calls `test` with a builder for each backend that has real descriptors and threads.
pub fn with_real_backends(test: impl Fn(Builder)) {
    with_io_uring(|builder| {
        test(builder.clone());
        announced("io_uring as of Linux 6.1", builder.__without_newer_features(), &test);
    });
    with_epoll(&test);
}

/// Calls `test` with a builder for each of several seeds of the simulator.
pub fn with_simulator(test: impl Fn(Builder)) {
    println!("on the simulator");
    ringfence::sim::for_each_seed(0..8, |seed| test(Runtime::builder().simulate(seed)));
}

/// Calls `test` with a builder for each backend. For the simulator that is several seeds.
pub fn with_every_backend(test: impl Fn(Builder)) {
    with_real_backends(&test);
    with_simulator(&test);
}

/// Runs `test` on each backend, and checks that it leaves nothing behind.
pub fn on_every_backend(test: impl AsyncFn()) {
    with_every_backend(|builder| run(&builder, test()));
}

/// Runs `test` on each real backend, and checks that it leaves nothing behind.
pub fn on_real_backends(test: impl AsyncFn()) {
    with_real_backends(|builder| run(&builder, test()));
}

/// Runs `test` in the simulator alone, where times are exact, and checks that it leaves nothing behind.
pub fn on_virtual_clock(test: impl AsyncFn()) {
    with_simulator(|builder| run(&builder, test()));
}

/// Runs `test`, and checks that it leaves no task, operation or buffer behind.
pub fn run(builder: &Builder, test: impl Future<Output = ()>) {
    let runtime = builder.build().unwrap();
    runtime.block_on(test);
    let left = runtime.block_on(async { stats() });
    assert_eq!(
        (left.tasks, left.operations, left.buffers),
        (0, 0, 0),
        "tasks, operations and buffers left"
    );
}
