//! Polling a scope's body and its children.

use super::Scope;
use super::child::{Child, ChildInNode};
use super::state::{Phase, ScopeState};
use crate::context::shares::Weighted;
use crate::context::span::Span;
use crate::context::{Core, OwnWaker};
use crate::error::{Cancelled, Causes, Failure, Fault, Panic, Reason, Unclaimed, discarding};
use crate::tree::{NodeId, NodePtr, Waiting, Work};
use crate::util::OnDrop;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

/// How a future ended.
enum Ending {
    Returned,
    /// It is to be dropped for a cancellation.
    ForceDrop,
    Panicked(Panic),
}

/// The part of a scope that only its own future touches. It alone polls and drops children (G12).
///
/// What it makes of failures is in `outcome.rs`, and how it empties the scope in `teardown.rs`.
pub(super) struct Runner<'s, 'env, T, E, P> {
    pub(super) scope: &'s Scope<'s, 'env, E>,
    pub(super) policy: P,
    pub(super) value: Unclaimed<T>,
    pub(super) causes: Unclaimed<Box<Causes<E>>>,
    /// The scope's cancellation came from one of its own failures.
    pub(super) failed_first: bool,
    /// The tasks that a pass had not reached when the turn's time was up.
    paused: Option<NodePtr>,
    /// The body woke itself in its last poll, so it waits until the pass has ended.
    body_yielded: bool,
    weighted: Option<Rc<Weighted>>,
}

impl<'s, 'env, T, E, P: FnMut(Failure<E>) -> ControlFlow<Failure<E>>> Runner<'s, 'env, T, E, P> {
    /// The only runner of `scope`.
    pub(super) fn new(scope: &'s Scope<'s, 'env, E>, policy: P, weight: Option<u32>) -> Self {
        let state = &scope.state;
        Runner {
            scope,
            policy,
            value: Unclaimed(None),
            causes: Unclaimed(None),
            failed_first: false,
            paused: None,
            body_yielded: false,
            weighted: weight.map(|weight| Weighted::new(state.core(), state.node(), weight)),
        }
    }

    /// Runs each ready child once, and the body if it is ready, until all have ended.
    pub(super) fn poll<B>(
        &mut self,
        mut body: Pin<&mut Option<B>>,
        cx: &mut Context<'_>,
    ) -> Poll<()>
    where
        B: Future<Output = Option<Result<T, E>>>,
    {
        let (core, node, state) = (self.core(), self.node(), self.state());
        core.assert_current();
        if self.weighted.is_some() {
            self.run_weighted(body, cx);
        } else {
            node.begin_scope();
            if self.run(body.as_mut()).is_ready() {
                return Poll::Ready(());
            }
            let notify = core.notify(cx.waker());
            core.tree.park_scope(node, self.paused.is_some(), notify);
            core.flush();
        }
        if state.phase.get() == Phase::Closed {
            return Poll::Ready(());
        }
        if node.is_cancelled() {
            core.note_inner_join();
        }
        Poll::Pending
    }

