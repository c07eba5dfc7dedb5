//! The future behind every sending call: one send at a time, in the order of their first polls (G5).

use super::shared::Shared;
use crate::buf::Buf;
use crate::context::op::Op;
use crate::driver::{Outgoing, Payload, Request};
use crate::error::Cancelled;
use crate::task::cancellable;
use crate::tree::Notify;
use std::marker::PhantomData;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::{io, mem};

impl Shared {
    /// Starts a send whose turn it is. The caller has been admitted. What `is_owed` is kept as unsent
    /// even if none of it goes out.
    pub(super) fn start_send(
        self: &Rc<Self>,
        notify: Notify,
        is_owed: bool,
        rest: impl FnOnce() -> Payload,
    ) -> Op {
        self.outbound.sending.set(true);
        self.outbound.is_cut.set(false);
        let socket = self.handle.clone();
        let request = || Request::Send { socket, outgoing: Outgoing { rest: rest(), is_owed } };
        Op::start(self.core(), notify, self.clone(), request)
    }
}

enum Stage<'a> {
    Fresh(Payload),
    /// Behind other sends. Rare, so boxed.
    Queued(Box<(Payload, Turn<'a>)>),
    InFlight(Op),
    Ended,
}

type Turn<'a> = Pin<Box<dyn Future<Output = Result<(), Cancelled>> + 'a>>;

pub(super) struct Sending<'a, 's> {
    socket: &'a Rc<Shared>,
    stage: Stage<'a>,
    /// Where a relay took the bytes from. It has no copy, so they go back there unless the send starts.
    source: Option<&'a Shared>,
    /// The payload must not outlive the scope of its buffers.
    buffers: PhantomData<Buf<'s>>,
}

impl<'a> Sending<'a, '_> {
    #[inline]
    pub(super) fn new(
        socket: &'a Rc<Shared>,
        payload: Payload,
        source: Option<&'a Shared>,
    ) -> Self {
        Sending { socket, stage: Stage::Fresh(payload), source, buffers: PhantomData }
    }

    #[inline]
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (socket, outbound) = (self.socket, &self.socket.outbound);
        if let Stage::InFlight(op) = &self.stage {
            return op.poll_end(cx).map(|result| op.outcome(result).map(drop));
        }
        let (core, is_fresh) = (socket.core(), matches!(self.stage, Stage::Fresh(_)));
        // A send that has to yield takes its place first, so that no later one overtakes it.
        if !(is_fresh && outbound.is_quiet() && core.admit(cx)?.is_ready()) {
            ready!(self.poll_turn(cx))?;
        }
        outbound.unsent.check()?;
        if matches!(&self.stage, Stage::Fresh(payload) if payload.is_empty()) {
            return Poll::Ready(Ok(()));
        }
        let (notify, is_owed) = (core.notify(cx.waker()), self.source.is_some());
        let op = socket.start_send(notify, is_owed, || self.stage.end().expect("it is fresh"));
        self.stage = Stage::InFlight(op);
        Poll::Pending
    }

    /// Waits behind other sends, and is then fresh again.
    #[cold]
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Cancelled>> {
        let outbound = &self.socket.outbound;
        if let Stage::Fresh(_) = self.stage {
            let turn =
                outbound.turns.join().until(|place| !outbound.sending.get() && place.is_first());
            let turn: Turn<'a> = Box::pin(cancellable("send", turn));
            self.stage = Stage::Queued(Box::new((self.stage.end().expect("it is fresh"), turn)));
        }
        let Stage::Queued(queued) = &mut self.stage else {
            panic!("a send was polled after it had ended")
        };
        ready!(queued.1.as_mut().poll(cx))?;
        self.stage = Stage::Fresh(self.stage.end().expect("it is queued"));
        Poll::Ready(self.socket.core().check())
    }

    #[cold]
    fn give_up(&mut self, is_interrupted: bool) {
        self.socket.interrupted.update(|was| was || is_interrupted);
        if let Some((payload, source)) = self.stage.end().zip(self.source) {
            source.unread(&payload.to_vec());
        }
    }
}

impl Stage<'_> {
    /// Returns the payload of a send that has not started.
    #[inline]
    fn end(&mut self) -> Option<Payload> {
        match mem::replace(self, Stage::Ended) {
            Stage::Fresh(payload) => Some(payload),
            Stage::Queued(queued) => {
                // This wakes the next sender. Rust would leak the result if that panicked later.
                let (payload, turn) = *queued;
                drop(turn);
                Some(payload)
            }
            Stage::InFlight(_) | Stage::Ended => None,
        }
    }
}

impl Future for Sending<'_, '_> {
    type Output = io::Result<()>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let result = ready!(this.poll_send(cx));
        match &result {
            Ok(()) => this.stage = Stage::Ended,
            Err(error) => this.give_up(Cancelled::from_io(error).is_some()),
        }
        Poll::Ready(result)
    }
}

impl Drop for Sending<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.stage, Stage::Ended) {
            self.give_up(true);
        }
    }
}
