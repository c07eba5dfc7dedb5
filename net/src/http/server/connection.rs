//! One connection, from its handshake to its close, or to its move to another core.

use super::activity::Activity;
use super::close::{Close, Ending, STALLED};
use super::frames::MAX_STREAMS;
use super::link::{Awaiting, Link, Verdict};
use super::overload::Overload;
use super::request::Requests;
use super::stream::{Session, Stream};
use super::watch::{Watch, until_unused};
use super::{HttpServer, HttpService, http1, http2};
use crate::serve::{self, Handler, NO_ADDR, Place, Route};
use crate::{Adapter, Connection};
use hyper::StatusCode;
use ringfence::io::Socket;
use ringfence::task::cancellable;
use ringfence::{Cancelled, Failure, Fault, Scope, Spawner, scope, shield};
use socket2::SockRef;
use std::future::{poll_fn, ready};
use std::io;
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::AsyncBufRead;

/// The name of a connection's scope.
pub(super) const SCOPE: &str = "http";

/// How long a cancelled connection may take to refuse its requests.
const REFUSING: Duration = Duration::from_millis(250);

/// How HTTP/2's preface begins, and no request of HTTP/1.1 does.
const HTTP2_START: [u8; 4] = *b"PRI ";

/// What the connections of one core have in common.
pub(super) struct Common<S> {
    pub(super) settings: HttpServer,
    pub(super) service: S,
    pub(super) watch: Watch,
    pub(super) activity: Activity,
    pub(super) overload: Overload,
}

/// Why a connection is no longer served here.
pub(super) enum Outcome {
    Ends(Ending),
    /// It is between two requests, and has sent all its replies.
    Moves(Route),
}

/// Something that few connections wait for, and so is boxed.
type RareWait<'a> = Pin<Box<dyn Future<Output = Result<(), Cancelled>> + 'a>>;

/// A connection's socket, the session that it has brought along, and what is to watch it.
type Opening<'a> = (Socket, Option<Box<Session>>, Option<RareWait<'a>>);

impl HttpServer {
    /// Serves one connection of any kind, for an accept loop of your own. When `stopping` ends, the
    /// requests in progress are finished, and the client is told to send no more.
    ///
    /// It returns when the connection has closed and its requests have ended. An upgraded connection
    /// closes when its new owner drops it.
    ///
    /// # Errors
    /// If the connection broke, or the client broke the protocol or ran into a timeout. What goes
    /// wrong with one request is answered with a status, and is no error here.
    ///
    /// # Cancellation
    /// Its requests are cancelled and joined. Those with no reply yet get 503, which may take up to
    /// 250 ms, and a reply that has begun is reset.
    pub async fn serve_connection(
        &self,
        stream: impl Into<Socket>,
        service: impl HttpService,
        stopping: impl Future,
    ) -> io::Result<()> {
        let socket = stream.into();
        send_at_once(&socket);
        let peer = self.add_peer.and_then(|_| socket.peer_addr().ok()?.as_ip());
        let common = Common::new(self.clone(), service, Activity::default());
        let watching = Box::pin(common.watch_until_cancelled(stopping));
        common.serve(socket, peer, None, None, Some(watching)).await
    }
}

impl<S: HttpService, T: Into<Socket>> Handler<T> for Common<S> {
    fn start<'s>(
        &'s self,
        stream: T,
        connection: Connection<'s>,
        place: Place,
        session: Option<serve::Session>,
    ) -> impl Future<Output = io::Result<()>> + 's {
        let peer = Some(connection.peer_addr()).filter(|&peer| peer != NO_ADDR);
        let session = session.map(|it| it.downcast().expect("all cores speak HTTP"));
        self.serve(stream.into(), peer, Some(place), session, None)
    }
}

impl<S: HttpService> Common<S> {
    pub(super) fn new(settings: HttpServer, service: S, activity: Activity) -> Common<S> {
        Common {
            settings,
            service,
            watch: Watch::default(),
            activity,
            overload: Overload::default(),
        }
    }

    /// Does all that the connections need done at some time, and tells them when `stopping` ends.
    pub(super) async fn watch_until_cancelled(
        &self,
        stopping: impl Future,
    ) -> Result<(), Cancelled> {
        let Common { settings, watch, activity, .. } = self;
        let watching = scope("watch").fail_fast(async |s| {
            s.spawn("heads", watch.watch_heads(settings));
            s.spawn("progress", watch.watch_progress(settings));
            s.spawn("activity", activity.watch());
            cancellable("stopping", stopping).await?;
            watch.stop();
            Ok(())
        });
        watching.await.map_err(|error| error.into_cause())
    }

