//! Sparing a rare wait the polls that are meant for a busy future beside it.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

/// Polls its future only when that has asked for it. With many connections, what a wait holds has
/// left the CPU's cache by the next request, so a poll for nothing is a chain of misses.
pub(super) struct PollOnWake<F> {
    future: F,
    /// `None` until the first poll.
    flag: Option<Arc<WakeFlag>>,
}

/// The waker that the future is given.
struct WakeFlag {
    is_woken: AtomicBool,
    task: Waker,
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

impl<F> PollOnWake<F> {
    pub(super) fn new(future: F) -> PollOnWake<F> {
        PollOnWake { future, flag: None }
    }
}

impl<F: Future + Unpin> Future for PollOnWake<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let (PollOnWake { future, flag }, task) = (self.get_mut(), cx.waker());
        let is_set =
            |flag: &WakeFlag| !flag.is_woken.load(Ordering::Acquire) && flag.task.will_wake(task);
        if flag.as_deref().is_some_and(is_set) {
            return Poll::Pending;
        }
        let flag = flag.insert(Arc::new(WakeFlag { is_woken: false.into(), task: task.clone() }));
        Pin::new(future).poll(&mut Context::from_waker(&flag.clone().into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::RefCell;
    use std::future::poll_fn;

    #[test]
    fn it_polls_after_a_wake_and_for_a_new_task_and_at_no_other_time() {
        let given = RefCell::new(Vec::new());
        let mut lazy = PollOnWake::new(poll_fn(|cx| {
            given.borrow_mut().push(cx.waker().clone());
            Poll::<()>::Pending
        }));
        let mut polls_after = |task: &Waker| {
            assert!(Pin::new(&mut lazy).poll(&mut Context::from_waker(task)).is_pending());
            given.borrow().len()
        };
        let woken = Arc::new(WakeFlag { is_woken: false.into(), task: Waker::noop().clone() });
        let [one, two] = [Waker::noop().clone(), woken.clone().into()];

        assert_eq!([polls_after(&one), polls_after(&one)], [1, 1]);
        assert_eq!([polls_after(&two), polls_after(&two)], [2, 2]);
        given.borrow()[1].wake_by_ref();
        assert!(woken.is_woken.load(Ordering::Relaxed));
        assert_eq!([polls_after(&two), polls_after(&two)], [3, 3]);
    }
}
