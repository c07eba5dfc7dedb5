//! Collecting what goes wrong in a scope, and making its result (G6, G7).

use super::run::Runner;
use crate::error::{Failure, Fault, Panic, Reason, ScopeError};
use crate::report::ReportKind;
use crate::tree::NodeId;
use std::ops::ControlFlow;

impl<T, E, P: FnMut(Failure<E>) -> ControlFlow<Failure<E>>> Runner<'_, '_, T, E, P> {
    #[cold]
    pub(super) fn supervise(&mut self, failure: Failure<E>) {
        match Panic::catch(|| (self.policy)(failure)) {
            Ok(ControlFlow::Continue(())) => {}
            Ok(ControlFlow::Break(failure)) => self.escalate(failure),
            Err(panic) => self.escalate(Failure::new(self.node().name.get(), Fault::Panic(panic))),
        }
    }
}

impl<T, E, P> Runner<'_, '_, T, E, P> {
    #[cold]
    pub(super) fn escalate(&mut self, failure: Failure<E>) {
        let cut = self.node().cut.get();
        self.failed_first |= self.core().tree(|tree| tree.cancel(self.node(), Reason::Failure));
        let causes = self.causes.get_or_insert_default();
        causes.cancelled_first |= cut && causes.failures.is_empty();
        causes.failures.push(failure);
    }

    /// Keeps what a task returned after it was told of a cancellation (G7). If that was the task's
    /// alone, the scope goes on, and must not pile these up.
    #[cold]
    pub(super) fn keep_apart(&mut self, name: &'static str, error: E) {
        if self.node().is_cancelled() {
            self.causes
                .get_or_insert_default()
                .after_cancel
                .push(Failure::new(name, Fault::Error(error)));
        }
    }

    /// The scope's result (G6, G7).
    #[inline(always)]
    pub(super) fn conclude(&mut self) -> Result<T, ScopeError<E>> {
        self.scope.roster.region.finish();
        let cut = self.node().cut.get();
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
        let (core, node) = (self.core(), self.node());
        let mut causes = self.causes.take().unwrap_or_default();
        if causes
            .failures
            .iter()
            .chain(&causes.cleanup)
            .any(|failure| matches!(failure.fault(), Fault::Panic(_)))
        {
            core.tree(|tree| tree.count_error(node, "panic", causes.failures.len()));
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
            causes.cancelled = node.cancelled();
        }
        if failed {
            node.parent.get().into_iter().for_each(NodeId::blame);
        }
        let error = ScopeError(causes);
        core.tree(|tree| tree.count_error(node, error.label(), error.failures().len()));
        error
    }

    /// Reports a failure that cannot be returned. An overrun was reported when it happened.
    pub(super) fn report_lost(&self, name: &'static str, fault: &Fault<E>) {
        let (kind, detail) = match fault {
            Fault::Panic(panic) => (ReportKind::Panic, Some(panic.message())),
            Fault::Error(_) => (ReportKind::LostError, None),
            Fault::Overrun(_) => return,
        };
        self.core().report(kind, self.node(), Some(name), detail);
    }
}
