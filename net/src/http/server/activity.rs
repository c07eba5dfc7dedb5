//! Which of a core's HTTP/1.1 connections are busy: those keep hyper's state between their requests,
//! and those move if the core stays hot.

use super::link::Link;
use crate::bell::Bell;
use crate::serve::{Balancer, Route};
use ringfence::Cancelled;
use ringfence::time::{now, sleep};
use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

/// A connection is busy from a request that comes this soon after a reply, until a whole period has
/// passed with none.
const PERIOD: Duration = Duration::from_millis(100);

/// The most connections of a core that keep their state, which is some 20 KiB each. That of more
/// would have left the processor's cache by their next request, and costs as much to fetch as to make.
const MOST_KEPT: usize = 64;

#[derive(Default)]
pub(super) struct Activity {
    /// Those that keep their state, each with its count of requests at the last look.
    busy: RefCell<Vec<(Weak<Link>, u64)>>,
    /// How many others have come back with a request in this period.
    returned: Cell<usize>,
    /// The number of this period.
    period: Cell<u32>,
    /// `None` if connections do not move.
    balancer: Option<Rc<Balancer>>,
    surplus: Cell<Option<Surplus>>,
    began: Bell,
}

/// Connections that are to move in this period.
#[derive(Clone, Copy)]
struct Surplus {
    core: usize,
    count: usize,
    /// It is less than one connection's work. So moving one may only move the heat, and no connection
    /// does that twice.
    is_doubtful: bool,
}

impl Activity {
    pub(super) fn new(balancer: Option<Rc<Balancer>>) -> Activity {
        Activity { balancer, ..Activity::default() }
    }

    /// Called when bytes come for a connection that gave up its state at `idle_since`.
    pub(super) fn note_return(&self, link: &Rc<Link>, idle_since: Instant) {
        let mut busy = self.busy.borrow_mut();
        if now() - idle_since > PERIOD || busy.len() == MOST_KEPT {
            let period = Some(self.period.get());
            self.returned
                .update(|count| count + usize::from(link.returned_in.replace(period) != period));
        } else if !link.keeps_state.replace(true) {
            busy.push((Rc::downgrade(link), link.requests.get()));
        }
        drop(busy);
        self.began.ring();
    }

    /// The way to another core, if a connection that is between two requests should take it.
    #[inline]
    pub(super) fn route_for(&self, link: &Link) -> Option<Route> {
        let surplus = self.surplus.get()?;
        // Many connections never bring a second request.
        let is_worth_it = link.requests.get() > 1 && !link.is_closing();
        if !is_worth_it || (surplus.is_doubtful && link.has_moved.get()) {
            return None;
        }
        let rest = Surplus { count: surplus.count - 1, ..surplus };
        self.surplus.set((rest.count > 0).then_some(rest));
        let balancer = self.balancer.as_ref()?;
        balancer.forget_load();
        balancer.route_to(surplus.core)
    }

    /// Looks at the busy connections once in each period, until it is cancelled.
    pub(super) async fn watch(&self) -> Result<(), Cancelled> {
        // A surplus holds for one period, or a connection could move long after the heat had passed.
        let has_any = || {
            !self.busy.borrow().is_empty()
                || self.returned.get() > 0
                || self.surplus.get().is_some()
        };
        loop {
            self.began.wait_until("request", has_any).await?;
            sleep(PERIOD).await?;
            self.busy.borrow_mut().retain_mut(|(link, requests)| {
                let Some(link) = link.upgrade() else { return false };
                if *requests == link.requests.get() {
                    link.keeps_state.set(false);
                    link.wake();
                }
                *requests = link.requests.get();
                link.keeps_state.get()
            });
            self.period.update(|period| period.wrapping_add(1));
            let active = self.busy.borrow().len() + self.returned.take();
            let balancer = self.balancer.as_ref().filter(|_| active > 0);
            self.surplus.set(balancer.and_then(|it| it.surplus()).map(|(core, part)| {
                // Rounded down, unless it is nearly a whole one.
                let count = (active as f32 * part + 0.25) as usize;
                Surplus { core, count: count.max(1), is_doubtful: count == 0 }
            }));
        }
    }
}
