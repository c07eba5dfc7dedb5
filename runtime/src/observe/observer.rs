//! The handle through which any thread looks at a group of cores.

use super::core_observer::{Post, Reply};
use super::{CoreSnapshot, CoreStatus, Lifetime, Snapshot, Timeline};
use crate::error::Cancelled;
use crate::task::{cancellable, check_cancelled};
use crate::time::within;
use crate::util::lock;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Watches the runtimes that were built with [`Builder::observer`](crate::Builder::observer).
/// It is `Send + Sync`, and clones are the same observer.
///
/// ```
/// use ringfence::{Runtime, observe::Observer};
/// use std::time::Duration;
///
/// let observer = Observer::builder().stall_threshold(Duration::from_secs(10)).build();
/// let runtime = Runtime::builder().observer(&observer).build()?;
/// let snapshot = runtime.block_on(observer.snapshot(Duration::from_secs(60)))?;
/// assert_eq!(snapshot.cores.len(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Observer(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) settings: ObserverBuilder,
    pub(super) cores: Mutex<BTreeMap<usize, Presence>>,
    /// The recorded lifetimes, and how many have been overwritten.
    pub(super) recorded: Mutex<(VecDeque<Lifetime>, u64)>,
}

pub(super) enum Presence {
    Running(Arc<Post>),
    Stopped(Box<CoreSnapshot>),
}

/// The settings of an [`Observer`]. All are off by default, and cost nothing then.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ObserverBuilder {
    #[cfg(feature = "metrics")]
    pub(super) histograms: bool,
    pub(super) timeline: usize,
    pub(super) stall_threshold: Option<Duration>,
}

impl ObserverBuilder {
    /// Records the distributions in [`ScopeMetrics`](super::ScopeMetrics).
    #[cfg(feature = "metrics")]
    pub fn histograms(self, histograms: bool) -> Self {
        Self { histograms, ..self }
    }

    /// Records the last `capacity` scopes and tasks to end, for [`Observer::timeline`]. All cores
    /// share one lock for this.
    pub fn timeline(self, capacity: usize) -> Self {
        Self { timeline: capacity, ..self }
    }

    /// Reports a poll that blocks its core for `threshold` (at least 1 ms), while it still does, as
    /// [`ReportKind::Stall`](crate::ReportKind::Stall). Each core gets a thread that watches it.
    pub fn stall_threshold(self, threshold: Duration) -> Self {
        Self { stall_threshold: Some(threshold.max(Duration::from_millis(1))), ..self }
    }

    /// Makes the observer.
    #[must_use]
    pub fn build(self) -> Observer {
        Observer(Arc::new(Shared {
            settings: self,
            cores: Mutex::default(),
            recorded: Mutex::default(),
        }))
    }
}

impl Default for Observer {
    fn default() -> Observer {
        Observer::new()
    }
}

impl Observer {
    /// An observer of the task tree, the gauges and the counters, which the cores keep anyway.
    #[must_use]
    pub fn new() -> Observer {
        Observer::builder().build()
    }

    /// The settings, to switch more on.
    pub fn builder() -> ObserverBuilder {
        ObserverBuilder::default()
    }

    /// Asks every core for its tree and metrics. One that has not answered within `patience` is
    /// shown as stalled. Answering takes a core a time in proportion to its tasks.
    ///
    /// # Cancellation
    /// The answers are dropped.
    pub async fn snapshot(&self, patience: Duration) -> Result<Snapshot, Cancelled> {
        let (reply, asked) = self.ask();
        let answered = cancellable("snapshot", poll_fn(|cx| reply.poll(cx.waker())));
        if within(patience, answered).await.is_err() {
            check_cancelled()?;
        }
        Ok(assemble(&reply, asked))
    }

    /// Like [`snapshot`](Self::snapshot), for a thread that is not a core. A core that calls this
    /// blocks, and so sees itself as stalled.
    #[must_use]
    pub fn snapshot_blocking(&self, patience: Duration) -> Snapshot {
        struct Unpark(Thread);
        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }

        let (reply, asked) = self.ask();
        let (waker, start) = (Waker::from(Arc::new(Unpark(thread::current()))), Instant::now());
        while reply.poll(&waker).is_pending()
            && let Some(left) = patience.checked_sub(start.elapsed())
        {
            thread::park_timeout(left);
        }
        assemble(&reply, asked)
    }

    /// What has been recorded, if [`timeline`](ObserverBuilder::timeline) is on.
    #[must_use]
    pub fn timeline(&self) -> Timeline {
        let (lifetimes, overwritten) = lock(&self.0.recorded).clone();
        Timeline { lifetimes: lifetimes.into(), overwritten }
    }

    fn ask(&self) -> (Arc<Reply>, Vec<(usize, Arc<Post>)>) {
        // Under this lock a core is either asked, and answers at the latest as it stops, or has stopped.
        let cores = lock(&self.0.cores);
        let (reply, mut asked) = (Arc::new(Reply::new(cores.len())), Vec::new());
        for (&core, presence) in cores.iter() {
            match presence {
                Presence::Running(post) => {
                    post.ask(&reply);
                    asked.push((core, post.clone()));
                }
                Presence::Stopped(last) => reply.answer((**last).clone()),
            }
        }
        (reply, asked)
    }
}

fn assemble(reply: &Reply, asked: Vec<(usize, Arc<Post>)>) -> Snapshot {
    let mut cores = reply.take();
    for (core, post) in asked {
        let stalled = || CoreSnapshot {
            blocked_in: post.polling(),
            ..CoreSnapshot::empty(core, CoreStatus::Stalled)
        };
        cores.entry(core).or_insert_with(stalled);
    }
    Snapshot { cores: cores.into_values().collect() }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observer").field("settings", &self.0.settings).finish_non_exhaustive()
    }
}
