//! The names by which work is followed across cores and services.

use std::fmt;
use std::num::NonZeroU128;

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
