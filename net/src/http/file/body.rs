//! A range of a file as a body that any server or middleware can read.

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use ringfence::Local;
use ringfence::fs::File;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

/// How much is read at a time.
const PIECE: u64 = 64 * 1024;

/// A range of a file.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    pub(crate) file: Arc<File>,
    pub(crate) range: Range<u64>,
}

impl Extent {
    pub(crate) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }
}

type Reading = Pin<Box<dyn Future<Output = io::Result<Vec<u8>>>>>;

/// A range of a file, as a body of known length. [`FileReply`](super::FileReply) adds the headers, and
/// answers requests for a part.
///
/// Over plain HTTP/1.1, [`HttpServer`](crate::http::HttpServer) sends it from the page cache without a copy.
/// Over TLS or HTTP/2, or if a middleware has wrapped it, it is read in pieces of 64 KiB. The core rarely
/// waits for the disk. With axum, return it or a tuple that ends in it: `Body::new` wraps it.
///
/// If the file ends before the range does, the body fails and the client gets a reset.
///
/// ```
/// use ringfence::{Runtime, fs::File};
/// use ringfence_net::http::{FileBody, hyper::{Response, body::Body}};
///
/// let file = Runtime::new()?.block_on(File::open("Cargo.toml"))?;
/// let response = Response::new(FileBody::new(file, 1..8));
/// assert_eq!(response.body().size_hint().exact(), Some(7));
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct FileBody {
    /// What has yet to be given out. Nothing else keeps it alive, so a weak pointer shows whether the
    /// body is still there and whole.
    pub(super) rest: Arc<Extent>,
    reading: Option<Local<Reading>>,
}

impl FileBody {
    /// The bytes of `file` in `range`. Many bodies can share one `Arc<File>`, on any cores.
    ///
    /// # Panics
    /// If the range ends before it starts.
    #[must_use]
    #[track_caller]
    pub fn new(file: impl Into<Arc<File>>, range: Range<u64>) -> FileBody {
        assert!(range.start <= range.end, "the range {range:?} ends before it starts");
        FileBody { rest: Arc::new(Extent { file: file.into(), range }), reading: None }
    }
}

impl Body for FileBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let FileBody { rest, reading } = self.get_mut();
        if rest.range.is_empty() {
            return Poll::Ready(None);
        }
        let start = || Local::<Reading>::new(Box::pin(read_first_piece(Extent::clone(rest))));
        let piece = ready!(Pin::new(reading.get_or_insert_with(start)).poll(cx));
        *reading = None;
        Poll::Ready(Some(piece.map(|piece| {
            Arc::make_mut(rest).range.start += piece.len() as u64;
            Frame::data(piece.into())
        })))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.range.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.rest.len())
    }
}

async fn read_first_piece(extent: Extent) -> io::Result<Vec<u8>> {
    extent.file.read_vec_at(extent.len().min(PIECE) as usize, extent.range.start).await
}

impl fmt::Debug for FileBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileBody").field("range", &self.rest.range).finish_non_exhaustive()
    }
}
