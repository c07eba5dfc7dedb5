//! Servers and certificates for the tests.

use axum::Router;
use axum::http::{Response, Uri};
use ringfence::sync::Event;
use ringfence::time::sleep;
use ringfence::{Local, Spawner, scope};
use ringfence_net::TcpListener;
use ringfence_net::http::{Client, ClientBuilder, HttpServer, HttpService, ReplyBody};
use ringfence_net::tls::{self, rustls};
use ringfence_testkit::{ANY_PORT, LONG};
use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

/// Runs `test` in a service scope.
pub(crate) async fn in_service(test: impl AsyncFnOnce(&Spawner)) {
    let service = scope("service").fail_fast(async |s| {
        test(&s.spawner()).await;
        io::Result::Ok(())
    });
    service.await.unwrap();
}

/// A server that runs in the background of a service scope.
pub(crate) struct Running {
    pub(crate) addr: SocketAddr,
    pub(crate) stopping: Event,
    pub(crate) accepted: Cell<usize>,
    pub(crate) closed: Cell<usize>,
    scheme: &'static str,
}

impl Running {
    pub(crate) fn uri(&self, path: &str) -> Uri {
        format!("{}://{}{path}", self.scheme, self.addr).parse().unwrap()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Protocol {
    Http1,
    Http2,
    TlsHttp1,
    TlsHttp2,
}

impl Protocol {
    pub(crate) const ALL: [Protocol; 4] =
        [Self::Http1, Self::Http2, Self::TlsHttp1, Self::TlsHttp2];
    pub(crate) const PLAIN: [Protocol; 2] = [Self::Http1, Self::Http2];

    pub(crate) fn is_http2(self) -> bool {
        matches!(self, Self::Http2 | Self::TlsHttp2)
    }

    pub(crate) fn is_tls(self) -> bool {
        matches!(self, Self::TlsHttp1 | Self::TlsHttp2)
    }

    pub(crate) fn client(self) -> ClientBuilder {
        let client = Client::builder().connect_timeout(LONG).pool_timeout(LONG).read_timeout(LONG);
        let mut config = TLS.1.clone();
        if self == Self::TlsHttp1 {
            config.alpn_protocols = vec![b"http/1.1".into()];
        }
        client.idle_timeout(LONG * 10).plain_http2(self == Self::Http2).tls(config)
    }

    pub(crate) fn serve(self, scope: &Spawner, router: Router) -> Rc<Running> {
        self.serve_with(scope, HttpServer::new().header_timeout(LONG * 10), router)
    }

    pub(crate) fn serve_with(
        self,
        scope: &Spawner,
        http: HttpServer,
        service: impl HttpService,
    ) -> Rc<Running> {
        let (http, scheme) = match self {
            Self::Http1 | Self::Http2 => (http, "http"),
            Self::TlsHttp1 | Self::TlsHttp2 => (http.tls(TLS.0.clone()), "https"),
        };
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let (accepted, closed) = Default::default();
        let addr = listener.local_addr().unwrap();
        let running = Rc::new(Running { addr, stopping: Event::new(), accepted, closed, scheme });
        let server = running.clone();
        let accept = async move {
            let (http, server) = (&http, &*server);
            let ignore = |_| std::ops::ControlFlow::Continue(());
            let connections = ringfence::scope("server").supervise(ignore, async |s| {
                while let Ok((stream, _)) = listener.accept().await {
                    stream.set_nodelay(true)?;
                    server.accepted.update(|count| count + 1);
                    let served =
                        http.serve_connection(stream, service.clone(), server.stopping.wait());
                    s.spawn("connection", async {
                        let result = served.await;
                        server.closed.update(|count| count + 1);
                        result
                    });
                }
                Ok(())
            });
            let _ = connections.await;
        };
        scope.spawn_background("server", accept).unwrap();
        running
    }
}

/// A server's settings for 127.0.0.1, and those of a client that trusts it.
pub(crate) static TLS: LazyLock<(rustls::ServerConfig, rustls::ClientConfig)> =
    LazyLock::new(|| {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let dir = tempfile::tempdir().unwrap();
        let (cert, key) = (dir.path().join("cert.pem"), dir.path().join("key.pem"));
        std::fs::write(&cert, made.cert.pem()).unwrap();
        std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
        (tls::server_config(&cert, &key).unwrap(), tls::client_config(&cert).unwrap())
    });

/// A value that a test shares with its handlers.
pub(crate) fn shared<T>(value: T) -> Local<Rc<T>> {
    Local::new(Rc::new(value))
}

pub(crate) async fn text(reply: Response<ReplyBody>) -> String {
    String::from_utf8(reply.into_body().bytes(1 << 20).await.unwrap().into()).unwrap()
}

/// Waits until `condition` holds, and fails the test if it never does.
pub(crate) async fn until(condition: impl Fn() -> bool) {
    let holds = async {
        while !condition() {
            sleep(Duration::from_millis(1)).await?;
        }
        io::Result::Ok(())
    };
    ringfence::time::timeout(LONG / 2, holds).await.unwrap();
}
