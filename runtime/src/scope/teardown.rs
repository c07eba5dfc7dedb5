//! Emptying a scope in the order of G10: after its join, or because its future was dropped.

use super::TimeoutKind;
use super::child::Child;
use super::cleanup::{Deferred, run_shielded};
use super::run::Runner;
use super::state::Phase;
use crate::error::{Cancelled, Failure, Fault, Panic, Reason, discard};
use std::future::poll_fn;
use std::pin::pin;
use std::{mem, thread};

impl<T, E, P> Runner<'_, '_, T, E, P> {
    /// Whether anything is left to see to, once the body and the children have ended.
    pub(super) fn needs_teardown(&self) -> bool {
        self.node().has_children() || self.has_cleanup() || self.scope.spawner_slot.has_spawner()
    }

    pub(super) fn has_cleanup(&self) -> bool {
        self.scope.cleanup.borrow().is_some()
    }

    /// Runs the deferred futures and then drops the owned values, both last first (G10).
    pub(super) async fn clean_up(&mut self) {
        let (core, node, scope) = (self.core(), self.node(), self.scope);
        let scope_node = &scope.state.scope_node;
        let next_deferred = || scope.cleanup(|cleanup| cleanup.deferred.pop());
        while let Some(Deferred { name, grace, future }) = next_deferred() {
            let mut running = pin!(Some(run_shielded(name, TimeoutKind::Cleanup, grace, future)));
            let ending = poll_fn(|cx| {
                core.assert_current();
                let running = running.as_mut().as_pin_mut().expect("it has not ended");
                Panic::catch(|| core.poll_task(node, || running.poll(cx)))?.map(Ok)
            });
            let panicked = |panic| core.failure(node, Some(name), Fault::Panic(panic));
            let failure = match ending.await {
                Ok(Ok(ended)) => ended.err(),
                Ok(Err(overrun)) => Some(Failure::silent(name, Fault::Overrun(overrun))),
                Err(panic) => Some(panicked(panic)),
            };
            let dropped = Panic::catch(|| running.set(None)).err().map(panicked);
            failure.into_iter().chain(dropped).for_each(|it| self.causes().cleanup.push(it));
            poll_fn(|cx| scope_node.poll_join(cx)).await;
        }
        for panic in self.drop_owned() {
            self.causes().cleanup.push(core.failure(node, None, Fault::Panic(panic)));
        }
        poll_fn(|cx| scope_node.poll_join(cx)).await;
    }

    fn drop_owned(&self) -> Vec<Panic> {
        let owned = self.scope.cleanup.take().unwrap_or_default().owned;
        owned.into_iter().rev().filter_map(|value| Panic::catch(|| drop(value)).err()).collect()
    }

    /// Empties a scope that was dropped before its end, in the order of G10. No panic can cut this
    /// short, since `own` relies on that order.
    #[cold]
    fn tear_down(&mut self) {
        self.scope.state.phase.set(Phase::Closed);
        let mut panics = Vec::new();
        self.drop_children(&mut panics);
        self.skip_cleanup(&mut panics);
        let resumed = (!panics.is_empty() && !thread::panicking()).then(|| panics.remove(0));
        let failure = |panic| self.core().failure::<E>(self.node(), None, Fault::Panic(panic));
        discard(Vec::from_iter(panics.into_iter().map(failure)));
        if let Some(panic) = resumed {
            panic.resume();
        }
    }

    fn drop_children(&self, panics: &mut Vec<Panic>) {
        let (core, state) = (self.core(), self.state());
        let tasks: Vec<_> = self.node().tasks().collect();
        // SAFETY: they are this scope's tasks (the tree's rule 1), each is taken once, and no pass is
        // under way while the runner is dropped.
        let take = |&task| unsafe { Child::<E>::of(task, state) }.take();
        let mut children: Vec<_> = tasks.iter().rev().map(take).collect();

        panics.extend(Panic::catch(|| state.abandon()).err());
        let instead = Cancelled::new(Reason::Request, self.node().name());
        for child in &mut children {
            panics.extend(Panic::catch(|| child.give_up(instead)).err());
        }
        children.iter().for_each(|child| child.header().node.set(None));
        let remove = || core.with_tree(|tree| tasks.iter().for_each(|&task| tree.remove(task)));
        panics.extend(Panic::catch(remove).err());
        panics.extend(children.into_iter().filter_map(|child| Panic::catch(|| drop(child)).err()));
    }

    /// Drops the deferred futures and the owned values, and reports what the scope cannot return.
    fn skip_cleanup(&mut self, panics: &mut Vec<Panic>) {
        let (core, node) = (self.core(), self.node());
        let deferred = self.scope.cleanup(|cleanup| mem::take(&mut cleanup.deferred));
        let skipped: Vec<_> = deferred.iter().rev().map(|deferred| deferred.name).collect();
        panics.extend(deferred.into_iter().rev().filter_map(|it| Panic::catch(|| drop(it)).err()));
        panics.extend(self.drop_owned());
        for failure in self.causes.0.iter().flat_map(|causes| &causes.cleanup) {
            if let Fault::Skipped(_) = failure.peek() {
                core.tree.leave_skipped(node, failure.task());
            }
        }
        panics.extend(Panic::catch(|| discard(self.causes.0.take())).err());
        for name in skipped {
            panics.extend(Panic::catch(|| core.skip_cleanup(node, Some(name))).err());
        }
    }
}

impl<T, E, P> Drop for Runner<'_, '_, T, E, P> {
    fn drop(&mut self) {
        if !self.scope.state.scope_node.is_finished() {
            self.tear_down();
        }
    }
}
