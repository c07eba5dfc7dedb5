//! One request: a child of its connection's scope, of which hyper holds only a handle.

use super::connection::{self, Common};
use super::departure::has_left;
use super::head::{self, Asked, Terms};
use super::link::{Input, Link, Pause};
use super::overload::{Delays, LEAST_PATIENCE, Overload};
use super::refusal::{self, Refusal};
use super::reply::{self, Reply};
use super::streaming;
use crate::http::{BoxError, HttpService};
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::{Request, StatusCode, Version};
use ringfence::observe::TraceContext;
use ringfence::time::{now, sleep};
use ringfence::{Cancelled, Reason, Scope, ScopeBuilder, ScopeError, Task, scope};
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

/// What the requests of one connection have in common.
pub(super) struct Requests<'s, 'env, S> {
    pub(super) scope: &'s Scope<'s, 'env, io::Error>,
    pub(super) link: &'s Rc<Link>,
    pub(super) common: &'s Common<S>,
}

impl<'s, S: HttpService> Requests<'s, '_, S> {
    #[inline]
    pub(super) fn start(&self, mut request: Request<Incoming>) -> Handle<'s, S::Body> {
        let Requests {
            scope: connection,
            link,
            common: Common { settings, service, overload, .. },
        } = *self;
        link.requests.update(|count| count + 1);
        let (asked, terms) = head::read(&mut request);
        if let Some(frames) = link.frames.get().filter(|_| asked.is_grpc) {
            frames.borrow_mut().carries_grpc = true;
        }
        let Terms { budget, trace } = match terms {
            Ok(terms) => terms,
            Err(refusal) => return Handle::new(link, asked, Err(refusal)),
        };
        if let Some((add, peer)) = settings.add_peer.and_then(|add| Some((add, link.peer?))) {
            add(request.extensions_mut(), peer);
        }
        // Lent to the body, because what is moved into it is copied at every layer of the scope.
        let (mut request, budget) = (Some(request), settings.timeout.min(budget));
        let task = connection.spawn("request", async move {
            let mut delays = Delays::start();
            delays.is_given_up = link.frames.get().is_some_and(|it| it.borrow_mut().take_reset());
            let is_slow = overload.is_refusing() || overload.is_long(delays.before_start);
            if is_slow
                && let Err(refusal) = Box::pin(wait_for_start(link, overload, &mut delays)).await
            {
                return Ok(reply::refuse(link, asked, refusal));
            }
            let (mut service, mut response) = (service.clone(), None);
            let served = {
                let settings = traced(scope("request").timeout(budget), &trace);
                let mut served = pin!(settings.fail_fast(async |_| -> Result<(), BoxError> {
                    poll_fn(|cx| service.poll_ready(cx)).await.map_err(Into::into)?;
                    let request = request.take().expect("the body runs once");
                    response = Some(service.call(request).await.map_err(Into::into)?);
                    Ok(())
                }));
                poll_fn(|cx| {
                    delays.note_poll();
                    let polled = served.as_mut().poll(cx);
                    if polled.is_pending() {
                        delays.note_pause();
                        link.note_change();
                    }
                    polled
                })
                .await
            };
            // A layer's own timeout shows only in the status.
            delays.is_given_up |= served.as_ref().is_err_and(|error| error.cancelled().is_some())
                || response.as_ref().is_some_and(|it| matches!(it.status().as_u16(), 408 | 504));
            overload.note_end(&delays, settings.timeout.min(budget.max(LEAST_PATIENCE)));
            if let Some(refusal) = served.err().and_then(refusal_for) {
                return Ok(reply::refuse(link, asked, refusal));
            }
            let response = response.expect("the body has succeeded");
            if !reply::is_streamed(asked, &response) {
                return Ok(reply::of_known_length(link, asked, response));
            }
            let (head, body) = response.into_parts();
            let frames = streaming::start(connection, traced(scope("body"), &trace), body).await;
            Ok(reply::streamed(link, asked, head, frames))
        });
        Handle::new(link, asked, Ok(task))
    }
}

