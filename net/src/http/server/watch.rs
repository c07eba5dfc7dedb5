//! A connection's time limits. One task keeps them all, and looks only now and then, so a request
//! costs no timer.

use super::HttpServer;
use super::link::{Awaiting, Link};
use crate::http::unless;
use ringfence::Cancelled;
use ringfence::io::{Socket, until_stalled};
use ringfence::time::sleep;
use socket2::{SockRef, TcpKeepalive};
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

/// How long a connection that is closing stays idle first. A busy client's next request comes within
/// that, and its reply says that it is the last.
const LAST_REQUEST: Duration = Duration::from_millis(100);

/// Keep-alive probes that must go unanswered.
const PROBES: u32 = 3;

/// Why a connection should end.
#[derive(Clone, Copy)]
pub(super) enum Verdict {
    /// It has brought no whole head in time.
    Idle,
    /// The server is waiting for the client, which has made no progress.
    Stalled,
}

pub(super) async fn watch(
    link: &Link,
    settings: &HttpServer,
    stopping: impl Future,
) -> io::Result<Verdict> {
    let mut idle = pin!(until_stalled(settings.header_timeout, while_some(|| heads(link))));
    let mut has_keepalive = None;
    let mut stalled = pin!(until_stalled(
        settings.send_timeout,
        while_some(|| {
            // Not before the first look, so that a short connection is spared the calls.
            let enable = |socket: &Socket| enable_keepalive(socket, settings.send_timeout);
            has_keepalive = has_keepalive.or_else(|| link.with_socket(enable));
            progress(link)
        })
    ));
    let mut closed = pin!(async {
        unless(pin!(link.closing.wait()), stopping).await.transpose()?;
        link.closing.set();
        until_unused(link, settings.patience).await
    });
    let verdict = poll_fn(|cx| {
        let unused =
            [idle.as_mut().poll(cx), closed.as_mut().poll(cx)].into_iter().find(Poll::is_ready);
        match unused {
            Some(unused) => unused.map_ok(|()| Verdict::Idle),
            None => stalled.as_mut().poll(cx).map_ok(|()| Verdict::Stalled),
        }
    });
    Ok(verdict.await?)
}

/// Makes a count that can stall only while `count` gives one.
fn while_some(mut count: impl FnMut() -> Option<u64>) -> impl FnMut() -> u64 {
    let mut other = u64::MAX;
    move || {
        other -= 1;
        count().unwrap_or(other)
    }
}

/// How many heads have come, while the server is waiting for one. The bytes of a head do not count,
/// or a client could trickle one for ever.
fn heads(link: &Link) -> Option<u64> {
    let awaits_head = matches!(link.awaiting(), Awaiting::Request | Awaiting::RestOfHead);
    (awaits_head && !link.progress.is_delivering()).then(|| link.requests.get())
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
async fn until_unused(link: &Link, patience: Duration) -> Result<(), Cancelled> {
    let (pause, mut waited) = (LAST_REQUEST.min(patience), Duration::ZERO);
    loop {
        let (was_idle, requests) = (link.is_idle(), link.requests.get());
        // Not zero, which would spin beside a long request.
        sleep(pause.max(Duration::from_millis(1))).await?;
        waited += pause;
        let patience = if link.frames.get().is_some() { patience / 2 } else { patience };
        let is_unused = was_idle && link.is_idle() && link.requests.get() == requests;
        if is_unused && (requests > 0 || waited >= patience) {
            return Ok(());
        }
    }
}
