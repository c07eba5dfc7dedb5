//! One connection, from its handshake to its close.

use super::close::{Close, Ending, STALLED};
use super::frames::MAX_STREAMS;
use super::http1::Http1;
use super::link::{Awaiting, Link};
use super::request::Requests;
use super::stream::Stream;
use super::watch::{Verdict, watch};
use super::{HttpServer, HttpService, http2};
use crate::Adapter;
use hyper::StatusCode;
use ringfence::io::Socket;
use ringfence::{Failure, Fault, Spawner, scope, shield};
use socket2::SockRef;
use std::future::poll_fn;
use std::io;
use std::ops::ControlFlow;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

/// The name of a connection's scope.
pub(super) const SCOPE: &str = "http";

/// How long a cancelled connection may take to refuse its requests.
const REFUSING: Duration = Duration::from_millis(250);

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
        self.serve_link(Link::new(&socket), socket, &service, stopping).await
    }

    pub(super) async fn serve_link(
        &self,
        link: Rc<Link>,
        socket: Socket,
        service: &impl HttpService,
        stopping: impl Future,
    ) -> io::Result<()> {
        let link = &link;
        // A request that is cleaning up still counts, so a client gains nothing by resetting streams.
        let connection = scope(SCOPE).limit(MAX_STREAMS as usize).supervise(log_panic, async |s| {
            let mut watch = s.spawn_background("watch", watch(link, self, stopping));
            let peer = self.add_peer.and_then(|add| Some((socket.peer_addr().ok()?.as_ip()?, add)));
            let requests = Requests { scope: s, link, service, timeout: self.timeout, peer };
            let http1 = Http1::new(link);
            let ending = {
                let mut serving = pin!(async {
                    // Boxed, so that a connection does not keep the room for what it does not use.
                    match Box::pin(self.open(socket, link, s.spawner())).await {
                        Ok(Protocol::Http1) => http1.serve(&requests).await,
                        Ok(Protocol::Http2) => Box::pin(http2::serve(&requests)).await,
                        Err(ending) => ending,
                    }
                });
                // The watch goes first, so that a cancellation is seen before hyper meets it.
                let served = poll_fn(|cx| match Pin::new(&mut watch).poll(cx) {
                    Poll::Ready(verdict) => {
                        Poll::Ready(verdict.map(|it| end_for(it, link, &http1)))
                    }
                    Poll::Pending => serving.as_mut().poll(cx).map(Ok),
                });
                match served.await {
                    Ok(ending) => ending,
                    Err(cancelled) => {
                        Box::pin(self.refuse_requests(link, serving)).await;
                        return Err(cancelled.into());
                    }
                }
            };
            s.cancel_children();
            if link.awaiting() == Awaiting::Unknown && ending.close == Close::Reset {
                // The upgraded connection's owner learns of it when this scope ends.
                link.with_socket(Socket::reset_on_drop);
                return Ok(ending.result);
            }
            // Not a failure of the scope, which would be the reason that its requests are given.
            Ok(Box::pin(ending.carry_out(link, self)).await)
        });
        connection.await?
    }

    /// Gives `link` its stream, and finds out what that speaks.
    async fn open(&self, socket: Socket, link: &Link, scope: Spawner) -> Result<Protocol, Ending> {
        // hyper-util's own detection fails if HTTP/2's preface arrives in pieces.
        let start = match socket.read_exact(scope.pool(), 4).await {
            Ok(start) => start.to_vec(),
            Err(error) => return Err(Ending { result: Err(error), ..Ending::ok(Close::Reset) }),
        };
        socket.unread(&start);
        // The server waits for its writes itself, when it closes.
        let adapter = Adapter::new(socket, &scope).without_flush().linger(Duration::ZERO);
        #[cfg(feature = "tls")]
        if let Some(config) = self.tls.clone() {
            return super::handshake::accept(config, adapter, &start, link).await;
        }
        link.attach(Stream::Plain(adapter));
        Ok(if start == b"PRI " { Protocol::Http2 } else { Protocol::Http1 })
    }

    /// Lets hyper write the 503s of a connection that has been cancelled.
    async fn refuse_requests(&self, link: &Link, serving: impl Future<Output = Ending>) {
        if link.frames.get().is_none() && !link.is_unanswered() {
            return;
        }
        link.is_cancelled.set(true);
        link.closing.set();
        let refusing = scope("refusing").timeout(REFUSING).fail_fast(async |s| {
            link.with_stream(|stream| stream.adapter().move_to(&s.spawner()));
            io::Result::Ok(serving.await.carry_out(link, self).await)
        });
        // The cancellation is the connection's error. The grace is ample, since the scope has a limit.
        let _ = shield("refusing", 20 * REFUSING, refusing).await;
    }
}

pub(super) enum Protocol {
    Http1,
    Http2,
}

/// How to end a connection that its watch has given up on.
fn end_for(verdict: Verdict, link: &Link, http1: &Http1) -> Ending {
    let timed_out = |why| Err(io::Error::new(io::ErrorKind::TimedOut, why));
    let too_slow = |why| Ending {
        last_words: http1.refusal(StatusCode::REQUEST_TIMEOUT),
        close: Close::AfterDelivery,
        result: timed_out(why),
    };
    let can_answer = link.is_unanswered() && !link.progress.is_delivering();
    match (verdict, link.frames.get(), link.awaiting()) {
        (Verdict::Idle, Some(frames), _) => http2::going_away(frames),
        (Verdict::Idle, None, Awaiting::RestOfHead) => {
            too_slow("a request's head took longer than the `header_timeout`")
        }
        (Verdict::Idle, None, _) => Ending::ok(Close::AfterDelivery),
        (Verdict::Stalled, None, Awaiting::Body) if can_answer => too_slow(STALLED),
        (Verdict::Stalled, ..) => Ending { result: timed_out(STALLED), ..Ending::ok(Close::Reset) },
    }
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
