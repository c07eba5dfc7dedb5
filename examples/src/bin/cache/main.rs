//! A cache that speaks the Redis protocol, with its keys sharded across cores.

mod backlog;
mod batch;
mod blocks;
mod command;
mod lane;
mod protocol;
mod session;
mod shards;
mod store;

use batch::Spares;
use clap::Parser;
use ringfence_examples::{ServerFlags, finish};
use ringfence_net::Stopped;
use session::Service;
use shards::{Router, Shard};
use std::io;
use std::num::NonZeroU32;
use std::process::ExitCode;
use std::sync::{LazyLock, Mutex};

#[derive(Parser)]
#[command(name = "cache", about = "Keeps values in memory, for Redis clients")]
#[command(mut_arg("listen", |flag| flag.default_value("127.0.0.1:6379")))]
#[command(mut_arg("idle_timeout", |flag| flag.default_value("5m")))]
#[command(mut_arg("max_connections", |flag| flag.default_value("10000")))]
struct Flags {
    /// Room for keys and values, split evenly between the cores; past it, SET is refused
    #[arg(long, value_name = "MIB", default_value = "256", allow_hyphen_values = true)]
    max_memory: NonZeroU32,

    #[command(flatten)]
    server: ServerFlags,
}

fn main() -> ExitCode {
    finish(serve(&Flags::parse()))
}

fn serve(flags: &Flags) -> io::Result<Stopped> {
    let room = u64::from(flags.max_memory.get()) << 20;
    // The first core to start makes a shard for each, and each takes one.
    let unclaimed =
        LazyLock::new(|| Mutex::new(Shard::all(ringfence::core_count().unwrap(), room)));
    flags.server.start()?.serve_with(async |acceptor, service| {
        let (shard, routes) = unclaimed.lock().unwrap().pop().unwrap();
        let home = shard.number;
        // Not a background child: other cores' connections need it after this core's have ended.
        // It ends when every core has dropped its routes.
        service.spawn("shard", shard.serve());
        let (router, idle) = (Router { routes, home }, flags.server.idle_timeout);
        let cache = Service { router, spares: Spares::default(), idle };
        acceptor.serve(async |stream, connection| cache.serve(stream, connection).await).await
    })
}
