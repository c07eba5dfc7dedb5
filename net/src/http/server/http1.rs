//! Driving an HTTP/1.1 connection.

use super::MAX_HEAD;
use super::close::{Close, Ending};
use super::departure::{look_after, until_left};
use super::link::{Awaiting, Input, Link, Pause};
use super::request::Requests;
use super::stream::writes_are_vectored;
use crate::http::HttpService;
use hyper::body::{Body, Incoming};
use hyper::rt::{Read, ReadBufCursor, Sleep, Timer, Write};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use ringfence::Local;
use ringfence::task::cancellable;
use ringfence::time::now;
use std::cell::Cell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

/// How every reply begins, so this much can be sent before there is one: a byte for each probe.
const REPLY_START: &[u8] = b"HTTP/1.";

/// How often to look for the client's end behind bytes that nobody is reading yet.
const LOOK_BEHIND: Duration = Duration::from_millis(200);

/// What hyper's stream and timer share with the driver.
struct State {
    link: Rc<Link>,
    /// The latest request has a body.
    has_body: Cell<bool>,
    /// A read has found nothing in this poll, so the next would not either.
    is_drained: Cell<bool>,
    /// How much of [`REPLY_START`] has gone ahead, and is to be left out of the next write.
    sent_ahead: Cell<u8>,
    /// hyper has the stream, or has passed it on in an upgrade.
    is_lent: Cell<bool>,
}

pub(super) struct Http1(Rc<State>);

impl Http1 {
    pub(super) fn new(link: &Rc<Link>) -> Http1 {
        let (has_body, is_drained, sent_ahead, is_lent) = Default::default();
        Http1(Rc::new(State { link: link.clone(), has_body, is_drained, sent_ahead, is_lent }))
    }

    /// Serves requests until either side ends the connection.
    pub(super) async fn serve<S: HttpService>(&self, requests: &Requests<'_, '_, S>) -> Ending {
        let state = &*self.0;
        let service = service_fn(|request: Request<Incoming>| {
            state.link.awaiting.set(Awaiting::Nothing);
            state.has_body.set(!request.body().is_end_stream());
            requests.start(request)
        });
        state.is_lent.set(true);
        let served = {
            let mut hyper = pin!(
                Builder::new()
                    // The buffer's limit alone would pass a longer head that one read completes.
                    .max_header_size(MAX_HEAD as usize)
                    .max_buf_size(MAX_HEAD as usize)
                    .half_close(true)
                    .timer(HeadSignal { state: Local::new(self.0.clone()), now: now() })
                    .serve_connection(Lent(Local::new(self.0.clone())), service)
                    .with_upgrades()
            );
            let mut departure = None;
            poll_fn(|cx| {
                state.link.stop_waiting();
                // hyper may have given up on the body. If not, it reads again.
                let awaiting = &state.link.awaiting;
                awaiting.update(|it| if it == Awaiting::Body { Awaiting::Nothing } else { it });
                let requests = state.link.requests.get();
                let mut served = hyper.as_mut().poll(cx);
                if served.is_pending() && state.is_body_outlasting_reply() {
                    // Once more, in case hyper had only yielded.
                    served = hyper.as_mut().poll(cx);
                    if served.is_pending() && state.is_body_outlasting_reply() {
                        state.link.keeps_alive.set(false);
                        hyper.as_mut().graceful_shutdown();
                    }
                }
                state.is_drained.set(false);
                if served.is_ready() {
                    return served.map(Ok);
                }
                // Most requests are answered at once. One that has to wait says so.
                let is_new = state.link.requests.get() != requests && state.link.is_unanswered();
                if is_new || awaiting.get() == Awaiting::Body {
                    state.link.wake_on_change(cx);
                    if departure.is_none() {
                        return Poll::Pending;
                    }
                }
                state.poll_departure(cx, &mut departure).map(Err)
            })
            .await
        };
        match served {
            Ok(Ok(())) if state.is_lent.get() => state.until_given_back().await,
            Ok(Ok(())) if state.has_body.get() => Ending::ok(Close::AfterInput),
            Ok(Ok(())) => Ending::ok(Close::AfterDelivery),
            // hyper has answered with a status.
            Ok(Err(error)) if error.is_parse() => Ending::failed(Close::AfterInput, error),
            Ok(Err(error)) if error.is_incomplete_message() => Ending {
                last_words: self.refusal(StatusCode::BAD_REQUEST),
                ..Ending::failed(Close::AfterInput, error)
            },
            Ok(Err(error)) => Ending::failed(Close::ResetAfterDelivery, error),
            Err(left) => Ending { result: Err(left), ..Ending::ok(Close::Reset) },
        }
    }

    /// A last reply with no body, for when hyper has ended before it had begun one.
    pub(super) fn refusal(&self, status: StatusCode) -> Vec<u8> {
        let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
        head.as_bytes()[self.0.sent_ahead.get().into()..].to_vec()
    }
}

/// A look for the client's departure. It is rare, and so boxed.
type Departure<'a> = Option<Pin<Box<dyn Future<Output = Option<io::Error>> + 'a>>>;

impl State {
    /// Whether the reply has ended, and its request's body is still being read. If hyper then went on
    /// to the next request, it would never tell the body's reader of its end. So it must close instead.
    #[inline]
    fn is_body_outlasting_reply(&self) -> bool {
        self.link.keeps_alive.get()
            && matches!(self.link.awaiting.get(), Awaiting::Nothing | Awaiting::Body)
            && !self.link.is_replying()
    }

