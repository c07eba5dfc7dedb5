//! The benchmarks on tokio, with one current-thread runtime for the core.

mod echo;
mod fan_out;
mod hello;
mod micro;
mod race;

use std::io;
use std::net::SocketAddr;

use anyhow::Result;
use clap::Parser;
use tokio::net::TcpListener;

#[derive(Parser)]
enum Command {
    /// Serve echo.
    Echo(lab::server::Flags),
    /// Serve `GET /hello` with axum.
    Hello(lab::server::Flags),
    /// Answer the jobs on standard input.
    Micro,
    /// Race a timeout against I/O.
    Race(lab::race::Flags),
    /// Be the service in the overload benchmark.
    FanOut {
        style: fan_out::Style,
        #[command(flatten)]
        flags: lab::overload::Flags,
    },
}

fn main() -> Result<()> {
    let command = Command::parse();
    lab::process::raise_descriptor_limit()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match command {
        Command::Echo(flags) => runtime.block_on(echo::serve(flags)),
        Command::Hello(flags) => runtime.block_on(hello::serve(flags)),
        Command::Micro => {
            tokio::task::LocalSet::new().block_on(&runtime, lab::micro::serve::<micro::Tokio>())
        }
        Command::Race(flags) => runtime.block_on(race::run(flags)),
        Command::FanOut { style, flags } => runtime.block_on(fan_out::serve(style, flags)),
    }
}

fn listen(addr: SocketAddr) -> io::Result<TcpListener> {
    adopt_listener(lab::server::listen(addr)?)
}

fn adopt_listener(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}
