//! Polling a scope's body and children, and collecting what goes wrong.

use super::cleanup::Deferred;
use super::roster::{Phase, Role};
use super::{Bounded, Limit, Scope};
use crate::context::{Core, OnDrop};
use crate::error::{Cancelled, Causes, Failure, Fault, Panic, Reason, ScopeError};
use crate::report::ReportKind;
use crate::tree::{NodeId, NodeRef, Run};
use std::cell::Cell;
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::{mem, thread};

/// How a future ended: with its output, dropped for a cancellation, or in a panic.
type Ending<T> = Result<Option<T>, Panic>;

/// The part of a scope that only its own future touches. It alone polls and drops children (G12).
pub(super) struct Runner<'s, 'env, T, E, P> {
    scope: &'s Scope<'s, 'env, E>,
    policy: P,
    value: Option<T>,
    causes: Option<Box<Causes<E>>>,
    /// The scope's cancellation came from one of its own failures.
    failed_first: bool,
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

    #[cold]
    fn supervise(&mut self, failure: Failure<E>) {
        match Panic::catch(|| (self.policy)(failure)) {
            Ok(ControlFlow::Continue(())) => {}
            Ok(ControlFlow::Break(failure)) => self.escalate(failure),
            Err(panic) => {
                self.escalate(Failure::new(self.scope.roster.region.name(), Fault::Panic(panic)))
            }
        }
    }

    #[cold]
    fn escalate(&mut self, failure: Failure<E>) {
        let id = self.id();
        let (cut, first) =
            self.core().tree(|tree| (tree[id].cut, tree.cancel(id, Reason::Failure)));
        self.failed_first |= first;
        let causes = self.causes.get_or_insert_default();
        causes.cancelled_first |= cut && causes.failures.is_empty();
        causes.failures.push(failure);
    }

    /// Keeps what a task returned after it was told of a cancellation (G7). If that was the task's
    /// alone, the scope goes on, and must not pile these up.
    #[cold]
    fn keep_apart(&mut self, name: &'static str, error: E) {
        if self.scope.roster.region.cancelled().is_some() {
            self.causes
                .get_or_insert_default()
                .after_cancel
                .push(Failure::new(name, Fault::Error(error)));
        }
    }

    #[inline]
    pub(super) fn has_cleanup(&self) -> bool {
        let cleanup = self.scope.cleanup.borrow();
        !(cleanup.deferred.is_empty() && cleanup.owned.is_empty())
    }

    /// Runs the deferred futures and then drops the owned values, both last first (G10).
    pub(super) async fn clean_up(&mut self) {
        let (core, id, scope) = (self.core(), self.id(), self.scope);
        let region = &scope.roster.region;
        let next_deferred = || scope.cleanup.borrow_mut().deferred.pop();
        let running = Cell::new(None);
        let _if_dropped = OnDrop(|| {
            if let Some(name) = running.get() {
                core.report(ReportKind::SkippedCleanup, id, Some(name), None);
            }
        });
        while let Some(Deferred { name, grace, future }) = next_deferred() {
            running.set(Some(name));
            let mut bounded = pin!(Some(Bounded::new(name, Limit::Cleanup, grace, future)));
            let ending = poll_fn(|cx| {
                core.assert_current();
                let bounded = bounded.as_mut().as_pin_mut().expect("it has not ended");
                Panic::catch(|| core.poll_task(id, || bounded.poll(cx)))
                    .map_or_else(|panic| Poll::Ready(Err(panic)), |polled| polled.map(Ok))
            })
            .await;
            running.set(None);
            let fault = match ending {
                Ok(Ok(Ok(()))) => None,
                Ok(Ok(Err(error))) => Some(Fault::Error(error)),
                Ok(Err(overrun)) => Some(Fault::Overrun(overrun)),
                Err(panic) => Some(Fault::Panic(panic)),
            };
            for fault in
                fault.into_iter().chain(Panic::catch(|| bounded.set(None)).err().map(Fault::Panic))
            {
                self.causes.get_or_insert_default().cleanup.push(Failure::new(name, fault));
            }
            poll_fn(|cx| region.poll_join(cx)).await;
        }
        for panic in self.drop_owned() {
            self.causes
                .get_or_insert_default()
                .cleanup
                .push(Failure::new(region.name(), Fault::Panic(panic)));
        }
        poll_fn(|cx| region.poll_join(cx)).await;
    }

    /// The scope's result (G6, G7).
    #[inline]
    pub(super) fn conclude(&mut self) -> Result<T, ScopeError<E>> {
        let id = self.id();
        self.scope.roster.region.finish();
        let cut = self.core().peek(|tree| tree[id].cut);
        let failed = self
            .causes
            .as_ref()
            .is_some_and(|causes| !(causes.failures.is_empty() && causes.cleanup.is_empty()));
        if cut || failed {
            return Err(self.error(cut));
        }
        Ok(self.value.take().expect("a body that was neither cut short nor failed has a value"))
    }

