//! Driving an HTTP/2 connection.

use super::MAX_HEAD;
use super::close::{Close, Ending};
use super::departure::until_left;
use super::frames::{ErrorCode, Frames, IGNORED_FRAME, MAX_STREAMS, WINDOW};
use super::http2_tasks::Streams;
use super::link::{Input, Link};
use super::request::Requests;
use super::stream::writes_are_vectored;
use crate::http::HttpService;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

/// Serves streams until either side ends the connection.
pub(super) async fn serve<S: HttpService>(requests: &Requests<'_, '_, S>) -> Ending {
    let link = &**requests.link;
    let frames = &**link.frames.get_or_init(|| Box::new(RefCell::new(Frames::new())));
    let streams = Streams::new(requests.scope, link);
    let mut hyper = pin!(
        Builder::new(streams.clone())
            // hyper dates a reply by the real clock, and a new date takes more bytes than a repeated one.
            .auto_date_header(!ringfence::is_simulated())
            .max_header_list_size(MAX_HEAD)
            .max_concurrent_streams(MAX_STREAMS)
            .initial_connection_window_size(WINDOW)
            .initial_stream_window_size(WINDOW)
            .serve_connection(Lent { link, frames }, service_fn(|request| requests.start(request)))
    );
    let mut is_going_away = false;
    let probe = async || link.try_interject(&IGNORED_FRAME).await;
    let mut departure = pin!(until_left(link, probe));
    poll_fn(|cx| {
        if !link.is_cancelled.get() && streams.are_worth_waiting_for() {
            return Poll::Pending;
        }
        loop {
            if let Poll::Ready(served) = hyper.as_mut().poll(cx) {
                return Poll::Ready(match served {
                    Ok(()) => going_away(frames),
                    // hyper says why in a `GOAWAY` of its own, unless it was the preface or the stream.
                    Err(error) => Ending {
                        last_words: frames.borrow_mut().take_go_away(ErrorCode::Protocol),
                        ..Ending::failed(Close::AfterInput, error)
                    },
                });
            }
            // A new client is not told to go away before its first request.
            if is_going_away || !link.is_closing() || link.requests.get() == 0 {
                break;
            }
            is_going_away = true;
            hyper.as_mut().graceful_shutdown();
        }
        let has_input_ended = link.input.get() != Input::Open;
        if has_input_ended || link.is_cancelled.get() {
            if !link.is_replying() {
                return Poll::Ready(going_away(frames));
            }
            link.wake_on_change(cx);
        }
        if !has_input_ended {
            return Poll::Pending;
        }
        let left = ready!(departure.as_mut().poll(cx));
        Poll::Ready(Ending { result: Err(left), ..Ending::ok(Close::Reset) })
    })
    .await
}

/// The orderly end of a connection that has nothing in progress.
pub(super) fn going_away(frames: &RefCell<Frames>) -> Ending {
    Ending {
        last_words: frames.borrow_mut().take_go_away(ErrorCode::None),
        ..Ending::ok(Close::AfterDelivery)
    }
}

/// The stream, while hyper has it.
struct Lent<'a> {
    link: &'a Link,
    frames: &'a RefCell<Frames>,
}

impl Read for Lent<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let note = |bytes: &[u8]| self.frames.borrow_mut().note_received(bytes);
        let shown = ready!(self.link.poll_read_into(cx, &mut buf, note))?;
        if self.frames.borrow().has_excess_trailers() {
            let why = "a request's trailers take more than 32 KiB";
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::InvalidData, why)));
        }
        // At the end of the stream hyper would abandon every request, even those that are whole.
        if shown == 0 && !self.frames.borrow().has_uploads() {
            self.link.input.update(|input| if input == Input::Open { Input::Ended } else { input });
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }
}

impl Write for Lent<'_> {
    writes_are_vectored!();

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(self.link.poll_write(cx, parts))?;
        let (mut frames, mut left) = (self.frames.borrow_mut(), written);
        for part in parts {
            let sent = &part[..part.len().min(left)];
            frames.note_sent(sent);
            left -= sent.len();
        }
        Poll::Ready(Ok(written))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.link.poll_flush(cx)
    }

    /// The server closes the connection itself.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.link.poll_flush(cx)
    }
}
