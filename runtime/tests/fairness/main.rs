//! How a busy core is divided. Work takes virtual time here, so every figure is exact.

mod shares;
mod turns;

use ringfence::task::yield_now;
use ringfence::{Cancelled, sim};
use std::cell::Cell;
use std::time::Duration;

const fn us(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Computes in steps of `step` until it is cancelled, and adds them up in `total`.
async fn compute_for_ever(step: Duration, total: &Cell<Duration>) -> Result<(), Cancelled> {
    loop {
        sim::compute(step);
        total.update(|total| total + step);
        yield_now().await?;
    }
}
