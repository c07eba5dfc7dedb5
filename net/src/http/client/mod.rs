//! A core's pooled HTTP client. Each module uses only those that are declared above it.

mod error;

mod origin;
mod routes;

mod head;
mod settings;

mod repeat;
mod source;
mod wire;

mod feed;
mod upload;

mod http1;
mod http2;

mod connection;

mod pool;

mod attempt;

mod reply;

mod current;

pub use error::ClientError;
pub use reply::ReplyBody;
pub use settings::ClientBuilder;

use super::BoxError;
use attempt::Attempt;
use bytes::Bytes;
use feed::Feed;
use head::Head;
use http_body_util::Empty;
use hyper::body::Body;
use hyper::{Request, Response, StatusCode, Uri};
use pool::{Pool, Slot};
use repeat::{Fate, Repeats};
use ringfence::time::sleep;
use ringfence::{Local, Spawner};
use source::Source;
use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use tower_service::Service;
use upload::Upload;

/// An HTTP client for one core. Clones share its pool of connections, which belong to a service
/// scope and close with it.
///
/// To servers on loopback or a private network it passes on the caller's deadline as `grpc-timeout`,
/// and its trace as `traceparent` and `tracestate`. Each route of an origin has an
/// [`AdaptiveLimit`](ringfence::sync::AdaptiveLimit), which acts only under overload. It does not follow redirects, upgrade connections
/// or use proxies.
///
/// ```
/// use ringfence::scope;
/// use ringfence_net::http::Client;
/// use std::io;
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// # let listener = ringfence_net::TcpListener::bind(([127, 0, 0, 1], 0).into())?;
/// # let url = format!("http://{}/", listener.local_addr()?).parse()?;
/// let fetch = scope("fetch").fail_fast(async |s| -> io::Result<_> {
/// #   s.spawn_background("origin", async {
/// #       let hello = axum::Router::new().fallback(async || "hello");
/// #       let (stream, never) = (listener.accept().await?.0, std::future::pending::<()>());
/// #       ringfence_net::http::HttpServer::new().serve_connection(stream, hello, never).await
/// #   });
///     let client = Client::builder().build(&s.spawner());
///     Ok(client.get(url).await?.into_body().bytes(1 << 20).await?)
/// });
/// assert_eq!(fetch.await?, "hello");
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Client(Rc<Pool>);

impl ClientBuilder {
    /// A client whose connections are background children of `scope`.
    #[must_use]
    pub fn build(&self, scope: &Spawner) -> Client {
        Client(Pool::new(self.clone(), scope.clone()))
    }
}

impl Client {
    /// The default settings, to change.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::new()
    }

    /// Sends a `GET` for `uri`.
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    ///
    /// # Cancellation
    /// As for [`send`](Self::send).
    pub async fn get(&self, uri: Uri) -> Result<Response<ReplyBody>, ClientError> {
        let mut request = Request::new(Empty::new());
        *request.uri_mut() = uri;
        self.send(request).await
    }

    /// Sends `request`, whose URI must be absolute, and waits for the head of its reply. If that
    /// is a success with a short body, it also waits until the request's own body has been sent.
    ///
    /// A request that the server provably did not process is sent again. An idempotent one is also
    /// sent again, once, if a connection that was already open ends with no reply to it. Either
    /// needs a body that is one frame, or of which no more than 1 MiB has been sent.
    ///
    /// # Errors
    /// If no head came. A reply with any status is not an error.
    ///
    /// # Cancellation
    /// The request's HTTP/1.1 connection is closed, or its HTTP/2 stream reset, by the client's scope
    /// at its next turn. Other requests go on. The server may have acted on it. A body whose
    /// `size_hint` is not exact is cancelled and joined there, so that it can clean up.
    pub async fn send(
        &self,
        request: Request<impl Body<Data = Bytes, Error: Into<BoxError>> + 'static>,
    ) -> Result<Response<ReplyBody>, ClientError> {
        let (parts, body) = request.into_parts();
        let head = Head::new(Request::from_parts(parts, ()), &body)?;
        let source = if body.is_end_stream() {
            None
        } else if body.size_hint().exact().is_some() {
            Some(Source::new(body, head.length))
        } else {
            Some(Source::new(Feed::start(Source::new(body, head.length), &self.0.scope)?, None))
        };
        let (slot, admission) = self.0.slot(&head).await?;
        let outcome = self.send_until_answered(&head, source, slot).await;
        let is_given_up =
            |it: &ClientError| it.is_timeout() || matches!(it, ClientError::Cancelled(_));
        if !outcome.as_ref().is_err_and(is_given_up) {
            admission.mark_answered();
        }
        outcome
    }

    async fn send_until_answered(
        &self,
        head: &Head,
        mut source: Option<Source>,
        slot: Slot,
    ) -> Result<Response<ReplyBody>, ClientError> {
        let Client(pool) = self;
        let ClientBuilder { read_timeout, connect_timeout, .. } = pool.settings;
        let (mut repeats, budget) = (Repeats::default(), slot.repeat_budget());
        loop {
            let lease =
                pool.lease(&slot, &head.origin, repeats.needs_new_connection(budget)).await?;
            let attempt = Attempt { lease, upload: source.take().map(Upload::new), read_timeout };
            let sending = attempt.lease.connection().send(head, attempt.upload.as_ref());
            let (fate, outcome) = match attempt.patiently(sending).await? {
                // Some servers say this as they close an idle connection (RFC 9110, 15.5.9).
                Ok(reply) if reply.status() == StatusCode::REQUEST_TIMEOUT => {
                    (Fate::Unanswered, Ok(reply))
                }
                Ok(reply) => {
                    budget.note_answer();
                    return ReplyBody::attach(reply, attempt, slot).await;
                }
                Err(no_reply) => (no_reply.fate, Err(no_reply.error)),
            };
            let is_safe = head.is_idempotent() && attempt.lease.is_reused;
            let can_replay = attempt.upload.as_ref().is_none_or(|upload| upload.can_replay());
            let pause =
                can_replay.then(|| repeats.pause_after(fate, is_safe, connect_timeout, budget));
            let Some(Some(pause)) = pause else {
                let reply = outcome.map_err(|error| attempt.explain(error))?;
                return ReplyBody::attach(reply, attempt, slot).await;
            };
            source = attempt.upload.as_ref().map(|upload| upload.take_back());
            drop((outcome, attempt));
            sleep(pause).await?;
        }
    }
}

/// For tower's middleware, and as the channel of a tonic client.
impl<B: Body<Data = Bytes, Error: Into<BoxError>> + 'static> Service<Request<B>> for Client {
    type Response = Response<ReplyBody>;
    type Error = ClientError;
    type Future = Local<Pin<Box<dyn Future<Output = Result<Self::Response, ClientError>>>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), ClientError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let client = self.clone();
        Local::new(Box::pin(async move { client.send(request).await }))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("settings", &self.0.settings).finish_non_exhaustive()
    }
}
