//! One attempt at sending a request's body. The connection takes its frames, and the call watches.

use super::source::Source;
use super::wire::Wire;
use crate::http::BoxError;
use bytes::Bytes;
use hyper::body::Frame;
use ringfence::Cancelled;
use ringfence::sync::Event;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::{Context, Poll};

pub(super) struct Upload {
    state: RefCell<State>,
    /// The call has ended, or is being made again.
    pub(super) unwanted: Event,
    pub(super) written: Rc<Written>,
}

enum State {
    Open(Source),
    /// The body failed, and the call has yet to learn of it.
    Failed(BoxError),
    Closed,
}

/// How far the connection has got with writing an upload.
#[derive(Default)]
pub(super) struct Written {
    /// Changes whenever a piece has been written.
    pub(super) pieces: Cell<u64>,
    /// The connection holds none of it any more: all was written, or the rest never will be.
    released: Event,
    end: Cell<Option<u64>>,
}

impl Written {
    /// How many of the socket's bytes the server must acknowledge to have all of the upload. `None`
    /// until the kernel has those.
    pub(super) fn end(&self, wire: &Wire) -> Option<u64> {
        let is_flushed = self.released.is_set() && wire.is_flushed();
        self.end.get().or(is_flushed.then(|| wire.sent.get()))
    }

    /// Waits until the kernel has the upload, and fixes its end before other streams write more.
    pub(super) async fn note_end(&self, wire: &Wire) -> Result<(), Cancelled> {
        if self.end.get().is_none() {
            self.released.wait().await?;
            wire.flushed().await?;
            self.end.update(|end| end.or(Some(wire.sent.get())));
        }
        Ok(())
    }
}

/// A connection's hold on an upload. It holds nothing of the user's, so it may be dropped anywhere.
pub(super) struct Hold(pub(super) Rc<Written>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.released.set();
    }
}

/// No more frames will come, and what was sent must not pass for the whole body.
pub(super) struct Aborted;

impl Upload {
    pub(super) fn new(source: Source) -> Rc<Upload> {
        let state = RefCell::new(State::Open(source));
        Rc::new(Upload { state, unwanted: Event::new(), written: Rc::default() })
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(&*self.state.borrow(), State::Open(source) if source.has_ended())
    }

    pub(super) fn poll_frame(
        &self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, Aborted>> {
        let mut state = self.state.borrow_mut();
        let State::Open(source) = &mut *state else { return Poll::Ready(Err(Aborted)) };
        source.poll_frame(cx).map_err(|error| {
            *state = State::Failed(error);
            Aborted
        })
    }

    /// A reply has begun, so the request will not be made again.
    pub(super) fn commit(&self) {
        if let State::Open(source) = &mut *self.state.borrow_mut() {
            source.forget();
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(*self.state.borrow(), State::Failed(_))
    }

    /// The body's own error, which says more than what the connection made of it.
    pub(super) fn take_failure(&self) -> Option<BoxError> {
        match self.state.replace(State::Closed) {
            State::Failed(error) => Some(error),
            other => {
                self.state.replace(other);
                None
            }
        }
    }

    pub(super) fn can_replay(&self) -> bool {
        matches!(&*self.state.borrow(), State::Open(source) if source.can_rewind())
    }

    /// Takes a body that [can be replayed](Self::can_replay) back, for another attempt.
    pub(super) fn take_back(&self) -> Source {
        match self.state.replace(State::Closed) {
            State::Open(source) => source.rewind(),
            _ => unreachable!("only an open upload can be replayed"),
        }
    }
}