    #[cold]
    fn error(&mut self, cut: bool) -> ScopeError<E> {
        let (core, id) = (self.core(), self.id());
        let mut causes = self.causes.take().unwrap_or_default();
        if causes
            .failures
            .iter()
            .chain(&causes.cleanup)
            .any(|failure| matches!(failure.fault(), Fault::Panic(_)))
        {
            core.tree(|tree| tree.count_error(id, "panic", causes.failures.len()));
            let mut first = None;
            for failure in causes.failures.into_iter().chain(causes.cleanup) {
                let name = failure.task();
                match failure.into_fault() {
                    Fault::Panic(panic) if first.is_none() => first = Some(panic),
                    fault => self.report_lost(name, &fault),
                }
            }
            first.expect("there is a panic").resume();
        }
        let failed = !causes.failures.is_empty();
        if !self.failed_first && (cut || failed) {
            causes.cancelled = self.scope.roster.region.cancelled();
        }
        if failed {
            core.tree(|tree| tree[id].parent.into_iter().for_each(|parent| tree.blame(parent)));
        }
        let error = ScopeError(causes);
        core.tree(|tree| tree.count_error(id, error.label(), error.failures().len()));
        error
    }
}

impl<'s, T, E, P> Runner<'s, '_, T, E, P> {
    #[inline]
    fn core(&self) -> &'s Core {
        &self.scope.roster.region.core
    }

    #[inline]
    fn id(&self) -> NodeId {
        self.scope.roster.region.id
    }

    /// Reports a failure that cannot be returned. An overrun was reported when it happened.
    fn report_lost(&self, name: &'static str, fault: &Fault<E>) {
        let (kind, detail) = match fault {
            Fault::Panic(panic) => (ReportKind::Panic, Some(panic.message())),
            Fault::Error(_) => (ReportKind::LostError, None),
            Fault::Overrun(_) => return,
        };
        self.core().report(kind, self.id(), Some(name), detail);
    }

    fn drop_owned(&self) -> Vec<Panic> {
        let owned = mem::take(&mut self.scope.cleanup.borrow_mut().owned);
        owned.into_iter().rev().filter_map(|value| Panic::catch(|| drop(value)).err()).collect()
    }

    /// Empties a scope that was dropped before its end, in the order of G10. No panic can cut this
    /// short, since `own` relies on that order.
    #[cold]
    fn tear_down(&self) {
        let (core, id, scope) = (self.core(), self.id(), self.scope);
        scope.roster.phase.set(Phase::Closed);
        let children = scope.children.take();
        let deferred = mem::take(&mut scope.cleanup.borrow_mut().deferred);
        let skipped: Vec<_> = deferred.iter().rev().map(|deferred| deferred.name).collect();

        let mut panics = Vec::new();
        let mut attempt = |code: &mut dyn FnMut()| panics.extend(Panic::catch(code).err());
        attempt(&mut || scope.roster.abandon());
        for (_, slot) in &children {
            attempt(&mut || slot.child.drop_future());
        }
        let instead = Cancelled::new(Reason::Request, scope.roster.region.name());
        children.iter().for_each(|(_, slot)| _ = slot.child.finish(Some(instead)));
        panics.extend(Panic::catch(|| scope.roster.remove_children()).err());
        panics.extend(children.into_iter().filter_map(|slot| Panic::catch(|| drop(slot)).err()));
        panics.extend(
            deferred.into_iter().rev().filter_map(|deferred| Panic::catch(|| drop(deferred)).err()),
        );
        panics.extend(self.drop_owned());

        for failure in self.causes.iter().flat_map(|all| all.failures.iter().chain(&all.cleanup)) {
            self.report_lost(failure.task(), failure.fault());
        }
        skipped
            .into_iter()
            .for_each(|name| core.report(ReportKind::SkippedCleanup, id, Some(name), None));
        let resumed = (!panics.is_empty() && !thread::panicking()).then(|| panics.remove(0));
        panics
            .iter()
            .for_each(|panic| core.report(ReportKind::Panic, id, None, Some(panic.message())));
        if let Some(panic) = resumed {
            panic.resume();
        }
    }
}

impl<T, E, P> Drop for Runner<'_, '_, T, E, P> {
    #[inline]
    fn drop(&mut self) {
        if self.scope.roster.region.is_finished() {
            // All is empty, but has memory to give back.
            drop((self.scope.children.take(), self.scope.cleanup.take()));
        } else {
            self.tear_down();
        }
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
