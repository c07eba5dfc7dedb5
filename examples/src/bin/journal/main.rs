//! A replicated append-only log, which loses no record that it has acknowledged.
//!
//! The leader is the one that is given replicas. It syncs a record before it sends it on, so each
//! follower holds a first part of the leader's log, and nothing ever has to be undone.

mod api;
mod durable;
mod format;
mod replica;
mod store;
mod writer;

use api::Settings;
use clap::Parser;
use clap::error::ErrorKind;
use ringfence_examples::{ServerFlags, duration, finish, host_and_port};
use ringfence_net::Stopped;
use ringfence_net::http::HttpServer;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

/// An append-only log. POST /records stores up to 1 MiB, and answers with the record's number once a
/// majority has synced it. GET /records/N returns it.
#[derive(Parser)]
#[command(name = "journal")]
#[command(mut_arg("idle_timeout", |timeout| timeout.default_value("60s")))]
struct Flags {
    /// The directory for its files, which is created if it is missing
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,

    /// A follower: another journal, started with no --replica of its own; repeat for more
    #[arg(long = "replica", value_name = "ADDR", value_parser = host_and_port)]
    replicas: Vec<String>,

    /// How long a record waits for a majority, and how long a follower may be silent
    #[arg(long, value_name = "TIME", default_value = "5s")]
    #[arg(value_parser = duration, allow_hyphen_values = true)]
    timeout: Duration,

    #[command(flatten)]
    server: ServerFlags,
}

fn main() -> ExitCode {
    finish(serve(Flags::parse()))
}

fn serve(Flags { dir, replicas, timeout, server }: Flags) -> io::Result<Stopped> {
    if let Some(twice) = (0..replicas.len()).find(|&at| replicas[..at].contains(&replicas[at])) {
        let message = format!("--replica {} is given twice: name each once\n", replicas[twice]);
        clap::Error::raw(ErrorKind::ValueValidation, message).exit();
    }
    let idle = server.idle_timeout;
    let http = HttpServer::new().header_timeout(idle).send_timeout(idle);
    api::serve(server.start()?, http, &Settings { dir, replicas, timeout })
}
