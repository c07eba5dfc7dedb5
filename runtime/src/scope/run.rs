//! Polling a scope's body and its children.

use super::Scope;
use super::roster::{Phase, Role};
use crate::context::Core;
use crate::error::{Cancelled, Causes, Failure, Fault, Panic, Reason};
use crate::tree::{NodeId, NodeRef, Run};
use std::mem;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::task::{Context, Poll};

/// How a future ended: with its output, dropped for a cancellation, or in a panic.
type Ending<T> = Result<Option<T>, Panic>;

/// The part of a scope that only its own future touches. It alone polls and drops children (G12).
///
/// What it makes of failures is in `outcome.rs`, and how it empties the scope in `teardown.rs`.
pub(super) struct Runner<'s, 'env, T, E, P> {
    pub(super) scope: &'s Scope<'s, 'env, E>,
    pub(super) policy: P,
    pub(super) value: Option<T>,
    pub(super) causes: Option<Box<Causes<E>>>,
    /// The scope's cancellation came from one of its own failures.
    pub(super) failed_first: bool,
}

impl<'s, 'env, T, E, P: FnMut(Failure<E>) -> ControlFlow<Failure<E>>> Runner<'s, 'env, T, E, P> {
    #[inline]
    pub(super) fn new(scope: &'s Scope<'s, 'env, E>, policy: P) -> Self {
        Runner { scope, policy, value: None, causes: None, failed_first: false }
    }

    /// Runs each ready child once, and the body if it is ready, until all have ended.
    #[inline]
    pub(super) fn poll<B>(
        &mut self,
        mut body: Pin<&mut Option<B>>,
        cx: &mut Context<'_>,
    ) -> Poll<()>
    where
        B: Future<Output = Option<Result<T, E>>>,
    {
        let (core, id, roster) = (self.core(), self.id(), &self.scope.roster);
        core.assert_current();
        core.tree(|tree| tree[id].run = Run::Polling);
        let mut yielded = false;
        if roster.phase.get() == Phase::Fresh {
            roster.phase.set(Phase::Body);
            self.poll_body(body.as_mut());
            yielded = body.is_some() && core.peek(|tree| tree[id].woken);
        }
        // Children go before the body, so that it finds them finished where they can be.
        let mut next = core.tree(|tree| tree.begin_pass(id));
        while let Some(task) = next {
            next = self.poll_child(task);
        }
        if !yielded && core.tree(|tree| mem::take(&mut tree[id].woken)) && body.is_some() {
            self.poll_body(body.as_mut());
        }
        if body.is_none() && roster.len() == 0 {
            roster.phase.set(Phase::Closed);
            return Poll::Ready(());
        }
        let notify = core.notify(cx.waker());
        if core.tree(|tree| (tree.park_scope(id, notify), tree[id].cause.is_some()).1) {
            core.note_inner_join();
        }
        Poll::Pending
    }

    #[inline]
    fn poll_body<B: Future<Output = Option<Result<T, E>>>>(
        &mut self,
        mut body: Pin<&mut Option<B>>,
    ) {
        let (core, id, roster) = (self.core(), self.id(), &self.scope.roster);
        let Poll::Ready(ending) =
            poll_node(core, id, core.tree(|tree| tree.begin_poll(id)), |cx| {
                let body = body.as_mut().as_pin_mut().expect("the body has not ended");
                let polled = roster.span.in_scope(|| body.poll(cx));
                // Innermost first: a cancelled body is not dropped while it has children (G8).
                if polled.is_pending() && roster.len() > 0 {
                    core.note_inner_join();
                }
                polled
            })
        else {
            return;
        };
        let dropped = Panic::catch(|| body.set(None));
        roster.phase.set(Phase::Children);
        let (name, told) = core.peek(|tree| (tree[id].name, tree[id].was_told()));
        match ending.map(Option::flatten) {
            Ok(Some(Ok(value))) => self.value = Some(value),
            Ok(Some(Err(error))) if told => self.keep_apart(name, error),
            Ok(Some(Err(error))) => self.escalate(Failure::new(name, Fault::Error(error))),
            Ok(None) => {}
            Err(panic) => self.escalate(Failure::new(name, Fault::Panic(panic))),
        }
        if let Err(panic) = dropped {
            self.escalate(Failure::new(name, Fault::Panic(panic)));
        }
        roster.dismiss_background();
    }