    /// Runs a connection's scope, with `watching` in its background. One that has a `session` has come
    /// from another core.
    ///
    /// An idle connection is little more than this future, so what it does not always need is boxed.
    fn serve<'a>(
        &'a self,
        socket: Socket,
        peer: Option<SocketAddr>,
        mut place: Option<Place>,
        session: Option<Box<Session>>,
        watching: Option<RareWait<'a>>,
    ) -> impl Future<Output = io::Result<()>> + 'a {
        let link = Link::new(&socket, peer);
        let mut opening = Some((socket, session, watching));
        async move {
            let _watched = self.watch.add(&link);
            // A request that is cleaning up still counts, so a client gains nothing by resetting streams.
            let settings = scope(SCOPE).limit(MAX_STREAMS as usize);
            let mut connection = pin!(settings.supervise(log_panic, async |s| {
                let requests = Requests { scope: s, link: &link, common: self };
                let outcome = {
                    let mut serving = pin!(requests.serve(&mut opening));
                    let mut unused = None;
                    let served = poll_fn(|cx| match self.poll_verdict(cx, &link, &mut unused)? {
                        Poll::Ready(verdict) => Poll::Ready(Ok(end_for(verdict, &link))),
                        Poll::Pending => serving.as_mut().poll(cx).map(Ok),
                    });
                    match served.await {
                        Ok(outcome) => outcome,
                        Err::<_, Cancelled>(cancelled) => {
                            Box::pin(self.refuse_requests(&link, serving)).await;
                            return Err(cancelled.into());
                        }
                    }
                };
                // Not a failure of the scope, which would be the reason that its requests are given.
                Ok(Box::pin(self.conclude(s, &link, outcome, &mut place)).await)
            }));
            let served = poll_fn(|cx| {
                let requests = link.requests.get();
                match connection.as_mut().poll(cx) {
                    // Most requests are answered at once, so a new one need not wait for the next pass.
                    Poll::Pending if link.requests.get() != requests => {
                        connection.as_mut().poll(cx)
                    }
                    polled => polled,
                }
            });
            served.await?
        }
    }

    /// Comes before each poll of hyper, so that a cancellation is seen before hyper meets it.
    #[inline]
    fn poll_verdict<'a>(
        &self,
        cx: &mut Context<'_>,
        link: &'a Link,
        unused: &mut Option<RareWait<'a>>,
    ) -> Poll<Result<Verdict, Cancelled>> {
        ready!(pin!(cancellable(SCOPE, ready(()))).poll(cx))?;
        ready!(link.poll_notice(cx));
        if let Some(verdict) = link.verdict() {
            return Poll::Ready(Ok(verdict));
        }
        let start = || -> RareWait<'a> { Box::pin(until_unused(link, self.settings.patience)) };
        unused.get_or_insert_with(start).as_mut().poll(cx).map_ok(|()| Verdict::Idle)
    }

    async fn conclude<'s>(
        &self,
        scope: &'s Scope<'s, '_, io::Error>,
        link: &Link,
        outcome: Outcome,
        place: &mut Option<Place>,
    ) -> io::Result<()> {
        scope.cancel_children();
        match outcome {
            Outcome::Moves(route) => {
                let (socket, session) = link.detach().expect("it has been served").into_parts();
                let place = place.take().expect("only a server's connections move");
                let peer = link.peer.unwrap_or(NO_ADDR);
                Box::pin(route.send(socket, peer, place, Some(Box::new(session)))).await
            }
            Outcome::Ends(ending)
                if link.awaiting() == Awaiting::Unknown && ending.close == Close::Reset =>
            {
                // The upgraded connection's owner learns of it when this scope ends.
                link.with_socket(Socket::reset_on_drop);
                ending.result
            }
            Outcome::Ends(ending) => ending.carry_out(link, &self.settings).await,
        }
    }

    /// Lets hyper write the 503s of a connection that has been cancelled.
    async fn refuse_requests(&self, link: &Link, serving: impl Future<Output = Outcome>) {
        if link.frames.get().is_none() && !link.is_unanswered() {
            return;
        }
        link.is_cancelled.set(true);
        link.close_soon();
        let refusing = scope("refusing").timeout(REFUSING).fail_fast(async |s| {
            link.with_stream(|stream| stream.adapter().move_to(&s.spawner()));
            let Outcome::Ends(ending) = serving.await else {
                unreachable!("a connection that is closing does not move")
            };
            io::Result::Ok(ending.carry_out(link, &self.settings).await)
        });
        // The cancellation is the connection's error. The grace is ample, since the scope has a limit.
        let _ = shield("refusing", 20 * REFUSING, refusing).await;
    }
}

