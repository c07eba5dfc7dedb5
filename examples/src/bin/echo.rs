//! A TCP echo server, one thread per core.

use clap::Parser;
use ringfence::time::idle_timeout;
use ringfence_examples::{ServerFlags, finish};
use ringfence_net::Stopped;
use std::io;
use std::process::ExitCode;

#[derive(Parser)]
#[command(name = "echo", about = "Sends back whatever it receives over TCP")]
struct Flags {
    #[command(flatten)]
    server: ServerFlags,
}

fn main() -> ExitCode {
    finish(serve(&Flags::parse().server))
}

fn serve(flags: &ServerFlags) -> io::Result<Stopped> {
    flags.start()?.serve(async |stream, connection| {
        let pool = connection.pool();
        idle_timeout(flags.idle_timeout, async move |idle| {
            loop {
                // `while let` would keep its temporary in every connection's future.
                let Some(buf) = stream.recv(pool).await? else { return Ok(()) };
                idle.reset();
                stream.send_all(buf).await?;
            }
        })
        .await
    })
}
