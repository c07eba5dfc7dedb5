//! Driving an HTTP/1.1 connection.
//!
//! hyper's state and buffers are made when bytes arrive, and given up after the reply unless the
//! connection is busy. In between it is only its stream, and can move to another core.

use super::MAX_HEAD;
use super::close::{Close, Ending};
use super::connection::Outcome;
use super::departure::{look_after, probe_http1, until_left};
use super::http1_stream::{HeadSignal, Lent, is_head};
use super::link::{Awaiting, Input, Link};
use super::request::Requests;
use crate::http::HttpService;
use crate::serve::Route;
use bytes::Bytes;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use ringfence::Local;
use ringfence::task::cancellable;
use ringfence::time::now;
use std::future::poll_fn;
use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

/// How often to look for the client's end behind bytes that nobody is reading yet.
const LOOK_BEHIND: Duration = Duration::from_millis(200);

/// The most that hyper reads at once. A body that it gets in one piece need not be copied again.
const MAX_READ: usize = 256 * 1024;

/// Serves requests until either side ends the connection, or it is to move.
pub(super) async fn serve<S: HttpService>(requests: &Requests<'_, '_, S>) -> Outcome {
    let (mut route, mut idle_since) = (None, None);
    loop {
        if let Break(outcome) = poll_fn(|cx| poll_idle(cx, requests.link, &mut route)).await {
            return outcome;
        }
        match Box::pin(serve_until_idle(requests, idle_since)).await {
            Break(ending) => return Outcome::Ends(ending),
            Continue(offered) => (route, idle_since) = (offered, Some(now())),
        }
    }
}

/// Waits for the next request. It takes `route` instead if the replies have gone out first.
fn poll_idle(
    cx: &mut Context<'_>,
    link: &Link,
    route: &mut Option<Route>,
) -> Poll<ControlFlow<Outcome>> {
    let sent = link.poll_stream(|stream| stream.adapter().poll_sent(cx));
    let is_sent = sent.is_ready();
    let read = match sent {
        Poll::Ready(Err(error)) => Err(error),
        Poll::Ready(Ok(())) if route.is_some() && !link.is_closing() => {
            return Poll::Ready(Break(Outcome::Moves(route.take().expect("there is one"))));
        }
        _ => ready!(link.poll_read(cx, |_| 0)),
    };
    *route = None;
    Poll::Ready(match read {
        Ok(0) if is_sent && link.is_plain() => Break(Outcome::Ends(Ending::ok(Close::AtOnce))),
        Ok(0) => Break(Outcome::Ends(Ending::ok(Close::AfterDelivery))),
        Ok(_) => Continue(()),
        Err(error) => Break(Outcome::Ends(Ending::failed(Close::ResetAfterDelivery, error))),
    })
}

/// Why hyper is no longer polled.
enum Halt {
    Ended(hyper::Result<()>),
    ClientLeft(io::Error),
    /// It waits for a head, and has written all its replies.
    Idle,
}

