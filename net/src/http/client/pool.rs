//! The connections to each origin, and who may use them.

use super::connect::{Connection, connect};
use super::{ClientBuilder, ClientError, limited};
use hyper::http::uri::{Authority, Scheme};
use ringfence::Spawner;
use ringfence::sync::{Mutex, Permit, Semaphore};
use ringfence::time::{now, sleep, within};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

/// How long a connection whose reply has ended may take to be ready for the next request.
const RECYCLE: Duration = Duration::from_secs(1);

pub(super) struct Pool {
    pub(super) settings: ClientBuilder,
    scope: Spawner,
    origins: RefCell<HashMap<(Scheme, Authority), Rc<Origin>>>,
    is_sweeping: Cell<bool>,
}

/// It is in use while anything but the pool holds it.
struct Origin {
    scope: Spawner,
    /// One for each request. A connection is opened only when none is idle, so this bounds those too.
    slots: Semaphore,
    /// Each with its last use, oldest first. One that speaks HTTP/2 stays here while it is used.
    idle: RefCell<Vec<(Connection, Instant)>>,
    /// Held while connecting, if the connection may turn out to be one that all can share.
    connecting: Mutex<()>,
    may_share: Cell<bool>,
}

/// A request's hold on a connection. Dropping it closes one that speaks HTTP/1.1, so no request
/// can read the reply to one that was given up.
pub(super) struct Lease {
    pub(super) connection: Connection,
    pub(super) is_reused: bool,
    origin: Rc<Origin>,
    _slot: Permit,
}

impl Pool {
    pub(super) fn new(settings: ClientBuilder, scope: Spawner) -> Rc<Pool> {
        Rc::new(Pool {
            settings,
            scope,
            origins: RefCell::default(),
            is_sweeping: Cell::new(false),
        })
    }

    pub(super) async fn lease(
        self: &Rc<Self>,
        key: &(Scheme, Authority),
    ) -> Result<Lease, ClientError> {
        let (origin, settings) = (self.origin(key)?, &self.settings);
        let slot = origin.slots.acquire();
        let _slot = limited(settings.pool_timeout, ClientError::PoolTimeout, slot).await??;
        if let Some(connection) = origin.reuse() {
            return Ok(Lease { connection, is_reused: true, origin, _slot });
        }
        let opening = Box::pin(async {
            let turn = origin.connecting.lock().await?;
            let _turn = origin.may_share.get().then_some(turn);
            if let Some(connection) = origin.reuse() {
                return Ok((connection, true));
            }
            let connection = connect(settings, &self.scope, key).await?;
            origin.may_share.set(matches!(connection, Connection::Http2(_)));
            if let Connection::Http2(sender) = &connection {
                origin.idle.replace(vec![(Connection::Http2(sender.clone()), now())]);
            }
            Ok::<_, ClientError>((connection, false))
        });
        let (connection, is_reused) =
            limited(settings.connect_timeout, ClientError::ConnectTimeout, opening).await??;
        Ok(Lease { connection, is_reused, origin, _slot })
    }

    fn origin(self: &Rc<Self>, key: &(Scheme, Authority)) -> Result<Rc<Origin>, ClientError> {
        let mut origins = self.origins.borrow_mut();
        if let Some(origin) = origins.get(key) {
            return Ok(origin.clone());
        }
        if origins.len() >= self.settings.max_origins {
            let unused = origins.iter().filter(|(_, origin)| Rc::strong_count(origin) == 1);
            let stalest = unused.min_by_key(|(key, origin)| (origin.last_use(), key.1.as_str()));
            let (key, _) = stalest.ok_or(ClientError::TooManyOrigins(origins.len()))?;
            let key = key.clone();
            origins.remove(&key);
        }
        if !self.is_sweeping.get() {
            self.scope.spawn_background("http pool", sweep(Rc::downgrade(self)))?;
            self.is_sweeping.set(true);
        }
        let origin = Rc::new(Origin {
            scope: self.scope.clone(),
            slots: Semaphore::new(self.settings.max_requests),
            idle: RefCell::default(),
            connecting: Mutex::new(()),
            may_share: Cell::new(key.0 == Scheme::HTTPS || self.settings.plain_http2),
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
            let (is_used, mut idle) = (Rc::strong_count(origin) > 1, origin.idle.borrow_mut());
            idle.retain(|(connection, since)| {
                now - *since < limit || (is_used && matches!(connection, Connection::Http2(_)))
            });
            is_used || !idle.is_empty()
        });
        if origins.is_empty() {
            return pool.is_sweeping.set(false);
        }
    }
}

impl Origin {
    fn last_use(&self) -> Option<Instant> {
        self.idle.borrow().last().map(|(_, since)| *since)
    }

    /// The open connection that was used last.
    fn reuse(&self) -> Option<Connection> {
        let mut idle = self.idle.borrow_mut();
        loop {
            match idle.pop()?.0 {
                Connection::Http1 { sender, .. } if sender.is_closed() => {}
                Connection::Http2(sender) if sender.is_closed() => {}
                Connection::Http2(sender) => {
                    idle.push((Connection::Http2(sender.clone()), now()));
                    return Some(Connection::Http2(sender));
                }
                connection => return Some(connection),
            }
        }
    }
}

impl Lease {
    /// Gives the connection back, now that its reply has ended.
    pub(super) fn recycle(mut self) {
        let Connection::Http1 { sender, .. } = &self.connection else { return };
        if sender.is_ready() {
            self.origin.idle.borrow_mut().push((self.connection, now()));
        } else if !sender.is_closed() {
            let _ = self.origin.scope.clone().spawn_background("http1 recycle", async move {
                if let Connection::Http1 { sender, .. } = &mut self.connection
                    && let Ok(Ok(())) = within(RECYCLE, sender.ready()).await
                {
                    self.origin.idle.borrow_mut().push((self.connection, now()));
                }
                drop(self._slot);
            });
        }
    }
}
