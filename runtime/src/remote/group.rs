//! The cores of one group: which of them a thread is, and how each hosts the others' children.

use super::{Receiver, Sender, channel};
use crate::error::{Cancelled, Panic, Reason};
use crate::scope::{CancelHandle, scope};
use crate::util::{OnDrop, lock};
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Poll;

type ChildQueues = Arc<[Sender<Box<dyn RemoteChild>>]>;
type Queue = Receiver<Box<dyn RemoteChild>>;

// Both are set on the threads of `Cores` alone.
thread_local! {
    static INDEX: Cell<Option<usize>> = const { Cell::new(None) };
    /// The way to each core.
    static CHILD_QUEUES: RefCell<Option<ChildQueues>> = const { RefCell::new(None) };
}

/// Which of the [`Cores`](crate::Cores) the calling thread is, from 0. `None` on any other thread.
#[must_use]
pub fn core_index() -> Option<usize> {
    INDEX.get()
}

/// How many [`Cores`](crate::Cores) there are, if the calling thread is one of them.
#[must_use]
pub fn core_count() -> Option<usize> {
    queues().map(|queues| queues.len())
}

pub(crate) fn set_core_index(index: usize) {
    INDEX.set(Some(index));
}

pub(super) fn queues() -> Option<ChildQueues> {
    CHILD_QUEUES.try_with(|queues| queues.borrow().clone()).ok()?
}

/// A child on its way to its host.
pub(super) trait RemoteChild: Send {
    fn run(self: Box<Self>) -> Pin<Box<dyn Future<Output = Result<(), Cancelled>>>>;
}

/// The cores of one group, as hosts to each other's children.
pub(crate) struct CoreGroup {
    queues: ChildQueues,
    /// Each host takes its own, so that a child which comes after it has left is turned away.
    receivers: Mutex<Vec<Option<Queue>>>,
    /// Root scopes that have not ended, and so may yet start a child anywhere.
    running: AtomicUsize,
    all_ended: CancelHandle,
}

impl CoreGroup {
    pub(crate) fn new(count: usize) -> CoreGroup {
        // Each child in a queue is a leaf that its parent waits for, which is what bounds them.
        let pairs = (0..count).map(|_| channel(usize::MAX)).map(|(tx, rx)| (tx, Some(rx)));
        let (senders, receivers): (Vec<_>, Vec<_>) = pairs.unzip();
        let (queues, receivers) = (senders.into(), Mutex::new(receivers));
        CoreGroup { queues, receivers, running: count.into(), all_ended: CancelHandle::new() }
    }

    /// Runs a core's `root`, and beside it the children that come, until every core's has ended.
    pub(crate) async fn host<T>(&self, index: usize, root: impl Future<Output = T>) -> T {
        CHILD_QUEUES.set(Some(self.queues.clone()));
        let _leave = OnDrop(|| drop(CHILD_QUEUES.take()));
        let queue = lock(&self.receivers)[index].take().expect("each core hosts once");
        let scope = scope("guests").cancel_on(&self.all_ended);
        let guests = scope.supervise(
            |_| ControlFlow::Continue(()),
            async |s| {
                while let Some(guest) = queue.recv().await? {
                    s.spawn("guest", guest.run());
                }
                Ok(())
            },
        );
        let (mut root, mut guests) = (pin!(Panic::catch_future(root)), pin!(guests));
        let (mut outcome, mut hosting) = (None, true);
        let outcome = poll_fn(|cx| {
            if outcome.is_none()
                && let Poll::Ready(ended) = root.as_mut().poll(cx)
            {
                outcome = Some(ended);
                if self.running.fetch_sub(1, Ordering::AcqRel) == 1 {
                    self.all_ended.cancel_with(Reason::Shutdown);
                }
            }
            hosting = hosting && guests.as_mut().poll(cx).is_pending();
            outcome.take_if(|_| !hosting).map_or(Poll::Pending, Poll::Ready)
        });
        outcome.await.unwrap_or_else(|panic| panic.resume())
    }
}
