//! Which core a thread is running.

use super::Core;
use crate::tree::Count;
use crate::util::OnDrop;
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr;
use std::rc::Rc;

thread_local! {
    // Without a destructor, so that it works while other thread-locals are being destroyed.
    static CURRENT: Cell<*const Core> = const { Cell::new(ptr::null()) };
}

impl Core {
    /// Runs `work` with this as the thread's current core.
    pub(crate) fn enter<T>(self: &Rc<Self>, work: impl FnOnce() -> T) -> T {
        assert!(
            CURRENT.get().is_null(),
            "`block_on` was called inside a ringfence runtime: await the future instead"
        );
        // The count is given back, but never for a stack that a coroutine library has leaked.
        let counted = self.clone();
        CURRENT.set(Rc::as_ptr(&counted));
        let _leave = OnDrop(|| CURRENT.set(ptr::null()));
        work()
    }

    pub(super) fn with_current<T>(work: impl FnOnce(Option<&Rc<Core>>) -> T) -> T {
        let current = CURRENT.get();
        // SAFETY: `enter` took it from an `Rc`, which it holds until it has cleared this. That call
        // is further up the stack, so it outlasts `work`. The count is not touched.
        let core =
            (!current.is_null()).then(|| ManuallyDrop::new(unsafe { Rc::from_raw(current) }));
        work(core.as_deref())
    }

    #[inline]
    pub(crate) fn try_current() -> Option<Rc<Core>> {
        Core::with_current(|core| core.cloned())
    }

    #[inline]
    #[track_caller]
    pub(crate) fn current() -> Rc<Core> {
        Core::try_current()
            .expect("no ringfence runtime is running on this thread: use `Runtime::block_on`")
    }

    #[inline]
    pub(crate) fn assert_current(&self) {
        assert!(
            ptr::eq(CURRENT.get(), self),
            "this belongs to a ringfence runtime other than the one, if any, that is running"
        );
    }
}

/// Counts work that the caller turns away, in the [metrics](crate::observe::ScopeMetrics::refusals) of its scope.
/// Outside a runtime it does nothing.
pub fn count_refusal(reason: &'static str) {
    if let Some(core) = Core::try_current() {
        core.tree.count(core.node(), Count::Refusal(reason));
    }
}
