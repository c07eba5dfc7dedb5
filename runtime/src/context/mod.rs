//! A core's state.

mod admit;
mod current;
mod frame;
mod guest;
pub(crate) mod inbox;
pub(crate) mod job;
pub(crate) mod op;
pub(crate) mod pace;
mod poll_tracker;
pub(crate) mod shares;
pub(crate) mod simulation;
pub(crate) mod span;
mod wait;
mod waker;

pub use current::count_refusal;
pub(crate) use frame::Loser;
pub(crate) use poll_tracker::PollTracker;
pub(crate) use wait::Wait;
pub(crate) use waker::OwnWaker;

use crate::driver::{Clock, Dispatcher};
use crate::error::{Failure, Fault, Hook, Origin, Panic, Report, ReportKind};
use crate::memory::{Arena, Recycler, trim_heap};
use crate::tree::{Deferred, NodePtr, Tree};
use crate::util::OnDrop;
use frame::Frame;
use guest::Guest;
use inbox::{InboxReceiver, Message};
use pace::Pace;
use shares::Shares;
use std::cell::{Cell, OnceCell, Ref, RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::{io, thread};

/// Everything that one runtime's futures share. They keep it alive, even past the runtime.
pub(crate) struct Core {
    /// Work that may wake a node or drop a waker must be followed by a [`flush`](Self::flush).
    pub(crate) tree: Tree,
    /// This and the inbox are `None` once the runtime has been dropped.
    driver: RefCell<Option<Dispatcher>>,
    inbox_receiver: RefCell<Option<InboxReceiver>>,
    frame: Frame,
    running_deferred: Cell<bool>,
    pub(crate) pace: Pace,
    pub(crate) shares: Shares,
    pub(crate) clock: Clock,
    pub(crate) arena: Rc<Arena>,
    pub(crate) recycler: Recycler,
    pub(crate) hook: Option<Hook>,
    /// Set if a stall detector looks on.
    pub(crate) tracker: OnceCell<Arc<PollTracker>>,
    pub(crate) guest: Guest,
    random: RefCell<fastrand::Rng>,
}

impl Core {
    pub(crate) fn new(
        driver: Dispatcher,
        inbox_receiver: InboxReceiver,
        hook: Option<Hook>,
    ) -> Rc<Core> {
        let tree = Tree::new(driver.clock().clone(), waker::core_bits(inbox_receiver.id()));
        Rc::new(Core {
            tracker: OnceCell::new(),
            guest: Guest::default(),
            frame: Frame::new(tree.root),
            tree,
            recycler: Recycler::new(),
            running_deferred: Cell::new(false),
            pace: Pace::default(),
            shares: Shares::default(),
            clock: driver.clock().clone(),
            arena: driver.arena().clone(),
            random: RefCell::new(fastrand::Rng::with_seed(driver.clock().seed())),
            inbox_receiver: RefCell::new(Some(inbox_receiver)),
            driver: RefCell::new(Some(driver)),
            hook,
        })
    }

    /// Works on the tree, and afterwards runs the user code that the work called for.
    pub(crate) fn with_tree<T>(&self, work: impl FnOnce(&Tree) -> T) -> T {
        let result = work(&self.tree);
        self.flush();
        result
    }

    /// Runs the user code that work on the tree has called for.
    #[inline]
    pub(crate) fn flush(&self) {
        if self.tree.has_deferred.get() {
            self.run_deferred();
        }
    }

    #[inline]
    pub(crate) fn root(&self) -> NodePtr {
        self.tree.root
    }

    /// Runs `work`, and only afterwards the user code that its work on the tree called for.
    pub(crate) fn holding_back<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = self.running_deferred.replace(true);
        let held = OnDrop(|| self.running_deferred.set(outer));
        let result = work();
        drop(held);
        self.flush();
        result
    }

    #[cold]
    fn run_deferred(&self) {
        // What runs here often comes back to the tree. Only the outermost call drains the queue,
        // or a mass cancel would take stack for every entry.
        if self.running_deferred.replace(true) {
            return;
        }
        let _done = OnDrop(|| self.running_deferred.set(false));
        while let Some(deferred) = self.tree.next_deferred() {
            match deferred {
                Deferred::Wake(waker) => waker.wake(),
                Deferred::Drop(waker) => drop(waker),
                Deferred::Stop(job, why) => job.stop(why),
            }
        }
    }

    /// The driver. No user code may run while it is borrowed, so no request may be dropped.
    #[inline]
    pub(crate) fn driver(&self) -> RefMut<'_, Dispatcher> {
        RefMut::map(self.driver.borrow_mut(), |driver| {
            driver.as_mut().expect("the runtime is alive while it polls")
        })
    }

    pub(crate) fn inbox_receiver(&self) -> Ref<'_, InboxReceiver> {
        Ref::map(self.inbox_receiver.borrow(), |inbox_receiver| {
            inbox_receiver.as_ref().expect("the runtime is alive while it polls")
        })
    }

    /// Takes in what other threads have sent, and fires the deadlines that are due.
    #[inline]
    pub(crate) fn catch_up(&self) {
        self.with_tree(|tree| {
            self.inbox_receiver().collect(|message| match message {
                Message::Wake(node) => tree.wake_id(node),
                Message::WakeAll => tree.nodes().for_each(|node| tree.wake(node)),
                Message::Cancel(node, reason) => tree.cancel_id(node, reason),
                Message::JobEnded(node) => tree.end_job(node),
            });
            tree.record.now.set(self.clock.now());
            tree.fire_deadlines(tree.record.now.get());
        });
    }

    /// Takes the next step, if one is due, in giving back the memory that a burst has left.
    #[inline]
    pub(crate) fn shrink_after_burst(&self) {
        // In the simulator its timer would hide a deadlock.
        if self.tree.is_large()
            && !simulation::is_simulated()
            && self.tree.shrink(self.tree.record.now.get())
        {
            self.recycler.clear();
            self.arena.clear();
            trim_heap();
        }
    }

    /// 64 random bits, for jitter and the like. In the simulator the seed decides them.
    pub(crate) fn random(&self) -> u64 {
        self.random.borrow_mut().u64(..)
    }

    /// Fails with `Unsupported` if the thread is simulated. `what` names the real thing that
    /// the caller needs, such as "processes".
    pub(crate) fn require_real(what: &str) -> io::Result<()> {
        if simulation::is_simulated() {
            let message = format!("the simulator has no {what}: test this on a real driver");
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    /// Gives up the core's descriptors, which its futures must not keep open.
    pub(crate) fn close(&self) {
        self.inbox_receiver.take();
        self.driver.take().into_iter().for_each(Dispatcher::close);
    }

    /// Reports on `node`, or on its child `name`.
    #[cold]
    pub(crate) fn report(
        &self,
        kind: ReportKind,
        node: NodePtr,
        name: Option<&'static str>,
        detail: Option<&str>,
    ) {
        Report { kind, path: path(node, name), detail: detail.map(str::to_owned) }
            .send(self.hook.as_ref());
    }

    /// Sends the reports that `node` holds, from the one at `first` on.
    #[cold]
    pub(crate) fn send_held_reports(&self, node: NodePtr, first: usize) {
        node.take_held_reports(first).into_iter().for_each(|it| it.send(self.hook.as_ref()));
    }

    /// For a failure of `node`, or of its child `name`.
    #[cold]
    pub(crate) fn origin(&self, node: NodePtr, name: Option<&'static str>) -> Origin {
        Origin::new(path(node, name), self.hook.clone())
    }

    /// The failure of `node`, or of its child `name`.
    #[cold]
    pub(crate) fn failure<E>(
        &self,
        node: NodePtr,
        name: Option<&'static str>,
        fault: Fault<E>,
    ) -> Failure<E> {
        Failure::new(name.unwrap_or(node.name()), fault, self.origin(node, name))
    }

    /// What the own code of `node` has returned. It is silent if it is the effect of a cancellation.
    pub(crate) fn failure_of<E>(&self, node: NodePtr, error: E) -> Failure<E> {
        match node.is_effect_of_cancel(&error) {
            true => Failure::silent(node.name(), Fault::Error(error)),
            false => self.failure(node, None, Fault::Error(error)),
        }
    }

    /// Reports that `node`, or its child `name`, is cleanup that cannot run to its end, and has the
    /// nearest scope fail for it.
    #[cold]
    pub(crate) fn skip_cleanup(&self, node: NodePtr, name: Option<&'static str>) {
        self.tree.leave_skipped(node, name.unwrap_or(node.name()));
        let report = || {
            self.report(ReportKind::SkippedCleanup, node, name, None);
            self.flush();
        };
        // This runs in destructors, where a second panic would abort.
        if thread::panicking() { Panic::contain(report) } else { report() }
    }
}

fn path(node: NodePtr, child: Option<&'static str>) -> Vec<&'static str> {
    node.path().into_iter().chain(child).collect()
}
