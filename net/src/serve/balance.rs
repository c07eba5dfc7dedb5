//! Spreading a server's connections over its cores.
//!
//! Each core shows the others how many connections it has, and how loaded it is. A connection is
//! counted for its next core before it leaves, and takes its place under the limit along.

use super::acceptor::Shared;
use super::load::{History, Load};
use crate::bell::Bell;
use ringfence::Cancelled;
use ringfence::io::{DetachedSocket, Socket};
use ringfence::remote::{self, Receiver, UnboundedSender};
use ringfence::task::core_busy_time;
use ringfence::time::{now, sleep};
use std::any::Any;
use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Bits above the count in a core's standing, so that the lowest standing is the best core.
const AVOIDED: u32 = 1 << 30;
const CLOSED: u32 = 1 << 31;
const COUNT: u32 = AVOIDED - 1;

/// How often a core samples its load, and how often while it is less busy than [`NEARLY_IDLE`].
const SAMPLE: Duration = Duration::from_millis(50);
const IDLE_SAMPLE: Duration = Duration::from_millis(200);
const NEARLY_IDLE: f32 = 0.05;

/// A core whose sample is this late is stalled.
const OVERDUE: Duration = Duration::from_millis(250);

/// What the cores of a server show each other.
pub(super) struct Board {
    /// Side by side, since every accept reads them all.
    standings: Box<[AtomicU32]>,
    cores: Box<[Mutex<CoreEntry>]>,
}

#[derive(Default)]
struct CoreEntry {
    /// The way to the core, while it takes connections. The connection limit bounds what it holds.
    arrivals: Option<UnboundedSender<Arrival>>,
    load: Load,
    /// When it will next sample its load. `None` while it is idle and has no connections.
    next_sample: Option<Instant>,
}

impl Board {
    fn new(cores: usize) -> Board {
        Board {
            standings: (0..cores).map(|_| CLOSED.into()).collect(),
            cores: (0..cores).map(|_| Mutex::default()).collect(),
        }
    }

    fn entry(&self, core: usize) -> MutexGuard<'_, CoreEntry> {
        self.cores[core].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a protocol sends along with a connection that has been served on another core.
pub(crate) type Session = Box<dyn Any + Send>;

/// A connection on its way to a core.
pub(super) struct Arrival {
    pub(super) socket: DetachedSocket,
    pub(super) peer: SocketAddr,
    pub(super) place: Place,
    /// `None` if it is new.
    pub(super) session: Option<Session>,
}

/// A connection's place under the limit, and in the count of its core.
pub(crate) struct Place {
    shared: Arc<Shared>,
    core: usize,
}

impl Place {
    fn standings(&self) -> &[AtomicU32] {
        &self.shared.board.get().expect("a balancer made the place").standings
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.standings()[self.core].fetch_sub(1, Relaxed);
        self.shared.limit.give_back();
        self.shared.stop.note_closed(1);
    }
}

/// The right to send a core one connection. A core that is stopping waits for it.
pub(crate) struct Route {
    core: usize,
    arrivals: UnboundedSender<Arrival>,
}

impl Route {
    /// Sends a connection on, with every byte that it has received.
    ///
    /// # Errors
    /// If it is found broken.
    pub(crate) async fn send(
        self,
        socket: Socket,
        peer: SocketAddr,
        mut place: Place,
        session: Option<Session>,
    ) -> io::Result<()> {
        if place.core != self.core {
            place.standings()[self.core].fetch_add(1, Relaxed);
            place.standings()[place.core].fetch_sub(1, Relaxed);
            place.core = self.core;
        }
        let socket = socket.detach().await?;
        // It fails only if that core has been cancelled, with all its connections.
        let _ = self.arrivals.send(Arrival { socket, peer, place, session });
        Ok(())
    }
}

/// One core's view of the [`Board`].
pub(crate) struct Balancer {
    pub(crate) shared: Arc<Shared>,
    core: usize,
    /// How many connections the core had when it had last placed one.
    last_count: Cell<u32>,
    history: Cell<History>,
    got_connection: Bell,
}

impl Balancer {
    /// For the core with this index, of so many.
    pub(super) fn new(shared: Arc<Shared>, core: usize, cores: usize) -> Balancer {
        shared.board.get_or_init(|| Board::new(cores));
        let (last_count, history, got_connection) = Default::default();
        Balancer { shared, core, last_count, history, got_connection }
    }

    fn board(&self) -> &Board {
        self.shared.board.get().expect("it was made with the balancer")
    }

    fn standing(&self) -> &AtomicU32 {
        &self.board().standings[self.core]
    }

    pub(super) fn is_alone(&self) -> bool {
        self.board().cores.len() == 1
    }

    /// Lets the other cores send connections here, until the guard is dropped. The receiver ends
    /// after that, once every [`Route`] to this core has been used or dropped.
    pub(super) fn open(&self) -> (Open<'_>, Receiver<Arrival>) {
        let (sender, receiver) = remote::unbounded_channel();
        self.board().entry(self.core).arrivals = Some(sender);
        self.standing().fetch_and(!CLOSED, Relaxed);
        (Open(self), receiver)
    }

