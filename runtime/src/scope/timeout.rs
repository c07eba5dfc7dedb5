//! A scope around a single future: what timeouts and shields are made of.

use super::node::{self, ScopeNode};
use crate::context::Core;
use crate::driver::{Nanos, Tick};
use crate::error::{Cancelled, ReportKind, discard, discarding};
use crate::tree::{Count, Kind, NodePtr, Waiting};
use crate::util::OnDrop;
use pin_project_lite::pin_project;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

/// What the duration of a [`TimeoutFuture`] future means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TimeoutKind {
    Timeout,
    IdleTimeout,
    /// A grace period that starts when an outer scope is cancelled.
    Shield,
    /// A grace period that starts at once.
    Cleanup,
}

/// What the output of a cancelled future holds (G7).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    NoFailure,
    /// The output stands even if the future was cut short.
    Failure,
    /// If something inside failed, the output or the dropped future may have held that failure.
    Unknown,
}

enum State {
    Fresh(&'static str, TimeoutKind, Nanos),
    Open(ScopeNode),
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
    pub(crate) struct TimeoutFuture<F: Future> {
        #[pin]
        stage: Stage<F>,
        state: State,
    }

    impl<F: Future> PinnedDrop for TimeoutFuture<F> {
        fn drop(this: Pin<&mut Self>) {
            if let State::Open(_) = this.state {
                this.abandon();
            }
        }
    }
}

impl<F: Future> TimeoutFuture<F> {
    pub(crate) fn new(
        name: &'static str,
        limit: TimeoutKind,
        duration: Nanos,
        future: F,
    ) -> TimeoutFuture<F> {
        TimeoutFuture {
            stage: Stage::Running { future },
            state: State::Fresh(name, limit, duration),
        }
    }
}

impl<F: Future> Future for TimeoutFuture<F> {
    type Output = Result<F::Output, Cancelled>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_with(cx, |_, node| {
            if node.has_inner_failure() && size_of::<F::Output>() > 0 {
                Content::Unknown
            } else {
                Content::NoFailure
            }
        })
    }
}

pin_project! {
    /// Not an `async fn`, which would hold the future twice.
    pub(crate) struct Flatten<F: Future> {
        #[pin]
        timeout: TimeoutFuture<F>,
    }
}

impl<T, E: From<Cancelled>, F: Future<Output = Result<T, E>>> Future for Flatten<F> {
    type Output = Result<T, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T, E>> {
        let content = |output: &F::Output, node: NodePtr| match output {
            Err(_) if node.has_inner_failure() => Content::Failure,
            _ => Content::NoFailure,
        };
        self.project().timeout.poll_with(cx, content).map(|result| result?)
    }
}

impl<F: Future> TimeoutFuture<F> {
    /// For a future that returns a `Result`: makes a cancellation one of its errors.
    pub(crate) fn flatten(self) -> Flatten<F> {
        Flatten { timeout: self }
    }

    /// Its node, from its first poll until it returns.
    pub(crate) fn node(&self) -> Option<NodePtr> {
        if let State::Open(scope_node) = &self.state { Some(scope_node.node) } else { None }
    }

