//! Files as the bodies of replies.

use crate::fixtures::{Protocol, in_service, until};
use crate::raw::{Raw, in_every_protocol};
use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Request, StatusCode, header};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::get;
use http_body_util::{BodyExt, Empty};
use hyper::body::{Frame, Incoming, SizeHint};
use ringfence::Spawner;
use ringfence_net::TcpOptions;
use ringfence_net::http::{FileBody, FileReply, HttpServer};
use ringfence_testkit::*;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};
use std::{fs, io};
use tokio::io::AsyncWriteExt;

/// More than the sockets on both sides hold.
const HUGE: u64 = 64 << 20;

fn serving(path: &Path) -> Router {
    let path = path.to_owned();
    let file = async move |headers: HeaderMap| {
        let reply = FileReply::open(&path, &headers).await.map_err(|_| StatusCode::NOT_FOUND)?;
        Ok::<_, StatusCode>(([(header::CONTENT_TYPE, "text/plain")], reply))
    };
    Router::new().route("/", get(file)).route("/next", get("next"))
}

fn file_with(contents: &[u8]) -> (Scratch, PathBuf) {
    let dir = scratch();
    let path = dir.join("file");
    fs::write(&path, contents).unwrap();
    (dir, path)
}

fn set_len(path: &Path, len: u64) {
    fs::File::options().write(true).open(path).unwrap().set_len(len).unwrap();
}

#[test]
fn a_file_and_any_range_of_it_arrive_whole_in_every_protocol() {
    let contents = patterned(1_200_000);
    let (_dir, path) = file_with(&contents);
    let test = async |protocol: Protocol, scope: &Spawner| {
        let (server, client) =
            (protocol.serve(scope, serving(&path)), protocol.client().build(scope));
        let ask = async |method: &str, headers: &[(&str, &str)]| {
            let request = Request::builder().method(method).uri(server.uri("/"));
            let request = headers.iter().fold(request, |it, &(name, value)| it.header(name, value));
            let reply = client.send(request.body(Empty::new()).unwrap()).await.unwrap();
            let (head, body) = reply.into_parts();
            (head.status.as_u16(), head.headers, body.bytes(usize::MAX).await.unwrap())
        };
        evict(&path, 0);
        let (status, headers, body) = ask("GET", &[]).await;
        assert!(status == 200 && body == contents && headers["content-type"] == "text/plain");
        let [tag, date] = ["etag", "last-modified"].map(|name| headers[name].to_str().unwrap());

        let mut random = fastrand::Rng::with_seed(1);
        for len in [1, 16_384, 16_385, 65_536, 65_537, 200_000] {
            let first = random.usize(..=contents.len() - len);
            let range = format!("{first}-{}", first + len - 1);
            let asked = [("range", &*format!("bytes={range}")), ("if-range", tag)];
            let (status, headers, body) = ask("GET", &asked).await;
            assert!(status == 206 && body == contents[first..][..len], "{range}");
            assert_eq!(headers["content-range"], format!("bytes {range}/1200000"));
        }
        let (status, headers, body) = ask("HEAD", &[]).await;
        assert!(status == 200 && headers["content-length"] == "1200000" && body.is_empty());
        for (asked, expected) in [
            (("if-none-match", tag), 304),
            (("if-modified-since", date), 304),
            (("if-match", "\"another\""), 412),
            (("range", "bytes=1200000-"), 416),
        ] {
            let (status, _, body) = ask("GET", &[asked]).await;
            assert_eq!((status, body.len()), (expected, 0));
        }
        assert_eq!(server.accepted.get(), 1);
    };
    on_real_backends(async || in_every_protocol(&test).await);
}

/// Keeps the length and the first frame, and changes the rest.
struct Blanking(Body, bool);

impl hyper::body::Body for Blanking {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let blank = |data: Bytes| vec![b'-'; data.len()].into();
        let polled = Pin::new(&mut self.0).poll_frame(cx);
        polled
            .map_ok(|it| if std::mem::replace(&mut self.1, true) { it.map_data(blank) } else { it })
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

/// A service that is not axum's.
#[derive(Clone)]
struct Plain {
    path: PathBuf,
    is_chunked: bool,
}

impl tower_service::Service<Request<Incoming>> for Plain {
    type Response = Response<FileBody>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Response<FileBody>>>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Incoming>) -> Self::Future {
        let Plain { path, is_chunked } = self.clone();
        Box::pin(async move {
            let mut response = Response::from(FileReply::open(path, request.headers()).await?);
            if is_chunked {
                response.headers_mut().insert("transfer-encoding", "chunked".parse().unwrap());
            }
            Ok(response)
        })
    }
}

