//! Emptying a scope in the order of G10: after its join, or because its future was dropped.

use super::child::Child;
use super::cleanup::Deferred;
use super::roster::Phase;
use super::run::Runner;
use super::{Bounded, Limit};
use crate::context::OnDrop;
use crate::error::{Cancelled, Failure, Fault, Panic, Reason};
use crate::report::ReportKind;
use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::{mem, thread};

impl<T, E, P> Runner<'_, '_, T, E, P> {
    /// Whether anything is left to see to, once the body and the children have ended.
    #[inline(always)]
    pub(super) fn has_loose_ends(&self) -> bool {
        self.node().has_children() || self.has_cleanup() || self.scope.host.has_spawner()
    }

    #[inline]
    pub(super) fn has_cleanup(&self) -> bool {
        self.scope.cleanup.borrow().is_some()
    }

    /// Runs the deferred futures and then drops the owned values, both last first (G10).
    pub(super) async fn clean_up(&mut self) {
        let (core, node, scope) = (self.core(), self.node(), self.scope);
        let region = &scope.roster.region;
        let next_deferred = || scope.cleanup(|cleanup| cleanup.deferred.pop());
        let running = Cell::new(None);
        let _if_dropped = OnDrop(|| {
            if let Some(name) = running.get() {
                core.report(ReportKind::SkippedCleanup, node, Some(name), None);
            }
        });
        while let Some(Deferred { name, grace, future }) = next_deferred() {
            running.set(Some(name));
            let mut bounded = pin!(Some(Bounded::new(name, Limit::Cleanup, grace.into(), future)));
            let ending = poll_fn(|cx| {
                core.assert_current();
                let bounded = bounded.as_mut().as_pin_mut().expect("it has not ended");
                Panic::catch(|| core.poll_task(node, || bounded.poll(cx)))?.map(Ok)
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
                .push(Failure::new(region.node.name.get(), Fault::Panic(panic)));
        }
        poll_fn(|cx| region.poll_join(cx)).await;
    }

    fn drop_owned(&self) -> Vec<Panic> {
        let owned = self.scope.cleanup.take().unwrap_or_default().owned;
        owned.into_iter().rev().filter_map(|value| Panic::catch(|| drop(value)).err()).collect()
    }

    /// Empties a scope that was dropped before its end, in the order of G10. No panic can cut this
    /// short, since `own` relies on that order.
    #[cold]
    fn tear_down(&self) {
        let (core, node, scope) = (self.core(), self.node(), self.scope);
        scope.roster.phase.set(Phase::Closed);
        let tasks: Vec<_> = scope.roster.tasks().collect();
        // SAFETY: they are this scope's tasks (the tree's rule 1), each is taken once, and no pass is
        // under way while the runner is dropped.
        let take = |&task| unsafe { Child::<E>::of(task, &scope.roster) }.take();
        let mut children: Vec<_> = tasks.iter().rev().map(take).collect();
        let deferred = scope.cleanup(|cleanup| mem::take(&mut cleanup.deferred));
        let skipped: Vec<_> = deferred.iter().rev().map(|deferred| deferred.name).collect();

        let mut panics = Vec::new();
        let mut attempt = |code: &mut dyn FnMut()| panics.extend(Panic::catch(code).err());
        attempt(&mut || scope.roster.abandon());
        let instead = Cancelled::new(Reason::Request, node.name.get());
        children.iter_mut().for_each(|child| attempt(&mut || child.give_up(instead)));
        children.iter().for_each(|child| child.header().node.set(None));
        attempt(&mut || core.tree(|tree| tasks.iter().for_each(|&task| tree.remove(task))));
        panics.extend(children.into_iter().filter_map(|child| Panic::catch(|| drop(child)).err()));
        panics.extend(
            deferred.into_iter().rev().filter_map(|deferred| Panic::catch(|| drop(deferred)).err()),
        );
        panics.extend(self.drop_owned());

        for failure in self.causes.iter().flat_map(|all| all.failures.iter().chain(&all.cleanup)) {
            self.report_lost(failure.task(), failure.fault());
        }
        skipped
            .into_iter()
            .for_each(|name| core.report(ReportKind::SkippedCleanup, node, Some(name), None));
        let resumed = (!panics.is_empty() && !thread::panicking()).then(|| panics.remove(0));
        panics
            .iter()
            .for_each(|panic| core.report(ReportKind::Panic, node, None, Some(panic.message())));
        if let Some(panic) = resumed {
            panic.resume();
        }
    }
}

impl<T, E, P> Drop for Runner<'_, '_, T, E, P> {
    #[inline]
    fn drop(&mut self) {
        if !self.scope.roster.region.is_finished() {
            self.tear_down();
        }
    }
}
