//! What all the tasks of a program share, and the checks that concern them all.

use super::failures::Failures;
use super::plan::{WIRES, Wait};
use super::shadow::{Belief, Frame, Leftovers, Line, OnDrop};
use super::wire::Wire;
use ringfence::observe::stats;
use ringfence::scope;
use ringfence::sync::Semaphore;
use ringfence::time::{now, timeout};
use ringfence_net::{TcpListener, TcpStream};
use ringfence_testkit::{ANY_PORT, LONG, pair};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// Records a violation. A panic would not do, since a supervisor may take it.
macro_rules! check {
    ($world:expr, $condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            $world.violations.borrow_mut().push(format!($($message)*));
        }
    };
}

pub(super) use check;

/// When something happened, and what.
pub(super) type Trace = Vec<(Duration, u32, &'static str)>;

/// A wait in progress. `None` is one that only a cancellation ends.
pub(super) type Waiter = (Option<Wait>, Rc<Frame>);

type Stall = (&'static str, Box<dyn Fn() -> bool>);

pub(super) struct World {
    pub wires: Vec<Wire>,
    pub listener: TcpListener,
    pub clients: RefCell<Vec<(TcpStream, SocketAddr)>>,
    pub accepted: RefCell<Vec<(TcpStream, SocketAddr)>>,
    pub permit: Semaphore,
    pub may_be_reset: bool,
    pub capacity: usize,
    /// Scopes that have reserved a buffer.
    pub reservations: Rc<Cell<usize>>,
    pub waiters: RefCell<BTreeMap<u32, Waiter>>,
    /// Others that wait, each with a test of whether it has a reason to.
    stalls: RefCell<BTreeMap<u32, Stall>>,
    pub leftovers: Leftovers,
    pub failures: Failures,
    pub violations: RefCell<Vec<String>>,
    trace: RefCell<Trace>,
    start: Instant,
    last_id: Cell<u32>,
}

pub(super) fn line(wait: Wait, id: u32) -> Option<Line> {
    match wait {
        Wait::Recv { wire, .. } | Wait::ReadExact { wire, .. } => Some(Line::In(wire)),
        Wait::Send { wire, .. } => Some(Line::Out(wire)),
        Wait::Accept => Some(Line::Listener),
        Wait::Connect => Some(Line::Connect(id)),
        Wait::Sleep(_) | Wait::Yield | Wait::Hold(_) | Wait::Lock(_) => None,
    }
}

impl World {
    pub(super) async fn new(capacity: usize, may_be_reset: bool, failures: Failures) -> World {
        let mut wires = Vec::new();
        for _ in 0..WIRES {
            wires.push(Wire::new(pair().await));
        }
        World {
            wires,
            listener: TcpListener::bind(ANY_PORT).unwrap(),
            clients: RefCell::default(),
            accepted: RefCell::default(),
            permit: Semaphore::new(1),
            may_be_reset,
            capacity,
            reservations: Rc::default(),
            waiters: RefCell::default(),
            stalls: RefCell::default(),
            leftovers: Leftovers::default(),
            failures,
            violations: RefCell::default(),
            trace: RefCell::default(),
            start: now(),
            last_id: Cell::new(0),
        }
    }

    pub(super) fn next_id(&self) -> u32 {
        self.last_id.update(|id| id + 1);
        self.last_id.get()
    }

    pub(super) fn log(&self, id: u32, what: &'static str) {
        self.trace.borrow_mut().push((now() - self.start, id, what));
    }

    /// Called when `frame` has returned: only what is outside it can still be in flight (G1).
    pub(super) fn check_joined(&self, frame: &Frame) {
        frame.joined.set(true);
        let mut lines = self.leftovers.lines();
        lines
            .extend(self.waiters.borrow().iter().filter_map(|(&id, (wait, _))| line((*wait)?, id)));
        let (kind, in_flight) = (frame.kind, stats().operations);
        check!(
            self,
            in_flight <= lines.len(),
            "G1: a {kind:?} returned with {in_flight} in flight, where others have only {lines:?}"
        );
    }

    /// If the guard still lives when all is at rest, `has_reason` must hold.
    pub(super) fn may_stall<F: Fn() -> bool + 'static>(
        &self,
        who: &'static str,
        has_reason: F,
    ) -> impl Sized + use<'_, F> {
        let id = self.next_id();
        self.stalls.borrow_mut().insert(id, (who, Box::new(has_reason)));
        OnDrop(move || drop(self.stalls.borrow_mut().remove(&id)))
    }

    /// Called long after the last timer and grace period: whoever still waits needs a reason. A
    /// lost wake or a lost cancel shows here.
    pub(super) fn check_at_rest(&self) {
        for (who, has_reason) in self.stalls.borrow().values() {
            check!(self, has_reason(), "{who} was never woken");
        }
        let pools_have_room = stats().buffers == 0 && self.reservations.get() == 0;
        for (wait, frame) in self.waiters.borrow().values() {
            let is_cancelled = frame.ancestry().any(|it| it.own_cancellation() == Belief::Yes);
            check!(self, !is_cancelled, "G2, G8: {wait:?} goes on waiting in a cancelled scope");
            let has_reason = match *wait {
                None => true,
                Some(Wait::Hold(_) | Wait::Recv { .. } | Wait::ReadExact { .. })
                    if !pools_have_room =>
                {
                    true
                }
                Some(Wait::Recv { wire, .. }) => self.wires[wire].backlog() == 0,
                Some(Wait::ReadExact { wire, len }) => self.wires[wire].backlog() < len,
                Some(Wait::Send { wire, .. }) => self.wires[wire].backlog() >= self.capacity,
                Some(Wait::Accept) => self.unaccepted().is_empty(),
                Some(_) => false,
            };
            check!(self, has_reason, "{wait:?} was never woken");
        }
    }

    fn unaccepted(&self) -> Vec<SocketAddr> {
        let accepted = self.accepted.borrow();
        let clients = self.clients.borrow();
        let addresses = clients.iter().map(|&(_, address)| address);
        addresses.filter(|address| accepted.iter().all(|(_, peer)| peer != address)).collect()
    }

    /// Checks that every byte and connection is accounted for, and every socket closes (G5).
    pub(super) async fn audit(self) -> Trace {
        assert_eq!(*self.violations.borrow(), [""; 0]);
        assert_eq!(self.permit.available(), 1, "a permit was lost");
        while let Ok(connection) = timeout(LONG, self.listener.accept()).await {
            self.accepted.borrow_mut().push(connection);
        }
        assert_eq!(self.unaccepted(), [], "G5: connections were lost");
        drop(self.clients);
        let closed = scope("closed").timeout(LONG).fail_fast(async |s| -> io::Result<()> {
            for (stream, _) in self.accepted.take() {
                assert!(stream.recv(s.pool()).await?.is_none());
            }
            Ok(())
        });
        closed.await.expect("G5: a client's socket was never closed");
        for wire in self.wires {
            wire.audit(self.may_be_reset).await;
        }
        let address = self.listener.local_addr().unwrap();
        drop(self.listener);
        TcpListener::bind(address).expect("G5: the listener was never closed");
        self.trace.into_inner()
    }
}
