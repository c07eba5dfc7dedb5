//! Open-loop load on the virtual clock, and a backend to aim it at.

use ringfence::time::{now, sleep, sleep_until, within};
use ringfence::{Cancelled, scope, sim};
use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::ops::Range;
use std::time::{Duration, Instant};

/// The seeds of a test of a control loop: `count`, unless `RINGFENCE_SEEDS` asks for another number.
pub fn seeds(count: u64) -> Range<u64> {
    let asked = std::env::var("RINGFENCE_SEEDS").ok();
    0..asked.map_or(count, |text| text.parse().expect("RINGFENCE_SEEDS is a whole number"))
}

/// A time from the exponential distribution, chosen by the seed.
pub fn exponential(mean: Duration) -> Duration {
    let uniform = ((sim::random() >> 11) + 1) as f64 / (1_u64 << 53) as f64;
    mean.mul_f64(-uniform.ln())
}

/// What became of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It was answered in time.
    Useful,
    /// It was turned away in time.
    Refused,
    /// Its caller gave up.
    Late,
}

/// How long callers wait, and whether the callee can know.
#[derive(Clone, Copy, Debug)]
pub enum Patience {
    /// A deadline.
    Stated(Duration),
    /// The caller cancels after this long, under a deadline of a minute.
    Hidden(Duration),
}

impl Patience {
    /// Gives `None` if the caller gave up on `work`.
    pub async fn wait<T>(self, work: impl Future<Output = T>) -> Option<T> {
        match self {
            Patience::Stated(limit) => within(limit, work).await.ok(),
            Patience::Hidden(limit) => ringfence::select! {
                output = within(Duration::from_secs(60), work) => output.ok(),
                _ = sleep(limit) => None,
            }
            .ok()?,
        }
    }
}

/// Each request's verdict, with when it fell due.
#[derive(Debug)]
pub struct Tally(Vec<(Duration, Verdict)>);

impl Tally {
    /// How many of the requests that fell due in these seconds got `verdict`.
    pub fn count(&self, verdict: Verdict, seconds: Range<f64>) -> usize {
        let matches =
            |it: &&(Duration, _)| it.1 == verdict && seconds.contains(&it.0.as_secs_f64());
        self.0.iter().filter(matches).count()
    }

    /// The useful replies of these seconds, as a share of `capacity` a second.
    pub fn share_of(&self, capacity: f64, seconds: Range<f64>) -> f64 {
        self.count(Verdict::Useful, seconds.clone()) as f64
            / (seconds.end - seconds.start)
            / capacity
    }
}

/// Makes requests at random times, whatever becomes of earlier ones. Each phase is a rate a second and a
/// length in seconds. A request gives whether it was served, and false if it was refused.
pub async fn offer(
    phases: &[(f64, f64)],
    patience: Patience,
    request: impl AsyncFn() -> bool,
) -> Tally {
    let (start, tally) = (now(), RefCell::new(Vec::new()));
    let offered = scope("load").fail_fast(async |s| -> Result<(), Infallible> {
        let mut end = Duration::ZERO;
        for &(rate, seconds) in phases {
            let mut due = end;
            end += Duration::from_secs_f64(seconds);
            loop {
                due += exponential(Duration::from_secs_f64(1.0 / rate));
                if due >= end {
                    break;
                }
                sleep_until(start + due).await.expect("the load is not cancelled");
                let (request, tally) = (&request, &tally);
                s.spawn("request", async move {
                    let verdict = match patience.wait(request()).await {
                        Some(true) => Verdict::Useful,
                        Some(false) => Verdict::Refused,
                        None => Verdict::Late,
                    };
                    tally.borrow_mut().push((due, verdict));
                    Ok(())
                });
            }
        }
        Ok(())
    });
    offered.await.unwrap();
    Tally(tally.into_inner())
}

/// Workers behind a first-come queue, which finish a call even if its caller has given up.
#[derive(Debug)]
pub struct Backend {
    free_at: RefCell<Vec<Instant>>,
    /// The mean time of a call from now on.
    pub work: Cell<Duration>,
    /// Whether that time is exponential, and not fixed.
    pub varies: bool,
    /// While this is set, a call is never answered, and takes no worker.
    pub hangs: Cell<bool>,
}

impl Backend {
    /// A backend whose calls each take exactly `work`.
    pub fn new(workers: usize, work: Duration) -> Backend {
        let free_at = RefCell::new(vec![now(); workers]);
        Backend { free_at, work: Cell::new(work), varies: false, hangs: Cell::new(false) }
    }

    /// Calls a second.
    pub fn capacity(&self) -> f64 {
        self.free_at.borrow().len() as f64 / self.work.get().as_secs_f64()
    }

    /// The time of one call.
    pub fn next_work(&self) -> Duration {
        if self.varies { exponential(self.work.get()) } else { self.work.get() }
    }

    /// Queues a call, and waits for its answer.
    pub async fn call(&self) -> Result<(), Cancelled> {
        if self.hangs.get() {
            return sleep(Duration::MAX).await;
        }
        let done = {
            let mut workers = self.free_at.borrow_mut();
            let first = workers.iter_mut().min().expect("it has a worker");
            *first = now().max(*first) + self.next_work();
            *first
        };
        sleep_until(done).await
    }
}
