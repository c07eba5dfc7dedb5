//! The connections of one listener: taking them, and running a handler for each.

use super::acceptor::{Connection, Shared};
use super::listener::{Listener, NO_ADDR, duplicate};
use pin_project_lite::pin_project;
use ringfence::sync::Event;
use ringfence::time::{now, sleep};
use ringfence::{Cancelled, Failure, Fault, Scope, ScopeError};
use socket2::SockRef;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use std::{io, iter};

/// The pause after running out of descriptors or memory, when accepting again would fail at once.
const BACK_OFF: Duration = Duration::from_millis(20);

const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);

/// The most connections that are taken from a closing listener: the kernel's default backlog.
const LAST_CALL: usize = 4096;

/// Connections that were accepted, and have no handler yet.
pub(super) type Waiting<S> = VecDeque<(S, SocketAddr)>;

/// Takes the next connection, waiting out the errors that pass. `warned` is when it last logged one.
pub(super) async fn accept<L: Listener>(
    listener: &L,
    warned: &mut Option<Instant>,
) -> io::Result<(L::Stream, SocketAddr)> {
    loop {
        let error = match listener.next().await {
            Err(error) if Cancelled::from_io(&error).is_none() => error,
            ended => return ended,
        };
        let remedy = match error.raw_os_error() {
            None | Some(libc::EBADF | libc::EINVAL | libc::ENOTSOCK) => return Err(error),
            Some(libc::EMFILE | libc::ENFILE) => {
                "raise the system's limit, or lower the connection limit"
            }
            Some(libc::ENOMEM | libc::ENOBUFS) => "free some memory, or lower the connection limit",
            Some(libc::EPERM | libc::EACCES) => "allow it in the firewall or the security policy",
            Some(_) => "the kernel's log may say why",
        };
        if warned.is_none_or(|at| now() - at >= BETWEEN_WARNINGS) {
            *warned = Some(now());
            log::warn!(target: "ringfence", "accepting is paused ({error}): {remedy}");
        }
        sleep(BACK_OFF).await?;
    }
}

/// Closes a listener. It first takes the connections that the kernel has completed, which their
/// clients believe to be open.
pub(super) async fn close<L: Listener>(
    listener: L,
    is_shared: bool,
    waiting: &mut Waiting<L::Stream>,
) -> io::Result<()> {
    let (listener, accepted) = if is_shared {
        // `into_fds` would make it blocking for the other cores too. It holds no connection, because
        // every accept was awaited to its end.
        (duplicate(&{ listener })?, Vec::new())
    } else {
        listener.into_fds().await?
    };
    let listener = socket2::Socket::from(listener);
    listener.set_nonblocking(true)?;
    // An error can be one connection's own, and others may wait behind it.
    let is_empty = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
    let attempts = iter::repeat_with(|| listener.accept()).take(LAST_CALL);
    let backlog = attempts.take_while(|attempt| !attempt.as_ref().is_err_and(is_empty)).flatten();
    // One that has no peer any more was reset.
    let adopt = |fd: OwnedFd| {
        let peer = SockRef::from(&fd).peer_addr().ok()?.as_socket().unwrap_or(NO_ADDR);
        Some((L::stream_from_fd(fd).ok()?, peer))
    };
    let backlog = backlog.map(|(stream, _)| stream.into());
    waiting.extend(accepted.into_iter().chain(backlog).filter_map(adopt));
    Ok(())
}

/// Gives each waiting connection a task, as the limit allows. If cancelled, the rest still wait.
pub(super) async fn admit<'s, S: 's>(
    scope: &'s Scope<'s, '_, io::Error>,
    shared: &'s Shared,
    stopping: impl Fn() -> &'s Event,
    waiting: &mut Waiting<S>,
    handler: &'s impl AsyncFn(S, Connection<'_>) -> io::Result<()>,
) -> Result<(), Cancelled> {
    while !waiting.is_empty() {
        shared.limit.take().await?;
        let place = Place(shared);
        let (stream, peer) = waiting.pop_front().expect("it is not empty");
        let connection = Connection { peer, pool: scope.pool(), stopping: stopping() };
        // Called out here, so that the task holds the handler's future and no copy of its arguments.
        // The panic hook has printed a panic by the time it is caught.
        if let Ok(future) = catch_unwind(AssertUnwindSafe(|| handler(stream, connection))) {
            scope.spawn("connection", Serving { future, place });
        }
    }
    Ok(())
}

/// A connection's place under the limit.
struct Place<'a>(&'a Shared);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.limit.give_back();
        self.0.stop.note_closed(1);
    }
}

pin_project! {
    struct Serving<'a, F> {
        #[pin]
        future: F,
        place: Place<'a>,
    }
}

impl<F: Future> Future for Serving<'_, F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.project().future.poll(cx)
    }
}

/// Peers can cause errors at will, so those are logged only on request. Cleanup that failed is the
/// program's own trouble, and is reported.
pub(super) fn log_failure(failure: Failure<io::Error>) -> ControlFlow<Failure<io::Error>> {
    let task = failure.task();
    match failure.into_fault() {
        Fault::Error(error) => match error.downcast::<ScopeError<io::Error>>() {
            Ok(error) if !error.cleanup_failures().is_empty() => error.report(),
            error => {
                log::debug!(target: "ringfence", "`{task}` failed: {:?}", error.map_or_else(|it| it.to_string(), |it| format!("{it:#}")))
            }
        },
        Fault::Panic(panic) => {
            log::error!(target: "ringfence", "`{task}` panicked: {:?}", panic.message())
        }
        // Skipped cleanup has been reported already.
        _ => {}
    }
    ControlFlow::Continue(())
}
