//! The time limits of a core's connections. One task looks at them all now and then, so neither a
//! connection nor a request costs a timer.

use super::HttpServer;
use super::link::{Awaiting, Link, Verdict};
use crate::bell::Bell;
use ringfence::Cancelled;
use ringfence::io::Socket;
use ringfence::task::yield_now;
use ringfence::time::sleep;
use socket2::{SockRef, TcpKeepalive};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

/// How many looks in a row must find no change. They are a limit apart in all.
const LOOKS: u8 = 5;

/// How many connections are looked at in one turn.
const BATCH: usize = 64;

/// Not zero, which would spin.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);

/// How long a connection that is closing stays idle first. A busy client's next request comes within
/// that, and its reply says that it is the last.
const LAST_REQUEST: Duration = Duration::from_millis(100);

/// Keep-alive probes that must go unanswered.
const PROBES: u32 = 3;

/// The connections of one core, or the one of `serve_connection`.
#[derive(Default)]
pub(super) struct Watch {
    /// In their order of arrival.
    entries: RefCell<BTreeMap<u64, Rc<Link>>>,
    next_key: Cell<u64>,
    /// Where the search for idle connections goes on.
    next_to_close: Cell<u64>,
    is_stopping: Cell<bool>,
    /// For the looks at heads, and those at progress.
    added: [Bell; 2],
}

/// Keeps a connection under watch.
pub(super) struct Watched<'a> {
    watch: &'a Watch,
    key: u64,
}

impl Drop for Watched<'_> {
    fn drop(&mut self) {
        let link = self.watch.entries.borrow_mut().remove(&self.key);
        drop(link);
    }
}

impl Watch {
    pub(super) fn add(&self, link: &Rc<Link>) -> Watched<'_> {
        let key = self.next_key.replace(self.next_key.get() + 1);
        self.entries.borrow_mut().insert(key, link.clone());
        self.added.iter().for_each(Bell::ring);
        if self.is_stopping.get() {
            link.close_soon();
        }
        Watched { watch: self, key }
    }

    /// Tells every connection, and those to come, to end after its requests.
    pub(super) fn stop(&self) {
        self.is_stopping.set(true);
        self.entries.borrow().values().for_each(|link| link.close_soon());
    }

    /// Tells up to `count` idle connections to close, and returns how many that was. One that has yet
    /// to bring a request is spared, since its client would not try again.
    pub(super) fn close_idle(&self, count: usize) -> usize {
        let (entries, first) = (self.entries.borrow(), self.next_to_close.get());
        let in_turn = entries.range(first..).chain(entries.range(..first));
        let idle = in_turn
            .filter(|(_, link)| link.requests.get() > 0 && !link.is_closing() && link.is_idle());
        let close = |(key, link): (&u64, &Rc<Link>)| {
            link.close_soon();
            self.next_to_close.set(key + 1);
        };
        idle.take(count).map(close).count()
    }

    /// Keeps the `header_timeout`, until it is cancelled.
    pub(super) async fn watch_heads(&self, settings: &HttpServer) -> Result<(), Cancelled> {
        let look = |link: &Link| {
            if has_stalled(&link.heads_seen, heads(link)) {
                link.give_up(Verdict::Idle);
            }
        };
        self.look_for_ever(&self.added[0], settings.header_timeout, look).await
    }

    /// Keeps the `send_timeout`, until it is cancelled.
    pub(super) async fn watch_progress(&self, settings: &HttpServer) -> Result<(), Cancelled> {
        let look = |link: &Link| {
            // Not before the first look, so that most short connections are spared the calls.
            if !link.has_keepalive.get() {
                let enable = |socket: &Socket| enable_keepalive(socket, settings.send_timeout);
                link.has_keepalive.set(link.with_socket(enable).is_some());
            }
            if has_stalled(&link.progress_seen, progress(link)) {
                link.give_up(Verdict::Stalled);
            }
        };
        self.look_for_ever(&self.added[1], settings.send_timeout, look).await
    }

    async fn look_for_ever(
        &self,
        added: &Bell,
        limit: Duration,
        look: impl Fn(&Link),
    ) -> Result<(), Cancelled> {
        loop {
            added.wait_until("connection", || !self.entries.borrow().is_empty()).await?;
            sleep(SHORTEST_PAUSE.max(limit / LOOKS.into())).await?;
            let (mut next, end) = (0, self.next_key.get());
            loop {
                let rest = next..end;
                let look_at = |(key, link): (&u64, &Rc<Link>)| {
                    look(link);
                    next = key + 1;
                };
                if self.entries.borrow().range(rest).take(BATCH).map(look_at).count() < BATCH {
                    break;
                }
                yield_now().await?;
            }
        }
    }
}