#[test]
fn the_kernel_sends_a_file_unless_a_middleware_has_a_hand_in_its_body() {
    /// The last byte of the reply, and whether `sendfile` was called.
    fn fetch(service: impl ringfence_net::http::HttpService + Sync) -> (u8, bool) {
        let (mut last, mut is_direct) = (0, false);
        let ask = async |scope: &Spawner| {
            let server = Protocol::Http1.serve_with(scope, HttpServer::new(), service.clone());
            let reply = Protocol::Http1.client().build(scope).get(server.uri("/")).await.unwrap();
            let body = reply.into_body().collect().await.unwrap().to_bytes();
            assert_eq!(body.len(), 100_000);
            last = body[99_999];
        };
        let note = |_| {
            is_direct = true;
            None
        };
        intercept(&[libc::SYS_sendfile], note, || run(&Default::default(), in_service(ask)));
        (last, is_direct)
    }
    let (_dir, path) = file_with(&[b'x'; 100_000]);
    let with = |change: fn(Response) -> Response| {
        fetch(
            serving(&path)
                .layer(map_response(move |response| std::future::ready(change(response)))),
        )
    };
    assert_eq!(fetch(Plain { path: path.clone(), is_chunked: false }), (b'x', true));
    assert_eq!(fetch(Plain { path: path.clone(), is_chunked: true }), (b'x', false));
    assert_eq!(with(|response| response), (b'x', true));
    assert_eq!(with(|it| it.map(|body| Body::new(Blanking(body, false)))), (b'-', false));
    assert_eq!(with(|it| it.map(|_| vec![b'y'; 100_000].into())), (b'y', false));
}

#[test]
fn pipelined_files_keep_their_order_for_a_client_that_has_finished_sending() {
    let contents = "0123456789".repeat(30_000);
    let (_dir, path) = file_with(contents.as_bytes());
    let test = async |scope: &Spawner| {
        let server = Protocol::Http1.serve(scope, serving(&path));
        let stream = TcpOptions::new().recv_buffer_size(8_192).connect(server.addr).await;
        let mut client = Raw::over(Protocol::Http1, stream.unwrap(), scope).await;
        let requests = ["/", "/", "/next", "/"].map(|path| client.head("GET", path, 0)).concat();
        client.send(requests).await;
        client.io.shutdown().await.unwrap();
        client.read_to_end().await.unwrap();
        let text = client.text();
        let replies = text.split("HTTP/1.1 200 OK").skip(1);
        let bodies = replies.map(|reply| reply.split_once("\r\n\r\n").unwrap().1);
        assert!(bodies.eq([&contents, &contents, "next", &contents]));
    };
    on_real_backends(async || in_service(&test).await);
}

#[test]
fn a_file_that_shrinks_while_it_is_sent_is_an_error_for_the_client() {
    let (_dir, path) = file_with(b"");
    let test = async |protocol: Protocol, scope: &Spawner| {
        set_len(&path, HUGE);
        let server = protocol.serve(scope, serving(&path));
        let reply = protocol.client().build(scope).get(server.uri("/")).await.unwrap();
        set_len(&path, 100_000);
        assert!(reply.into_body().collect().await.is_err());
        if !protocol.is_http2() {
            set_len(&path, HUGE);
            let mut client = Raw::connect(protocol, server.addr, scope).await;
            client.get("/").await;
            client.read_until("200 OK").await;
            set_len(&path, 100_000);
            assert_eq!(
                client.read_to_end().await.unwrap_err().kind(),
                io::ErrorKind::ConnectionReset
            );
            assert!((client.received.len() as u64) < HUGE);
        }
    };
    on_real_backends(async || in_every_protocol(&test).await);
}

#[test]
fn a_client_that_stalls_or_leaves_in_a_file_is_let_go() {
    let (_dir, path) = file_with(b"");
    set_len(&path, HUGE);
    let test = async |scope: &Spawner| {
        for (limit, leaves) in [(Duration::from_millis(200), false), (LONG * 10, true)] {
            let http = HttpServer::new().send_timeout(limit);
            let server = Protocol::Http1.serve_with(scope, http, serving(&path));
            let mut client = Raw::connect(Protocol::Http1, server.addr, scope).await;
            client.get("/").await;
            client.read_until("200 OK").await;
            let client = Some(client).filter(|_| !leaves);
            until(|| server.closed.get() == 1).await;
            if let Some(mut client) = client {
                let error = client.read_to_end().await.unwrap_err();
                assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
            }
        }
    };
    on_real_backends(async || in_service(&test).await);
}

#[test]
fn a_directory_is_refused_and_a_file_of_any_age_is_not() {
    let (dir, path) = file_with(b"old");
    let long_ago = SystemTime::UNIX_EPOCH - Duration::from_secs(1);
    fs::File::open(&path).unwrap().set_modified(long_ago).unwrap();
    on_real_backends(async || {
        let error = FileReply::open(dir.join(""), &HeaderMap::new()).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::IsADirectory);
        let reply = FileReply::open(&path, &HeaderMap::new()).await.unwrap();
        let (head, body) = Response::<FileBody>::from(reply).into_parts();
        assert!(head.headers.contains_key("etag") && !head.headers.contains_key("last-modified"));
        assert_eq!(body.collect().await.unwrap().to_bytes(), "old");
    });
}
