//! Telling a client that has left from one that has only finished sending.
//!
//! Both look the same until something is sent: the first answers that with a reset.

use super::link::{Input, Link, Pause};
use ringfence::time::sleep;
use std::future::pending;
use std::io;
use std::time::Duration;

/// Nothing signals a reset that follows the end of a stream, so it is looked for, ever less often.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const LAST_LOOK: Duration = Duration::from_secs(1);

/// A client may read one probe and close after that, so there are several, over some five seconds.
/// Later departures are for TCP's keep-alive to find.
const PROBES: u32 = 7;

/// A reply of known length has no place for a probe. If that is quiet for this long, and the client
/// finished sending only after it had begun, the client counts as gone. nginx does not wait at all.
const LONGEST_DOUBT: Duration = Duration::from_secs(1);

/// How every reply begins, so this much can be sent before there is one: a byte for each probe.
const REPLY_START: &[u8] = b"HTTP/1.";

/// The longest that a request waits to learn whether its client has left.
const LONGEST_CHECK: Duration = Duration::from_millis(20);

/// Whether an HTTP/1.1 client has left while its request waited `delay` for the core. A handler that
/// never pauses would not find out.
pub(super) async fn has_left(link: &Link, delay: Duration) -> bool {
    if !link.has_end_arrived() {
        return false;
    }
    let is_cancelled = probe_http1(link).await && sleep(delay.min(LONGEST_CHECK)).await.is_err();
    is_cancelled || link.is_broken()
}

/// Sends an HTTP/1.1 client a byte that changes no reply, and says whether it could.
pub(super) async fn probe_http1(link: &Link) -> bool {
    match link.pause.get() {
        Some(Pause::BeforeHead) => {
            let ahead = link.http1.sent_ahead.get();
            let Some(&next) = REPLY_START.get(ahead as usize) else { return false };
            let is_sent = link.try_interject(&[next]).await;
            link.http1.sent_ahead.set(ahead + u64::from(is_sent));
            is_sent
        }
        // A chunk's size may begin with zeros, and so may that of the last.
        Some(Pause::BeforeChunk) => link.try_interject(b"0").await,
        None => false,
    }
}

/// Waits until a client that has finished sending has left. `probe` sends it something that does not
/// change any reply, and says whether it could.
pub(super) async fn until_left(link: &Link, probe: impl AsyncFn() -> bool) -> io::Error {
    link.input.set(Input::Ended);
    let (mut pause, mut doubt, mut probes) = (FIRST_LOOK, Duration::ZERO, 0);
    while doubt < LONGEST_DOUBT {
        let delivered = link.progress.acknowledged();
        look_after(pause).await;
        let waited = pause;
        pause = LAST_LOOK.min(2 * pause);
        // With no reply to cancel, what it has sent may still be wanted, as by a job that reads its body.
        if !link.is_replying() {
            continue;
        }
        if link.is_broken() {
            break;
        }
        let is_due = probes < PROBES && waited >= LAST_LOOK.min(FIRST_LOOK * 4_u32.pow(probes));
        if is_due && probe().await {
            link.input.set(Input::Probed);
            (pause, probes) = (FIRST_LOOK, probes + 1);
            continue;
        }
        let is_in_doubt = link.input.get() == Input::Ended
            && link.progress.acknowledged() == delivered
            && !link.progress.is_delivering();
        doubt = if is_in_doubt { doubt + waited } else { Duration::ZERO };
    }
    io::Error::new(io::ErrorKind::ConnectionAborted, "the client left")
}

/// Sleeps. In a cancelled connection there is no next look.
pub(super) async fn look_after(pause: Duration) {
    if sleep(pause).await.is_err() {
        pending().await
    }
}