/// Takes a look at a count, which can stall only while there is one. `seen` is the count at the last
/// look, and how many looks have found it again.
fn has_stalled(seen: &Cell<Option<(u32, u8)>>, count: Option<u64>) -> bool {
    // Only a change matters.
    let count = count.map(|count| count as u32);
    let same = seen.get().filter(|&(seen, _)| Some(seen) == count);
    let repeats = same.map_or(0, |(_, repeats)| LOOKS.min(repeats + 1));
    seen.set(count.map(|count| (count, repeats)));
    repeats == LOOKS
}

/// How many heads have come, while the server is waiting for one. The bytes of a head do not count,
/// or a client could trickle one for ever.
fn heads(link: &Link) -> Option<u64> {
    let awaits_head = matches!(link.awaiting(), Awaiting::Request | Awaiting::RestOfHead);
    (awaits_head && link.has_delivered()).then(|| link.requests.get())
}

/// The client's progress, while the server is waiting for it to send or to take something.
fn progress(link: &Link) -> Option<u64> {
    // By the next look, HTTP/1.1's driver has found out whether hyper still waits for a body.
    link.note_change();
    let is_delivering = link.progress.is_delivering();
    let is_awaited = is_delivering
        || (link.has_unwritten() && link.awaiting() != Awaiting::Unknown)
        || link.awaiting() == Awaiting::Body;
    // HTTP/2's pings and settings are no progress on any request.
    is_awaited.then(|| match link.frames.get().map(|frames| frames.borrow().data_bytes()) {
        None => link.progress.total(),
        Some((uploaded, _)) if is_delivering => link.progress.acknowledged().wrapping_add(uploaded),
        Some((uploaded, downloaded)) => uploaded + downloaded,
    })
}

/// Has the kernel find out within about `limit` that a quiet client has vanished, unless the socket
/// has such a setting already.
fn enable_keepalive(socket: &Socket, limit: Duration) {
    let Some(fd) = socket.fd() else { return };
    let in_range = |time: Duration| time.clamp(Duration::from_secs(1), Duration::from_secs(32_767));
    let (quiet, between) = (in_range(limit / 2), in_range(limit / 2 / PROBES));
    let probes = TcpKeepalive::new().with_time(quiet).with_interval(between).with_retries(PROBES);
    if SockRef::from(&fd).keepalive().is_ok_and(|is_on| !is_on) {
        // It fails for a Unix socket, whose peer cannot vanish.
        let _ = SockRef::from(&fd).set_tcp_keepalive(&probes);
    }
}

/// Waits until a connection that is closing has been idle for a moment. One that has yet to bring its
/// first request gets `patience`, or half of that once it has opened HTTP/2.
pub(super) async fn until_unused(link: &Link, patience: Duration) -> Result<(), Cancelled> {
    let (pause, mut waited) = (LAST_REQUEST.min(patience), Duration::ZERO);
    loop {
        let (was_idle, requests) = (link.is_idle(), link.requests.get());
        sleep(pause.max(SHORTEST_PAUSE)).await?;
        waited += pause;
        let patience = if link.frames.get().is_some() { patience / 2 } else { patience };
        let is_unused = was_idle && link.is_idle() && link.requests.get() == requests;
        if is_unused && (requests > 0 || waited >= patience) {
            return Ok(());
        }
    }
}
