//! Sparing a rare wait the polls that are meant for a busy future beside it.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

/// Polls its future only when that has asked for it. With many connections, what a wait holds has
/// left the CPU's cache by the next request, so a poll for nothing is a chain of misses.
pub(super) struct Dormant<F> {
    future: F,
    /// `None` until the first poll.
    bell: Option<Arc<Bell>>,
}

/// The waker that the future is given.
struct Bell {
    has_rung: AtomicBool,
    task: Waker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

impl<F> Dormant<F> {
    pub(super) fn new(future: F) -> Dormant<F> {
        Dormant { future, bell: None }
    }
}

impl<F: Future + Unpin> Future for Dormant<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let (Dormant { future, bell }, task) = (self.get_mut(), cx.waker());
        let is_set =
            |bell: &Bell| !bell.has_rung.load(Ordering::Acquire) && bell.task.will_wake(task);
        if bell.as_deref().is_some_and(is_set) {
            return Poll::Pending;
        }
        let bell = bell.insert(Arc::new(Bell { has_rung: false.into(), task: task.clone() }));
        Pin::new(future).poll(&mut Context::from_waker(&bell.clone().into()))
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
        let mut dormant = Dormant::new(poll_fn(|cx| {
            given.borrow_mut().push(cx.waker().clone());
            Poll::<()>::Pending
        }));
        let mut polls_after = |task: &Waker| {
            assert!(Pin::new(&mut dormant).poll(&mut Context::from_waker(task)).is_pending());
            given.borrow().len()
        };
        let woken = Arc::new(Bell { has_rung: false.into(), task: Waker::noop().clone() });
        let [one, two] = [Waker::noop().clone(), woken.clone().into()];

        assert_eq!([polls_after(&one), polls_after(&one)], [1, 1]);
        assert_eq!([polls_after(&two), polls_after(&two)], [2, 2]);
        given.borrow()[1].wake_by_ref();
        assert!(woken.has_rung.load(Ordering::Relaxed));
        assert_eq!([polls_after(&two), polls_after(&two)], [3, 3]);
    }
}
