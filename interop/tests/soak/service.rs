//! The service under test. `/ID/SIZE` makes a transfer, and streams nginx's file `SIZE` back.

use crate::eventually;
use crate::ledger::Ledger;
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::http::{Response, StatusCode};
use axum::routing::any;
use fastrand::Rng;
use ringfence::time::sleep;
use ringfence::{Builder, Cores, Local, scope, shield};
use ringfence_net::http::{Client, ClientBuilder, HttpServer};
use ringfence_net::tls::{self, rustls};
use ringfence_net::{Server, StopHandle, Stopped, TcpOptions};
use ringfence_testkit::{ANY_PORT, LONG, Nginx, patterned};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

const CORES: usize = 2;

/// How long each step of a transfer takes, so that a client can leave in the middle of one.
const STEP: Duration = Duration::from_millis(1);

/// What a client needs to know of the service.
pub(crate) struct Target {
    pub(crate) addr: SocketAddr,
    /// The certificate to trust, and settings that do.
    pub(crate) tls: Option<(PathBuf, Arc<rustls::ClientConfig>)>,
    is_stopping: AtomicBool,
}

impl Target {
    pub(crate) fn url(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.addr)
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }
}

pub(crate) struct Service {
    pub(crate) target: Target,
    stop: StopHandle,
    thread: JoinHandle<io::Result<Stopped>>,
}

impl Service {
    pub(crate) fn start(
        nginx: &Nginx,
        driver: &Builder,
        is_secure: bool,
        ledger: &Arc<Ledger>,
        rng: &mut Rng,
    ) -> Service {
        let (cert, mut http) = (nginx.file("cert"), HttpServer::new());
        let trusting = tls::client_config(&cert).unwrap();
        if is_secure {
            http = http.tls(tls::server_config(&cert, nginx.file("key")).unwrap());
        }
        let (client, upstream) = upstream(nginx, trusting.clone(), rng);
        let port = TcpOptions::new().nodelay(true).bind_shared(ANY_PORT).unwrap();
        let server = Server::new(port).cores(Cores::new().count(CORES).runtime(driver.clone()));
        let (addr, stop) = (server.local_addr(), server.stop_handle());

        let (ledger, ready) = (ledger.clone(), Arc::new(AtomicUsize::new(0)));
        let started = ready.clone();
        let thread = thread::spawn(move || {
            http.serve(server.grace(LONG), |service| {
                let state = (Local::new(client.build(service)), upstream.clone(), ledger.clone());
                let handler = move |Path((id, size)): Path<(usize, usize)>, upload: Bytes| {
                    Local::new(async move {
                        let (client, upstream, ledger) = &state;
                        assert!(upload == patterned(upload.len()), "{id} brought other bytes");
                        let answer = answer(client, format!("{upstream}/{size}"), ledger, id).await;
                        answer.map_err(|error| (StatusCode::BAD_GATEWAY, error.to_string()))
                    })
                };
                started.fetch_add(1, SeqCst);
                Ok(Router::new().route("/{id}/{size}", any(handler)).with_state::<()>(()))
            })
        });
        eventually("every core serves", || ready.load(SeqCst) == CORES);
        let tls = is_secure.then(|| (cert, trusting.into()));
        Service { target: Target { addr, tls, is_stopping: false.into() }, stop, thread }
    }

    pub(crate) fn stop(&self) {
        self.target.is_stopping.store(true, SeqCst);
        self.stop.stop();
    }

    pub(crate) fn join(self) -> Stopped {
        self.thread.join().unwrap().unwrap()
    }
}

/// One of the four ways to reach nginx.
fn upstream(
    nginx: &Nginx,
    mut tls: rustls::ClientConfig,
    rng: &mut Rng,
) -> (ClientBuilder, String) {
    let (is_secure, is_http2) = (rng.bool(), rng.bool());
    let origin = match (is_secure, is_http2) {
        (true, _) => format!("https://{}", nginx.secure),
        (false, true) => format!("http://{}", nginx.plain_http2),
        (false, false) => format!("http://{}", nginx.plain),
    };
    tls.alpn_protocols = vec![if is_http2 { "h2" } else { "http/1.1" }.into()];
    println!("nginx at {origin}, over HTTP/{}", if is_http2 { "2" } else { "1.1" });
    // On a busy machine, nginx's one worker can take seconds over a burst of handshakes.
    let client = Client::builder().connect_timeout(LONG).idle_timeout(Duration::from_millis(200));
    (client.plain_http2(is_http2).tls(tls), origin)
}

async fn answer(
    client: &Client,
    url: String,
    ledger: &Ledger,
    id: usize,
) -> io::Result<Response<Body>> {
    let transfer = scope("transfer").fail_fast(async |s| -> io::Result<_> {
        ledger.begin(id);
        s.defer("unlock", LONG, async {
            sleep(STEP).await?;
            ledger.note(id, |tally| tally.unlocked += 1);
            Ok(())
        });
        let both = shield("debit and credit", LONG, async {
            ledger.note(id, |tally| tally.debited += 1);
            sleep(STEP).await?;
            ledger.note(id, |tally| tally.credited += 1);
            io::Result::Ok(())
        });
        both.await?;
        Ok(client.get(url.parse().unwrap()).await?)
    });
    let file = transfer.await?;
    let reply = Response::builder().status(file.status()).header("x-id", id);
    Ok(reply.body(Body::new(file.into_body())).unwrap())
}
