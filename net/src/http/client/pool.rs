//! The connections to each origin, and who may use them.

use super::connection::Connection;
use super::error::ClientError;
use super::head::Head;
use super::origin::Origin;
use super::repeat::RepeatBudget;
use super::routes::Routes;
use super::settings::ClientBuilder;
use crate::http::unless;
use ringfence::observe::count_refusal;
use ringfence::sync::{Admission, Mutex, Permit, Semaphore};
use ringfence::task::check_cancelled;
use ringfence::time::{now, sleep, within};
use ringfence::{Reason, Spawner};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

/// A shared connection is taken for dead if a request is given up after it has brought nothing for
/// this long, or for the read timeout. Pings would tell too, but gRPC servers punish those.
const SILENCE: Duration = Duration::from_secs(10);

pub(super) struct Pool {
    pub(super) settings: ClientBuilder,
    pub(super) scope: Spawner,
    /// With a fixed key, so that a simulated run closes connections in one order. `max_origins` bounds
    /// what collisions can cost.
    origins: RefCell<HashMap<Origin, Rc<OriginPool>, BuildHasherDefault<DefaultHasher>>>,
    is_sweeping: Cell<bool>,
}

/// It is in use while anything but the pool holds it.
struct OriginPool {
    /// One for each request. A connection is opened only when none has room, so this bounds those too.
    slots: Semaphore,
    routes: Routes,
    repeats: RepeatBudget,
    /// Those that may get another request, with the last used at the end. One that speaks HTTP/2
    /// stays here while it is used.
    connections: RefCell<Vec<Rc<Pooled>>>,
    /// Held while connecting, if the connection may turn out to be one that all can share.
    connecting: Mutex<()>,
    may_share: Cell<bool>,
}

struct Pooled {
    connection: Connection,
    leases: Cell<usize>,
    last_use: Cell<Instant>,
    /// When the first request went out that nothing has been read since, and the bytes read by then.
    unanswered: Cell<Option<(Instant, u64)>>,
}

/// A request's place among those in progress to its origin. It lasts through all attempts.
pub(super) struct Slot {
    origin: Rc<OriginPool>,
    _permit: Permit,
}

/// An attempt's hold on a connection. Dropping it closes one that speaks HTTP/1.1, unless it was
/// [finished](Self::finish), so no request can read the reply to one that was given up.
pub(super) struct Lease {
    pooled: Rc<Pooled>,
    origin: Rc<OriginPool>,
    /// The connection was not opened for this attempt.
    pub(super) is_reused: bool,
    silence: Duration,
}

impl Pool {
    pub(super) fn new(settings: ClientBuilder, scope: Spawner) -> Rc<Pool> {
        let (origins, is_sweeping) = Default::default();
        Rc::new(Pool { settings, scope, origins, is_sweeping })
    }

    pub(super) async fn slot(
        self: &Rc<Self>,
        head: &Head,
    ) -> Result<(Slot, Admission), ClientError> {
        let (origin, timeout) = (self.origin(&head.origin)?, self.settings.pool_timeout);
        let waiting = async {
            let limit = origin.routes.limit_of(head.route());
            loop {
                let was_limited = limit.limit().is_some();
                let admission = limit.acquire().await?;
                let permit = origin.slots.acquire().await?;
                // A limit that began meanwhile applies too, or the whole queue would reach the origin.
                if was_limited || limit.limit().is_none() {
                    return Ok::<_, ClientError>((permit, admission));
                }
            }
        };
        // Not a deadline, for the queues must see only the caller's own.
        let Some(admitted) = unless(pin!(waiting), sleep(timeout)).await else {
            check_cancelled()?;
            count_refusal("pool_timeout");
            return Err(ClientError::PoolTimeout(timeout));
        };
        admitted.map(|(_permit, admission)| (Slot { origin, _permit }, admission))
    }

    /// With `skip_idle`, a connection that speaks HTTP/1.1 is always a new one.
    pub(super) async fn lease(
        &self,
        slot: &Slot,
        key: &Origin,
        skip_idle: bool,
    ) -> Result<Lease, ClientError> {
        let (origin, settings) = (&slot.origin, &self.settings);
        let lease = |pooled, is_reused| {
            Lease::new(pooled, origin.clone(), is_reused, settings.read_timeout.min(SILENCE))
        };
        // One that is passed over is closed, so that the new one does not add to their number.
        let reuse = || origin.reuse().filter(|it| !skip_idle || it.connection.is_shared());
        if let Some(pooled) = reuse() {
            return Ok(lease(pooled, true));
        }
        let opening = Box::pin(async {
            let turn = origin.connecting.lock().await?;
            let _turn = origin.may_share.get().then_some(turn);
            if let Some(pooled) = reuse() {
                return Ok(lease(pooled, true));
            }
            let connection = Connection::open(settings, &self.scope, key).await?;
            Ok(lease(origin.adopt(connection), false))
        });
        limited(settings.connect_timeout, ClientError::ConnectTimeout, opening).await?
    }

