//! The one meaning of progress on a stream: bytes that its peer has acknowledged or sent.
//!
//! The end of a send says little. The kernel takes megabytes at once, resumes a send only when a
//! third of its buffer is free, and signals nothing while the last bytes drain. So progress is
//! looked for, a few times in each limit.

use super::shared::Shared;
use crate::context::{Core, Wait};
use crate::driver::Nanos;
use crate::error::{Cancelled, Reason};
use crate::scope::{TimeoutFuture, TimeoutKind};
use crate::tree::NodePtr;
use pin_project_lite::pin_project;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Weak;
use std::task::{Context, Poll, ready};
use std::time::Duration;

/// How many looks in a row must find no change. They are a limit apart in all.
const LOOKS: u8 = 4;

/// How far a stream's peer has got, from [`Socket::progress`](super::Socket::progress). Give one of its counts to
/// [`progress_timeout`] or [`until_stalled`].
///
/// It follows the socket into an adapter or a TLS session, and does not keep it open. Once the socket
/// has closed, every count is 0.
#[derive(Clone)]
pub struct Progress(pub(super) Weak<Shared>);

impl Progress {
    /// How many bytes the peer has acknowledged. It takes a system call, unless all had been
    /// acknowledged at the last one.
    ///
    /// A Unix socket counts the kernel's overhead against it, so there only a change has a meaning.
    /// In the simulator a byte counts when the network takes it.
    #[must_use]
    pub fn acknowledged(&self) -> u64 {
        self.0.upgrade().map_or(0, |socket| socket.acknowledged())
    }

    /// How many bytes have been received from the peer.
    #[must_use]
    pub fn received(&self) -> u64 {
        self.0.upgrade().map_or(0, |socket| socket.received.get())
    }

    /// Both together: it changes whenever the peer does anything.
    #[must_use]
    pub fn total(&self) -> u64 {
        self.acknowledged().wrapping_add(self.received())
    }

    /// Whether bytes are on their way that the peer has yet to acknowledge.
    #[must_use]
    pub fn is_delivering(&self) -> bool {
        self.0.upgrade().is_some_and(|socket| {
            socket.outbound.sending.get() || socket.acknowledged() != socket.handle.sent.get()
        })
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").field("received", &self.received()).finish_non_exhaustive()
    }
}

/// Runs `future`, and cancels it when `count` has not changed for `limit`.
///
/// It never fires early, and at most a quarter of `limit` late. `count` is called four times in each
/// `limit`, and not at all if `future` ends within a sixteenth of it. Because it moves, this limit does
/// not show in [`deadline`](crate::time::deadline).
///
/// ```
/// use ringfence::{buf::Pool, io::{Socket, progress_timeout}};
/// use std::{io, time::Duration};
///
/// async fn echo(stream: Socket, pool: Pool<'_>) -> io::Result<()> {
///     let progress = stream.progress();
///     let echoing = async {
///         while let Some(buf) = stream.recv(pool).await? {
///             stream.send_all(buf).await?;
///         }
///         Ok(())
///     };
///     progress_timeout(Duration::from_secs(60), || progress.total(), echoing).await
/// }
/// ```
///
/// # Errors
/// That of `future`, or a [`Cancelled`] for this limit or from a scope around it.
///
/// # Cancellation
/// As for [`timeout`](crate::time::timeout).
pub fn progress_timeout<T, E: From<Cancelled>>(
    limit: Duration,
    count: impl FnMut() -> u64,
    future: impl Future<Output = Result<T, E>>,
) -> impl Future<Output = Result<T, E>> {
    let watched = Watched { future, count, timer: StallTimer::new(limit) };
    TimeoutFuture::new("progress_timeout", TimeoutKind::IdleTimeout, Nanos::MAX, watched).flatten()
}

/// Waits until `count` has not changed for `limit`, as [`progress_timeout`] judges that.
///
/// # Cancellation
/// Fails at once.
pub async fn until_stalled(
    limit: Duration,
    mut count: impl FnMut() -> u64,
) -> Result<(), Cancelled> {
    poll_fn(|cx| Core::current().admit(cx)).await?;
    let mut timer = StallTimer::new(limit);
    poll_fn(|cx| timer.poll(cx, &mut count)).await
}

pin_project! {
    /// Cancels the node that polls it when its timer ends.
    struct Watched<F, C> {
        #[pin]
        future: F,
        count: C,
        timer: StallTimer,
    }
}

impl<F: Future, C: FnMut() -> u64> Future for Watched<F, C> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let polled = this.future.poll(cx);
        if polled.is_pending() {
            this.timer.cancel_when_stalled(cx, this.count, Core::node);
        }
        polled
    }
}

/// Tells when a count has stood still for a limit.
pub(super) struct StallTimer {
    limit: Duration,
    next_look: Option<Wait>,
    /// The count at the last look, and how many looks have found it again.
    seen: Option<(u64, u8)>,
}

impl StallTimer {
    pub(super) fn new(limit: Duration) -> StallTimer {
        StallTimer { limit, next_look: None, seen: None }
    }

    /// Cancels `target` for a deadline once `count` has stalled. The timer is no work of the caller's,
    /// so a cancellation that ends it has cut nothing short (G4).
    pub(super) fn cancel_when_stalled(
        &mut self,
        cx: &Context<'_>,
        count: impl FnMut() -> u64,
        target: impl FnOnce(&Core) -> NodePtr,
    ) {
        let core = Core::current();
        if core.node().is_cancelled() {
            self.next_look = None;
        } else if self.poll(cx, count).is_ready() {
            core.with_tree(|tree| tree.cancel(target(&core), Reason::Deadline));
        }
    }

    fn poll(
        &mut self,
        cx: &Context<'_>,
        mut count: impl FnMut() -> u64,
    ) -> Poll<Result<(), Cancelled>> {
        loop {
            if let Some(next_look) = &self.next_look {
                ready!(next_look.poll(cx))?;
                if self.has_stalled_at(count()) {
                    return Poll::Ready(Ok(()));
                }
            }
            self.schedule();
        }
    }

    #[cold]
    fn has_stalled_at(&mut self, count: u64) -> bool {
        let same = self.seen.filter(|&(seen, _)| seen == count);
        let repeats = same.map_or(0, |(_, repeats)| LOOKS.min(repeats + 1));
        (self.next_look, self.seen) = (None, Some((count, repeats)));
        repeats == LOOKS
    }

    /// The first look only learns the count. It is put off a little, so that a short wait needs none.
    #[inline(never)]
    fn schedule(&mut self) {
        let (core, pause) = (Core::current(), self.limit / LOOKS.into());
        let at = core.clock.now().after(if self.seen.is_some() { pause } else { pause / 4 });
        self.next_look = Some(Wait::new(core, "progress", at));
    }
}
