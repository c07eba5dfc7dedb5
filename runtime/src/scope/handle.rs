//! Cancelling scopes from outside, from any thread.

use super::node::ScopeNode;
use crate::context::Core;
use crate::context::inbox::{Inbox, Message};
use crate::error::Reason;
use crate::tree::NodeId;
use crate::util::{OnDrop, lock};
use slab::Slab;
use std::fmt;
use std::sync::{Arc, Mutex};

/// Cancels the scopes that were built with [`cancel_on`](crate::ScopeBuilder::cancel_on), on any
/// core and from any thread. Clones are the same handle, and once cancelled it stays so.
///
/// ```
/// use ringfence::{CancelHandle, scope, time::sleep};
/// use std::{thread, time::Duration};
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let handle = CancelHandle::new();
/// let job = scope("job").cancel_on(&handle).fail_fast(async |_| sleep(Duration::MAX).await);
/// thread::spawn(move || handle.cancel());
/// assert!(job.await.unwrap_err().cancelled().is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[derive(Clone, Default)]
pub struct CancelHandle(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    reason: Option<Reason>,
    scopes: Slab<(Arc<Inbox>, NodeId)>,
}

impl CancelHandle {
    /// A handle that is not cancelled.
    #[must_use]
    pub fn new() -> CancelHandle {
        CancelHandle::default()
    }

    /// Cancels with [`Reason::Request`]. It does not wait: each scope returns when it has stopped.
    pub fn cancel(&self) {
        self.cancel_with(Reason::Request);
    }

    /// Cancels with a reason of the caller's choice. The first reason stands.
    pub fn cancel_with(&self, reason: Reason) {
        self.post(reason);
        // Scopes on the caller's own core are cancelled by the time this returns.
        if let Some(core) = Core::try_current() {
            core.catch_up();
        }
    }

    /// Leaves the cancellation for each core's next turn, and so runs no user code.
    pub(crate) fn post(&self, reason: Reason) {
        let mut state = lock(&self.0);
        if state.reason.is_none() {
            state.reason = Some(reason);
            state
                .scopes
                .iter()
                .for_each(|(_, (inbox, scope))| inbox.send(Message::Cancel(*scope, reason)));
        }
    }

    /// Why it was cancelled, if it was.
    #[must_use]
    pub fn reason(&self) -> Option<Reason> {
        lock(&self.0).reason
    }

    /// Reaches `scope_node` until the guard is dropped. Fails if the handle is cancelled already.
    pub(super) fn attach(&self, scope_node: &ScopeNode) -> Result<impl Sized + use<'_>, Reason> {
        let target = (scope_node.core.inbox_receiver().inbox().clone(), scope_node.node.id());
        let mut state = lock(&self.0);
        state.reason.map_or(Ok(()), Err)?;
        let key = state.scopes.insert(target);
        Ok(OnDrop(move || drop(lock(&self.0).scopes.remove(key))))
    }
}

impl fmt::Debug for CancelHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CancelHandle").field("reason", &self.reason()).finish_non_exhaustive()
    }
}
