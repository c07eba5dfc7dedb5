//! The `tracing` span of a scope or a task. Without that feature it is nothing at all.

use crate::context::Core;
use crate::tree::NodePtr;
use std::cell::Cell;

#[derive(Clone, Debug)]
pub(crate) struct Span(#[cfg(feature = "tracing")] tracing::Span);

impl Span {
    /// A copy of the span in `cell`.
    #[inline]
    pub(crate) fn peek(cell: &Cell<Span>) -> Span {
        let span = cell.replace(Span::none());
        cell.set(span.clone());
        span
    }
}

#[cfg(feature = "tracing")]
impl Span {
    /// A span for `node`, inside `parent` or else the current span. This may run user code.
    #[inline]
    pub(crate) fn new(core: &Core, node: NodePtr, parent: Option<&Span>) -> Span {
        // With no subscriber, tracing's feature `log` would write a line for each task.
        if tracing::level_filters::LevelFilter::current() < tracing::Level::INFO {
            return Span::none();
        }
        // The fields are evaluated only if a subscriber wants the span.
        Span(tracing::info_span!(
            target: "ringfence",
            parent: parent.map_or_else(|| tracing::Span::current().id(), |parent| parent.0.id()),
            "task",
            name = node.name(),
            task_id = %core.with_tree(|tree| tree.task_id(node)),
            parent_id = core.with_tree(|tree| tree.spanned_parent(node)).map(tracing::field::display),
            trace_id = node.trace_id().map(tracing::field::display),
        ))
    }

    #[inline]
    pub(crate) fn none() -> Span {
        Span(tracing::Span::none())
    }

    pub(crate) fn current() -> Span {
        Span(tracing::Span::current())
    }

    pub(crate) fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.in_scope(work)
    }
}

#[cfg(not(feature = "tracing"))]
impl Span {
    #[inline]
    pub(crate) fn new(_: &Core, _: NodePtr, _: Option<&Span>) -> Span {
        Span()
    }

    #[inline]
    pub(crate) fn none() -> Span {
        Span()
    }

    pub(crate) fn current() -> Span {
        Span()
    }

    pub(crate) fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }
}
