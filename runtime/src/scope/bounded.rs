//! A scope around a single future: what timeouts and shields are made of.

use super::region::{self, Region};
use crate::context::Core;
use crate::driver::{Nanos, Tick};
use crate::error::{Cancelled, Reason};
use crate::report::ReportKind;
use crate::tree::{Count, Kind};
use pin_project_lite::pin_project;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

/// What the duration of a [`Bounded`] future means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Limit {
    Timeout,
    IdleTimeout,
    /// A grace period that starts when an outer scope is cancelled.
    Shield,
    /// A grace period that starts at once.
    Cleanup,
}

enum State {
    Fresh(&'static str, Limit, Nanos),
    Open(Region),
    Closed,
}

pin_project! {
    #[project = StageProjection]
    enum Stage<F: Future> {
        Running { #[pin] future: F },
        // `None` if the future was dropped before its end.
        Joining { output: Option<F::Output> },
    }
}

pin_project! {
    /// Runs a future in a node of its own, and joins that node. It passes its caller's waker
    /// through, so a wake costs the same with it as without.
    pub(crate) struct Bounded<F: Future> {
        // Before `state`, so that the future is dropped while its node stands.
        #[pin]
        stage: Stage<F>,
        state: State,
    }
}

impl<F: Future> Bounded<F> {
    #[inline]
    pub(crate) fn new(name: &'static str, limit: Limit, duration: Nanos, future: F) -> Bounded<F> {
        Bounded { stage: Stage::Running { future }, state: State::Fresh(name, limit, duration) }
    }
}

impl<F: Future> Future for Bounded<F> {
    type Output = Result<F::Output, Cancelled>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_with(cx, |_| false)
    }
}

pin_project! {
    /// Not an `async fn`, which would hold the future twice.
    pub(crate) struct Flatten<F: Future> {
        #[pin]
        bounded: Bounded<F>,
    }
}

impl<T, E: From<Cancelled>, F: Future<Output = Result<T, E>>> Future for Flatten<F> {
    type Output = Result<T, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T, E>> {
        self.project().bounded.poll_with(cx, Result::is_err).map(|result| result?)
    }
}

impl<F: Future> Bounded<F> {
    /// For a future that returns a `Result`: makes a cancellation one of its errors.
    #[inline]
    pub(crate) fn flatten(self) -> Flatten<F> {
        Flatten { bounded: self }
    }

    /// Polls it. An output that `is_error` stands, though the future was cut short, if a scope inside
    /// had failures: `Cancelled` in its place would lose them (G7).
    #[inline]
    fn poll_with(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        is_error: impl Fn(&F::Output) -> bool,
    ) -> Poll<Result<F::Output, Cancelled>> {
        let mut this = self.project();
        if let State::Fresh(name, limit, duration) = *this.state {
            *this.state = State::Open(ready!(open(name, limit, duration, cx))?);
        }
        let State::Open(region) = this.state else {
            panic!("a timeout was polled after it had ended")
        };
        let (core, node) = (&*region.core, region.node);

        if let StageProjection::Running { future } = this.stage.as_mut().project() {
            core.assert_current();
            let was_cancelled = node.is_cancelled();
            node.awaits_task.set(false);
            let polling = core.begin_poll(node, was_cancelled);
            let polled = future.poll(cx);
            let must_drop = polling.end(was_cancelled && polled.is_pending());
            let output = match polled {
                Poll::Ready(output) => Some(output),
                Poll::Pending if must_drop => None,
                Poll::Pending => {
                    park(region, was_cancelled, cx);
                    return Poll::Pending;
                }
            };
            this.stage.set(Stage::Joining { output });
        }

        ready!(region.poll_join(cx));
        region.finish();
        let cut = node.cut.get().then(|| cut_short(region));
        let blamed = cut.is_some() && node.is_blamed();
        *this.state = State::Closed;
        let StageProjection::Joining { output } = this.stage.project() else {
            unreachable!("the future has ended")
        };
        Poll::Ready(
            cut.filter(|_| !(blamed && output.as_ref().is_some_and(is_error))).map_or_else(
                || Ok(output.take().expect("only a cancellation drops the future")),
                Err,
            ),
        )
    }
}

#[inline(always)]
fn open(
    name: &'static str,
    limit: Limit,
    duration: Nanos,
    cx: &Context<'_>,
) -> Poll<Result<Region, Cancelled>> {
    let core = Core::current();
    let kind = match limit {
        Limit::Timeout => Kind::Timeout,
        Limit::IdleTimeout => Kind::IdleTimeout,
        Limit::Shield | Limit::Cleanup => return open_shield(core, name, limit, duration, cx),
    };
    ready!(core.admit(cx))?;
    let deadline = region::deadline(&core, name, duration, Tick::NEVER)?;
    Poll::Ready(Region::open(core, kind, name, deadline))
}

fn open_shield(
    core: Rc<Core>,
    name: &'static str,
    limit: Limit,
    grace: Nanos,
    cx: &Context<'_>,
) -> Poll<Result<Region, Cancelled>> {
    let parent = core.node();
    let exempt = limit == Limit::Cleanup || (parent.is_cancelled() && parent.grant_shield());
    if !exempt {
        ready!(core.admit(cx))?;
    }
    let region = Region::open(core, Kind::Shield, name, Tick::NEVER)?;
    region.node.add_extra(|extra| extra.grace = grace);
    if exempt {
        region.core.tree(|tree| tree.start_grace(region.node));
    }
    Poll::Ready(Ok(region))
}

#[inline(always)]
fn park(region: &Region, was_cancelled: bool, cx: &Context<'_>) {
    region.core.set_waker(region.node, cx.waker());
    if region.node.is_cancelled() {
        region.core.note_inner_join();
        if !was_cancelled {
            cx.waker().wake_by_ref();
        }
    }
}

/// The cancellation that cut the future short (G6).
#[cold]
fn cut_short(region: &Region) -> Cancelled {
    let (core, node) = (&region.core, region.node);
    let cancelled = node.cancelled().expect("only a cancellation cuts");
    core.tree(|tree| tree.count(node, Count::Error(cancelled.label())));
    if (node.kind.get(), cancelled.reason()) == (Kind::Shield, Reason::Deadline) {
        core.report(ReportKind::Overrun, node, None, None);
    }
    cancelled
}
