//! A TCP proxy, one thread per core.

use clap::Parser;
use ringfence::time::timeout;
use ringfence_examples::{ServerFlags, duration, finish, host_and_port};
use ringfence_net::{Stopped, TcpOptions, copy_both_ways};
use std::io;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

#[derive(Parser)]
#[command(name = "proxy", about = "Relays each TCP connection to an upstream server")]
#[command(mut_arg("listen", |listen| listen.default_value("127.0.0.1:7001")))]
struct Flags {
    /// Where to relay to; a name is looked up for each connection
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port, allow_hyphen_values = true)]
    upstream: String,

    /// Give up on looking up and connecting to the upstream after this long
    #[arg(long, value_name = "TIME", default_value = "5s")]
    #[arg(value_parser = duration, allow_hyphen_values = true)]
    connect_timeout: Duration,

    #[command(flatten)]
    server: ServerFlags,
}

fn main() -> ExitCode {
    finish(serve(&Flags::parse()))
}

fn serve(flags: &Flags) -> io::Result<Stopped> {
    let was_down = AtomicBool::new(false);
    let connect = async || {
        let options = TcpOptions::new().nodelay(true);
        let result = timeout(flags.connect_timeout, options.connect(&*flags.upstream)).await;
        // One line for each outage, so that clients cannot flood the log.
        if let (false, Err(error)) = (was_down.swap(result.is_err(), Relaxed), &result) {
            log::warn!("cannot reach {}: {error}", flags.upstream);
        }
        result
    };
    flags.server.start_with_upstreams(1)?.serve(async |client, connection| {
        let pool = connection.pool();
        // If nothing is relayed, the client must not take that for an empty answer.
        client.as_ref().reset_on_drop();
        // Boxed, so that a connection does not keep the room for this once it is through.
        let upstream = Box::pin(connect()).await?;
        copy_both_ways(&client, &upstream, pool, flags.server.idle_timeout).await?;
        Ok(())
    })
}
