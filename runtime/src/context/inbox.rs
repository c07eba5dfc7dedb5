//! How other threads reach a core: a queue, and a doorbell that is rung only if the core sleeps.

use crate::error::Reason;
use crate::tree::NodeId;
use std::cell::Cell;
use std::sync::atomic::Ordering;
use std::sync::{Arc, RwLock};
use std::{io, mem};

// `runtime/loom` compiles this file against a model.
#[cfg(ringfence_loom)]
use crate::model::{AtomicU8, Doorbell, Mutex, WAKE_LIMIT};
#[cfg(not(ringfence_loom))]
use {
    crate::driver::Doorbell,
    std::sync::{Mutex, atomic::AtomicU8},
};

/// Wakes that may wait for a stalled core. Past this they are dropped, and all its tasks woken.
#[cfg(not(ringfence_loom))]
const WAKE_LIMIT: usize = 1 << 20;

/// The most messages that there is room for after a flood.
const KEPT: usize = 4096;

const NO_PANIC: &str = "nothing panics under this lock";

/// Each live runtime's inbox, by the core id in its wakers. An entry is locked for writing only
/// while its runtime is made or dropped, when there is nothing to wake.
static INBOXES: [OwnLine<RwLock<Option<Arc<Inbox>>>>; 1 << (u64::BITS - NodeId::BITS)] =
    [const { OwnLine(RwLock::new(None)) }; _];

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const HAS_MAIL: u8 = 2;

pub(crate) enum Message {
    Wake(NodeId),
    WakeAll,
    Cancel(NodeId, Reason),
    JobEnded(NodeId),
}

#[derive(Default)]
struct Mail {
    messages: Vec<Message>,
    /// Wakes sent or dropped since the core last looked.
    wakes: usize,
}

/// The sending side.
pub(crate) struct Inbox {
    /// The core locks it only to swap it for an empty one.
    mail: OwnLine<Mutex<Mail>>,
    state: OwnLine<AtomicU8>,
    doorbell: Doorbell,
}

/// Keeps what one core writes from sharing a cache line with what another does.
#[repr(align(64))]
struct OwnLine<T>(T);

impl Inbox {
    /// Never waits for the core's tasks.
    pub(crate) fn send(&self, message: Message) {
        let mut mail = self.mail.0.lock().expect(NO_PANIC);
        let is_first = mail.messages.is_empty();
        if let Message::Wake(_) = message {
            mail.wakes = mail.wakes.saturating_add(1);
        }
        match (message, mail.wakes) {
            (Message::Wake(_), WAKE_LIMIT) => mail.messages.push(Message::WakeAll),
            (Message::Wake(_), WAKE_LIMIT..) => {}
            (message, _) => mail.messages.push(message),
        }
        let is_asleep = is_first && self.state.0.swap(HAS_MAIL, Ordering::AcqRel) == ASLEEP;
        drop(mail);
        if is_asleep {
            self.doorbell.ring();
        }
    }
}

/// Wakes a node of the core with this id, if there still is one. A later runtime that has taken
/// over the id gets a spurious wake at worst.
#[inline(never)]
pub(crate) fn wake(core: usize, node: NodeId) {
    if let Ok(entry) = INBOXES[core].0.try_read()
        && let Some(inbox) = &*entry
    {
        inbox.send(Message::Wake(node));
    }
}

/// The receiving side.
pub(crate) struct InboxReceiver {
    id: usize,
    inbox: Arc<Inbox>,
    /// Empty, and kept for its capacity.
    spare: Cell<Vec<Message>>,
    had_mail: Cell<bool>,
}

impl InboxReceiver {
    pub(crate) fn open(doorbell: Doorbell) -> io::Result<InboxReceiver> {
        let inbox = Arc::new(Inbox {
            mail: OwnLine(Mutex::new(Mail::default())),
            state: OwnLine(AtomicU8::new(AWAKE)),
            doorbell,
        });
        // Looking under a read lock first leaves the entries of live runtimes undisturbed.
        static CLAIMING: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _claiming = CLAIMING.lock();
        let id = INBOXES.iter().position(|entry| entry.0.read().is_ok_and(|entry| entry.is_none()));
        let id = id.ok_or_else(|| {
            io::Error::other("a process can hold 4,096 runtimes at once: drop one first")
        })?;
        *INBOXES[id].0.write().expect(NO_PANIC) = Some(inbox.clone());
        Ok(InboxReceiver { id, inbox, spare: Cell::default(), had_mail: Cell::new(false) })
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
            .0
            .compare_exchange(AWAKE, ASLEEP, Ordering::AcqRel, Ordering::Acquire)
            .is_ok()
    }

    #[inline]
    pub(crate) fn has_mail(&self) -> bool {
        self.inbox.state.0.load(Ordering::Relaxed) == HAS_MAIL
    }

    /// Whether it has collected any mail since it was last asked.
    #[inline]
    pub(crate) fn take_had_mail(&self) -> bool {
        self.had_mail.replace(false)
    }

    /// Says that the core is awake, and hands over its mail.
    #[inline]
    pub(crate) fn collect(&self, deliver: impl FnMut(Message)) {
        let state = &self.inbox.state.0;
        if state.load(Ordering::Relaxed) == AWAKE || state.swap(AWAKE, Ordering::AcqRel) != HAS_MAIL
        {
            return;
        }
        let empty = Mail { messages: self.spare.take(), wakes: 0 };
        let Mail { mut messages, .. } =
            mem::replace(&mut *self.inbox.mail.0.lock().expect(NO_PANIC), empty);
        messages.drain(..).for_each(deliver);
        messages.shrink_to(KEPT);
        self.spare.set(messages);
        self.had_mail.set(true);
    }
}

impl Drop for InboxReceiver {
    fn drop(&mut self) {
        *INBOXES[self.id].0.write().expect(NO_PANIC) = None;
    }
}
