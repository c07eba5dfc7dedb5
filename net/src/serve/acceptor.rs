//! One core's part of a server, and what its handlers see.

use super::balance::{Balancer, Board};
use super::connections::{Handler, Intake, Stationary, Waiting, close, log_failure};
use super::limit::Limit;
use super::{Listener, StopHandle};
use crate::{TcpListener, TcpStream};
use ringfence::buf::Pool;
use ringfence::sync::Event;
use ringfence::time::sleep;
use ringfence::{Cancelled, Scope, core_count, core_index, scope};
use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;
use std::{fmt, io};

/// How long a handler has to find a request, before it is told of a stop.
const LAST_REQUEST: Duration = Duration::from_millis(100);

/// What all the cores of a server share.
pub(crate) struct Shared {
    pub(crate) limit: Limit,
    pub(crate) stop: StopHandle,
    /// The first core makes it, since only a core knows how many there are.
    pub(super) board: OnceLock<Board>,
}

impl Shared {
    pub(super) fn new(limit: usize, stop: StopHandle) -> io::Result<Shared> {
        if limit == 0 {
            let message = "nothing could be served under a connection limit of 0: use 1 or more";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        Ok(Shared { limit: Limit::new(limit), stop, board: OnceLock::new() })
    }
}

/// What a handler is told about its connection.
///
/// A handler that copies out what it needs before its first wait does not keep this a second time
/// in its future.
#[derive(Clone, Copy)]
pub struct Connection<'c> {
    pub(super) peer: SocketAddr,
    pub(super) pool: Pool<'c>,
    pub(super) stopping: &'c Event,
}

impl<'c> Connection<'c> {
    /// The client's address. On a Unix socket it is `0.0.0.0:0`: ask the stream for its credentials.
    #[must_use]
    pub fn peer_addr(self) -> SocketAddr {
        self.peer
    }

    /// The buffer pool that this core's connections share.
    #[must_use]
    pub fn pool(self) -> Pool<'c> {
        self.pool
    }

    /// Whether the server is stopping: this core's listener is closed, and the grace period runs.
    ///
    /// A handler learns of it 100 ms late, or half the grace period if that is less, so that it first
    /// finds a request that has arrived. One that starts after the stop gets that time from its start.
    #[must_use]
    pub fn is_stopping(self) -> bool {
        self.stopping.is_set()
    }

    /// Waits until the server [is stopping](Self::is_stopping). For a handler with something to say
    /// then; to close an idle connection, see [`unless_stopping`](Self::unless_stopping).
    ///
    /// # Cancellation
    /// Nothing is lost.
    pub fn stopping(self) -> impl Future<Output = Result<(), Cancelled>> + 'c {
        self.stopping.wait()
    }

    /// Awaits `future`, or drops it and gives `None` once the server
    /// [is stopping](Self::is_stopping). Put it around the wait for a next request, so that an idle
    /// connection does not use up the grace period.
    ///
    /// If the server is stopping already, `future` is never polled.
    ///
    /// # Cancellation
    /// As for `future`: a cancellation comes out in its output, and never as `None`.
    pub async fn unless_stopping<F: IntoFuture>(self, future: F) -> Option<F::Output> {
        if self.is_stopping() {
            return None;
        }
        let mut future = pin!(future.into_future());
        let mut stopped = pin!(async {
            if self.stopping().await.is_err() {
                pending::<()>().await;
            }
        });
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => stopped.as_mut().poll(cx).map(|()| None),
        })
        .await
    }
}

impl fmt::Debug for Connection<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("peer", &self.peer).finish_non_exhaustive()
    }
}

/// One core's listener, from [`Server::serve_with`](crate::Server::serve_with).
#[must_use = "the core's share of the connections waits until it serves"]
pub struct Acceptor<L = TcpListener> {
    pub(crate) listener: L,
    /// The other cores accept from duplicates of it.
    pub(super) is_shared: bool,
    pub(crate) balancer: Rc<Balancer>,
    pub(crate) grace: Duration,
}

impl<L: Listener> Acceptor<L> {
    pub(super) fn new(listener: L, is_shared: bool, shared: Arc<Shared>, grace: Duration) -> Self {
        let (core, cores) = core_index().zip(core_count()).unwrap_or((0, 1));
        Acceptor { listener, is_shared, balancer: Balancer::new(shared, core, cores).into(), grace }
    }