    /// `None` if `core` takes no more connections.
    pub(crate) fn route_to(&self, core: usize) -> Option<Route> {
        Some(Route { core, arrivals: self.board().entry(core).arrivals.clone()? })
    }

    /// Counts a connection for this core. The caller has taken room for it under the limit.
    pub(super) fn place_here(&self) -> Place {
        self.last_count.set((self.standing().fetch_add(1, Relaxed) + 1) & COUNT);
        self.got_connection.ring();
        Place { shared: self.shared.clone(), core: self.core }
    }

    /// Like [`place_here`](Self::place_here), for the least loaded core. There is a route to that
    /// unless it is this one.
    pub(super) fn place_anywhere(&self) -> (Place, Option<Route>) {
        let standings = &self.board().standings;
        loop {
            let own = self.standing().load(Relaxed);
            // Where connections come and go, a difference of one is gone before another core has woken.
            let slack = u32::from(own & COUNT < self.last_count.get());
            let best = standings.iter().map(|it| it.load(Relaxed)).zip(0..).min();
            let better = best.filter(|&(best, _)| best + slack < own && own < CLOSED);
            let Some((best, core, route)) =
                better.and_then(|(best, core)| Some((best, core, self.route_to(core)?)))
            else {
                return (self.place_here(), None);
            };
            // Or several cores could pick the same one at once.
            if standings[core].compare_exchange(best, best + 1, Relaxed, Relaxed).is_ok() {
                self.last_count.set(own & COUNT);
                return (Place { shared: self.shared.clone(), core }, Some(route));
            }
        }
    }

    pub(super) fn note_arrival(&self, arrival: &Arrival) {
        self.got_connection.ring();
        if arrival.session.is_some() {
            self.forget_load();
        }
    }

    /// For when a busy connection has come or gone, and the samples no longer hold.
    pub(crate) fn forget_load(&self) {
        self.history.take();
    }

    /// Samples the core's load and shows it, until it is cancelled.
    pub(super) async fn report_load(&self) -> Result<(), Cancelled> {
        let mut pause = IDLE_SAMPLE;
        loop {
            let has_connections = || self.standing().load(Relaxed) & COUNT > 0;
            if pause == IDLE_SAMPLE && !has_connections() {
                self.forget_load();
                self.show(Load::default(), None);
                self.got_connection.wait_until("connection", has_connections).await?;
                pause = SAMPLE;
            }
            let (start, busy_before) = (now(), core_busy_time());
            self.board().entry(self.core).next_sample = Some(start + pause);
            sleep(pause).await?;
            // This task has waited for the core as a connection does.
            let (elapsed, busy) = (now() - start, core_busy_time().saturating_sub(busy_before));
            let sample = Load::measured(busy, elapsed, elapsed.saturating_sub(pause));
            self.history.update(|history| history.with(sample));
            let load = self.history.get().load();
            let is_idle = sample.busy < NEARLY_IDLE && load.is_some_and(|it| it.busy < NEARLY_IDLE);
            pause = if is_idle { IDLE_SAMPLE } else { SAMPLE };
            load.into_iter().for_each(|load| self.show(load, Some(now() + pause)));
        }
    }

    fn show(&self, load: Load, next_sample: Option<Instant>) {
        let history = self.history.get();
        let is_avoided =
            self.coolest().is_some_and(|(_, other)| history.is_saturated_beside(other));
        let mut entry = self.board().entry(self.core);
        (entry.load, entry.next_sample) = (load, next_sample);
        if is_avoided {
            self.standing().fetch_or(AVOIDED, Relaxed);
        } else {
            self.standing().fetch_and(!AVOIDED, Relaxed);
        }
    }

    /// The least loaded of the other cores that take connections. One that is stalled cannot say so
    /// itself, so it is marked here.
    fn coolest(&self) -> Option<(usize, Load)> {
        let (board, now) = (self.board(), now());
        let others = (0..board.cores.len()).filter(|&core| core != self.core).filter_map(|core| {
            let mut entry = board.entry(core);
            if entry.next_sample.is_some_and(|due| now > due + OVERDUE) {
                entry.load = Load::STALLED;
                board.standings[core].fetch_or(AVOIDED, Relaxed);
            }
            entry.arrivals.is_some().then_some((core, entry.load))
        });
        others.min_by(|(_, a), (_, b)| a.busy.total_cmp(&b.busy).then(a.delay.cmp(&b.delay)))
    }

    /// If this core has stayed hot: where to send a part of its work, and what part.
    #[cfg(feature = "hyper")]
    pub(crate) fn surplus(&self) -> Option<(usize, f32)> {
        let (history, (core, other)) = (self.history.get(), self.coolest()?);
        let part = history.surplus_over(other)?;
        // Until that core's own samples show it, so that not every hot core picks the same one.
        self.board().entry(core).load.busy += part * history.load()?.busy;
        Some((core, part))
    }
}

/// Keeps a core open to the connections of the others.
pub(super) struct Open<'a>(&'a Balancer);

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0.standing().fetch_or(CLOSED, Relaxed);
        let arrivals = self.0.board().entry(self.0.core).arrivals.take();
        drop(arrivals);
    }
}
