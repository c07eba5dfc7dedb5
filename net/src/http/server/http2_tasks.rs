//! The tasks of an HTTP/2 connection's streams.

use super::link::Link;
use hyper::rt::Executor;
use pin_project_lite::pin_project;
use ringfence::Scope;
use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

/// Runs hyper's task for each stream as a child of the connection's scope.
#[derive(Clone)]
pub(super) struct Streams<'s, 'env> {
    scope: &'s Scope<'s, 'env, io::Error>,
    link: &'s Link,
    batch: Rc<Batch>,
}

impl<'s, 'env> Streams<'s, 'env> {
    pub(super) fn new(scope: &'s Scope<'s, 'env, io::Error>, link: &'s Link) -> Self {
        Streams { scope, link, batch: Rc::default() }
    }

    /// Whether this poll of the connection should pass hyper over. If so, it will be woken.
    pub(super) fn are_worth_waiting_for(&self) -> bool {
        self.batch.is_worth_waiting_for()
    }
}

impl<'s, F: Future + 's> Executor<F> for Streams<'s, '_> {
    fn execute(&self, stream: F) {
        let place = self.batch.join(self.link);
        // In the background, so that it takes no room from the requests.
        self.scope.spawn_background("stream", StreamTask { stream, place: Some(place) });
    }
}

pin_project! {
    /// Not an async block, which would hold hyper's large future twice.
    struct StreamTask<'a, F> {
        #[pin]
        stream: F,
        place: Option<Unstarted<'a>>,
    }
}

impl<F: Future> Future for StreamTask<'_, F> {
    type Output = io::Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.project();
        *this.place = None;
        this.stream.poll(cx).map(|_| Ok(()))
    }
}

/// The streams that have arrived, and have yet to run.
///
/// The core's turn often ends among them. To write the first replies then would take a second send,
/// and the client would answer each with a smaller batch. So hyper is passed over, but only once in a
/// row: it must still see resets, and slow handlers must not hold back the replies before them.
#[derive(Default)]
struct Batch {
    unstarted: Cell<u32>,
    is_awaited: Cell<bool>,
}

/// Counts a stream as part of the batch. Its drop wakes a connection that was passed over.
struct Unstarted<'a>(Rc<Batch>, &'a Link);

impl Batch {
    fn join<'a>(self: &Rc<Self>, link: &'a Link) -> Unstarted<'a> {
        self.unstarted.update(|count| count + 1);
        Unstarted(self.clone(), link)
    }

    fn is_worth_waiting_for(&self) -> bool {
        self.is_awaited.update(|was| !was && self.unstarted.get() > 0);
        self.is_awaited.get()
    }
}

impl Drop for Unstarted<'_> {
    fn drop(&mut self) {
        let Unstarted(batch, link) = self;
        batch.unstarted.update(|count| count - 1);
        if batch.is_awaited.get() {
            link.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hyper_is_passed_over_only_for_unstarted_streams_and_never_twice_in_a_row() {
        let batch = Batch::default();
        let polls = || [(); 4].map(|()| batch.is_worth_waiting_for());
        assert_eq!(polls(), [false; 4]);
        batch.unstarted.set(3);
        assert_eq!(polls(), [true, false, true, false]);
    }
}
