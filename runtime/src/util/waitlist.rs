//! A first-come, first-served queue of wakers.

use super::{Line, Ticket};
use std::cell::{OnceCell, RefCell};
use std::future::poll_fn;
use std::iter;
use std::task::{Poll, Waker};

/// Waiters in order of arrival. Only a waiter removes its own [`Place`], and the first wakes its
/// successor as it leaves, so a wake is never lost to a waiter that gave up.
#[derive(Default)]
pub(crate) struct WaitList(OnceCell<Box<Places>>);

/// Boxed at first use, since every socket has two lists and few ever need one.
type Places = RefCell<Line<Option<Waker>>>;

impl WaitList {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.get().is_none_or(|places| places.borrow().first().is_none())
    }

    fn places(&self) -> &Places {
        self.0.get_or_init(Box::default)
    }

    pub(crate) fn join(&self) -> Place<'_> {
        let mut places = self.places().borrow_mut();
        let last = places.last();
        Place { list: self, ticket: places.insert(last, None) }
    }

    /// Joins at the first poll, and waits until `ready` holds.
    pub(crate) async fn until(&self, ready: impl Fn(&Place<'_>) -> bool) {
        self.join().until(ready).await;
    }

    #[inline]
    pub(crate) fn wake_first(&self) {
        self.0.get().into_iter().for_each(|places| wake(places, 1));
    }

    #[inline]
    pub(crate) fn wake_all(&self) {
        self.0.get().into_iter().for_each(|places| wake(places, usize::MAX));
    }
}

/// Wakes the first `count` places, outside the borrow.
#[inline(never)]
fn wake(places: &Places, count: usize) {
    let mut borrowed = places.borrow_mut();
    let mut next = borrowed.first();
    let each = iter::from_fn(|| {
        let ticket = next?;
        next = borrowed.behind(ticket);
        Some(borrowed.value(ticket).take())
    });
    let mut wakers = each.take(count).flatten();
    let (first, rest) = (wakers.next(), wakers.collect::<Vec<_>>());
    drop(borrowed);
    first.into_iter().chain(rest).for_each(Waker::wake);
}

/// One waiter's place in a [`WaitList`].
pub(crate) struct Place<'a> {
    list: &'a WaitList,
    ticket: Ticket,
}

impl Place<'_> {
    /// Waits until `ready` holds, which is checked at each wake, and then leaves.
    pub(crate) async fn until(self, ready: impl Fn(&Place<'_>) -> bool) {
        poll_fn(|cx| {
            if ready(&self) {
                return Poll::Ready(());
            }
            self.register(cx.waker());
            Poll::Pending
        })
        .await
    }

    pub(crate) fn is_first(&self) -> bool {
        self.list.places().borrow().first() == Some(self.ticket)
    }

    pub(crate) fn register(&self, waker: &Waker) {
        // Cloning and dropping a waker run user code, so both stay outside the borrow.
        let waker = waker.clone();
        let _previous = self.list.places().borrow_mut().value(self.ticket).replace(waker);
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let was_first = self.is_first();
        let _waker = self.list.places().borrow_mut().remove(self.ticket);
        if was_first {
            self.list.wake_first();
        }
    }
}
