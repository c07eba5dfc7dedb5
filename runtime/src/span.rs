//! The `tracing` span of a scope or a task. Without that feature it is nothing at all.

use crate::context::Core;
use crate::tree::NodeId;

#[derive(Clone)]
pub(crate) struct Span(#[cfg(feature = "tracing")] tracing::Span);

#[cfg(feature = "tracing")]
impl Span {
    /// A span for `node`, inside `parent` or else the current span. This may run user code.
    #[inline]
    pub(crate) fn new(core: &Core, node: NodeId, parent: Option<&Span>) -> Span {
        use crate::tree::Kind;

        // The fields are evaluated only if a subscriber wants the span.
        let parent_id = || {
            core.tree(|tree| {
                // Timeouts have no spans, so the parent is the nearest node that has one.
                let mut child = node;
                while let Some(above) = tree[child].parent
                    && tree.parent_id(child) == Some(tree.task_id(above))
                    && !matches!(tree[above].kind, Kind::Scope | Kind::Task)
                {
                    child = above;
                }
                tree.parent_id(child)
            })
        };
        Span(tracing::info_span!(
            target: "ringfence",
            parent: parent.map_or_else(|| tracing::Span::current().id(), |parent| parent.0.id()),
            "task",
            name = core.tree(|tree| tree[node].name),
            task_id = %core.tree(|tree| tree.task_id(node)),
            parent_id = parent_id().map(tracing::field::display),
            trace_id = core.tree(|tree| tree.trace_id(node)).map(tracing::field::display),
        ))
    }

    #[inline]
    pub(crate) fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.in_scope(work)
    }
}

#[cfg(not(feature = "tracing"))]
impl Span {
    #[inline]
    pub(crate) fn new(_: &Core, _: NodeId, _: Option<&Span>) -> Span {
        Span()
    }

    #[inline]
    pub(crate) fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }
}
