//! Collecting what goes wrong in a scope, and making its result (G6, G7).

use super::run::Runner;
use crate::error::{Cancelled, Causes, Failure, Fault, Panic, Reason, ScopeError, discard};
use crate::tree::NodePtr;
use std::ops::ControlFlow;

impl<T, E, P: FnMut(Failure<E>) -> ControlFlow<Failure<E>>> Runner<'_, '_, T, E, P> {
    /// Gives the failure of the child `name` to the policy.
    #[cold]
    pub(super) fn supervise(&mut self, name: &'static str, fault: Fault<E>) {
        self.supervise_failure(self.core().failure(self.node(), Some(name), fault));
    }

    pub(super) fn supervise_failure(&mut self, failure: Failure<E>) {
        if let Some(failure) = self.ask_policy(failure) {
            self.escalate(failure);
        }
    }

    /// Gives the policy the cleanup inside the scope that could not run. That cancels nothing.
    pub(super) fn supervise_skipped(&mut self) {
        if self.node().has_skipped() {
            self.take_skipped();
        }
    }

    #[cold]
    fn take_skipped(&mut self) {
        for name in self.node().take_skipped() {
            let fault = Fault::Skipped(Cancelled::new(Reason::SkippedCleanup, name));
            let Some(failure) = self.ask_policy(Failure::silent(name, fault)) else { continue };
            // Once for each name, or a scope that lives long would pile them up.
            let is_it =
                |it: &Failure<E>| it.task() == name && matches!(it.peek(), Fault::Skipped(_));
            let cleanup = &mut self.causes().cleanup;
            if !(is_it(&failure) && cleanup.iter().any(is_it)) {
                cleanup.push(failure);
            }
        }
    }

    /// Returns the failure unless the policy takes it.
    fn ask_policy(&mut self, failure: Failure<E>) -> Option<Failure<E>> {
        match Panic::catch(|| (self.policy)(failure)) {
            // The policy may have looked at it, but it has not dealt with it.
            Ok(decision) => decision.break_value().inspect(Failure::note_unseen),
            Err(panic) => {
                self.fail(Fault::Panic(panic));
                None
            }
        }
    }

    /// The scope's result (G6, G7).
    pub(super) fn conclude(&mut self) -> Result<T, ScopeError<E>> {
        self.supervise_skipped();
        self.scope.state.scope_node.finish();
        let cut = self.node().is_interrupted();
        if cut || self.causes.0.as_ref().is_some_and(|all| all.all_failures().next().is_some()) {
            return Err(self.error(cut));
        }
        Ok(self.value.0.take().expect("a body that was neither cut short nor failed has a value"))
    }
}

impl<T, E, P> Runner<'_, '_, T, E, P> {
    pub(super) fn causes(&mut self) -> &mut Causes<E> {
        self.causes.0.get_or_insert_default()
    }

    /// Fails the scope under its own name.
    #[cold]
    pub(super) fn fail(&mut self, fault: Fault<E>) {
        self.escalate(self.core().failure(self.node(), None, fault));
    }

    pub(super) fn escalate(&mut self, failure: Failure<E>) {
        let (core, node) = (self.core(), self.node());
        let causes = self.causes();
        causes.cancelled_first |= node.is_interrupted() && causes.failures.is_empty();
        causes.failures.push(failure);
        self.failed_first |= core.tree.cancel(node, Reason::Failure);
        core.flush();
    }

    /// Keeps what a task returned after it was told of a cancellation (G7). If that was the task's
    /// alone, the scope goes on, and must not pile these up.
    #[cold]
    pub(super) fn keep_apart(&mut self, effect: Failure<E>) {
        if self.node().is_cancelled() {
            self.causes().after_cancel.push(effect);
        } else if let Err(panic) = Panic::catch(|| discard(effect)) {
            self.fail(Fault::Panic(panic));
        }
    }

    #[cold]
    fn error(&mut self, cut: bool) -> ScopeError<E> {
        let (core, node) = (self.core(), self.node());
        if let Err(panic) = Panic::catch(|| discard(self.value.0.take())) {
            self.causes().cleanup.push(core.failure(node, None, Fault::Panic(panic)));
        }
        let failures = self.causes().failures.len();
        if let Some(failure) = self.causes().take(Failure::is_panic) {
            core.with_tree(|tree| tree.count_error(node, "panic", failures));
            discard(self.causes.0.take());
            failure.resume();
        }
        let mut causes = self.causes.0.take().unwrap_or_default();
        causes.cancelled = node.cancelled().filter(|_| !self.failed_first && (cut || failures > 0));
        // Whoever asked for the cancellation knows of it, and is better served by the error.
        let gives_way = |cancelled: Cancelled| {
            let first = causes.all_failures().next().map(Failure::peek);
            cancelled.reason() == Reason::Request && matches!(first, Some(Fault::Error(_)))
        };
        causes.cancelled_first = (causes.cancelled_first || failures == 0)
            && causes.cancelled.is_some_and(|cancelled| !gives_way(cancelled));
        let error = ScopeError(causes);
        core.with_tree(|tree| tree.count_error(node, error.label(), failures));
        error.mark_inner_failure(core.node());
        error
    }
}

impl<E> ScopeError<E> {
    /// Tells the node that receives this whether it is more than a cancellation.
    pub(crate) fn mark_inner_failure(&self, receiver: NodePtr) {
        if self.0.all_failures().next().is_some() {
            receiver.mark_inner_failure(self.0.all_failures().filter_map(Failure::hold_report));
        }
    }
}
