//! A future's hold on work that another thread does.

use crate::context::Core;
use crate::context::inbox::{Inbox, Message};
use crate::error::{Cancelled, Hook, Panic, Report, ReportKind};
use crate::tree::{NodeId, NodePtr, Stop, Work};
use crate::util::lock;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

/// Passes the gate that starts every wait, and returns the core.
pub(crate) async fn admit() -> Result<Rc<Core>, Cancelled> {
    poll_fn(|cx| {
        let core = Core::current();
        core.admit(cx).map_ok(|()| core)
    })
    .await
}

/// The waiting side. Dropping it tells the job to stop, and leaves it for its scope to await.
pub(crate) struct Job<T> {
    core: Rc<Core>,
    node: NodePtr,
    outcome: Arc<Mutex<Outcome<T>>>,
}

/// The working side. The job ends when this is dropped, so all else that the job owns must go first.
pub(crate) struct Promise<T> {
    // Before `_end`, so that a value which nobody waits for is gone when the scope returns.
    outcome: Arc<Mutex<Outcome<T>>>,
    _end: End,
}

struct Outcome<T> {
    value: Option<Result<T, Panic>>,
    /// Set if the future was dropped: the job's path, and where to report its panic.
    orphaned: Option<(Vec<&'static str>, Option<Hook>)>,
}

struct End(Arc<Inbox>, NodeId);

impl<T> Job<T> {
    /// Adds a job under `parent`, which is not cancelled. `grace` is as for `Tree::insert_job`.
    pub(crate) fn start(
        core: Rc<Core>,
        parent: NodePtr,
        name: &'static str,
        grace: Duration,
        stop: Arc<dyn Stop>,
    ) -> (Job<T>, Promise<T>) {
        let node = core.with_tree(|tree| tree.insert_job(parent, name, grace, stop));
        let end = End(core.inbox_receiver().inbox().clone(), node.id());
        let outcome = Arc::new(Mutex::new(Outcome { value: None, orphaned: None }));
        (Job { core, node, outcome: outcome.clone() }, Promise { outcome, _end: end })
    }

    /// Waits for the end, and returns the value unless the job never ran. Its panic resumes here.
    pub(crate) async fn end(&self) -> Option<T> {
        poll_fn(|cx| {
            self.core.assert_current();
            self.core.set_waker(self.node, cx.waker());
            if self.node.work() == Work::Done { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        let value = lock(&self.outcome).value.take();
        value.map(|value| value.unwrap_or_else(|panic| panic.resume()))
    }

    /// Fails if the job's scope cancelled it, which then counts as a wait cut short.
    pub(crate) fn check(&self) -> Result<(), Cancelled> {
        self.node.check()
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        self.core.with_tree(|tree| {
            let is_done = self.node.work() == Work::Done;
            let mut outcome = lock(&self.outcome);
            if !is_done || outcome.value.is_some() {
                outcome.orphaned = Some((self.node.path(), self.core.hook.clone()));
            }
            tree.release(self.node);
        });
    }
}

impl<T> Promise<T> {
    pub(crate) fn fulfil(self, value: Result<T, Panic>) {
        lock(&self.outcome).value = Some(value);
    }
}

impl<T> Drop for Outcome<T> {
    fn drop(&mut self) {
        if let (Some(Err(panic)), Some((path, hook))) = (&self.value, self.orphaned.take()) {
            let detail = Some(panic.message().to_owned());
            Report { kind: ReportKind::UnclaimedPanic, path, detail }.send(hook.as_ref());
        }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.0.send(Message::JobEnded(self.1));
    }
}
