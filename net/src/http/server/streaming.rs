//! A body that is made as it is sent. It runs as a child of the connection, like its request, so a
//! client that leaves cancels it, and does not drop it in the middle of its cleanup.

use crate::http::BoxError;
use bytes::Bytes;
use hyper::body::{Body, Frame};
use ringfence::task::cancellable;
use ringfence::{CancelHandle, Scope, ScopeBuilder};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::{io, mem};

/// The body is polled until this much waits for hyper, so that small frames go out together.
const BYTES_AHEAD: usize = 16 * 1024;
const FRAMES_AHEAD: usize = 16;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Running,
    Ended,
    /// hyper has yet to write the frames that came before the failure.
    Failing,
    Failed,
    /// hyper wants no more.
    Abandoned,
}

#[derive(Default)]
struct Pipe {
    frames: RefCell<VecDeque<Frame<Bytes>>>,
    stage: Cell<Stage>,
    /// One end waits while it is empty and the other while it is full, so never both.
    waiter: Cell<Option<Waker>>,
}

impl Pipe {
    fn wake(&self) {
        self.waiter.take().into_iter().for_each(Waker::wake);
    }

    fn wait<T>(&self, cx: &Context<'_>) -> Poll<T> {
        self.waiter.set(Some(cx.waker().clone()));
        Poll::Pending
    }

    fn has_room(&self) -> bool {
        let frames = self.frames.borrow();
        let bytes = frames.iter().filter_map(Frame::data_ref).map(Bytes::len);
        frames.len() < FRAMES_AHEAD && bytes.sum::<usize>() < BYTES_AHEAD
    }
}

/// Starts `body` in a scope with these settings, as a child of `connection`.
pub(super) async fn start<'s>(
    connection: &'s Scope<'s, '_, io::Error>,
    settings: ScopeBuilder,
    body: impl Body<Data = Bytes, Error: Into<BoxError>> + 'static,
) -> Outlet {
    let outlet = Outlet { pipe: Rc::default(), cancel: CancelHandle::new() };
    let (inlet, settings) = (Inlet(outlet.pipe.clone()), settings.cancel_on(&outlet.cancel));
    connection.spawn("body", async move {
        match settings.fail_fast(async |_| inlet.fill(body).await).await {
            // What fails after a cancellation is the body's cleanup.
            Err(error) if error.cancelled().is_some() => error.report(),
            // Peers can cause this at will, as when an upload that is being sent back stops.
            Err(error) if !error.failures().is_empty() => {
                log::debug!(target: "ringfence", "{:?}", error.to_string());
            }
            _ => inlet.0.stage.set(Stage::Ended),
        }
        Ok(())
    });
    // The body gets a turn, so that what it has at once goes out with the head.
    let mut has_yielded = false;
    poll_fn(|cx| {
        if mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
    outlet
}

/// The body's end of the pipe. Dropping it before the body has ended is a failure.
struct Inlet(Rc<Pipe>);

impl Inlet {
    /// Once cancelled, the body is polled up to its next frame, which lets it see that and clean up.
    async fn fill(
        &self,
        body: impl Body<Data = Bytes, Error: Into<BoxError>>,
    ) -> Result<(), BoxError> {
        let (pipe, mut body) = (&*self.0, pin!(body));
        while !body.is_end_stream() && pipe.stage.get() == Stage::Running {
            let room = poll_fn(|cx| if pipe.has_room() { Poll::Ready(()) } else { pipe.wait(cx) });
            let room = cancellable("room", room).await;
            let frame = poll_fn(|cx| body.as_mut().poll_frame(cx)).await;
            let frame = frame.transpose().map_err(Into::into)?;
            room?;
            let Some(frame) = frame else { break };
            let is_last = frame.is_trailers();
            pipe.frames.borrow_mut().push_back(frame);
            pipe.wake();
            if is_last {
                break;
            }
        }
        Ok(())
    }
}

impl Drop for Inlet {
    fn drop(&mut self) {
        self.0.stage.update(|stage| if stage == Stage::Running { Stage::Failing } else { stage });
        self.0.wake();
    }
}

/// hyper's end of the pipe. Dropping it cancels the body.
pub(super) struct Outlet {
    pipe: Rc<Pipe>,
    cancel: CancelHandle,
}

impl Outlet {
    pub(super) fn poll_frame(
        &self,
        cx: &Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let pipe = &*self.pipe;
        let next = pipe.frames.borrow_mut().pop_front();
        if let Some(frame) = next {
            pipe.wake();
            return Poll::Ready(Some(Ok(frame)));
        }
        match pipe.stage.get() {
            Stage::Running => pipe.wait(cx),
            Stage::Ended => Poll::Ready(None),
            Stage::Failing => {
                pipe.stage.set(Stage::Failed);
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            _ => Poll::Ready(Some(Err("the body of a reply failed, or was cancelled".into()))),
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.pipe.stage.get() == Stage::Ended && self.pipe.frames.borrow().is_empty()
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        if self.pipe.stage.replace(Stage::Abandoned) == Stage::Running {
            self.cancel.cancel();
        }
    }
}
