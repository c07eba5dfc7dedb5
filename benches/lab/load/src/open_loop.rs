//! Open-loop load: requests fall due at a fixed rate, however the service is coping.
//!
//! Latency counts from when a request was due, so a late start is not hidden.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use lab::overload::{DEADLINE, DONE, Request};
use lab::process::Process;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{Instant, sleep_until, timeout};

use crate::backend::{self, Backend};
use crate::exchange::{PATIENCE, reset_on_close};
use crate::{Target, loopback};

/// Long enough for the backend's queue to reach the deadline.
const WARM_UP: Duration = Duration::from_millis(400);

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    target: Target,
    /// Where to listen as the service's backend.
    #[arg(long, value_parser = loopback)]
    backend: SocketAddr,
    /// The rate to offer, as a multiple of the backend's capacity.
    #[arg(long)]
    load: f64,
    /// How long to measure, after the warm-up.
    #[arg(long, value_parser = humantime::parse_duration)]
    duration: Duration,
}

pub fn run(flags: &Flags) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let listener = lab::server::listen(flags.backend)?;
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        let epoch = Instant::now();
        let window = epoch + WARM_UP..epoch + WARM_UP + flags.duration;
        let backend = Rc::new(Backend::new(epoch, window.clone()));
        tokio::select! {
            error = Rc::clone(&backend).serve(&listener) => Err(error).context("backend"),
            result = offer(flags, &backend, epoch, window) => result,
        }
    })
}

async fn offer(
    flags: &Flags,
    backend: &Backend,
    epoch: Instant,
    window: Range<Instant>,
) -> Result<()> {
    let service = Process::new(flags.target.pid)?;
    let client = Rc::new(Client { service: flags.target.connect, idle: RefCell::default() });
    let rate = flags.load * backend::capacity();
    let gap = Duration::try_from_secs_f64(rate.recip()).context("--load must be above zero")?;

    let mut requests = JoinSet::new();
    let cpu_before = service.cpu_time()?;
    let mut due = epoch;
    while due < window.end {
        sleep_until(due).await;
        requests.spawn_local(Rc::clone(&client).ask(backend.request(due), due));
        due += gap;
    }
    let cpu_ns = (service.cpu_time()? - cpu_before).as_nanos() as f64 / requests.len() as f64;
    let (descriptors, resident_bytes) = (service.descriptors()?, service.resident_bytes()?);

    let mut useful = Histogram::<u32>::new(3)?;
    let replies = timeout(PATIENCE, requests.join_all()).await.context("a request got no reply")?;
    for reply in replies {
        let Reply { due, latency, done } = reply?;
        if done && latency <= DEADLINE && window.contains(&due) {
            useful.record(latency.as_nanos() as u64)?;
        }
    }
    lab::report(&json!({
        "offered_per_second": rate,
        "useful_per_second": useful.len() as f64 / flags.duration.as_secs_f64(),
        "p99_ns": (!useful.is_empty()).then(|| useful.value_at_quantile(0.99)),
        "wasted": backend.wasted(),
        "descriptors": descriptors,
        "resident_bytes": resident_bytes,
        "cpu_ns": cpu_ns,
    }))
}

struct Reply {
    due: Instant,
    latency: Duration,
    done: bool,
}

/// Opens another connection whenever all are busy, so no request waits for an earlier one.
struct Client {
    service: SocketAddr,
    idle: RefCell<Vec<TcpStream>>,
}

impl Client {
    async fn ask(self: Rc<Self>, request: Request, due: Instant) -> Result<Reply> {
        let idle = self.idle.borrow_mut().pop();
        let mut stream = match idle {
            Some(stream) => stream,
            None => self.connect().await?,
        };
        stream.write_all(&request).await?;
        let done = stream.read_u8().await.context("the service closed a connection")? == DONE;
        self.idle.borrow_mut().push(stream);
        Ok(Reply { due, latency: due.elapsed(), done })
    }

    async fn connect(&self) -> Result<TcpStream> {
        let stream = TcpStream::connect(self.service).await?;
        stream.set_nodelay(true)?;
        reset_on_close((&stream).into())?;
        Ok(stream)
    }
}
