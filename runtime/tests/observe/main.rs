//! What an observer sees.

mod metrics;
mod spans;
mod stall;
mod timeline;
mod tree;

use ringfence::Runtime;
use ringfence::observe::{CoreSnapshot, Observer};
use ringfence_testkit::LONG;
use std::time::Duration;

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Runs `test` on the simulator, where every time is exact.
fn simulate<T>(observer: &Observer, test: impl Future<Output = T>) -> T {
    Runtime::builder().simulate(1).observer(observer).build().unwrap().block_on(test)
}

/// The only core.
async fn look(observer: &Observer) -> CoreSnapshot {
    observer.snapshot(LONG).await.unwrap().cores.remove(0)
}
