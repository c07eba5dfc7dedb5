//! Closed-loop load on a bare io_uring: each connection sends again when its reply is whole.

use std::io;
use std::net::TcpStream;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use hdrhistogram::Histogram;
use io_uring::types::Fixed;
use io_uring::{cqueue, opcode, squeue};
use lab::process::Process;
use lab::ring::{Buffers, Ring};
use serde_json::json;

use crate::Target;
use crate::exchange::{Exchange, PATIENCE};

/// Marks a send's completion, which comes only if the send failed.
const SEND: u64 = u64::MAX;
const WARM_UP: Duration = Duration::from_millis(30);

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    target: Target,
    #[arg(long)]
    connections: NonZeroUsize,
    /// Send echo messages of this many bytes.
    #[arg(long, default_value = "64")]
    size: NonZeroUsize,
    /// Send HTTP/1.1 requests for this path instead.
    #[arg(long, conflicts_with = "size")]
    get: Option<String>,
    /// How long one slice keeps sending.
    #[arg(long, default_value = "20ms", value_parser = humantime::parse_duration)]
    slice: Duration,
    /// Sleep while waiting, to share a core. Otherwise spin, so no server pays for the waking.
    #[arg(long)]
    share_core: bool,
}

pub fn run(flags: &Flags) -> Result<()> {
    let server = Process::new(flags.target.pid)?;
    let mut load = Load::open(flags)?;
    load.slice(WARM_UP)?;
    lab::report(&json!({ "ready": true }))?;
    for line in io::stdin().lines() {
        line?;
        let cpu_before = server.cpu_time()?;
        let elapsed = load.slice(flags.slice)?;
        let cpu = server.cpu_time()? - cpu_before;
        let requests = load.latencies.len() as f64;
        lab::report(&json!({
            "requests": requests,
            "per_second": requests / elapsed.as_secs_f64(),
            "cpu_ns": cpu.as_nanos() as f64 / requests,
            "p50_ns": load.latencies.value_at_quantile(0.5),
            "p99_ns": load.latencies.value_at_quantile(0.99),
        }))?;
    }
    Ok(())
}

struct Connection {
    _stream: TcpStream,
    serial: usize,
    received: usize,
    sent_at: Instant,
}

struct Load {
    ring: Ring,
    buffers: Buffers,
    exchange: Exchange,
    connections: Vec<Connection>,
    latencies: Histogram<u32>,
    share_core: bool,
}

impl Load {
    fn open(flags: &Flags) -> Result<Self> {
        let exchange = match &flags.get {
            Some(path) => Exchange::http(flags.target.connect, path)?,
            None => Exchange::echo(flags.size.get()),
        };
        let streams = exchange.open(flags.target.connect, flags.connections.get())?;
        let ring = Ring::new()?;
        let descriptors: Vec<_> = streams.iter().map(AsRawFd::as_raw_fd).collect();
        ring.submitter().register_files(&descriptors)?;
        // Fewer large buffers stay in the cache.
        let size = exchange.reply_len().min(64 * 1024);
        let buffers = Buffers::register(&ring, if size > 4096 { 64 } else { 256 }, size)?;
        let connection = |(index, stream)| Connection {
            _stream: stream,
            serial: index * 61,
            received: 0,
            sent_at: Instant::now(),
        };
        let mut load = Self {
            ring,
            buffers,
            exchange,
            connections: streams.into_iter().enumerate().map(connection).collect(),
            latencies: Histogram::new_with_max(2 * PATIENCE.as_nanos() as u64, 3)?,
            share_core: flags.share_core,
        };
        (0..descriptors.len()).try_for_each(|index| load.receive(index))?;
        Ok(load)
    }

    /// Sends for `duration`, waits for the replies still due, and returns the time taken.
    fn slice(&mut self, duration: Duration) -> Result<Duration> {
        self.latencies.reset();
        let start = Instant::now();
        let mut now = start;
        let mut waiting = self.connections.len();
        (0..waiting).try_for_each(|index| self.send(index, now))?;
        while waiting > 0 {
            ensure!(now < start + duration + PATIENCE, "{waiting} connections got no reply");
            if self.share_core {
                self.ring.enter(1, Some(PATIENCE))?;
            } else if self.ring.has_work() {
                self.ring.enter(0, None)?;
            } else {
                std::hint::spin_loop();
            }
            now = Instant::now();
            while let Some(completion) = self.ring.pop() {
                match self.complete(&completion, now)? {
                    Some(index) if now < start + duration => self.send(index, now)?,
                    Some(_) => waiting -= 1,
                    None => {}
                }
            }
        }
        // The server's CPU clock is exact only once it sleeps.
        std::thread::sleep(Duration::from_micros(300));
        Ok(now - start)
    }

    /// Returns the connection whose reply this completion finishes, if any.
    fn complete(&mut self, completion: &cqueue::Entry, now: Instant) -> Result<Option<usize>> {
        let result = completion.result();
        if completion.user_data() == SEND || (result <= 0 && result != -libc::ENOBUFS) {
            bail!("a connection failed or was closed (result {result})");
        }
        let index = completion.user_data() as usize;
        if !cqueue::more(completion.flags()) {
            self.receive(index)?;
        }
        // SAFETY: the completion was popped from this ring just now.
        let Some(filled) = (unsafe { self.buffers.take(completion) }) else { return Ok(None) };
        let connection = &mut self.connections[index];
        self.exchange.check(connection.serial, connection.received, filled.bytes())?;
        connection.received += filled.bytes().len();
        self.buffers.recycle(filled);
        if connection.received < self.exchange.reply_len() {
            return Ok(None);
        }
        connection.received = 0;
        self.latencies.saturating_record((now - connection.sent_at).as_nanos() as u64);
        Ok(Some(index))
    }

    fn send(&mut self, index: usize, now: Instant) -> io::Result<()> {
        let connection = &mut self.connections[index];
        connection.serial += 67;
        connection.sent_at = now;
        let bytes = self.exchange.request(connection.serial);
        let send = opcode::Send::new(Fixed(index as u32), bytes.as_ptr(), bytes.len() as u32)
            .flags(libc::MSG_WAITALL | libc::MSG_NOSIGNAL)
            .build()
            .flags(squeue::Flags::SKIP_SUCCESS)
            .user_data(SEND);
        // SAFETY: the bytes are `'static`.
        unsafe { self.ring.push(&send) }
    }

    fn receive(&mut self, index: usize) -> io::Result<()> {
        let receive = opcode::RecvMulti::new(Fixed(index as u32), Buffers::GROUP).build();
        // SAFETY: it points to nothing.
        unsafe { self.ring.push(&receive.user_data(index as u64)) }
    }
}
