//! A request's head, in the form that each protocol demands.

use super::error::ClientError;
use super::origin::{Origin, host_and_port};
use super::routes::Route;
use hyper::body::Body;
use hyper::header::{
    CONNECTION, CONTENT_LENGTH, HOST, HeaderMap, HeaderValue, TE, TRANSFER_ENCODING,
};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Uri, Version};

/// The headers that HTTP/2 forbids, beside `Connection` and those that it names (RFC 9113, 8.2.2).
const HTTP1_ONLY: [&str; 4] = ["keep-alive", "proxy-connection", "transfer-encoding", "upgrade"];

/// A head that has been checked. It can be sent any number of times.
pub(super) struct Head {
    pub(super) origin: Origin,
    /// The body's length, if that is known.
    pub(super) length: Option<u64>,
    request: Request<()>,
    /// The name by which the server is addressed: that in `Host`, or else the URL's.
    host: Authority,
}

impl Head {
    pub(super) fn new(mut request: Request<()>, body: &impl Body) -> Result<Head, ClientError> {
        let origin = Origin::of(request.uri())?;
        if request.method() == Method::CONNECT {
            return Err(ClientError::Invalid("this client opens no tunnels: use hyper's own"));
        }
        let host = named_host(request.headers())?.unwrap_or_else(|| origin.authority.clone());
        let length = length(request.headers(), body)?;
        let expects_body = matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH);
        let headers = request.headers_mut();
        if let Some(length) = length.filter(|&length| length > 0 || expects_body) {
            headers.insert(CONTENT_LENGTH, length.into());
        }
        Ok(Head { origin, length, request, host })
    }

    /// Whether carrying it out twice has the effect of doing so once (RFC 9110, 9.2.2).
    pub(super) fn is_idempotent(&self) -> bool {
        self.request.method().is_idempotent()
            || self.request.headers().contains_key("idempotency-key")
    }

    pub(super) fn route(&self) -> Route {
        Route::new(self.request.method(), self.request.uri().path())
    }

    pub(super) fn wants_only_a_head(&self) -> bool {
        self.request.method() == Method::HEAD
    }

    pub(super) fn for_http1(&self) -> Request<()> {
        let mut request = self.request.clone();
        let target = request.uri().path_and_query().cloned().map_or_else(Uri::default, Uri::from);
        (*request.uri_mut(), *request.version_mut()) = (target, Version::HTTP_11);
        let host = || HeaderValue::try_from(self.host.as_str()).expect("a host is visible ASCII");
        request.headers_mut().entry(HOST).or_insert_with(host);
        if self.length.is_none() {
            // Otherwise hyper would leave out the body of a `GET`.
            let chunked = HeaderValue::from_static("chunked");
            request.headers_mut().entry(TRANSFER_ENCODING).or_insert(chunked);
        }
        request
    }

    pub(super) fn for_http2(&self) -> Request<()> {
        let mut request = self.request.clone();
        let mut uri = request.uri().clone().into_parts();
        uri.authority = Some(self.host.clone());
        *request.uri_mut() = Uri::from_parts(uri).expect("it was absolute, and still is");
        *request.version_mut() = Version::HTTP_2;

        let headers = request.headers_mut();
        let takes_trailers =
            listed(headers, TE.as_str()).any(|it| it.eq_ignore_ascii_case("trailers"));
        let named = listed(self.request.headers(), CONNECTION.as_str());
        for name in named.chain(HTTP1_ONLY).chain([CONNECTION.as_str(), HOST.as_str(), TE.as_str()])
        {
            headers.remove(name);
        }
        if takes_trailers {
            headers.insert(TE, HeaderValue::from_static("trailers"));
        }
        request
    }
}

/// The items of a header that is a list with commas.
fn listed<'a>(headers: &'a HeaderMap, name: &'static str) -> impl Iterator<Item = &'a str> {
    let lists = headers.get_all(name).into_iter().filter_map(|list| list.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim_ascii)
}

fn named_host(headers: &HeaderMap) -> Result<Option<Authority>, ClientError> {
    let mut values = headers.get_all(HOST).into_iter();
    let Some(first) = values.next() else { return Ok(None) };
    let host = Authority::try_from(first.as_bytes()).ok().filter(|_| values.next().is_none());
    let why = "the `Host` header is not valid: give it once, as `host` or `host:port`";
    host.and_then(|host| host_and_port(&host).ok()).map(Some).ok_or(ClientError::Invalid(why))
}

/// The length that the body knows or that the head declares. If both do, they must agree.
fn length(headers: &HeaderMap, body: &impl Body) -> Result<Option<u64>, ClientError> {
    let mut length = if body.is_end_stream() { Some(0) } else { body.size_hint().exact() };
    for value in headers.get_all(CONTENT_LENGTH) {
        let declared = value.to_str().ok().and_then(|text| text.parse().ok());
        let why = "`Content-Length` is not the length of the body: correct it, or leave it out";
        let agreed = declared.filter(|&declared| length.is_none_or(|known| known == declared));
        length = Some(agreed.ok_or(ClientError::Invalid(why))?);
    }
    Ok(length)
}