    /// Whether the future has ended, so that at most the join is left.
    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Joining { .. })
    }

    /// Says that its drop is planned, so that it is not counted as a dropped scope.
    pub(crate) fn finish_early(&self) {
        if let State::Open(scope_node) = &self.state
            && !scope_node.node.has_children()
        {
            scope_node.finish();
        }
    }

    /// Drops the future or its output while the node stands, because nobody will poll it again.
    #[cold]
    fn abandon(self: Pin<&mut Self>) {
        let has_ended = self.has_ended();
        let mut this = self.project();
        let State::Open(ScopeNode { core, node }) = &*this.state else { return };
        let _cut_off = OnDrop(|| match node.kind() {
            Kind::Shield if !has_ended || node.is_interrupted() => core.skip_cleanup(*node, None),
            _ => core.send_held_reports(*node, 0),
        });
        let _discarding = discarding();
        this.stage.set(Stage::Joining { output: None });
    }

    /// Polls it. `content` is asked about the output of a future that was cancelled.
    pub(super) fn poll_with(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        content: impl FnOnce(&F::Output, NodePtr) -> Content,
    ) -> Poll<Result<F::Output, Cancelled>> {
        let mut this = self.project();
        if let State::Fresh(name, limit, duration) = *this.state {
            *this.state = State::Open(ready!(open(name, limit, duration, cx))?);
        }
        let State::Open(scope_node) = this.state else {
            panic!("a timeout was polled after it had ended")
        };
        let (core, node) = (&*scope_node.core, scope_node.node);

        if let StageProjection::Running { future } = this.stage.as_mut().project() {
            core.assert_current();
            let was_cancelled = node.is_cancelled();
            node.wait_for(Waiting::Other);
            let polling = core.begin_poll(node, was_cancelled);
            let polled = future.poll(cx);
            let must_drop = polling.end(was_cancelled && polled.is_pending());
            match polled {
                Poll::Ready(output) => this.stage.set(Stage::Joining { output: Some(output) }),
                Poll::Pending if must_drop => {
                    let _discarding = discarding();
                    this.stage.set(Stage::Joining { output: None });
                }
                Poll::Pending => {
                    park(scope_node, was_cancelled, cx);
                    return Poll::Pending;
                }
            }
        }

        ready!(scope_node.poll_join(cx));
        scope_node.finish();
        let StageProjection::Joining { output } = this.stage.project() else {
            unreachable!("the future has ended")
        };
        let cut = if node.is_cancelled() {
            let content = output.as_ref().map_or(Content::Unknown, |it| content(it, node));
            settle_cancelled(scope_node, content, &mut || discard(output.take()))
        } else {
            Ok(())
        };
        *this.state = State::Closed;
        Poll::Ready(cut.map(|()| output.take().expect("only a cancellation drops the future")))
    }
}

#[inline(always)]
fn open(
    name: &'static str,
    limit: TimeoutKind,
    duration: Nanos,
    cx: &Context<'_>,
) -> Poll<Result<ScopeNode, Cancelled>> {
    let core = Core::current();
    let kind = match limit {
        TimeoutKind::Timeout => Kind::Timeout,
        TimeoutKind::IdleTimeout => Kind::IdleTimeout,
        TimeoutKind::Shield | TimeoutKind::Cleanup => {
            return open_shield(core, name, limit, duration, cx);
        }
    };
    ready!(core.admit(cx))?;
    let deadline = node::deadline(&core, name, duration, Tick::NEVER)?;
    Poll::Ready(ScopeNode::open(core, kind, name, deadline))
}

fn open_shield(
    core: Rc<Core>,
    name: &'static str,
    limit: TimeoutKind,
    grace: Nanos,
    cx: &Context<'_>,
) -> Poll<Result<ScopeNode, Cancelled>> {
    if limit == TimeoutKind::Shield {
        ready!(core.admit_shield(cx, name, grace))?;
    }
    let starts_now = limit == TimeoutKind::Cleanup || core.node().is_cancelled();
    let scope_node = ScopeNode::open(core, Kind::Shield, name, Tick::NEVER)?;
    scope_node.core.tree.set_grace(scope_node.node, grace, starts_now);
    Poll::Ready(Ok(scope_node))
}

#[inline]
fn park(scope_node: &ScopeNode, was_cancelled: bool, cx: &Context<'_>) {
    scope_node.core.set_waker(scope_node.node, cx.waker());
    if scope_node.node.is_cancelled() {
        scope_node.core.note_inner_join();
        if !was_cancelled {
            cx.waker().wake_by_ref();
        }
    }
}

/// Decides whether the output of a cancelled future stands. If not, it fails with the cancellation
/// that cut the future short (G6), and what the output held is reported (G7).
#[cold]
fn settle_cancelled(
    scope_node: &ScopeNode,
    content: Content,
    discard_output: &mut dyn FnMut(),
) -> Result<(), Cancelled> {
    let (core, node) = (&scope_node.core, scope_node.node);
    let (cancelled, is_cut) = (node.cancelled().expect("it is cancelled"), node.is_interrupted());
    let has_overrun = is_cut && node.kind() == Kind::Shield;
    let stands = !is_cut || content == Content::Failure;
    if has_overrun || (stands && content != Content::NoFailure) {
        core.node().mark_inner_failure(node.take_held_reports(0));
    }
    if is_cut {
        core.with_tree(|tree| tree.count(node, Count::Error(cancelled.label())));
    }
    if has_overrun {
        core.report(ReportKind::Overrun, node, None, None);
    }
    if stands {
        return Ok(());
    }
    discard_output();
    if content == Content::Unknown {
        core.send_held_reports(node, 0);
    }
    Err(cancelled)
}
