//! The connections of one listener: taking them, and running a handler for each.

use super::acceptor::Connection;
use super::balance::{Arrival, Balancer, Place, Session};
use super::listener::{Listener, NO_ADDR};
use pin_project_lite::pin_project;
use ringfence::remote::Receiver;
use ringfence::sync::Event;
use ringfence::time::{now, sleep};
use ringfence::{Cancelled, Failure, Fault, Scope, ScopeError};
use std::collections::VecDeque;
use std::convert::Infallible;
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
async fn accept<L: Listener>(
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
    // One that has no peer any more was reset.
    let adopt = |fd: OwnedFd| {
        let stream = L::stream_from_fd(fd).ok()?;
        let peer = stream.as_ref().peer_addr().ok()?.as_ip().unwrap_or(NO_ADDR);
        Some((stream, peer))
    };
    if listener.as_ref().fd().is_none() {
        // A simulated listener gives up its backlog with the rest.
        waiting.extend(listener.into_fds().await?.1.into_iter().filter_map(adopt));
        return Ok(());
    }
    let (listener, accepted) = if is_shared {
        // `into_fds` would make it blocking for the other cores too. It holds no connection, because
        // every accept was awaited to its end.
        ({ listener }.as_ref().try_clone_fd()?, Vec::new())
    } else {
        listener.into_fds().await?
    };
    let listener = socket2::Socket::from(listener);
    listener.set_nonblocking(true)?;
    // An error can be one connection's own, and others may wait behind it.
    let is_empty = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
    let attempts = iter::repeat_with(|| listener.accept()).take(LAST_CALL);
    let backlog = attempts.take_while(|attempt| !attempt.as_ref().is_err_and(is_empty)).flatten();
    let backlog = backlog.map(|(stream, _)| stream.into());
    waiting.extend(accepted.into_iter().chain(backlog).filter_map(adopt));
    Ok(())
}

/// What serves a connection, which keeps its `place` for as long as it is open.
pub(crate) trait Handler<S> {
    /// `session` is what this handler has sent along from another core.
    fn start<'s>(
        &'s self,
        stream: S,
        connection: Connection<'s>,
        place: Place,
        session: Option<Session>,
    ) -> impl Future<Output = io::Result<()>> + 's;
}

/// A user's handler, whose connections stay on the core where they start.
pub(super) struct Stationary<F>(pub(super) F);

impl<S: 'static, F: AsyncFn(S, Connection<'_>) -> io::Result<()>> Handler<S> for Stationary<F> {
    fn start<'s>(
        &'s self,
        stream: S,
        connection: Connection<'s>,
        place: Place,
        _: Option<Session>,
    ) -> impl Future<Output = io::Result<()>> + 's {
        // Called out here, so that the task holds the handler's future and no copy of its arguments.
        Serving { future: self.0(stream, connection), place }
    }
}

/// Gives connections their tasks in `scope`, or passes them to other cores.
pub(super) struct Intake<'s, 'env, H> {
    pub(super) scope: &'s Scope<'s, 'env, io::Error>,
    pub(super) balancer: &'s Balancer,
    pub(super) handler: &'s H,
}

impl<H> Clone for Intake<'_, '_, H> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<H> Copy for Intake<'_, '_, H> {}

impl<'s, H> Intake<'s, '_, H> {
    /// Accepts first and then waits for room, since a core that held a place while it had no client
    /// could starve the others. If cancelled, it leaves the one that waits for room in `waiting`.
    pub(super) async fn accept_for_ever<L: Listener>(
        self,
        listener: &L,
        stopping: &'s Event,
        waiting: &mut Waiting<L::Stream>,
    ) -> io::Result<Infallible>
    where
        H: Handler<L::Stream>,
    {
        let mut warned = None;
        loop {
            waiting.push_back(accept(listener, &mut warned).await?);
            self.balancer.shared.limit.take().await?;
            let (stream, peer) = waiting.pop_front().expect("it was just added");
            match self.balancer.place_anywhere() {
                (place, None) => self.start(stream, peer, place, None, stopping),
                // It has not been used, so this neither waits nor finds it broken.
                (place, Some(route)) => route.send(stream.into(), peer, place, None).await?,
            }
        }
    }

    /// Gives each waiting connection a task, as the limit allows. If cancelled, the rest still wait.
    pub(super) async fn admit_here<S>(
        self,
        waiting: &mut Waiting<S>,
        stopping: impl Fn() -> &'s Event,
    ) -> Result<(), Cancelled>
    where
        H: Handler<S>,
    {
        while !waiting.is_empty() {
            self.balancer.shared.limit.take().await?;
            let (stream, peer) = waiting.pop_front().expect("it is not empty");
            self.start(stream, peer, self.balancer.place_here(), None, stopping());
        }
        Ok(())
    }

    /// Serves the connections that other cores send, until no more can come.
    pub(super) async fn take_arrivals<L: Listener>(
        self,
        arrivals: Receiver<Arrival>,
        stopping: &'s Event,
    ) -> io::Result<()>
    where
        H: Handler<L::Stream>,
    {
        while let Some(arrival) = arrivals.recv().await? {
            self.balancer.note_arrival(&arrival);
            let Arrival { socket, peer, place, session } = arrival;
            self.start(L::stream_from_socket(socket.attach()), peer, place, session, stopping);
        }
        Ok(())
    }

    fn start<S>(
        self,
        stream: S,
        peer: SocketAddr,
        place: Place,
        session: Option<Session>,
        stopping: &'s Event,
    ) where
        H: Handler<S>,
    {
        let connection = Connection { peer, pool: self.scope.pool(), stopping };
        let start = || self.handler.start(stream, connection, place, session);
        // The panic hook has printed a panic by the time it is caught.
        if let Ok(future) = catch_unwind(AssertUnwindSafe(start)) {
            self.scope.spawn("connection", future);
        }
    }
}

pin_project! {
    struct Serving<F> {
        #[pin]
        future: F,
        place: Place,
    }
}

impl<F: Future> Future for Serving<F> {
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
