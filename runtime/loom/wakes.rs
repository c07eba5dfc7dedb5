//! The runtime's own `inbox.rs`, under the interleavings and stale reads that loom can produce. A
//! lost wake leaves the core asleep, which loom reports as a deadlock.
//!
//! The table of inboxes is not modelled: it is a lock from the standard library.

#[allow(dead_code, reason = "the runtime uses the rest")]
#[path = "../src/context/inbox.rs"]
mod inbox;
mod model;

mod error {
    pub(crate) struct Reason;
}

mod tree {
    pub(crate) struct NodeId(pub(crate) usize);

    impl NodeId {
        pub(crate) const BITS: u32 = 58;
    }
}

use inbox::{InboxReceiver, Message};
use loom::sync::atomic::{AtomicBool, Ordering::Relaxed};
use loom::thread;
use model::{EventFd, WAKE_LIMIT};
use std::sync::Arc;
use tree::NodeId;

/// Each sender finishes some tasks' work and notifies them. The core runs the executor's loop, and
/// must see all that work, looking only at tasks that it is told of.
fn check(senders: &'static [usize], notify: fn(usize, &inbox::Inbox, NodeId)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        let doorbell = Arc::new(EventFd::default());
        let inbox_receiver = InboxReceiver::open(doorbell.clone()).unwrap();
        let tasks = senders.iter().sum();
        let work: Arc<[_]> = (0..tasks).map(|_| AtomicBool::new(false)).collect();
        let mut unassigned = 0..tasks;
        let threads = senders.iter().map(|&count| {
            let mine: Vec<_> = unassigned.by_ref().take(count).collect();
            let (work, core, inbox) =
                (work.clone(), inbox_receiver.id(), inbox_receiver.inbox().clone());
            thread::spawn(move || {
                for task in mine {
                    work[task].store(true, Relaxed);
                    notify(core, &inbox, NodeId(task));
                }
            })
        });
        let threads: Vec<_> = threads.collect();

        let (mut seen, mut sleeps) = (vec![false; tasks], 0);
        while seen.contains(&false) {
            if inbox_receiver.try_sleep() {
                sleeps += 1;
                doorbell.wait();
            }
            inbox_receiver.collect(|message| {
                let woken = match message {
                    Message::WakeAll => 0..tasks,
                    Message::Wake(NodeId(task)) | Message::Cancel(NodeId(task), _) => {
                        task..task + 1
                    }
                    _ => unreachable!("nothing else is sent"),
                };
                woken.for_each(|task| seen[task] |= work[task].load(Relaxed));
            });
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(doorbell.writes.load(Relaxed) <= sleeps, "a core that was awake was interrupted");
    });
}

fn wake(core: usize, _: &inbox::Inbox, task: NodeId) {
    inbox::wake(core, task);
}

fn cancel(_: usize, inbox: &inbox::Inbox, task: NodeId) {
    inbox.send(Message::Cancel(task, error::Reason));
}

#[test]
fn a_wake_reaches_a_core_that_is_going_to_sleep() {
    check(&[1], wake);
}

#[test]
fn wakes_from_two_threads_both_arrive() {
    check(&[1, 1], wake);
}

#[test]
fn wakes_past_the_limit_are_not_lost() {
    check(&[WAKE_LIMIT + 2], wake);
}

#[test]
fn other_messages_past_the_limit_all_arrive() {
    check(&[WAKE_LIMIT + 1], cancel);
}
