//! Builds a page from two TCP backends under one budget, and shows that nothing is left running.

mod backends;
mod page;
#[cfg(test)]
mod tests;
mod wire;

use backends::{Backends, Fault};
use clap::Parser;
use clap::error::ErrorKind;
use page::{Page, build_page};
use ringfence::observe::{Observer, stats};
use ringfence::time::now;
use ringfence::{Builder, CancelHandle, Driver, Failure, Runtime, ScopeError, scope};
use ringfence_net::TcpListener;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{net, thread};

/// Builds a page from two TCP backends under one budget, and shows that nothing is left running.
///
/// Exits with 0 for a page, 1 for none and 2 for bad flags.
#[derive(Parser)]
#[command(name = "page")]
struct Args {
    /// The budget for the whole page
    #[arg(long, value_name = "TIME", default_value = "200ms")]
    #[arg(value_parser = ringfence_examples::duration, allow_hyphen_values = true)]
    timeout: Duration,
    /// What goes wrong with a required dependency
    #[arg(long, value_enum, default_value_t)]
    fault: Fault,
    /// The optional `recommendations` never answers
    #[arg(long)]
    degrade: bool,
    /// auto, io-uring or epoll [default: $RINGFENCE_DRIVER, or else auto]
    #[arg(long)]
    driver: Option<Driver>,
    /// Also write the timeline to this file, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

fn main() -> ExitCode {
    run(&Args::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run(args: &Args) -> io::Result<ExitCode> {
    ringfence_examples::log_to_stderr();
    let builder =
        args.driver.map_or_else(Runtime::builder, |driver| Runtime::builder().driver(driver));
    let trace = args.trace.as_ref().map(|path| {
        File::create(path).unwrap_or_else(|error| {
            let message = format!("cannot write --trace to {path:?}: {error}\n");
            clap::Error::raw(ErrorKind::Io, message).exit()
        })
    });
    let observer = Observer::builder().timeline(1000).build();
    let runtime = builder.clone().observer(&observer).build()?;
    let bind = || net::TcpListener::bind((net::Ipv4Addr::LOCALHOST, 0));
    let listeners = [bind()?, bind()?];
    let addresses = [listeners[0].local_addr()?, listeners[1].local_addr()?];
    let backends = Backends { fault: args.fault, degrade: args.degrade, ..Backends::default() };
    let stop = CancelHandle::new();

    // The backends have a thread of their own, so that the figures below are the page's alone.
    thread::scope(|threads| {
        let server = threads.spawn(|| serve(&builder, &backends, listeners, &stop));
        let (outcome, took, left) = runtime.block_on(async {
            let started = now();
            let outcome = build_page(addresses, args.timeout, &backends.caller).await;
            (outcome, now() - started, stats())
        });
        stop.cancel();
        server.join().map_err(|_| io::Error::other("the backends panicked"))??;

        let mut out = io::stdout().lock();
        print(&mut out, &outcome, took)?;
        let timeline = observer.timeline();
        writeln!(out, "\n{timeline}")?;
        trace.map(|mut file| file.write_all(timeline.to_json().as_bytes())).transpose()?;
        let (tasks, operations, buffers) = (left.tasks, left.operations, left.buffers);
        writeln!(out, "left: {tasks} tasks, {operations} kernel operations, {buffers} buffers")?;
        Ok(if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    })
}

fn serve(
    builder: &Builder,
    backends: &Backends,
    listeners: [net::TcpListener; 2],
    stop: &CancelHandle,
) -> io::Result<()> {
    let served = scope("until stopped").cancel_on(stop).fail_fast(async |_| {
        let [users, shop] = listeners.map(TcpListener::from_std);
        backends.serve(&[users?, shop?]).await
    });
    match builder.build()?.block_on(served) {
        Err(error) if !error.failures().is_empty() => Err(error.into()),
        _ => Ok(()),
    }
}

fn print(
    out: &mut impl Write,
    outcome: &Result<Page, ScopeError<io::Error>>,
    took: Duration,
) -> io::Result<()> {
    let took = took.as_millis();
    match outcome {
        Ok(Page { profile, orders, recommendations }) => {
            writeln!(out, "page in {took} ms")?;
            writeln!(out, "  profile: {profile}\n  orders: {orders}")?;
            match recommendations {
                Ok(recommendations) => writeln!(out, "  recommendations: {recommendations}"),
                Err(error) => writeln!(out, "  recommendations: left out ({})", error.kind()),
            }
        }
        Err(error) => {
            writeln!(out, "no page after {took} ms: {error}")?;
            let tasks = error.after_cancel().iter().map(Failure::task);
            let calls = Vec::from_iter(tasks.filter(|&task| task != "page"));
            if !calls.is_empty() {
                writeln!(out, "  required calls cancelled and joined: {}", calls.join(", "))?;
            }
            Ok(())
        }
    }
}
