//! An axum service that fans out to its upstreams under one deadline.

use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::routing::get;
use axum::{Json, Router};
use clap::Parser;
use clap::error::ErrorKind;
use ringfence::{Local, ScopeError, core_count, scope};
use ringfence_examples::{ServerFlags, duration, finish};
use ringfence_net::http::{Client, ClientBuilder, HttpServer};
use ringfence_net::{Server, Stopped, tls};
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

/// The longest body that an upstream may send.
const BODY_LIMIT: usize = 1 << 20;

/// The most requests that one core has in progress to one upstream.
const MAX_REQUESTS: usize = 256;

/// An HTTP gateway. GET /page fetches every upstream at once, and answers with a JSON object from
/// each name to its body. GET /hello is a fixed reply.
#[derive(Parser)]
#[command(name = "gateway")]
// An HTTP/2 client may read megabytes before it says so.
#[command(mut_arg("idle_timeout", |timeout| timeout.default_value("60s")))]
struct Flags {
    /// A part of the page, which must answer 2xx with up to 1 MiB of UTF-8; repeat for more
    #[arg(long = "upstream", value_name = "NAME=URL", value_parser = upstream)]
    upstreams: Vec<Upstream>,

    /// The deadline of each request; a caller's grpc-timeout header can shorten it
    #[arg(long, value_name = "TIME", default_value = "2s")]
    #[arg(value_parser = duration, allow_hyphen_values = true)]
    timeout: Duration,

    /// Serve over TLS, with the certificate chain in this PEM file
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The PEM file with that certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// The PEM file with the certificates to trust for https upstreams [default: the system's]
    #[arg(long, value_name = "FILE")]
    upstream_roots: Option<PathBuf>,

    #[command(flatten)]
    server: ServerFlags,
}

#[derive(Clone)]
struct Upstream {
    /// Also the name of its task.
    name: &'static str,
    url: Uri,
}

/// What the requests of one core share.
struct Gateway {
    client: Client,
    upstreams: Vec<Upstream>,
}

type Page = BTreeMap<&'static str, String>;

fn main() -> ExitCode {
    finish(serve(&Flags::parse()))
}

fn serve(flags: &Flags) -> io::Result<Stopped> {
    let (client, idle) = (client(flags)?, flags.server.idle_timeout);
    let mut http = HttpServer::new().timeout(flags.timeout).header_timeout(idle).send_timeout(idle);
    if let (Some(cert), Some(key)) = (&flags.tls_cert, &flags.tls_key) {
        http = http.tls(tls::server_config(cert, key)?);
    }
    let server = flags.server.start_with_upstreams(flags.upstreams.len())?;
    // The cores' pools together must not use up the descriptors that are left for them.
    let for_each_upstream = Server::connections_that_fit(1 + flags.upstreams.len());
    http.serve(server, |service| {
        let share = for_each_upstream / core_count().unwrap_or(1);
        let client = client.clone().max_requests(share.clamp(1, MAX_REQUESTS));
        let gateway = Gateway { client: client.build(service), upstreams: flags.upstreams.clone() };
        Ok(Router::new()
            .route("/page", get(page))
            .route("/hello", get(async || "Hello, World!"))
            .with_state::<()>(Local::new(Rc::new(gateway))))
    })
}

/// At the deadline, the server answers 504 whatever this returns.
async fn page(
    State(gateway): State<Local<Rc<Gateway>>>,
) -> Result<Json<Page>, (StatusCode, String)> {
    Local::new(async move { gateway.page().await.map(Json).map_err(refusal) }).await
}

fn refusal(error: ScopeError<io::Error>) -> (StatusCode, String) {
    let why = error.to_string();
    match error.into_cause().kind() {
        io::ErrorKind::ResourceBusy => (StatusCode::SERVICE_UNAVAILABLE, why),
        _ => (StatusCode::BAD_GATEWAY, why),
    }
}

impl Gateway {
    /// The first upstream to fail cancels the others, and the error names its task.
    async fn page(&self) -> Result<Page, ScopeError<io::Error>> {
        let page = scope("page").fail_fast(async |s| {
            let fetch =
                |upstream: &Upstream| s.spawn(upstream.name, self.fetch(upstream.url.clone()));
            let parts: Vec<_> = self.upstreams.iter().map(fetch).collect();
            let mut page = Page::new();
            for (upstream, part) in self.upstreams.iter().zip(parts) {
                page.insert(upstream.name, part.await?);
            }
            Ok(page)
        });
        page.await
    }

    async fn fetch(&self, url: Uri) -> io::Result<String> {
        let reply = self.client.get(url).await?;
        if !reply.status().is_success() {
            return Err(io::Error::other(format!("it answered {}", reply.status())));
        }
        let body = reply.into_body().bytes(BODY_LIMIT).await?;
        String::from_utf8(body.into()).map_err(io::Error::other)
    }
}

/// The settings of each core's client. Exits with 2 if an upstream cannot be used.
fn client(flags: &Flags) -> io::Result<ClientBuilder> {
    // The request's deadline bounds every step.
    let none = Duration::MAX;
    let mut client = Client::builder().connect_timeout(none).pool_timeout(none).read_timeout(none);
    if flags.upstreams.iter().any(|upstream| upstream.url.scheme_str() == Some("https")) {
        client = client.tls(
            flags
                .upstream_roots
                .as_ref()
                .map_or_else(tls::system_client_config, tls::client_config)?,
        );
    }
    for (index, Upstream { name, url }) in flags.upstreams.iter().enumerate() {
        let why = match client.check(url) {
            Err(error) => error.to_string(),
            Ok(()) if flags.upstreams[..index].iter().all(|other| other.name != *name) => continue,
            Ok(()) => "the name is given twice: give each its own".to_owned(),
        };
        let message = format!("invalid value for '--upstream {name}=...': {why}\n");
        clap::Error::raw(ErrorKind::ValueValidation, message).exit();
    }
    Ok(client.max_origins(flags.upstreams.len()))
}

fn upstream(text: &str) -> Result<Upstream, String> {
    let remedy = "use NAME=URL, such as orders=http://localhost:8080/orders";
    let (name, url) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or(remedy)?;
    let url = url.parse().map_err(|error| format!("{error}: {remedy}"))?;
    Ok(Upstream { name: name.to_owned().leak(), url })
}
