//! Telling when an HTTP/2 connection is idle or stalled. For HTTP/1.1, hyper's header timeout and
//! the adapter's send timeout do that.

use bytes::{Buf, Bytes};
use hyper::Response;
use hyper::body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use ringfence::time::sleep;
use ringfence::{Cancelled, Spawner};
use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

/// Counts the tasks of a connection's streams, and the data that they have yet to write. A task
/// ends when hyper has buffered its last frame, however large, so the tasks alone are not enough.
#[derive(Default)]
pub(super) struct Activity {
    busy: Cell<usize>,
    /// Something has ended since the last look.
    was_used: Cell<bool>,
    /// The frames of data that have not been written in full.
    unwritten: Cell<usize>,
    /// Since the last look, data has been written, or has begun to wait when none did.
    has_moved: Cell<bool>,
}

impl Activity {
    /// Waits for a whole `period` without a stream.
    pub(super) async fn idle(&self, period: Duration) -> Result<(), Cancelled> {
        loop {
            sleep(period).await?;
            if !(self.was_used.take() || self.busy.get() > 0 || self.unwritten.get() > 0) {
                return Ok(());
            }
        }
    }

    /// Waits for a whole `period` in which there was data to write, and none was written. A client
    /// that withholds flow-control window does that without ever filling the socket.
    pub(super) async fn stalled(&self, period: Duration) -> Result<(), Cancelled> {
        loop {
            sleep(period).await?;
            if !self.has_moved.take() && self.unwritten.get() > 0 {
                return Ok(());
            }
        }
    }

    /// Counts each frame of a response until it has been written.
    pub(super) fn follow<B, E, F: Future<Output = Result<Response<B>, E>>>(
        self: &Rc<Self>,
        response: F,
    ) -> impl Future<Output = Result<Response<Followed<B>>, E>> + use<B, E, F> {
        Following { response, activity: self.clone() }
    }
}

/// Keeps a connection from counting as idle.
struct Busy(Rc<Activity>);

impl Busy {
    fn new(activity: &Rc<Activity>) -> Busy {
        activity.busy.update(|count| count + 1);
        Busy(activity.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.busy.update(|count| count - 1);
        self.0.was_used.set(true);
    }
}

/// Runs HTTP/2 streams as children of their connection's scope, and counts them.
#[derive(Clone)]
pub(super) struct Streams {
    pub(super) scope: Spawner,
    pub(super) activity: Rc<Activity>,
}

impl<F: Future + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, future: F) {
        let busy = Busy::new(&self.activity);
        // A refusal drops the stream, which resets it.
        let _ = self.scope.spawn("stream", async move {
            let _busy = busy;
            future.await;
        });
    }
}

pin_project! {
    /// Not an `async` block, which would hold the handler's future twice.
    struct Following<F> {
        #[pin]
        response: F,
        activity: Rc<Activity>,
    }
}

impl<B, E, F: Future<Output = Result<Response<B>, E>>> Future for Following<F> {
    type Output = Result<Response<Followed<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let follow = |body| Followed { body, activity: this.activity.clone() };
        this.response.poll(cx).map_ok(|response| response.map(follow))
    }
}

pin_project! {
    pub(super) struct Followed<B> {
        #[pin]
        body: B,
        activity: Rc<Activity>,
    }
}

impl<B: Body<Data = Bytes>> Body for Followed<B> {
    type Data = Unwritten;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Unwritten>, B::Error>>> {
        let this = self.project();
        let count = |bytes| Unwritten::new(bytes, this.activity);
        this.body.poll_frame(cx).map_ok(|frame| frame.map_data(count))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Data that hyper drops when it has been written, or its stream has been reset.
pub(super) struct Unwritten {
    bytes: Bytes,
    activity: Rc<Activity>,
}

impl Unwritten {
    fn new(bytes: Bytes, activity: &Rc<Activity>) -> Unwritten {
        activity.has_moved.update(|has_moved| has_moved || activity.unwritten.get() == 0);
        activity.unwritten.update(|count| count + 1);
        Unwritten { bytes, activity: activity.clone() }
    }
}

impl Drop for Unwritten {
    fn drop(&mut self) {
        self.activity.unwritten.update(|count| count - 1);
        self.activity.was_used.set(true);
    }
}

impl Buf for Unwritten {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        self.activity.has_moved.update(|has_moved| has_moved || count > 0);
    }
}
