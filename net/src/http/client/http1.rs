//! A connection that speaks HTTP/1.1, through hyper.

use super::error::ClientError;
use super::repeat::{Fate, NoReply};
use super::upload::{Hold, Upload};
use super::wire::{Io, Wire};
use crate::http::unless;
use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::{Request, Response};
use ringfence::Spawner;
use ringfence::sync::{OneshotSender, oneshot};
use std::cell::RefCell;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};

/// The most headers of a reply.
const MAX_HEADERS: usize = 500;

pub(super) struct Http1 {
    sender: RefCell<SendRequest<Outgoing>>,
    /// Dropping this ends the driver, even if a server that does not read has it stuck.
    _wanted: OneshotSender<()>,
}

impl Http1 {
    pub(super) async fn start(io: Io, scope: &Spawner) -> Result<Http1, ClientError> {
        let mut builder = Builder::new();
        // A client must repair these two, and not refuse them (RFC 9112, 5.1 and 5.2).
        builder.allow_spaces_after_header_name_in_responses(true);
        builder.allow_obsolete_multiline_headers_in_responses(true);
        let handshake = builder.max_headers(MAX_HEADERS).handshake(io).await;
        let (sender, driver) = handshake.map_err(|error| ClientError::Exchange(error.into()))?;
        let (_wanted, unwanted) = oneshot();
        let driving = async move { _ = unless(pin!(driver), unwanted.recv()).await };
        scope.spawn_background("http1", driving)?;
        Ok(Http1 { sender: RefCell::new(sender), _wanted })
    }

    pub(super) fn is_ready(&self) -> bool {
        self.sender.borrow().is_ready()
    }

    pub(super) async fn send(
        &self,
        wire: &Rc<Wire>,
        request: Request<()>,
        upload: Option<&Rc<Upload>>,
    ) -> Result<Response<Incoming>, NoReply> {
        let body = upload.map(|it| (it.clone(), wire.clone(), Hold(it.written.clone())));
        let read_before = wire.read.get();
        let reply = self.sender.borrow_mut().try_send_request(request.map(|()| Outgoing(body)));
        reply.await.map_err(|error| {
            let fate = match error.message() {
                Some(_) => Fate::Unprocessed,
                None if wire.read.get() == read_before => Fate::Unanswered,
                None => Fate::Failed,
            };
            NoReply { fate, error: error.into_error().into() }
        })
    }
}

/// A request's body as hyper sees it. The head says how long it is.
struct Outgoing(Option<(Rc<Upload>, Rc<Wire>, Hold)>);

impl Body for Outgoing {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, &'static str>>> {
        match &self.0 {
            // It would only be discarded. Reading ends the connection, and this with it.
            Some((_, wire, _)) if wire.is_closed() => Poll::Pending,
            Some((upload, ..)) => {
                upload.poll_frame(cx).map_err(|_| "the upload was aborted").map(Result::transpose)
            }
            None => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(upload, ..)| upload.has_ended())
    }
}
