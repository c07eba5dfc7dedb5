//! Closed-loop load for a UDP echo: two bursts of datagrams are in flight.
//!
//! A burst is sent as one message that the kernel cuts up, so the load is faster than any server.

use std::io;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::process::Process;
use lab::udp::{self, BATCH, Batch};
use serde_json::json;

use crate::Target;
use crate::exchange::PATIENCE;

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    target: Target,
    /// The bytes in a datagram.
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1400))]
    size: u16,
    /// Take runs of replies whole, so that nobody has to cut them up.
    #[arg(long)]
    gro: bool,
    /// How long one slice keeps sending.
    #[arg(long, default_value = "20ms", value_parser = humantime::parse_duration)]
    slice: Duration,
}

pub fn run(flags: &Flags) -> Result<()> {
    let (server, size) = (Process::new(flags.target.pid)?, usize::from(flags.size));
    let socket = UdpSocket::bind((flags.target.connect.ip(), 0))?;
    socket.connect(flags.target.connect)?;
    udp::set_segment_size(&socket, size)?;
    udp::set_gro(&socket, flags.gro)?;
    let burst = std::iter::repeat_with(|| fastrand::u8(..)).take(size * BATCH).collect::<Vec<_>>();
    let mut load = Load { socket, twice: burst.repeat(2), batch: Batch::default() };
    load.slice(flags.slice)?;
    lab::report(&json!({ "ready": true }))?;
    for line in io::stdin().lines() {
        line?;
        let (cpu_before, start) = (server.cpu_time()?, Instant::now());
        let datagrams = (load.slice(flags.slice)? / size) as f64;
        let elapsed = start.elapsed();
        // The server's CPU clock is exact only once it sleeps.
        std::thread::sleep(Duration::from_micros(300));
        lab::report(&json!({
            "per_second": datagrams / elapsed.as_secs_f64(),
            "cpu_ns": (server.cpu_time()? - cpu_before).as_nanos() as f64 / datagrams,
        }))?;
    }
    Ok(())
}

struct Load {
    socket: UdpSocket,
    /// The burst, twice over, so that a reply may reach from one into the next.
    twice: Vec<u8>,
    batch: Batch,
}

impl Load {
    /// Sends for `duration`, waits for the replies still due, and returns how many bytes came back.
    fn slice(&mut self, duration: Duration) -> Result<usize> {
        let (start, burst) = (Instant::now(), &self.twice[..self.twice.len() / 2]);
        let (mut sent, mut received) = (0, 0);
        loop {
            let elapsed = start.elapsed();
            ensure!(elapsed < duration + PATIENCE, "{} bytes got no reply", sent - received);
            if elapsed < duration && sent - received <= burst.len() {
                sent += self.socket.send(burst)?;
                continue;
            } else if sent == received {
                return Ok(received);
            }
            match self.batch.receive(&self.socket, libc::MSG_DONTWAIT) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => outcome?,
            }
            for reply in self.batch.messages().flat_map(|message| message.chunks(burst.len())) {
                ensure!(self.twice[received % burst.len()..].starts_with(reply), "a wrong reply");
                received += reply.len();
            }
        }
    }
}
