//! Races timeouts against reads and accepts until a given number of races have been run.
//!
//! A thread sends a counting byte on each connection in turn, and connects once a turn. Every
//! reader moves its timeout towards the moment when its bytes arrive, so the races stay close.

use std::cell::Cell;
use std::future::poll_fn;
use std::io::{self, Write};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{net, thread};

use anyhow::{Result, anyhow, ensure};
use lab::process::Process;
use ringfence::buf::Pool;
use ringfence::{ScopeError, scope};
use ringfence_net::{TcpListener, TcpStream};
use serde_json::json;

use crate::race::attempt;

/// How many times the memory is reported on the way.
pub const REPORTS: u64 = 20;
const CONNECTIONS: usize = 128;
const FIRST_BUDGET: Duration = Duration::from_millis(1);
const LEAST_BUDGET: Duration = Duration::from_micros(10);
const LONGEST_BUDGET: Duration = Duration::from_millis(20);

/// Tells the source to finish.
static ENOUGH: AtomicBool = AtomicBool::new(false);

pub async fn run(races: u64) -> Result<()> {
    let tally = Tally::new(races)?;
    let descriptors = tally.process.descriptors()?;
    let turns = race_all(&tally).await?;
    lab::report(&json!({
        "races": tally.races(),
        "timeout_won": tally.timeout_won.get(),
        "io_won": tally.io_won.get(),
        "io_won_late": tally.io_won_late.get(),
        "bytes_sent": turns * CONNECTIONS as i64,
        "bytes_lost": turns * CONNECTIONS as i64 - tally.bytes.get(),
        "bytes_out_of_order": tally.out_of_order.get(),
        "connections_made": turns,
        "connections_lost": turns - tally.connections.get(),
        "descriptors_leaked": tally.process.descriptors()? as i64 - descriptors as i64,
    }))
}

/// Returns how many turns the source took.
async fn race_all(tally: &Tally) -> Result<i64> {
    let listener = lab::server::listen(([127, 0, 0, 1], 0).into())?;
    let addr = listener.local_addr()?;
    let (mut clients, mut streams) = (Vec::new(), Vec::new());
    for _ in 0..CONNECTIONS {
        let client = net::TcpStream::connect(addr)?;
        client.set_nodelay(true)?;
        clients.push(client);
        streams.push(TcpStream::from_std(listener.accept()?.0)?);
    }
    let listener = TcpListener::from_std(listener)?;
    let source = thread::spawn(move || source(clients, addr));
    let racers = scope("soak").fail_fast(async |s| {
        for stream in streams {
            s.spawn("read", read(stream, s.pool(), tally));
        }
        accept(listener, || source.is_finished(), tally).await
    });
    racers.await.map_err(ScopeError::into_cause)?;
    Ok(source.join().map_err(|_| anyhow!("the source panicked"))??)
}

fn source(mut clients: Vec<net::TcpStream>, listener: net::SocketAddr) -> io::Result<i64> {
    let mut turns = 0;
    while !ENOUGH.load(Ordering::Relaxed) {
        clients.iter_mut().try_for_each(|client| client.write_all(&[turns as u8]))?;
        net::TcpStream::connect(listener)?;
        turns += 1;
    }
    Ok(turns)
}

async fn read(stream: TcpStream, pool: Pool<'_>, tally: &Tally) -> Result<()> {
    let (mut racer, mut expected) = (Racer::new(tally), 0);
    loop {
        let Some(received) = racer.race(stream.recv(pool)).await? else { continue };
        let Some(buf) = received else { return Ok(()) };
        for &byte in buf.iter() {
            tally.bytes.update(|count| count + 1);
            tally.out_of_order.update(|count| count + u64::from(byte != expected));
            expected = byte.wrapping_add(1);
        }
    }
}

async fn accept(listener: TcpListener, finished: impl Fn() -> bool, tally: &Tally) -> Result<()> {
    let mut racer = Racer::new(tally);
    while !finished() {
        let accepted = racer.race(listener.accept()).await?;
        tally.connections.update(|count| count + i64::from(accepted.is_some()));
    }
    while attempt(Duration::from_millis(200), listener.accept()).await?.is_some() {
        tally.connections.update(|count| count + 1);
    }
    Ok(())
}

struct Racer<'a> {
    tally: &'a Tally,
    budget: Duration,
}

impl<'a> Racer<'a> {
    fn new(tally: &'a Tally) -> Self {
        Self { tally, budget: FIRST_BUDGET }
    }

    /// An operation that never had to wait was in no race, and is not counted as one.
    async fn race<T>(
        &mut self,
        operation: impl Future<Output = io::Result<T>>,
    ) -> Result<Option<T>> {
        let (mut operation, mut waited) = (pin!(operation), false);
        let watched = poll_fn(|cx| {
            let poll = operation.as_mut().poll(cx);
            waited |= poll.is_pending();
            poll
        });
        let start = Instant::now();
        let result = attempt(self.budget, watched).await?;
        if waited {
            self.tally.record(result.is_some(), start.elapsed() >= self.budget)?;
        }
        // Equal steps steer towards the budget at which each side wins half the time.
        let step = if result.is_some() { 0.95 } else { 1.05 };
        self.budget = self.budget.mul_f64(step).clamp(LEAST_BUDGET, LONGEST_BUDGET);
        Ok(result)
    }
}

struct Tally {
    process: Process,
    wanted: u64,
    timeout_won: Cell<u64>,
    io_won: Cell<u64>,
    /// Of `io_won`, those that were delivered after their deadline.
    io_won_late: Cell<u64>,
    bytes: Cell<i64>,
    out_of_order: Cell<u64>,
    connections: Cell<i64>,
}

impl Tally {
    fn new(wanted: u64) -> Result<Self> {
        Ok(Self {
            process: Process::this()?,
            wanted,
            timeout_won: Cell::default(),
            io_won: Cell::default(),
            io_won_late: Cell::default(),
            bytes: Cell::default(),
            out_of_order: Cell::default(),
            connections: Cell::default(),
        })
    }

    fn races(&self) -> u64 {
        self.timeout_won.get() + self.io_won.get()
    }

    fn record(&self, io_won: bool, deadline_passed: bool) -> Result<()> {
        ensure!(io_won || deadline_passed, "a timeout fired early");
        self.timeout_won.update(|count| count + u64::from(!io_won));
        self.io_won.update(|count| count + u64::from(io_won));
        self.io_won_late.update(|count| count + u64::from(io_won && deadline_passed));
        let races = self.races();
        if races <= self.wanted && races.is_multiple_of(self.wanted / REPORTS) {
            let resident_bytes = self.process.resident_bytes()?;
            lab::report(&json!({ "races": races, "resident_bytes": resident_bytes }))?;
        }
        if races == self.wanted {
            ENOUGH.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}
