//! A core's state, and which core a thread is running.

mod frame;
mod waker;
mod watch;

pub(crate) use watch::Watch;

use crate::driver::{Clock, Driver};
use crate::inbox::{Mailroom, Message};
use crate::memory::Arena;
use crate::report::{Hook, Report, ReportKind};
use crate::tree::{Deferred, NodeId, Tree};
use frame::Frame;
use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::io;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::Arc;

thread_local! {
    // Without a destructor, so that it works while other thread-locals are being destroyed. It is
    // empty again by the end of every `block_on`.
    static CURRENT: ManuallyDrop<RefCell<Option<Rc<Core>>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Everything that one runtime's futures share. They keep it alive, even past the runtime.
pub(crate) struct Core {
    /// The bits that name this core in its wakers.
    waker_bits: u64,
    tree: RefCell<Tree>,
    /// This and the mailroom are `None` once the runtime has been dropped.
    driver: RefCell<Option<Driver>>,
    mailroom: RefCell<Option<Mailroom>>,
    frame: Frame,
    running_deferred: Cell<bool>,
    /// Counts down with every poll. At 0 the driver gets a turn, though tasks are ready.
    pub(crate) polls_left: Cell<u32>,
    pub(crate) clock: Clock,
    pub(crate) arena: Rc<Arena>,
    pub(crate) hook: Option<Hook>,
    /// Set if a stall detector looks on.
    pub(crate) watch: OnceCell<Arc<Watch>>,
    random: RefCell<fastrand::Rng>,
}

impl Core {
    pub(crate) fn new(driver: Driver, mailroom: Mailroom, hook: Option<Hook>) -> Rc<Core> {
        let waker_bits = waker::core_bits(mailroom.id());
        Rc::new(Core {
            waker_bits,
            watch: OnceCell::new(),
            tree: RefCell::new(Tree::new(driver.clock().clone(), waker_bits)),
            frame: Frame::default(),
            running_deferred: Cell::new(false),
            polls_left: Cell::new(0),
            clock: driver.clock().clone(),
            arena: driver.arena().clone(),
            random: RefCell::new(fastrand::Rng::with_seed(driver.clock().seed())),
            mailroom: RefCell::new(Some(mailroom)),
            driver: RefCell::new(Some(driver)),
            hook,
        })
    }

    /// Makes this the thread's current core until the guard is dropped.
    pub(crate) fn enter(self: &Rc<Self>) -> impl Drop {
        struct Entered;
        impl Drop for Entered {
            fn drop(&mut self) {
                CURRENT.with(|current| current.take());
            }
        }
        assert!(
            Core::try_current().is_none(),
            "`block_on` was called inside a ringfence runtime: await the future instead"
        );
        CURRENT.with(|current| current.replace(Some(self.clone())));
        Entered
    }

    #[inline]
    pub(crate) fn try_current() -> Option<Rc<Core>> {
        CURRENT.with(|current| current.borrow().clone())
    }

    #[inline]
    #[track_caller]
    pub(crate) fn current() -> Rc<Core> {
        Core::try_current()
            .expect("no ringfence runtime is running on this thread: use `Runtime::block_on`")
    }

    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        CURRENT.with(|current| {
            current.borrow().as_deref().is_some_and(|core| std::ptr::eq(core, self))
        })
    }

    #[inline]
    pub(crate) fn assert_current(&self) {
        assert!(
            self.is_current(),
            "this belongs to a ringfence runtime other than the one, if any, that is running"
        );
    }

    /// Works on the tree, and afterwards runs the user code that the work called for.
    #[inline(always)]
    pub(crate) fn tree<T>(&self, work: impl FnOnce(&mut Tree) -> T) -> T {
        let mut tree = self.tree.borrow_mut();
        let result = work(&mut tree);
        if !tree.deferred.is_empty() {
            drop(tree);
            self.run_deferred();
        }
        result
    }

    /// Runs `work`, and only afterwards the user code that its work on the tree called for.
    pub(crate) fn holding_back<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = self.running_deferred.replace(true);
        let held = OnDrop(|| self.running_deferred.set(outer));
        let result = work();
        drop(held);
        self.tree(|_| result)
    }

    /// Reads the tree.
    #[inline(always)]
    pub(crate) fn peek<T>(&self, look: impl FnOnce(&Tree) -> T) -> T {
        look(&self.tree.borrow())
    }

    #[cold]
    fn run_deferred(&self) {
        // What runs here often comes back to the tree. Only the outermost call drains the queue,
        // or a mass cancel would take stack for every entry.
        if self.running_deferred.replace(true) {
            return;
        }
        let _done = OnDrop(|| self.running_deferred.set(false));
        let next = || self.tree.borrow_mut().deferred.pop_front();
        while let Some(deferred) = next() {
            match deferred {
                Deferred::Wake(waker) => waker.wake(),
                Deferred::Drop(waker) => drop(waker),
                Deferred::Stop(job, why) => job.stop(why),
            }
        }
    }

    /// Works on the driver. `work` must not drop a request.
    #[inline(always)]
    pub(crate) fn driver<T>(&self, work: impl FnOnce(&mut Driver) -> T) -> T {
        work(self.driver.borrow_mut().as_mut().expect("the runtime is alive while it polls"))
    }

    pub(crate) fn mailroom(&self) -> Ref<'_, Mailroom> {
        Ref::map(self.mailroom.borrow(), |mailroom| {
            mailroom.as_ref().expect("the runtime is alive while it polls")
        })
    }

    /// Takes in what other threads have sent, and fires the deadlines that are due.
    #[inline]
    pub(crate) fn catch_up(&self) {
        self.tree(|tree| {
            self.mailroom().collect(|message| match message {
                Message::Wake(node) => tree.wake_ref(node),
                Message::WakeAll => {
                    tree.ids().collect::<Vec<_>>().into_iter().for_each(|id| tree.wake(id))
                }
                Message::Cancel(node, reason) => tree.cancel_ref(node, reason),
                Message::JobEnded(node) => tree.end_job(node),
            });
            tree.record.now = self.clock.now();
            tree.fire_deadlines(tree.record.now);
        });
    }

    /// 64 random bits, for jitter and the like. In the simulator the seed decides them.
    pub(crate) fn random(&self) -> u64 {
        self.random.borrow_mut().u64(..)
    }

    /// Fails with `Unsupported` if the thread's core is simulated. `what` names the real thing that
    /// the caller needs, such as "threads".
    pub(crate) fn require_real(what: &str) -> io::Result<()> {
        match Core::try_current() {
            Some(core) if core.clock.is_simulated() => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!("the simulator has no {what}: test this on a real driver"),
            )),
            _ => Ok(()),
        }
    }

    /// Gives up the core's descriptors, which its futures must not keep open.
    pub(crate) fn close(&self) {
        self.mailroom.take();
        self.driver.take().into_iter().for_each(Driver::close);
    }

    /// Reports on `node`, or on its child `name`.
    #[cold]
    pub(crate) fn report(
        &self,
        kind: ReportKind,
        node: NodeId,
        name: Option<&'static str>,
        detail: Option<&str>,
    ) {
        let mut path = self.tree(|tree| tree.path(node));
        path.extend(name);
        Report { kind, path, detail: detail.map(str::to_owned) }.send(self.hook.as_ref());
    }
}

/// Runs a closure when dropped, during a panic too.
pub(crate) struct OnDrop<F: FnMut()>(pub(crate) F);

impl<F: FnMut()> Drop for OnDrop<F> {
    #[inline]
    fn drop(&mut self) {
        self.0();
    }
}