    #[cold]
    fn run_weighted<B>(&mut self, mut body: Pin<&mut Option<B>>, cx: &Context<'_>)
    where
        B: Future<Output = Option<Result<T, E>>>,
    {
        let weighted = self.weighted.clone().expect("it has a weight");
        weighted.poll(cx.waker(), &mut || {
            self.run(body.as_mut()).is_pending() && self.paused.is_some()
        });
    }

    #[inline(always)]
    fn run<B>(&mut self, mut body: Pin<&mut Option<B>>) -> Poll<()>
    where
        B: Future<Output = Option<Result<T, E>>>,
    {
        let (core, node, state) = (self.core(), self.node(), self.state());
        let is_fresh = state.phase.get() == Phase::Fresh;
        if is_fresh {
            state.phase.set(Phase::Body);
            self.poll_body(body.as_mut());
        }
        // Children go before the body, so that it finds them finished where they can be.
        if let Some(chosen) = core.shares.chosen() {
            self.pass_to(chosen);
        } else if let Some(first) = self.paused.take().or_else(|| node.begin_pass()) {
            self.paused = self.pass(first);
        }
        let must_wait = self.body_yielded && (is_fresh || self.paused.is_some());
        if !must_wait && node.take_woken() {
            self.supervise_skipped();
            if body.is_some() {
                self.poll_body(body.as_mut());
            }
        }
        if body.is_none() && state.len() == 0 {
            state.phase.set(Phase::Closed);
            return Poll::Ready(());
        }
        Poll::Pending
    }

    /// Polls only the task that the weighted scope `chosen` lies within.
    #[cold]
    fn pass_to(&mut self, chosen: NodeId) {
        let (node, chosen) = (self.node(), self.core().tree.resolve(chosen));
        if let Some(task) = chosen.and_then(|chosen| node.begin_pass_to(chosen, &mut self.paused)) {
            self.pass(task);
        }
    }

    fn poll_body<B: Future<Output = Option<Result<T, E>>>>(
        &mut self,
        mut body: Pin<&mut Option<B>>,
    ) {
        let (core, node, state) = (self.core(), self.node(), self.state());
        let mut error = None;
        let polled = poll_node(core, node, |waker| {
            let future = body.as_mut().as_pin_mut().expect("the body has not ended");
            match state.span.in_scope(|| waker.lend(|cx| future.poll(cx))) {
                Poll::Ready(Some(Ok(value))) => self.value.0 = Some(value),
                Poll::Ready(result) => error = result.and_then(Result::err),
                Poll::Pending => {
                    // Innermost first: a cancelled body is not dropped while it has children (G8).
                    if state.len() > 0 {
                        core.note_inner_join();
                    }
                    return Poll::Pending;
                }
            }
            Poll::Ready(())
        });
        self.body_yielded = polled.is_pending() && node.waiting() == Waiting::Woken;
        let Poll::Ready(ending) = polled else { return };
        let dropped = Panic::catch(|| {
            let forced = matches!(ending, Ending::ForceDrop).then(discarding);
            body.set(None);
            if forced.is_some() {
                core.send_held_reports(node, 0);
            }
        });
        state.phase.set(Phase::Children);
        if !matches!((&ending, &error, &dropped), (Ending::Returned, None, Ok(()))) {
            self.body_failed(error, [ending.panic(), dropped.err()]);
        }
        state.after_end();
    }

    #[cold]
    fn body_failed(&mut self, error: Option<E>, panics: [Option<Panic>; 2]) {
        match error.map(|error| self.core().failure_of(self.node(), error)) {
            Some(effect) if effect.is_silent() => self.keep_apart(effect),
            Some(failure) => self.escalate(failure),
            None => {}
        }
        for panic in panics.into_iter().flatten() {
            self.fail(Fault::Panic(panic));
        }
    }

    /// Polls each task of a ready list. If the turn's time is up before that, it returns the next.
    #[inline(never)]
    fn pass(&mut self, first: NodePtr) -> Option<NodePtr> {
        let (core, state) = (self.core(), self.state());
        let (mut task, mut error) = (first, None);
        // It must be called before any code runs but the next task's.
        let restore = core.save_poll();
        let _at_the_end = OnDrop(restore);
        loop {
            let next = task.begin_task();
            // SAFETY: a scope's ready list, and so its paused pass, holds only its own live tasks
            // (the tree's rules 1 and 2).
            // No other pass is under way, since this one has the runner `&mut`.
            let mut child = unsafe { Child::of(task, state) };
            child.prefetch(next);
            let polled = if task.work() == Work::Queued {
                task.check().map_or(Poll::Ready(Ending::ForceDrop), |()| Poll::Pending)
            } else if core.switch_to(task) {
                let polled = Panic::catch(|| child.poll(core.waker(task), &mut error));
                polled.map_or_else(
                    |it| Ending::Panicked(it).into(),
                    |it| it.map(|()| Ending::Returned),
                )
            } else {
                restore();
                poll_child_in_full(core, task, &mut child, &mut error)
            };
            if let Poll::Ready(ending) = polled {
                restore();
                match ending {
                    Ending::Returned if error.is_none() => self.end_child(task, child),
                    ending => self.end_failed_child(task, child, error.take(), ending),
                }
            } else {
                core.tree.park_task(task);
            }
            task = next?;
            if core.pace.is_time_up(&core.clock) {
                return Some(task);
            }
        }
    }

    fn end_child(&mut self, task: NodePtr, child: ChildInNode<'s, E>) {
        let (name, child) = (task.name(), child.take());
        self.state().remove_child(task, &child);
        self.drop_child(name, child);
    }

    #[cold]
    fn end_failed_child(
        &mut self,
        task: NodePtr,
        mut child: ChildInNode<'s, E>,
        error: Option<E>,
        ending: Ending,
    ) {
        let name = task.name();
        let failed = Cancelled::new(Reason::Failure, self.node().name());
        let dropped = Panic::catch(|| {
            child.give_up(task.cancelled().unwrap_or(failed));
            if let Ending::ForceDrop = ending {
                self.core().send_held_reports(task, 0);
            }
        });
        // Removing the child calls wakers, which may panic.
        let mut failure = Unclaimed(error.map(|error| self.core().failure_of(task, error)));
        let child = child.take();
        self.state().remove_child(task, &child);
        match failure.0.take() {
            Some(effect) if effect.is_silent() => self.keep_apart(effect),
            Some(failure) => self.supervise_failure(failure),
            None => {}
        }
        for panic in [ending.panic(), dropped.err()].into_iter().flatten() {
            self.supervise(name, Fault::Panic(panic));
        }
        self.drop_child(name, child);
    }

    /// Drops a child that has been removed, and with it its value if its task is gone.
    #[inline(always)]
    fn drop_child(&mut self, name: &'static str, child: Child<'s, E>) {
        let dropped = Panic::catch(|| {
            child.header().span.set(Span::none());
            drop(child);
        });
        if let Err(panic) = dropped {
            self.supervise(name, Fault::Panic(panic));
        }
        let (state, node) = (self.state(), self.node());
        state.after_end();
        if node.is_cancelled() && state.len() == 0 {
            // A cancelled body was kept for its children's sake, and may be dropped now.
            node.wait_for(Waiting::Woken);
        }
    }
}

impl<'s, T, E, P> Runner<'s, '_, T, E, P> {
    pub(super) fn state(&self) -> &'s ScopeState {
        &self.scope.state
    }

    pub(super) fn core(&self) -> &'s Core {
        self.scope.state.core()
    }

    pub(super) fn node(&self) -> NodePtr {
        self.scope.state.node()
    }
}

impl Ending {
    fn panic(self) -> Option<Panic> {
        if let Ending::Panicked(panic) = self { Some(panic) } else { None }
    }
}

#[cold]
fn poll_child_in_full<E>(
    core: &Core,
    task: NodePtr,
    child: &mut ChildInNode<'_, E>,
    error: &mut Option<E>,
) -> Poll<Ending> {
    poll_node(core, task, |waker| child.poll(waker, error))
}

/// Polls a task or a body under its own node and waker.
fn poll_node(core: &Core, node: NodePtr, poll: impl FnOnce(OwnWaker) -> Poll<()>) -> Poll<Ending> {
    let (waker, was_cancelled) = (core.waker(node), node.is_cancelled());
    node.wait_for(Waiting::Other);
    let polling = core.begin_poll(node, true);
    match Panic::catch(|| poll(waker)) {
        Ok(Poll::Ready(())) => Poll::Ready(Ending::Returned),
        Ok(Poll::Pending) => match polling.end(was_cancelled) {
            true => Poll::Ready(Ending::ForceDrop),
            false => Poll::Pending,
        },
        Err(panic) => Poll::Ready(Ending::Panicked(panic)),
    }
}
