//! Resident memory per connection that has echoed one message and then gone quiet.

use std::time::Duration;

use anyhow::Result;
use lab::process::Process;
use serde_json::json;

use crate::Target;
use crate::exchange::Exchange;

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    target: Target,
    #[arg(long)]
    connections: usize,
    /// Bytes in the message.
    #[arg(long)]
    size: usize,
}

pub fn run(flags: &Flags) -> Result<()> {
    let server = Process::new(flags.target.pid)?;
    let exchange = Exchange::echo(flags.size);
    let settled_bytes = || {
        std::thread::sleep(Duration::from_millis(100));
        server.resident_bytes().map(|bytes| bytes as f64)
    };
    // The first connection pages in the server's code, which is no cost per connection.
    let _first = exchange.open(flags.target.connect, 1)?;
    let before = settled_bytes()?;
    let _held = exchange.open(flags.target.connect, flags.connections)?;
    let grown = settled_bytes()? - before;
    lab::report(&json!({ "bytes_per_connection": grown / flags.connections as f64 }))
}
