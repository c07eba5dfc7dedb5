//! Open-loop HTTP load that surges past a service's capacity and falls again, and that service's backend.
//!
//! Requests fall due at random times. A client that has no reply within its patience, counted from when
//! the request was due, closes its connection.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use lab::surge::{COST, PATIENCE, WORK, WORKERS};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinSet, LocalSet, spawn_local};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::{Target, loopback};

/// The load before and after the surge, as a part of capacity.
const CALM: f64 = 0.6;
const BEFORE: Duration = Duration::from_millis(500);
/// A service gets this long to adjust, at the start of the surge and at its end.
const SETTLING: Duration = Duration::from_secs(2);
const AFTER: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    target: Target,
    /// Where to listen as the service's backend.
    #[arg(long, value_parser = loopback)]
    backend: SocketAddr,
    /// The route to ask for.
    #[arg(long)]
    path: String,
    /// The rate of the surge, as a multiple of capacity.
    #[arg(long)]
    load: f64,
    /// How long to measure, once the service has had time to adjust.
    #[arg(long, value_parser = humantime::parse_duration)]
    duration: Duration,
}

pub fn run(flags: &Flags) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let listener = lab::server::listen(flags.backend)?;
        listener.set_nonblocking(true)?;
        tokio::select! {
            failed = backend(TcpListener::from_std(listener)?) => failed.context("backend"),
            result = offer(flags) => result,
        }
    })
}

async fn offer(flags: &Flags) -> Result<()> {
    let request = format!("GET {} HTTP/1.1\r\nhost: localhost\r\n\r\n", flags.path);
    let client =
        Rc::new(Client { service: flags.target.connect, request, idle: RefCell::default() });
    let (mut random, mut requests) = (fastrand::Rng::with_seed(1), JoinSet::new());
    let mut due = Instant::now();
    let (began, ended) = (due + BEFORE, due + BEFORE + SETTLING + flags.duration);
    while due < ended + SETTLING + AFTER {
        sleep_until(due).await;
        let client = Rc::clone(&client);
        requests.spawn_local(async move {
            let status = timeout_at(due + PATIENCE, client.ask()).await;
            (
                due,
                status.is_ok_and(|status| status.is_ok_and(|status| status == 200)),
                due.elapsed(),
            )
        });
        let load = if (began..ended).contains(&due) { flags.load } else { CALM };
        due += COST.mul_f64(-(1.0 - random.f64()).ln() / load);
    }
    let replies = requests.join_all().await;
    let useful_since = |start: Instant| {
        let useful = replies.iter().filter(|(due, ok, _)| *ok && (start..ended).contains(due));
        Vec::from_iter(useful.map(|&(.., latency)| latency))
    };
    let share =
        |start: Instant| COST.div_duration_f64(ended - start) * useful_since(start).len() as f64;
    let mut latencies = useful_since(began + SETTLING);
    latencies.sort();
    let is_calm = |due: &Instant| !(began..ended + SETTLING).contains(due);
    lab::report(&json!({
        "useful": share(began + SETTLING),
        "useful_from_start": share(began),
        "p99_ns": latencies.get(latencies.len() * 99 / 100).map(Duration::as_nanos),
        "failed_when_calm": replies.iter().filter(|(due, ok, _)| !ok && is_calm(due)).count(),
    }))
}

/// Opens another connection whenever all are busy, so no request waits for an earlier one.
struct Client {
    service: SocketAddr,
    request: String,
    idle: RefCell<Vec<TcpStream>>,
}

impl Client {
    async fn ask(&self) -> Result<u16> {
        let idle = self.idle.borrow_mut().pop();
        let mut stream = match idle {
            Some(stream) => stream,
            None => TcpStream::connect(self.service).await?,
        };
        stream.write_all(self.request.as_bytes()).await?;
        let mut bytes = Vec::with_capacity(512);
        let status = loop {
            anyhow::ensure!(stream.read_buf(&mut bytes).await? > 0, "the service closed");
            let mut headers = [httparse::EMPTY_HEADER; 16];
            let mut reply = httparse::Response::new(&mut headers);
            let httparse::Status::Complete(head) = reply.parse(&bytes)? else { continue };
            let length = reply.headers.iter().find(|header| header.name == "content-length");
            let length: usize = str::from_utf8(length.context("no length")?.value)?.parse()?;
            if bytes.len() >= head + length {
                break reply.code.context("no status")?;
            }
        };
        self.idle.borrow_mut().push(stream);
        Ok(status)
    }
}

/// Workers behind a first-come queue. A call takes its worker's time even if its caller has left.
async fn backend(listener: TcpListener) -> io::Result<()> {
    let free_at = Rc::new(RefCell::new([Instant::now(); WORKERS as usize]));
    loop {
        let (mut stream, _) = listener.accept().await?;
        let free_at = Rc::clone(&free_at);
        spawn_local(async move {
            // A request is short, and the next waits for its reply, so each read is one.
            while stream.read(&mut [0; 512]).await? > 0 {
                let done = free_at.borrow_mut().iter_mut().min().map(|worker| {
                    *worker = Instant::now().max(*worker) + WORK;
                    *worker
                });
                sleep_until(done.expect("there are workers")).await;
                stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await?;
            }
            io::Result::Ok(())
        });
    }
}
