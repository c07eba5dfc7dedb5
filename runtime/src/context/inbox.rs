//! How other threads reach a core: a queue, and a doorbell that is rung only if the core sleeps.

use crate::error::Reason;
use crate::tree::NodeId;
use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, RwLock};

// `runtime/loom` compiles this file against a model.
#[cfg(ringfence_loom)]
use crate::model::{AtomicU8, AtomicUsize, Doorbell, WAKE_LIMIT, mpsc};
#[cfg(not(ringfence_loom))]
use {
    crate::driver::Doorbell,
    std::sync::atomic::{AtomicU8, AtomicUsize},
    std::sync::mpsc,
};

/// Wakes that may wait for a stalled core. Past this they are dropped, and all its tasks woken.
#[cfg(not(ringfence_loom))]
const WAKE_LIMIT: usize = 1 << 20;

/// Each live runtime's inbox, by the core id in its wakers. An entry is locked for writing only
/// while its runtime is made or dropped, when there is nothing to wake.
static INBOXES: [RwLock<Option<Arc<Inbox>>>; 1 << (u64::BITS - NodeId::BITS)] =
    [const { RwLock::new(None) }; _];

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const HAS_MAIL: u8 = 2;

pub(crate) enum Message {
    Wake(NodeId),
    WakeAll,
    Cancel(NodeId, Reason),
    JobEnded(NodeId),
}

/// The sending side.
pub(crate) struct Inbox {
    queue: mpsc::Sender<Message>,
    /// Wakes sent or dropped since the core last looked.
    wakes: AtomicUsize,
    state: AtomicU8,
    doorbell: Doorbell,
}

impl Inbox {
    /// Never waits for the core.
    pub(crate) fn send(&self, message: Message) {
        // It fails only if the runtime is gone.
        let _ = self.queue.send(message);
        self.announce();
    }

    fn wake(&self, node: NodeId) {
        if self.wakes.fetch_add(1, Ordering::AcqRel) < WAKE_LIMIT {
            self.send(Message::Wake(node))
        } else {
            self.announce()
        }
    }

    fn announce(&self) {
        if self.state.swap(HAS_MAIL, Ordering::AcqRel) == ASLEEP {
            self.doorbell.ring();
        }
    }
}

/// Wakes a node of the core with this id, if there still is one. A later runtime that has taken
/// over the id gets a spurious wake at worst.
#[inline(never)]
pub(crate) fn wake(core: usize, node: NodeId) {
    if let Ok(entry) = INBOXES[core].try_read()
        && let Some(inbox) = &*entry
    {
        inbox.wake(node);
    }
}

/// The receiving side.
pub(crate) struct InboxReceiver {
    id: usize,
    inbox: Arc<Inbox>,
    queue: mpsc::Receiver<Message>,
}

impl InboxReceiver {
    pub(crate) fn open(doorbell: Doorbell) -> io::Result<InboxReceiver> {
        let (sender, queue) = mpsc::channel();
        let inbox = Arc::new(Inbox {
            queue: sender,
            wakes: AtomicUsize::new(0),
            state: AtomicU8::new(AWAKE),
            doorbell,
        });
        // Looking under a read lock first leaves the entries of live runtimes undisturbed.
        static CLAIMING: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _claiming = CLAIMING.lock();
        let id = INBOXES.iter().position(|entry| entry.read().is_ok_and(|entry| entry.is_none()));
        let id = id.ok_or_else(|| {
            io::Error::other("a process can hold 4,096 runtimes at once: drop one first")
        })?;
        *INBOXES[id].write().expect("nothing panics under this lock") = Some(inbox.clone());
        Ok(InboxReceiver { id, inbox, queue })
    }

    pub(crate) fn id(&self) -> usize {
        self.id
    }

    pub(crate) fn inbox(&self) -> &Arc<Inbox> {
        &self.inbox
    }

    /// Says that the core is about to sleep. Returns false if it has mail, and must not.
    #[inline]
    pub(crate) fn try_sleep(&self) -> bool {
        self.inbox
            .state
            .compare_exchange(AWAKE, ASLEEP, Ordering::AcqRel, Ordering::Acquire)
            .is_ok()
    }

    /// Says that the core is awake, and hands over its mail.
    pub(crate) fn collect(&self, mut deliver: impl FnMut(Message)) {
        let state = &self.inbox.state;
        if state.load(Ordering::Relaxed) == AWAKE || state.swap(AWAKE, Ordering::AcqRel) != HAS_MAIL
        {
            return;
        }
        if self.inbox.wakes.swap(0, Ordering::AcqRel) > WAKE_LIMIT {
            deliver(Message::WakeAll);
        }
        // Bounded, so that a flood of wakes cannot hold the core here.
        if self.queue.try_iter().take(WAKE_LIMIT).map(&mut deliver).count() == WAKE_LIMIT {
            state.swap(HAS_MAIL, Ordering::AcqRel);
        }
    }
}

impl Drop for InboxReceiver {
    fn drop(&mut self) {
        *INBOXES[self.id].write().expect("nothing panics under this lock") = None;
    }
}
