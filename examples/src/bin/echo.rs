//! A TCP echo server, one thread per core.

use clap::Parser;
use ringfence::io::progress_timeout;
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
        let (pool, progress) = (connection.pool(), stream.as_ref().progress());
        // A client that is slowly reading what has piled up for it is not idle.
        progress_timeout(flags.idle_timeout, move || progress.total(), async move {
            loop {
                // `while let` would keep its temporary in every connection's future.
                let Some(buf) = stream.recv(pool).await? else { return Ok(()) };
                stream.send_all(buf).await?;
            }
        })
        .await
    })
}