    /// Waits for the client to leave while it is the server's turn, when hyper does not read.
    #[inline]
    fn poll_departure<'a>(
        &'a self,
        cx: &mut Context<'_>,
        departure: &mut Departure<'a>,
    ) -> Poll<io::Error> {
        loop {
            if let Some(look) = departure {
                match look.as_mut().poll(cx) {
                    Poll::Ready(Some(left)) => return Poll::Ready(left),
                    Poll::Ready(None) => *departure = None,
                    Poll::Pending if self.link.input.get() != Input::Open => return Poll::Pending,
                    Poll::Pending => {}
                }
            }
            if self.link.awaiting.get() != Awaiting::Nothing {
                return Poll::Pending;
            }
            let has_ended = match ready!(self.link.poll_read(cx, |_| 0)) {
                Ok(0) => true,
                Ok(_) if departure.is_some() => return Poll::Pending,
                Ok(_) => false,
                Err(error) => return Poll::Ready(error),
            };
            *departure = Some(Box::pin(self.look_for_departure(has_ended)));
        }
    }

    /// `None` if the client had not finished sending at this look.
    async fn look_for_departure(&self, has_ended: bool) -> Option<io::Error> {
        if !has_ended {
            look_after(LOOK_BEHIND).await;
            self.link.has_end_arrived().then_some(())?;
        }
        Some(until_left(&self.link, async || self.probe().await).await)
    }

    async fn probe(&self) -> bool {
        match self.link.pause.get() {
            Some(Pause::BeforeHead) => {
                let ahead = self.sent_ahead.get();
                let Some(&next) = REPLY_START.get(usize::from(ahead)) else { return false };
                let is_sent = self.link.try_interject(&[next]).await;
                self.sent_ahead.set(ahead + u8::from(is_sent));
                is_sent
            }
            // A chunk's size may begin with zeros, and so may that of the last.
            Some(Pause::BeforeChunk) => self.link.try_interject(b"0").await,
            None => false,
        }
    }

    /// Waits until the owner of an upgraded connection has dropped it.
    async fn until_given_back(&self) -> Ending {
        self.link.awaiting.set(Awaiting::Unknown);
        self.link.input.set(Input::Open);
        let given_back = poll_fn(|cx| {
            self.link.wake_on_change(cx);
            if self.is_lent.get() { Poll::Pending } else { Poll::Ready(()) }
        });
        let result = cancellable("upgraded", given_back).await.map_err(io::Error::from);
        Ending { result, ..Ending::ok(Close::AfterDelivery) }
    }

    #[inline]
    fn note_read(&self, bytes: &[u8]) {
        // Some clients follow a body with a blank line.
        let is_head = || bytes.iter().any(|byte| !b"\r\n".contains(byte));
        self.link.awaiting.update(|awaiting| match awaiting {
            Awaiting::Request if is_head() => Awaiting::RestOfHead,
            Awaiting::Nothing | Awaiting::Body if !self.has_body.get() && is_head() => {
                Awaiting::RestOfHead
            }
            Awaiting::Body => Awaiting::Nothing,
            other => other,
        });
    }
}

/// The stream, while hyper has it. It is `Send`, as upgrades demand.
struct Lent(Local<Rc<State>>);

impl Drop for Lent {
    fn drop(&mut self) {
        self.0.is_lent.set(false);
        self.0.link.note_change();
    }
}

impl Read for Lent {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let state: &State = &self.0;
        if !state.is_drained.get() {
            let polled = state.link.poll_read(cx, |bytes| {
                let bytes = &bytes[..bytes.len().min(buf.remaining())];
                buf.put_slice(bytes);
                state.note_read(bytes);
                bytes.len()
            });
            if polled.is_ready() {
                return polled.map_ok(drop);
            }
        }
        let awaiting = &state.link.awaiting;
        awaiting.update(|it| if it == Awaiting::Nothing { Awaiting::Body } else { it });
        state.is_drained.set(awaiting.get() != Awaiting::Unknown);
        Poll::Pending
    }
}

impl Write for Lent {
    writes_are_vectored!();

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let state: &State = &self.0;
        match state.sent_ahead.get() {
            0 => state.link.poll_write(cx, parts),
            ahead => {
                let count = parts.iter().map(|part| part.len()).sum::<usize>().min(ahead.into());
                state.sent_ahead.set(ahead - count as u8);
                Poll::Ready(Ok(count))
            }
        }
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.link.poll_flush(cx)
    }

    /// Only an upgraded connection's owner may shut it down. Otherwise the server may have more to say.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.0.link.awaiting.get() {
            Awaiting::Unknown => self.0.link.poll_stream(|stream| stream.poll_shutdown(cx)),
            _ => self.0.link.poll_flush(cx),
        }
    }
}

/// A timer that never fires. hyper sets it whenever it begins to wait for a head, and gives no other
/// sign of that. The connection's watch keeps the time, with no reading of the clock for each request.
struct HeadSignal {
    state: Local<Rc<State>>,
    now: Instant,
}

struct Never;

impl Timer for HeadSignal {
    fn sleep(&self, _: Duration) -> Pin<Box<dyn Sleep>> {
        Box::pin(Never)
    }

    fn sleep_until(&self, _: Instant) -> Pin<Box<dyn Sleep>> {
        Box::pin(Never)
    }

    fn now(&self) -> Instant {
        self.now
    }

    fn reset(&self, _: &mut Pin<Box<dyn Sleep>>, _: Instant) {
        let awaiting = &self.state.link.awaiting;
        if awaiting.get() != Awaiting::RestOfHead {
            awaiting.set(Awaiting::Request);
        }
    }
}

impl Sleep for Never {}

impl Future for Never {
    type Output = ();

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}
