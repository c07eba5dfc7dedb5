//! The names by which work is followed across cores and services.

use std::fmt;
use std::num::{NonZeroU64, NonZeroU128};
use std::sync::Arc;

/// Identifies a scope or a task among all that are alive in the process.
///
/// It prints as 16 hexadecimal digits. An id comes round again only after its slot has been used
/// 67 million times, or in a later runtime.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub(crate) u64);

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TaskId({self})")
    }
}

/// Identifies all the work done for one request. It is a W3C trace id, and prints as one.
///
/// [`ScopeBuilder::trace`](crate::ScopeBuilder::trace) sets it, and all beneath inherit it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(Rust, packed(8))] // Or every scope's future would be aligned to 16.
pub struct TraceId(NonZeroU128);

impl TraceId {
    /// `None` for zero, which is no trace id.
    #[must_use]
    pub fn new(id: u128) -> Option<TraceId> {
        NonZeroU128::new(id).map(TraceId)
    }

    /// The number.
    #[must_use]
    pub fn get(self) -> u128 {
        self.0.get()
    }
}

impl fmt::Display for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.get())
    }
}

impl fmt::Debug for TraceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TraceId({self})")
    }
}

/// A trace, and what its caller said about it: the fields of W3C Trace Context.
///
/// [`ScopeBuilder::trace`](crate::ScopeBuilder::trace) sets it, and
/// [`trace_context`](crate::observe::trace_context) reads it, to pass it on to the next service.
/// One that is made from a [`TraceId`] alone has no parent, no flags and no state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceContext(Arc<TraceFields>);

#[derive(Debug, PartialEq, Eq)]
struct TraceFields {
    id: TraceId,
    parent: Option<NonZeroU64>,
    flags: u8,
    state: Box<str>,
}

impl TraceContext {
    /// A trace that the span `parent` of another service has passed on.
    #[must_use]
    pub fn new(id: TraceId, parent: NonZeroU64, flags: u8, state: &str) -> TraceContext {
        TraceContext(Arc::new(TraceFields { id, parent: Some(parent), flags, state: state.into() }))
    }

    /// The trace's id.
    #[must_use]
    pub fn id(&self) -> TraceId {
        self.0.id
    }

    /// The caller's span. `None` if the trace began here.
    #[must_use]
    pub fn parent(&self) -> Option<NonZeroU64> {
        self.0.parent
    }

    /// The trace flags. The lowest bit says that the caller samples the trace.
    #[must_use]
    pub fn flags(&self) -> u8 {
        self.0.flags
    }

    /// The tracing vendors' own data, as in the `tracestate` header. It may be empty.
    #[must_use]
    pub fn state(&self) -> &str {
        &self.0.state
    }
}

impl From<TraceId> for TraceContext {
    fn from(id: TraceId) -> TraceContext {
        TraceContext(Arc::new(TraceFields { id, parent: None, flags: 0, state: Box::default() }))
    }
}
