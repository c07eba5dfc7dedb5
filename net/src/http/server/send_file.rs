//! Sending a file over plain HTTP/1.1, from the page cache.
//!
//! hyper frames the reply, so it must see a body of the file's length. It gets filler, which the stream
//! knows by its address, and in whose place it sends the file.

use super::link::Link;
use crate::http::file::{Extent, extent_of};
use hyper::Response;
use hyper::body::Body;
use hyper::header::TRANSFER_ENCODING;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// It is never read, and so takes no memory.
pub(super) static FILLER: [u8; 64 * 1024] = [0; _];

/// The file whose filler is the last thing in hyper's buffer. hyper writes no further head until that
/// is empty, so there is at most one.
pub(super) struct FileSend {
    len: u64,
    send: Pin<Box<dyn Future<Output = io::Result<()>>>>,
}

/// What to send in place of the response's body, if that can be done.
#[inline]
pub(super) fn extent_for(link: &Link, response: &Response<impl Body + 'static>) -> Option<Extent> {
    extent_of(response).filter(|extent| {
        link.frames.get().is_none()
            && link.is_plain()
            && !response.headers().contains_key(TRANSFER_ENCODING)
            && usize::try_from(extent.len()).is_ok()
    })
}

/// Has `extent` sent when hyper writes the filler for it. Gives the length of that.
pub(super) fn prepare(link: &Link, extent: Extent) -> io::Result<usize> {
    let len = extent.len();
    let send = link.with_socket(|socket| socket.send_file(&extent.file, extent.range));
    let send = Box::pin(send.ok_or(io::ErrorKind::NotConnected)?);
    link.http1.file.replace(Some(Box::new(FileSend { len, send })));
    Ok(len as usize)
}

/// Writes what comes before the filler. If nothing does, it sends the file, and has the filler left out.
#[inline(never)]
pub(super) fn poll_write(
    link: &Link,
    cx: &mut Context<'_>,
    parts: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    let before = parts.iter().take_while(|part| part.as_ptr() != FILLER.as_ptr()).count();
    if before > 0 {
        return link.poll_write(cx, &parts[..before]);
    }
    let sent = poll_send(link, cx);
    link.is_write_blocked.set(sent.is_pending());
    link.http1.sent_ahead.set(ready!(sent)?);
    Poll::Ready(Ok(link.http1.leave_out(parts)))
}

fn poll_send(link: &Link, cx: &mut Context<'_>) -> Poll<io::Result<u64>> {
    ready!(link.poll_stream(|stream| stream.adapter().poll_sent(cx)))?;
    let mut slot = link.http1.file.borrow_mut();
    let FileSend { len, send } = &mut **slot.as_mut().expect("the caller has looked");
    let sent = ready!(send.as_mut().poll(cx)).map(|()| *len);
    // Whatever hyper does after an error, the filler must not go out.
    match &sent {
        Ok(_) => *slot = None,
        Err(error) => *send = Box::pin(fail_for_ever(error.kind())),
    }
    Poll::Ready(sent)
}

fn fail_for_ever(kind: io::ErrorKind) -> impl Future<Output = io::Result<()>> {
    std::future::poll_fn(move |_| Poll::Ready(Err(kind.into())))
}
