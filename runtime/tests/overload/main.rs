//! Queues and limits under open-loop load. Time is virtual here, so a seed always gives the same figures.
//! `RINGFENCE_SEEDS` sets how many seeds run, and `--nocapture` shows the figures.

mod limit;
mod semaphore;

use ringfence_testkit::{Backend, Patience};
use std::time::Duration;

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A bottleneck and its callers.
#[derive(Clone, Copy, Debug)]
struct Shape {
    workers: usize,
    work: Duration,
    varies: bool,
    patience: Patience,
}

const USUAL: Shape =
    Shape { workers: 10, work: ms(20), varies: false, patience: Patience::Stated(ms(100)) };

const SHAPES: [Shape; 6] = [
    USUAL,
    Shape { patience: Patience::Hidden(ms(100)), ..USUAL },
    Shape { varies: true, patience: Patience::Stated(ms(200)), ..USUAL },
    Shape { workers: 30, work: ms(100), patience: Patience::Stated(ms(200)), ..USUAL },
    Shape { workers: 4, work: ms(10), patience: Patience::Stated(ms(150)), ..USUAL },
    Shape { workers: 2, work: ms(5), patience: Patience::Hidden(ms(50)), ..USUAL },
];

/// Multiples of capacity.
const OVERLOADS: [f64; 2] = [1.2, 10.0];

impl Shape {
    fn backend(self) -> Backend {
        let mut backend = Backend::new(self.workers, self.work);
        backend.varies = self.varies;
        backend
    }
}
