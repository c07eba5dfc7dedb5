//! The load generator. It talks only to loopback addresses.

mod backend;
mod churn;
mod closed_loop;
mod exchange;
mod idle;
mod open_loop;
mod skew;
mod surge;
mod udp;

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Keep one request in flight on each connection, for one slice per line of standard input.
    Closed(closed_loop::Flags),
    /// Connect, send one request and close, for one slice per line of standard input.
    Churn(churn::Flags),
    /// Start heavy clients on one of the server's two threads, and watch the load even out.
    Skew(Target),
    /// Measure the server's resident memory per idle connection.
    Idle(idle::Flags),
    /// Offer a fan-out service requests at a fixed rate, and be its backend.
    Overload(open_loop::Flags),
    /// Keep two bursts of datagrams in flight, for one slice per line of standard input.
    Udp(udp::Flags),
    /// Offer an HTTP service a surge of requests, and be its backend.
    Surge(surge::Flags),
}

/// The server under test.
#[derive(clap::Args)]
struct Target {
    /// The server's address.
    #[arg(long, value_parser = loopback)]
    connect: SocketAddr,
    /// The server's process, whose CPU time and memory are reported.
    #[arg(long)]
    pid: i32,
}

fn loopback(text: &str) -> Result<SocketAddr> {
    let addr: SocketAddr = text.parse()?;
    ensure!(addr.ip().is_loopback(), "use a loopback address, such as 127.0.0.1");
    Ok(addr)
}

fn main() -> Result<()> {
    let command = Command::parse();
    lab::process::raise_descriptor_limit()?;
    match command {
        Command::Closed(flags) => closed_loop::run(&flags),
        Command::Churn(flags) => churn::run(&flags),
        Command::Skew(target) => skew::run(&target),
        Command::Idle(flags) => idle::run(&flags),
        Command::Overload(flags) => open_loop::run(&flags),
        Command::Udp(flags) => udp::run(&flags),
        Command::Surge(flags) => surge::run(&flags),
    }
}