    /// Polls one task of a pass, and returns the next.
    #[inline(always)]
    fn poll_child(&mut self, task: NodeId) -> Option<NodeId> {
        let core = self.core();
        let (next, begun, key, queued) = core.tree(|tree| {
            (
                tree.begin_task(task),
                tree.begin_poll(task),
                tree[task].key as usize,
                tree[task].queued,
            )
        });
        let polled = if queued {
            core.tree(|tree| tree.cut(task)).map_or(Poll::Pending, |_| Poll::Ready(Ok(None)))
        } else {
            // Cloned, because the child may spawn.
            let children = self.scope.children.borrow();
            let (child, span) = (children[key].child.clone(), children[key].span.clone());
            drop(children);
            poll_node(core, task, begun, |cx| span.in_scope(|| child.poll(cx)))
        };
        match polled {
            Poll::Pending => core.tree(|tree| tree.park_task(task)),
            Poll::Ready(ending) => self.end_child(task, key, ending),
        }
        next
    }

    #[inline(never)]
    fn end_child(&mut self, task: NodeId, key: usize, ending: Ending<Result<(), E>>) {
        let (core, id, roster) = (self.core(), self.id(), &self.scope.roster);
        let slot = self.scope.children.borrow_mut().remove(key);
        let dropped = Panic::catch(|| slot.child.drop_future());
        let succeeded = matches!(ending, Ok(Some(Ok(()))));
        let (name, told, withdrawn) = core.tree(|tree| {
            let node = &tree[task];
            let facts =
                (node.name, node.was_told(), node.cause.is_some() && tree[id].cause.is_none());
            let instead =
                || node.cancelled().unwrap_or(Cancelled::new(Reason::Failure, tree[id].name));
            let joiner = slot.child.finish((!succeeded).then(instead));
            tree.remove(task);
            tree.wake_ref(joiner);
            facts
        });
        roster.discharge(slot.role, withdrawn);
        match ending {
            Ok(Some(Err(error))) if told => self.keep_apart(name, error),
            Ok(Some(Err(error))) => self.supervise(Failure::new(name, Fault::Error(error))),
            Ok(_) => {}
            Err(panic) => self.supervise(Failure::new(name, Fault::Panic(panic))),
        }
        if let Err(panic) = dropped {
            self.supervise(Failure::new(name, Fault::Panic(panic)));
        }
        // This drops the child's value, if its task is gone.
        if let Err(panic) = Panic::catch(|| drop(slot)) {
            self.supervise(Failure::new(name, Fault::Panic(panic)));
        }
        while let Some(queued) = roster.promote() {
            let key = core.tree(|tree| (tree.promote(queued), tree[queued].key as usize).1);
            self.scope.children.borrow_mut()[key].role = Role::Running;
        }
        roster.dismiss_background();
        if roster.len() == 0 && roster.region.cancelled().is_some() {
            // A cancelled body was kept for its children's sake, and is to be judged now.
            core.tree(|tree| tree[id].woken = true);
        }
    }
}

impl<'s, T, E, P> Runner<'s, '_, T, E, P> {
    #[inline]
    pub(super) fn core(&self) -> &'s Core {
        &self.scope.roster.region.core
    }

    #[inline]
    pub(super) fn id(&self) -> NodeId {
        self.scope.roster.region.id
    }
}

/// Polls a task or a body under its own node and waker.
#[inline(always)]
fn poll_node<T>(
    core: &Core,
    node: NodeId,
    (reference, cancelled): (NodeRef, bool),
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<Ending<T>> {
    let waker = mem::ManuallyDrop::new(core.waker(reference));
    let cx = &mut Context::from_waker(&waker);
    let polling = core.begin_poll(node, true);
    let polled = Panic::catch(|| poll(cx));
    let must_drop = polling.end(cancelled && matches!(polled, Ok(Poll::Pending)));
    match polled {
        Ok(Poll::Ready(output)) => Poll::Ready(Ok(Some(output))),
        Ok(Poll::Pending) if must_drop => Poll::Ready(Ok(None)),
        Ok(Poll::Pending) => Poll::Pending,
        Err(panic) => Poll::Ready(Err(panic)),
    }
}
