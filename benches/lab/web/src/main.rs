//! One axum router on ringfence and on tokio, with a thread for each CPU that it is allowed.

mod routes;

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::available_parallelism;

use anyhow::Result;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use clap::{Parser, ValueEnum};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use ringfence_net::http::{FileReply, HttpServer};
use ringfence_net::tls::{self, rustls::ServerConfig, tokio_rustls::TlsAcceptor};
use ringfence_net::{Server, SharedPort};

#[derive(Parser)]
struct Flags {
    runtime: Runtime,
    #[command(flatten)]
    server: lab::server::Flags,
    /// Serve over TLS, with the certificate and the key in this PEM file.
    #[arg(long)]
    pem: Option<PathBuf>,
    /// On ringfence, open this file anew for each `GET /file`.
    #[arg(long)]
    file: Option<PathBuf>,
    /// On ringfence, leave each connection on its first core.
    #[arg(long)]
    stay: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Runtime {
    Ringfence,
    /// Current-thread on one CPU, and work-stealing on more.
    Tokio,
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    lab::process::raise_descriptor_limit()?;
    let tls = flags.pem.as_ref().map(|pem| tls::server_config(pem, pem)).transpose()?;
    match flags.runtime {
        Runtime::Ringfence => on_ringfence(flags, tls),
        Runtime::Tokio => {
            let mut builder = match available_parallelism()?.get() {
                1 => tokio::runtime::Builder::new_current_thread(),
                _ => tokio::runtime::Builder::new_multi_thread(),
            };
            builder.enable_all().build()?.block_on(on_tokio(flags.server, tls))
        }
    }
}

fn on_ringfence(flags: Flags, tls: Option<ServerConfig>) -> Result<()> {
    let http = HttpServer::new().header_timeout(flags.server.idle_timeout);
    let http = tls.into_iter().fold(http.move_connections(!flags.stay), HttpServer::tls);
    let mut router = routes::router();
    if let Some(path) = flags.file.map(Arc::new) {
        let file = async move |headers: HeaderMap| {
            FileReply::open(&*path, &headers).await.map_err(|_| StatusCode::NOT_FOUND)
        };
        router = router.route("/file", get(file)).with_state(());
    }
    http.serve(Server::new(SharedPort::bind(flags.server.listen)?), |_| Ok(router.clone()))?;
    Ok(())
}

async fn on_tokio(flags: lab::server::Flags, tls: Option<ServerConfig>) -> Result<()> {
    let acceptor = tls.map(|mut config| {
        config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
        TlsAcceptor::from(Arc::new(config))
    });
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(flags.idle_timeout);
    // Borrowed by every connection, so that none holds a copy.
    let http = &*Box::leak(Box::new(http));
    let (listener, router) = (lab::server::listen(flags.listen)?, routes::router());
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let (stream, _) = listener.accept().await?;
        let service = TowerToHyperService::new(router.clone());
        if let Some(handshake) = acceptor.clone() {
            tokio::spawn(async move {
                let stream = TokioIo::new(handshake.accept(stream).await?);
                http.serve_connection_with_upgrades(stream, service).await
            });
        } else {
            tokio::spawn(http.serve_connection_with_upgrades(TokioIo::new(stream), service));
        }
    }
}