/// Holds a request back while the core is behind, or refuses it.
async fn wait_for_start(
    link: &Link,
    overload: &Overload,
    delays: &mut Delays,
) -> Result<(), &'static Refusal> {
    let pause = overload.admit(delays).ok_or(&refusal::OVERLOADED)?;
    let may_have_left = overload.is_long(delays.before_start) && link.frames.get().is_none();
    let mut is_gone = may_have_left && has_left(link, delays.before_start).await;
    if !is_gone && !pause.is_zero() {
        delays.note_pause();
        link.note_change();
        let began = now();
        is_gone = sleep(pause).await.is_err();
        delays.held_back = pause.min(now() - began);
    }
    if is_gone {
        delays.is_given_up = true;
        overload.note_end(delays, Duration::MAX);
        return Err(&refusal::CANCELLED);
    }
    Ok(())
}

#[inline]
fn traced(settings: ScopeBuilder, trace: &Option<TraceContext>) -> ScopeBuilder {
    match trace {
        Some(trace) => settings.trace(trace.clone()),
        None => settings,
    }
}

/// Reports what failed. It is `None` if the only trouble is cleanup that other code dropped: the
/// reply then stands.
#[cold]
fn refusal_for(error: ScopeError<BoxError>) -> Option<&'static Refusal> {
    let failed = (!error.failures().is_empty()).then_some(&refusal::FAILED);
    let refusal = error.cancelled().map(cancelled_by).or(failed);
    error.report();
    refusal
}

pub(super) fn cancelled_by(cancelled: &Cancelled) -> &'static Refusal {
    match cancelled.reason() {
        Reason::Deadline => &refusal::LATE,
        // This is how the task of a handler that panicked ends.
        Reason::Failure if cancelled.scope() == connection::SCOPE => &refusal::FAILED,
        _ => &refusal::CANCELLED,
    }
}

/// The future that hyper gets. Dropping it cancels the request, which the connection then joins.
pub(super) struct Handle<'s, B> {
    link: &'s Rc<Link>,
    asked: Asked,
    /// An error if the head was refused.
    task: Result<Task<'s, Reply<B>>, &'static Refusal>,
}

impl<'s, B> Handle<'s, B> {
    #[inline]
    fn new(
        link: &'s Rc<Link>,
        asked: Asked,
        task: Result<Task<'s, Reply<B>>, &'static Refusal>,
    ) -> Self {
        link.begin_reply();
        Handle { link, asked, task }
    }
}

impl<B: Body> Future for Handle<'_, B> {
    type Output = Result<Reply<B>, Infallible>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Handle { link, asked, ref mut task } = *self.get_mut();
        let mut reply = match task.as_mut().map(|task| Pin::new(task).poll(cx)) {
            Ok(Poll::Ready(Ok(reply))) => reply,
            Ok(Poll::Ready(Err(cancelled))) => reply::refuse(link, asked, cancelled_by(&cancelled)),
            Ok(Poll::Pending) if link.is_cancelled.get() => {
                reply::refuse(link, asked, &refusal::CANCELLED)
            }
            Ok(Poll::Pending) => {
                link.pause.set(Some(Pause::BeforeHead));
                return Poll::Pending;
            }
            Err(refusal) => reply::refuse(link, asked, refusal),
        };
        link.pause.set(None);
        if link.input.get() == Input::Ended && asked.version != Version::HTTP_2 {
            link.input.set(Input::Probed);
        }
        if task.is_err() || link.is_closing() {
            make_last(&mut reply, asked);
        }
        let keeps_alive = || head::keeps_alive(reply.version(), reply.headers());
        link.keeps_alive.set(asked.is_sized_keep_alive && keeps_alive());
        Poll::Ready(Ok(reply))
    }
}

/// Makes a reply the last on its HTTP/1.1 connection, and tells the client so.
#[cold]
fn make_last<B>(reply: &mut Reply<B>, asked: Asked) {
    let is_upgrade = reply.status() == StatusCode::SWITCHING_PROTOCOLS
        || (asked.is_connect && reply.status().is_success());
    if asked.version != Version::HTTP_2 && !is_upgrade {
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        // Or hyper would add `keep-alive` for an HTTP/1.0 client that asked for it.
        *reply.version_mut() = reply.version().min(asked.version);
    }
}

impl<B> Drop for Handle<'_, B> {
    #[inline]
    fn drop(&mut self) {
        self.task.iter().for_each(Task::cancel);
        self.link.end_reply();
    }
}
