//! axum as people write it, on cores that host tokio.

mod handlers;
mod listeners;
mod postgres;
mod serving;
mod simulated;

use axum::Router;
use ringfence::{Builder, Cores, scope};
use ringfence_net::http::HttpServer;
use ringfence_net::{Server, SharedPort, Stopped};
use ringfence_testkit::{ANY_PORT, LONG, run, with_real_backends};
use std::io;
use std::net::SocketAddr;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

/// Runs `test` as an async `main` on each driver, with the settings for a server's cores.
fn as_main(test: impl AsyncFn(Cores)) {
    with_real_backends(|builder: Builder| {
        run(&builder.clone().tokio(true), test(Cores::new().count(2).runtime(builder)));
    });
}

fn server(cores: Cores) -> Server {
    Server::new(SharedPort::bind(ANY_PORT).unwrap()).cores(cores).grace(LONG)
}

/// Serves `router` beside `clients`, and then stops.
async fn serve(cores: Cores, router: Router, clients: impl AsyncFnOnce(SocketAddr)) -> Stopped {
    let server = server(cores);
    let (addr, stop) = (server.local_addr(), server.stop_handle());
    beside(HttpServer::new().serve_router(server, router), async {
        clients(addr).await;
        stop.stop();
    })
    .await
}

async fn beside(
    serving: impl Future<Output = io::Result<Stopped>>,
    clients: impl Future,
) -> Stopped {
    let both = scope("test").timeout(LONG).fail_fast(async |s| {
        let serving = s.spawn("server", serving);
        clients.await;
        Ok(serving.await?)
    });
    both.await.unwrap()
}

async fn ask(stream: &mut (impl AsyncWrite + Unpin), path: &str, headers: &str) {
    let head = format!("GET {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n{headers}\r\n");
    stream.write_all(head.as_bytes()).await.unwrap();
}

/// The status and the body of the reply.
async fn reply(mut stream: impl AsyncRead + Unpin) -> (u16, String) {
    let mut text = String::new();
    stream.read_to_string(&mut text).await.unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), body.to_owned())
}

async fn asked(addr: SocketAddr, path: &str, headers: &str) -> TcpStream {
    let mut stream = TcpStream::connect(addr).await.unwrap();
    ask(&mut stream, path, headers).await;
    stream
}

async fn fetch(addr: SocketAddr, path: &str) -> (u16, String) {
    reply(asked(addr, path, "").await).await
}