    /// Runs `handler` for each of this core's connections. It returns when the server has been told
    /// to stop and they have all ended.
    ///
    /// # Errors
    /// If the listener fails for good. A handler's error is only logged.
    ///
    /// # Cancellation
    /// The listener is closed, and every connection is cancelled and joined. That is what happens
    /// at the end of the grace period.
    pub async fn serve(
        self,
        handler: impl AsyncFn(L::Stream, Connection<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        self.serve_each(&Stationary(handler)).await
    }

    pub(crate) async fn serve_each(self, handler: &impl Handler<L::Stream>) -> io::Result<()> {
        let (listener, balancer, shared) = (self.listener, &*self.balancer, &*self.balancer.shared);
        let (stopping, delay) = (&Event::new(), LAST_REQUEST.min(self.grace / 2));
        let mut waiting = Waiting::new();
        let connections = scope("connections").supervise(log_failure, async |s| {
            let intake = Intake { scope: s, balancer, handler };
            let open = (!balancer.is_alone()).then(|| {
                let (open, arrivals) = balancer.open();
                s.spawn("arrivals", intake.take_arrivals::<L>(arrivals, stopping));
                s.spawn_background("load", async { Ok(balancer.report_load().await?) });
                open
            });
            let accepting =
                scope("accept").cancel_on(shared.stop.accepting()).fail_fast(async |_| {
                    intake.accept_for_ever(&listener, stopping, &mut waiting).await
                });
            let Err(ended) = accepting.await;
            drop(open);
            if !ended.failures().is_empty() {
                return Err(ended.into_cause());
            }
            close(listener, self.is_shared, &mut waiting).await?;
            announce(s, stopping, delay);
            let in_its_turn = || announce(s, s.own(Event::new()), delay);
            Ok(intake.admit_here(&mut waiting, in_its_turn).await?)
        });
        let result = connections.await;
        shared.stop.note_closed(waiting.len());
        result.map_err(|error| error.into_cause())
    }
}

/// Sets `stopping` after `delay`.
fn announce<'s>(
    scope: &'s Scope<'s, '_, io::Error>,
    stopping: &'s Event,
    delay: Duration,
) -> &'s Event {
    scope.spawn_background("stopping", async move {
        sleep(delay).await?;
        stopping.set();
        Ok(())
    });
    stopping
}

impl<L: fmt::Debug> fmt::Debug for Acceptor<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acceptor").field("listener", &self.listener).finish_non_exhaustive()
    }
}

/// Runs `handler` for each connection of one listener, at most `limit` at a time, until it is
/// cancelled. It is the plain form of [`Server`](crate::Server): one core and no graceful stop.
///
/// A handler's error or panic is logged, and costs only its connection. When descriptors run out,
/// it tries again every 20 ms.
///
/// ```
/// use ringfence::scope;
/// use ringfence_net::{TcpListener, TcpStream, accept_loop};
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let listener = TcpListener::bind(([127, 0, 0, 1], 0).into())?;
/// let test = scope("test").fail_fast(async |s| {
///     let greet = async |stream: TcpStream, _: ringfence_net::Connection<'_>| stream.send_all("hi").await;
///     s.spawn_background("server", accept_loop(&listener, 100, greet));
///     let client = TcpStream::connect(listener.local_addr()?).await?;
///     Ok(client.read_exact(s.pool(), 2).await?.to_vec())
/// });
/// assert_eq!(test.await?, b"hi");
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
///
/// # Errors
/// If `limit` is zero, or the socket is not listening.
///
/// # Cancellation
/// Every connection is cancelled and joined. One that was waiting for room is closed.
pub async fn accept_loop(
    listener: &TcpListener,
    limit: usize,
    handler: impl AsyncFn(TcpStream, Connection<'_>) -> io::Result<()>,
) -> io::Result<Infallible> {
    let balancer = &Balancer::new(Shared::new(limit, StopHandle::new())?.into(), 0, 1);
    let (never, handler) = (&Event::new(), &Stationary(handler));
    let connections = scope("connections").supervise(log_failure, async |s| {
        let intake = Intake { scope: s, balancer, handler };
        intake.accept_for_ever(listener, never, &mut Waiting::new()).await
    });
    connections.await.map_err(|error| error.into_cause())
}