    fn origin(self: &Rc<Self>, key: &Origin) -> Result<Rc<OriginPool>, ClientError> {
        let mut origins = self.origins.borrow_mut();
        if let Some(origin) = origins.get(key) {
            return Ok(origin.clone());
        }
        if origins.len() >= self.settings.max_origins {
            let unused = origins.iter().filter(|(_, origin)| Rc::strong_count(origin) == 1);
            let stalest = unused.min_by_key(|(key, it)| (it.last_use(), key.authority.as_str()));
            let (key, _) = stalest.ok_or(ClientError::TooManyOrigins(origins.len()))?;
            let key = key.clone();
            origins.remove(&key);
        }
        if !self.is_sweeping.get() {
            self.scope.spawn_background("http pool", sweep(Rc::downgrade(self)))?;
            self.is_sweeping.set(true);
        }
        let origin = Rc::new(OriginPool {
            slots: Semaphore::new(self.settings.max_requests),
            routes: Routes::default(),
            repeats: RepeatBudget::default(),
            connections: RefCell::default(),
            connecting: Mutex::new(()),
            may_share: Cell::new(key.is_secure || self.settings.plain_http2),
        });
        origins.insert(key.clone(), origin.clone());
        Ok(origin)
    }
}

/// Closes idle connections and forgets unused origins, for as long as there are any.
async fn sweep(pool: Weak<Pool>) {
    let Some(limit) = pool.upgrade().map(|pool| pool.settings.idle_timeout) else { return };
    while sleep((limit / 4).max(Duration::from_millis(1))).await.is_ok()
        && let Some(pool) = pool.upgrade()
    {
        let (mut origins, now) = (pool.origins.borrow_mut(), now());
        origins.retain(|_, origin| {
            let mut connections = origin.connections.borrow_mut();
            connections.retain(|it| it.leases.get() > 0 || now - it.last_use.get() < limit);
            Rc::strong_count(origin) > 1 || !connections.is_empty()
        });
        if origins.is_empty() {
            return pool.is_sweeping.set(false);
        }
    }
}

/// Runs `future` under one of the client's timeouts, and tells that from the caller's deadline.
async fn limited<T>(
    limit: Duration,
    expired: impl FnOnce(Duration) -> ClientError,
    future: impl Future<Output = T>,
) -> Result<T, ClientError> {
    within(limit, future).await.map_err(|cancelled| match check_cancelled() {
        Ok(()) if cancelled.reason() == Reason::Deadline => expired(limit),
        outer => outer.err().unwrap_or(cancelled).into(),
    })
}

impl Slot {
    pub(super) fn repeat_budget(&self) -> &RepeatBudget {
        &self.origin.repeats
    }
}

impl OriginPool {
    fn last_use(&self) -> Option<Instant> {
        self.connections.borrow().iter().map(|pooled| pooled.last_use.get()).max()
    }

    /// The latest connection that has room for a request. Those that are found closed are dropped.
    fn reuse(&self) -> Option<Rc<Pooled>> {
        let mut connections = self.connections.borrow_mut();
        for at in (0..connections.len()).rev() {
            let Pooled { connection, leases, .. } = &*connections[at];
            match connection.capacity() {
                0 => drop(connections.remove(at)),
                _ if !connection.is_shared() => return Some(connections.remove(at)),
                capacity if leases.get() < capacity => return Some(connections[at].clone()),
                _ => {}
            }
        }
        None
    }

    fn adopt(&self, connection: Connection) -> Rc<Pooled> {
        self.may_share.set(connection.is_shared());
        let (leases, unanswered) = Default::default();
        let pooled = Rc::new(Pooled { connection, leases, last_use: Cell::new(now()), unanswered });
        if self.may_share.get() {
            self.connections.borrow_mut().push(pooled.clone());
        }
        pooled
    }
}

impl Pooled {
    /// Since when the server has owed a reply and sent nothing at all.
    fn silent_since(&self) -> Option<Instant> {
        let (since, read) = self.unanswered.get()?;
        (read == self.connection.wire.read.get()).then_some(since)
    }
}

impl Lease {
    fn new(
        pooled: Rc<Pooled>,
        origin: Rc<OriginPool>,
        is_reused: bool,
        silence: Duration,
    ) -> Lease {
        pooled.leases.update(|count| count + 1);
        if pooled.connection.is_shared() && pooled.silent_since().is_none() {
            pooled.unanswered.set(Some((now(), pooled.connection.wire.read.get())));
        }
        Lease { pooled, origin, is_reused, silence }
    }

    pub(super) fn connection(&self) -> &Connection {
        &self.pooled.connection
    }

    /// Lets the connection be used again, now that the request and its reply have both ended.
    pub(super) fn finish(&self) {
        if !self.connection().is_shared() && self.connection().capacity() > 0 {
            self.origin.connections.borrow_mut().push(self.pooled.clone());
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (pooled, now) = (&self.pooled, now());
        pooled.leases.update(|count| count - 1);
        pooled.last_use.set(now);
        if pooled.silent_since().is_some_and(|since| now - since >= self.silence) {
            // The requests that are on it go on.
            self.origin.connections.borrow_mut().retain(|other| !Rc::ptr_eq(other, pooled));
        }
    }
}
