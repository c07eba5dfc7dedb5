//! A reply as hyper gets it.

use super::head::Asked;
use super::link::{InProgress, Link, Pause, Unwritten};
use super::refusal::Refusal;
use super::send_file::{self, FILLER};
use super::streaming::Outlet;
use crate::http::BoxError;
use crate::http::file::Extent;
use bytes::{Buf, Bytes};
use hyper::body::{Body, Frame, SizeHint};
use hyper::header::CONTENT_LENGTH;
use hyper::http::response::Parts;
use hyper::{Response, StatusCode, Version};
use pin_project_lite::pin_project;
use std::io::IoSlice;
use std::mem;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

pub(super) type Reply<B> = Response<ReplyBody<B>>;

/// Whether the body of `response` is to be sent, and has no known length.
#[inline]
pub(super) fn is_streamed(asked: Asked, response: &Response<impl Body>) -> bool {
    let body = response.body();
    body.size_hint().exact().is_none()
        && !body.is_end_stream()
        && has_body(asked, response.status())
}

/// hyper leaves these bodies out of HTTP/1.1 only (RFC 9110, 6.4.1).
#[inline]
fn has_body(asked: Asked, status: StatusCode) -> bool {
    let is_tunnel = asked.is_connect && status.is_success();
    !(asked.is_head || is_tunnel || matches!(status.as_u16(), ..200 | 204 | 304))
}

#[inline]
pub(super) fn of_known_length<B: Body + 'static>(
    link: &Rc<Link>,
    asked: Asked,
    response: Response<B>,
) -> Reply<B> {
    if has_body(asked, response.status()) {
        let content = |extent: Option<Extent>, body| match extent {
            Some(extent) => Content::File { extent: Some(extent.into()) },
            None => Content::Known { body },
        };
        let extent = send_file::extent_for(link, &response);
        return response.map(|body| ReplyBody::new(link, content(extent, body)));
    }
    let len = response.body().size_hint().exact();
    without_body(link, asked, response.into_parts().0, len)
}

pub(super) fn streamed<B>(link: &Rc<Link>, asked: Asked, head: Parts, frames: Outlet) -> Reply<B> {
    let is_chunked = asked.version.min(head.version) == Version::HTTP_11
        && !head.headers.contains_key(CONTENT_LENGTH);
    Response::from_parts(head, ReplyBody::new(link, Content::Streamed { frames, is_chunked }))
}

#[cold]
pub(super) fn refuse<B>(link: &Rc<Link>, asked: Asked, refusal: &Refusal) -> Reply<B> {
    let (head, text) = refusal.response(asked.is_grpc).into_parts();
    if asked.is_head {
        return without_body(link, asked, head, Some(text.len() as u64));
    }
    Response::from_parts(head, ReplyBody::new(link, Content::Text { text }))
}

/// A reply to `HEAD` keeps the length of the body that it leaves out.
#[cold]
fn without_body<B>(link: &Rc<Link>, asked: Asked, mut head: Parts, len: Option<u64>) -> Reply<B> {
    let get_has_body = has_body(Asked { is_head: false, ..asked }, head.status);
    if let Some(len) = len.filter(|&len| len > 0 && get_has_body) {
        head.headers.entry(CONTENT_LENGTH).or_insert(len.into());
    }
    Response::from_parts(head, ReplyBody::new(link, Content::Text { text: "" }))
}

pin_project! {
    #[project = ContentProjection]
    enum Content<B> {
        Known { #[pin] body: B },
        Streamed { frames: Outlet, is_chunked: bool },
        Text { text: &'static str },
        File { extent: Option<Box<Extent>> },
    }
}

pin_project! {
    pub(super) struct ReplyBody<B> {
        #[pin]
        content: Content<B>,
        in_progress: InProgress,
    }
}

impl<B> ReplyBody<B> {
    #[inline]
    fn new(link: &Rc<Link>, content: Content<B>) -> ReplyBody<B> {
        ReplyBody { content, in_progress: InProgress::new(link) }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for ReplyBody<B> {
    type Data = Data;
    type Error = BoxError;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Data>, BoxError>>> {
        let this = self.project();
        let link = &this.in_progress.0;
        let mut filler = 0;
        let polled = match this.content.project() {
            ContentProjection::Known { body } => body.poll_frame(cx).map_err(Into::into),
            ContentProjection::Streamed { frames, is_chunked } => {
                let polled = frames.poll_frame(cx);
                link.pause.set((*is_chunked && polled.is_pending()).then_some(Pause::BeforeChunk));
                polled
            }
            ContentProjection::Text { text } => {
                let text = Some(mem::take(text)).filter(|text| !text.is_empty());
                Poll::Ready(text.map(|text| Ok(Frame::data(text.into()))))
            }
            ContentProjection::File { extent } => Poll::Ready(extent.take().map(|extent| {
                filler = send_file::prepare(link, *extent)?;
                Ok(Frame::data(Bytes::new()))
            })),
        };
        let data = |bytes| Data { bytes, filler, _count: Unwritten::new(link) };
        polled.map_ok(|frame| frame.map_data(data))
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Known { body } => body.is_end_stream(),
            Content::Streamed { frames, .. } => frames.has_ended(),
            Content::Text { text } => text.is_empty(),
            Content::File { extent } => extent.is_none(),
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Known { body } => body.size_hint(),
            Content::Streamed { .. } => SizeHint::default(),
            Content::Text { text } => SizeHint::with_exact(text.len() as u64),
            Content::File { extent } => {
                SizeHint::with_exact(extent.as_deref().map_or(0, Extent::len))
            }
        }
    }
}

/// Bytes that hyper drops when they have been written, or their stream has been reset.
pub(super) struct Data {
    bytes: Bytes,
    /// How much [filler](send_file) it is, in place of any bytes.
    filler: usize,
    _count: Unwritten,
}

impl Buf for Data {
    #[inline]
    fn remaining(&self) -> usize {
        self.bytes.len() + self.filler
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        if self.filler == 0 { &self.bytes } else { &FILLER[..self.filler.min(FILLER.len())] }
    }

    #[inline]
    fn chunks_vectored<'a>(&'a self, parts: &mut [IoSlice<'a>]) -> usize {
        if self.filler == 0 {
            return self.bytes.chunks_vectored(parts);
        }
        let lens =
            (0..self.filler).step_by(FILLER.len()).map(|at| FILLER.len().min(self.filler - at));
        parts.iter_mut().zip(lens).map(|(part, len)| *part = IoSlice::new(&FILLER[..len])).count()
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        if self.filler == 0 { self.bytes.advance(count) } else { self.filler -= count }
    }
}
