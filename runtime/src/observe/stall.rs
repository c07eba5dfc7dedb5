//! A thread that notices when one poll blocks a core.

use crate::context::inbox::{Inbox, Message};
use crate::context::{Core, PollTracker};
use crate::error::{Hook, Report, ReportKind};
use crate::tree::NodeId;
use crate::util::affinity;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// The core reads no clock for this: the watchdog looks a few times in each threshold, and sees
/// whether the same poll is still going on.
const LOOKS: u32 = 4;

/// Ends its thread when dropped.
pub(super) struct Watchdog(Option<(Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    pub(super) fn start(core: &Core, threshold: Duration) -> io::Result<Watchdog> {
        let (tracker, hook) = (core.tracker.get_or_init(Arc::default).clone(), core.hook.clone());
        let inbox = core.inbox_receiver().inbox().clone();
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("ringfence-watch".into());
        let unpin = affinity::unpinner();
        let thread = thread.spawn(move || {
            unpin();
            look_on(&tracker, &inbox, threshold, hook.as_ref(), &stopped);
        })?;
        Ok(Watchdog(Some((stop, thread))))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            // A hook that panicked there has been heard of already.
            let _ = thread.join();
        }
    }
}

fn look_on(
    tracker: &PollTracker,
    inbox: &Inbox,
    threshold: Duration,
    hook: Option<&Hook>,
    stopped: &Receiver<()>,
) {
    // The poll last seen, and since when; no time once it has been reported.
    let (mut step, mut since) = (0, None);
    while stopped.recv_timeout(threshold / LOOKS) == Err(RecvTimeoutError::Timeout) {
        let polling = tracker.polling().clone();
        if polling.step != step {
            (step, since) = (polling.step, Some(Instant::now()));
            if polling.path.get(1) == Some(&PollTracker::GUEST) {
                // The core does not see tokio's tasks yield. If they do, this brings it back.
                inbox.send(Message::Wake(NodeId::default()));
            }
        } else if let [_root, path @ ..] = &polling.path[..]
            && let Some(start) = since.take_if(|since| since.elapsed() >= threshold)
        {
            let detail = Some(format!("for {:.0?} so far", start.elapsed()));
            Report { kind: ReportKind::Stall, path: path.to_vec(), detail }.send(hook);
        }
    }
}
