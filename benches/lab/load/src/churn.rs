//! Connections that each bring one request, and close.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::Result;
use lab::process::Process;
use serde_json::json;

use crate::Target;
use crate::exchange::{Exchange, PATIENCE};

const SLICE: Duration = Duration::from_millis(30);

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    target: Target,
    /// How many connect and send before the first reply is read.
    #[arg(long)]
    at_once: NonZeroUsize,
    /// Send an HTTP/1.1 request for this path, and not 64 bytes to echo.
    #[arg(long)]
    get: Option<String>,
}

pub fn run(flags: &Flags) -> Result<()> {
    let (server, address) = (Process::new(flags.target.pid)?, flags.target.connect);
    let exchange = match &flags.get {
        Some(path) => Exchange::http(address, path)?,
        None => Exchange::echo(64),
    };
    let mut reply = vec![0; exchange.reply_len()];
    let mut burst = || -> Result<()> {
        let open = |serial| {
            let mut stream = TcpStream::connect(address)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.write_all(exchange.request(serial)).map(|()| stream)
        };
        let streams = (0..flags.at_once.get()).map(open).collect::<io::Result<Vec<_>>>()?;
        streams.into_iter().enumerate().try_for_each(|(serial, mut stream)| {
            stream.read_exact(&mut reply)?;
            exchange.check(serial, 0, &reply)
        })
    };
    burst()?;
    for line in io::stdin().lines() {
        line?;
        let (cpu_before, start, mut connections) = (server.cpu_time()?, Instant::now(), 0.0);
        while start.elapsed() < SLICE {
            burst()?;
            connections += flags.at_once.get() as f64;
        }
        let elapsed = start.elapsed();
        // For the server to close the last of them.
        std::thread::sleep(Duration::from_millis(2));
        lab::report(&json!({
            "per_second": connections / elapsed.as_secs_f64(),
            "cpu_ns": (server.cpu_time()? - cpu_before).as_nanos() as f64 / connections,
        }))?;
    }
    Ok(())
}
