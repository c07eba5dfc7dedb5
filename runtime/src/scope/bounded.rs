//! A scope around a single future: what timeouts and shields are made of.

use super::region::{self, Region};
use crate::context::Core;
use crate::driver::Tick;
use crate::error::{Cancelled, Reason};
use crate::report::ReportKind;
use crate::tree::{Count, Extra, Kind};
use pin_project_lite::pin_project;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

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
    Fresh(&'static str, Limit, Duration),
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
    pub(crate) fn new(
        name: &'static str,
        limit: Limit,
        duration: Duration,
        future: F,
    ) -> Bounded<F> {
        Bounded { stage: Stage::Running { future }, state: State::Fresh(name, limit, duration) }
    }
}

impl<F: Future> Future for Bounded<F> {
    type Output = Result<F::Output, Cancelled>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let State::Fresh(name, limit, duration) = *this.state {
            *this.state = State::Open(ready!(open(name, limit, duration, cx))?);
        }
        let State::Open(region) = this.state else {
            panic!("a timeout was polled after it had ended")
        };
        let (core, id) = (&*region.core, region.id);

        if let StageProjection::Running { future } = this.stage.as_mut().project() {
            core.assert_current();
            let was_cancelled = region.cancelled().is_some();
            let polled = match was_cancelled {
                false => core.poll_as(id, || future.poll(cx)).map(Some),
                true => core.poll_cancelled(id, || future.poll(cx)),
            };
            let Poll::Ready(output) = polled else {
                park(region, was_cancelled, cx);
                return Poll::Pending;
            };
            this.stage.set(Stage::Joining { output });
        }

        ready!(region.poll_join(cx));
        let cut = close(region);
        *this.state = State::Closed;
        let StageProjection::Joining { output } = this.stage.project() else {
            unreachable!("the future has ended")
        };
        Poll::Ready(
            cut.map_or_else(
                || Ok(output.take().expect("only a cancellation drops the future")),
                Err,
            ),
        )
    }
}

#[inline]
fn open(
    name: &'static str,
    limit: Limit,
    duration: Duration,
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
    grace: Duration,
    cx: &Context<'_>,
) -> Poll<Result<Region, Cancelled>> {
    let parent = core.node();
    // One shield after another would ignore a cancellation for ever, so each uses up patience.
    let exempt = limit == Limit::Cleanup
        || core.tree(|tree| {
            tree[parent].cause.is_some() && (tree[parent].busy > 0 || tree.strike(parent))
        });
    if !exempt {
        ready!(core.admit(cx))?;
    }
    let region = Region::open(core, Kind::Shield, name, Tick::NEVER)?;
    region.core.tree(|tree| {
        tree[region.id].extra.get_or_insert_with(Box::<Extra>::default).grace = grace;
        if exempt {
            tree.start_grace(region.id);
        }
    });
    Poll::Ready(Ok(region))
}

#[inline]
fn park(region: &Region, was_cancelled: bool, cx: &Context<'_>) {
    let notify = region.core.notify(cx.waker());
    let is_cancelled = region.core.tree(|tree| {
        tree.set_notify(region.id, notify);
        tree[region.id].cause.is_some()
    });
    if is_cancelled {
        region.core.note_inner_join();
        if !was_cancelled {
            cx.waker().wake_by_ref();
        }
    }
}

/// Returns the cancellation, if one cut the future short (G6).
#[inline]
fn close(region: &Region) -> Option<Cancelled> {
    region.finish();
    let (cut, kind) = region.core.tree(|tree| {
        let node = &tree[region.id];
        let (cut, kind) = (if node.cut { node.cancelled() } else { None }, node.kind);
        if let Some(cut) = cut {
            tree.count(region.id, Count::Error(cut.label()));
        }
        (cut, kind)
    });
    if kind == Kind::Shield && cut.is_some_and(|cut| cut.reason() == Reason::Deadline) {
        region.core.report(ReportKind::Overrun, region.id, None, None);
    }
    cut
}
