//! The reply to a request for a file.

use super::FileBody;
use super::conditions::{Answer, Version};
use httpdate::HttpDate;
use hyper::header::{ACCEPT_RANGES, CONTENT_RANGE, CONTENT_TYPE, ETAG, HeaderValue, LAST_MODIFIED};
use hyper::{HeaderMap, Response, StatusCode};
use ringfence::Local;
use ringfence::fs::{File, Metadata};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

/// From 1970 to the year 10000, which HTTP cannot write.
const END_OF_DATES: Duration = Duration::from_secs(253_402_300_800);

/// The reply to a `GET` or a `HEAD` of a file: all of it, the range that was asked for, or word that the
/// client's copy is current. Its body is a [`FileBody`].
///
/// It is an axum response, and converts into a hyper one. Its `Content-Type` is
/// `application/octet-stream` until you set another.
///
/// ```
/// use ringfence_net::http::hyper::{HeaderMap, Response, header::RANGE};
/// use ringfence_net::http::{FileBody, FileReply};
///
/// let request = HeaderMap::from_iter([(RANGE, "bytes=0-8".parse()?)]);
/// let reply = ringfence::Runtime::new()?.block_on(FileReply::open("Cargo.toml", &request))?;
/// assert_eq!(Response::<FileBody>::from(reply).status(), 206);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct FileReply(Response<FileBody>);

impl FileReply {
    /// Opens `path`, to answer a request with these headers. It opens whatever it is given, so do not
    /// let a client choose the path unchecked. The future is `Send`.
    ///
    /// # Errors
    /// As for [`File::open`] and [`new`](Self::new).
    ///
    /// # Cancellation
    /// As for `File::open`.
    pub async fn open(path: impl AsRef<Path>, request: &HeaderMap) -> io::Result<FileReply> {
        Local::new(async { FileReply::of(File::open(path).await?.into(), request).await }).await
    }

    /// Like [`open`](Self::open), for a file that is open. Many replies can share one `Arc<File>`.
    ///
    /// # Errors
    /// `IsADirectory` for a directory, and `InvalidInput` for anything else that is no regular file.
    ///
    /// # Cancellation
    /// As for [`File::metadata`].
    pub async fn new(file: impl Into<Arc<File>>, request: &HeaderMap) -> io::Result<FileReply> {
        Local::new(FileReply::of(file.into(), request)).await
    }

    async fn of(file: Arc<File>, request: &HeaderMap) -> io::Result<FileReply> {
        let version = version_of(&file.metadata().await?)?;
        let len = version.len;
        let (status, range, content_range) = match version.answer(request) {
            Answer::Whole => (StatusCode::OK, 0..len, None),
            Answer::Part(part) => {
                let text = format!("bytes {}-{}/{len}", part.start, part.end - 1);
                (StatusCode::PARTIAL_CONTENT, part, Some(text))
            }
            Answer::NotModified => (StatusCode::NOT_MODIFIED, 0..0, None),
            Answer::PreconditionFailed => (StatusCode::PRECONDITION_FAILED, 0..0, None),
            Answer::OutOfRange => {
                (StatusCode::RANGE_NOT_SATISFIABLE, 0..0, Some(format!("bytes */{len}")))
            }
        };
        let mut response = Response::new(FileBody::new(file, range));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        if status.is_success() {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
            headers.insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
        }
        let modified = version.modified.map(|date| date.to_string());
        for (name, text) in
            [(ETAG, Some(version.tag)), (LAST_MODIFIED, modified), (CONTENT_RANGE, content_range)]
        {
            headers.extend(text.map(|text| (name, text.try_into().expect("it is plain ASCII"))));
        }
        Ok(FileReply(response))
    }
}

fn version_of(file: &Metadata) -> io::Result<Version> {
    if !file.is_file() {
        let kind =
            if file.is_dir() { io::ErrorKind::IsADirectory } else { io::ErrorKind::InvalidInput };
        return Err(io::Error::new(kind, "only a regular file can be the body of a reply"));
    }
    let modified = file.modified()?;
    let (sign, age) = match modified.duration_since(UNIX_EPOCH) {
        Ok(after) => ("", after),
        Err(before) => ("-", before.duration()),
    };
    Ok(Version {
        len: file.len(),
        tag: format!("\"{sign}{:x}-{:x}\"", age.as_nanos(), file.len()),
        modified: (sign.is_empty() && age < END_OF_DATES).then(|| HttpDate::from(modified)),
    })
}

impl From<FileReply> for Response<FileBody> {
    fn from(reply: FileReply) -> Response<FileBody> {
        reply.0
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for FileReply {
    fn into_response(self) -> axum::response::Response {
        let (head, body) = self.0.into_parts();
        let mut response = body.into_response();
        (*response.status_mut(), *response.headers_mut()) = (head.status, head.headers);
        response
    }
}