impl<'s, S: HttpService> Requests<'s, '_, S> {
    /// Opens the connection, and serves the protocol that it speaks.
    async fn serve<'a: 's>(&self, opening: &mut Option<Opening<'a>>) -> Outcome {
        let opened = {
            let (socket, session, watching) = opening.take().expect("it opens once");
            if let Some(watching) = watching {
                self.scope.spawn_background("watch", async { Ok(watching.await?) });
            }
            Box::pin(open(&self.common.settings, socket, session, self.link, self.scope.spawner()))
        };
        match opened.await {
            Ok(Protocol::Http1) => {}
            Ok(Protocol::Http2) => return Outcome::Ends(Box::pin(http2::serve(self)).await),
            Err(ending) => return Outcome::Ends(ending),
        }
        http1::serve(self).await
    }
}

pub(super) enum Protocol {
    Http1,
    Http2,
}

/// Gives `link` its stream, and finds out what that speaks.
#[cfg_attr(not(feature = "tls"), expect(unused_variables, reason = "only TLS has settings here"))]
async fn open(
    settings: &HttpServer,
    socket: Socket,
    session: Option<Box<Session>>,
    link: &Link,
    scope: Spawner,
) -> Result<Protocol, Ending> {
    // The server waits for its writes itself, when it closes.
    let mut adapter = Adapter::new(socket, &scope).without_flush().linger(Duration::ZERO);
    if let Some(session) = session {
        link.attach(session.over(adapter));
        link.requests.set(1);
        link.has_moved.set(true);
        return Ok(Protocol::Http1);
    }
    let start = peek(&mut adapter).await;
    let start = start.map_err(|error| Ending { result: Err(error), ..Ending::ok(Close::Reset) })?;
    #[cfg(feature = "tls")]
    if let Some(config) = settings.tls.clone() {
        return Box::pin(super::tls::accept(config, adapter, start[0], link)).await;
    }
    link.attach(Stream::Plain(adapter));
    Ok(if start == HTTP2_START { Protocol::Http2 } else { Protocol::Http1 })
}

/// The first bytes, which are still to be read afterwards. hyper-util's own detection fails if HTTP/2's
/// preface arrives in pieces.
async fn peek(adapter: &mut Adapter) -> io::Result<[u8; HTTP2_START.len()]> {
    let (mut adapter, mut taken) = (Pin::new(adapter), Vec::new());
    poll_fn(|cx| {
        loop {
            let bytes = ready!(adapter.as_mut().poll_fill_buf(cx))?;
            match bytes.first_chunk() {
                Some(start) if taken.is_empty() => return Poll::Ready(Ok(*start)),
                _ if bytes.is_empty() => {
                    return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
                }
                _ => taken.extend_from_slice(bytes),
            }
            let count = bytes.len();
            adapter.as_mut().consume(count);
            if let Some(start) = taken.first_chunk() {
                AsRef::<Socket>::as_ref(&*adapter).unread(&taken);
                return Poll::Ready(Ok(*start));
            }
        }
    })
    .await
}

/// How to end a connection that has been given up on.
#[cold]
fn end_for(verdict: Verdict, link: &Link) -> Outcome {
    let timed_out = |why| Err(io::Error::new(io::ErrorKind::TimedOut, why));
    let too_slow = |why| Ending {
        last_words: http1::refusal(link, StatusCode::REQUEST_TIMEOUT),
        close: Close::AfterDelivery,
        result: timed_out(why),
    };
    let can_answer = link.is_unanswered() && !link.progress.is_delivering();
    Outcome::Ends(match (verdict, link.frames.get(), link.awaiting()) {
        (Verdict::Idle, Some(frames), _) => http2::going_away(frames),
        (Verdict::Idle, None, Awaiting::RestOfHead) => {
            too_slow("a request's head took longer than the `header_timeout`")
        }
        (Verdict::Idle, None, _) => Ending::ok(Close::AfterDelivery),
        (Verdict::Stalled, None, Awaiting::Body) if can_answer => too_slow(STALLED),
        (Verdict::Stalled, ..) => Ending { result: timed_out(STALLED), ..Ending::ok(Close::Reset) },
    })
}

/// Turns off Nagle's algorithm, which holds a reply's second piece until the first is acknowledged.
pub(super) fn send_at_once(socket: &Socket) {
    // It fails only where there is no such delay.
    let _ = socket.fd().map(|fd| SockRef::from(&fd).set_tcp_nodelay(true));
}

/// A panic costs only its own request or job. Skipped cleanup has been reported already.
pub(super) fn log_panic(failure: Failure<io::Error>) -> ControlFlow<Failure<io::Error>> {
    if let Fault::Panic(_) = failure.fault() {
        log::error!(target: "ringfence", "{:?}", failure.to_string());
    }
    ControlFlow::Continue(())
}