/// Runs hyper until it is between two requests and is not worth keeping, or the connection ends.
async fn serve_until_idle<S: HttpService>(
    requests: &Requests<'_, '_, S>,
    idle_since: Option<Instant>,
) -> ControlFlow<Ending, Option<Route>> {
    let (link, activity) = (requests.link, &requests.common.activity);
    idle_since.into_iter().for_each(|since| activity.note_return(link, since));
    let service = service_fn(|request: Request<Incoming>| {
        link.awaiting.set(Awaiting::Nothing);
        link.http1.has_body.set(!request.body().is_end_stream());
        requests.start(request)
    });
    let (mut head_start, mut route) = (Bytes::new(), None);
    let halt = loop {
        let mut hyper = Builder::new()
            .max_header_size(MAX_HEAD as usize)
            .max_buf_size(MAX_READ)
            .half_close(true)
            .timer(HeadSignal { link: Local::new(link.clone()), now: now() })
            .serve_connection(Lent::new(link, head_start), service)
            .with_upgrades();
        let mut departure = None;
        let halt = poll_fn(|cx| {
            link.stop_waiting();
            // hyper may have given up on the body. If not, it reads again.
            link.awaiting.update(|it| if it == Awaiting::Body { Awaiting::Nothing } else { it });
            let requests = link.requests.get();
            let mut served = Pin::new(&mut hyper).poll(cx);
            if served.is_pending() && is_body_outlasting_reply(link) {
                // Once more, in case hyper had only yielded.
                served = Pin::new(&mut hyper).poll(cx);
                if served.is_pending() && is_body_outlasting_reply(link) {
                    link.keeps_alive.set(false);
                    Pin::new(&mut hyper).graceful_shutdown();
                }
            }
            let is_drained = link.http1.is_drained.replace(false);
            if served.is_ready() {
                return served.map(Halt::Ended);
            }
            if is_drained && link.awaiting.get() == Awaiting::Request && !link.is_replying() {
                route = activity.route_for(link);
                if route.is_some() || !link.keeps_state.get() {
                    return Poll::Ready(Halt::Idle);
                }
            }
            // Most requests are answered at once. One that has to wait says so.
            let is_new = link.requests.get() != requests && link.is_unanswered();
            if is_new || link.awaiting.get() == Awaiting::Body {
                link.wake_on_change(cx);
                if departure.is_none() {
                    return Poll::Pending;
                }
            }
            poll_departure(cx, link, &mut departure).map(Halt::ClientLeft)
        });
        match halt.await {
            Halt::Idle => head_start = hyper.into_parts().expect("it has not ended").read_buf,
            halt => break halt,
        }
        // Only now does it show whether hyper had read ahead.
        if !is_head(&head_start) {
            break Halt::Idle;
        }
        route = None;
    };
    Break(match halt {
        Halt::Idle => return Continue(route),
        Halt::Ended(Ok(())) if link.http1.is_lent.get() => until_given_back(link).await,
        Halt::Ended(Ok(())) if link.http1.has_body.get() => Ending::ok(Close::AfterInput),
        Halt::Ended(Ok(())) => Ending::ok(Close::AfterDelivery),
        // hyper has answered with a status.
        Halt::Ended(Err(error)) if error.is_parse() => Ending::failed(Close::AfterInput, error),
        Halt::Ended(Err(error)) if error.is_incomplete_message() => Ending {
            last_words: refusal(link, StatusCode::BAD_REQUEST),
            ..Ending::failed(Close::AfterInput, error)
        },
        Halt::Ended(Err(error)) => Ending::failed(Close::ResetAfterDelivery, error),
        Halt::ClientLeft(left) => Ending { result: Err(left), ..Ending::ok(Close::Reset) },
    })
}

/// A last reply with no body, for when hyper has ended before it had begun one.
pub(super) fn refusal(link: &Link, status: StatusCode) -> Vec<u8> {
    let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
    head.as_bytes()[link.http1.sent_ahead.get() as usize..].to_vec()
}

/// Whether the reply has ended, and its request's body is still being read. If hyper then went on to
/// the next request, it would never tell the body's reader of its end. So it must close instead.
#[inline]
fn is_body_outlasting_reply(link: &Link) -> bool {
    link.keeps_alive.get()
        && matches!(link.awaiting.get(), Awaiting::Nothing | Awaiting::Body)
        && !link.is_replying()
}

/// A look for the client's departure. It is rare, and so boxed.
type Departure<'a> = Option<Pin<Box<dyn Future<Output = Option<io::Error>> + 'a>>>;

/// Waits for the client to leave while it is the server's turn, when hyper does not read.
#[inline]
fn poll_departure<'a>(
    cx: &mut Context<'_>,
    link: &'a Link,
    departure: &mut Departure<'a>,
) -> Poll<io::Error> {
    loop {
        if let Some(look) = departure {
            match look.as_mut().poll(cx) {
                Poll::Ready(Some(left)) => return Poll::Ready(left),
                Poll::Ready(None) => *departure = None,
                Poll::Pending if link.input.get() != Input::Open => return Poll::Pending,
                Poll::Pending => {}
            }
        }
        if link.awaiting.get() != Awaiting::Nothing {
            return Poll::Pending;
        }
        let has_ended = match ready!(link.poll_read(cx, |_| 0)) {
            Ok(0) => true,
            Ok(_) if departure.is_some() => return Poll::Pending,
            Ok(_) => false,
            Err(error) => return Poll::Ready(error),
        };
        *departure = Some(Box::pin(look_for_departure(link, has_ended)));
    }
}

/// `None` if the client had not finished sending at this look.
async fn look_for_departure(link: &Link, has_ended: bool) -> Option<io::Error> {
    if !has_ended {
        look_after(LOOK_BEHIND).await;
        link.has_end_arrived().then_some(())?;
    }
    Some(until_left(link, async || probe_http1(link).await).await)
}

/// Waits until the owner of an upgraded connection has dropped it.
async fn until_given_back(link: &Link) -> Ending {
    link.awaiting.set(Awaiting::Unknown);
    link.input.set(Input::Open);
    let given_back = poll_fn(|cx| {
        link.wake_on_change(cx);
        if link.http1.is_lent.get() { Poll::Pending } else { Poll::Ready(()) }
    });
    let result = cancellable("upgraded", given_back).await.map_err(io::Error::from);
    Ending { result, ..Ending::ok(Close::AfterDelivery) }
}
