//! A connection limit that all cores share, and its default.

use nix::sys::resource::{Resource, getrlimit};
use ringfence::remote::{self, Receiver, Sender};
use ringfence::time::{now, sleep};
use ringfence::{Cancelled, Cores, core_count};
use std::cell::Cell;
use std::fs;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

/// Descriptors that are left for all but connections: so many, and so many more for each core.
const SPARE: usize = 32;
const SPARE_EACH_CORE: usize = 16;

/// How often a core that waits for room asks for it. An idle connection takes 100 ms to close.
const BETWEEN_DEMANDS: Duration = Duration::from_millis(150);

/// The most room that a core asks for at once. It starts at one, and doubles while newcomers wait.
const LARGEST_DEMAND: usize = 256;

/// How long no client must have waited, before the next that does is logged again.
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);

/// How many connections the process has descriptors for, if each needs `descriptors_each`.
pub(super) fn capacity(descriptors_each: usize) -> usize {
    // The simulator has no such limit, and the real one would make its runs differ.
    if ringfence::is_simulated() {
        return (1 << 20) / descriptors_each.clamp(1, 1 << 20);
    }
    let allowed = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
    let open = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    let free = usize::try_from(allowed).unwrap_or(usize::MAX).saturating_sub(open);
    let spare = (SPARE + SPARE_EACH_CORE * Cores::allowed()).min(free / 2);
    ((free - spare) / descriptors_each.max(1)).max(1)
}

/// A call for idle connections to close. It goes from core to core until it has been met.
#[cfg_attr(not(feature = "hyper"), expect(dead_code, reason = "only HTTP knows what is idle"))]
struct Demand {
    places: usize,
    cores_left: usize,
}

/// A channel of nothing is a fair semaphore: each message is a place that is taken.
pub(crate) struct Limit {
    places: usize,
    take: Sender<()>,
    give_back: Receiver<()>,
    demands: (Sender<Demand>, Receiver<Demand>),
    /// Some core meets demands.
    is_heeded: AtomicBool,
}

impl Limit {
    pub(super) fn new(connections: usize) -> Limit {
        let (take, give_back) = remote::channel(connections);
        Limit {
            places: connections,
            take,
            give_back,
            demands: remote::channel(1),
            is_heeded: false.into(),
        }
    }

    /// Waits for a place, and meanwhile asks the cores to make room.
    pub(super) async fn take(&self) -> Result<(), Cancelled> {
        if self.take.try_send(()).is_ok() {
            return Ok(());
        }
        let (mut reserved, mut demanding) = (pin!(self.take.reserve()), None);
        let place = poll_fn(|cx| {
            if let Poll::Ready(place) = reserved.as_mut().poll(cx) {
                return Poll::Ready(place);
            }
            let demanding = demanding.get_or_insert_with(|| Box::pin(self.demand_room()));
            Poll::Ready(Err(ready!(demanding.as_mut().poll(cx))))
        });
        let place = place.await?.and_then(|place| place.send(()).ok());
        place.expect("the receiver lives as long as the sender");
        Ok(())
    }

    async fn demand_room(&self) -> Cancelled {
        thread_local!(static LAST: Cell<Option<(Instant, usize)>> = const { Cell::new(None) });
        loop {
            let since = LAST.get().map(|(at, places)| (now() - at, places));
            if since.is_none_or(|(time, _)| time >= BETWEEN_WARNINGS) {
                let remedy =
                    "raise `max_connections`, or the limit on descriptors that sets its default";
                log::warn!(target: "ringfence", "clients wait at the limit of {} connections: {remedy}", self.places);
            }
            let recent = since.filter(|&(time, _)| time < 2 * BETWEEN_DEMANDS);
            let places = recent.map_or(1, |(_, places)| LARGEST_DEMAND.min(2 * places));
            LAST.set(Some((now(), places)));
            let cores_left = core_count().unwrap_or(1);
            let _ = self.demands.0.try_send(Demand { places, cores_left });
            let pause = if self.is_heeded.load(Relaxed) { BETWEEN_DEMANDS } else { Duration::MAX };
            if let Err(cancelled) = sleep(pause).await {
                return cancelled;
            }
        }
    }

    /// Meets demands for room until it is cancelled. `close_idle` closes up to so many of this core's
    /// connections, and says how many it found.
    #[cfg(feature = "hyper")]
    pub(crate) async fn make_room(
        &self,
        close_idle: impl Fn(usize) -> usize,
    ) -> Result<(), Cancelled> {
        self.is_heeded.store(true, Relaxed);
        while let Some(Demand { places, cores_left }) = self.demands.1.recv().await? {
            let rest = Demand { places: places - close_idle(places), cores_left: cores_left - 1 };
            if rest.places > 0 && rest.cores_left > 0 {
                // Receivers are served in turn, so this reaches another core.
                let _ = self.demands.0.try_send(rest);
            }
        }
        Ok(())
    }

    pub(super) fn give_back(&self) {
        let _ = self.give_back.try_recv();
    }
}
