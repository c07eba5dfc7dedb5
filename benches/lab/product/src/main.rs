//! The benchmarks on ringfence. Echo, the proxy and `/hello` are measured on the examples.

mod allocations;
mod fan_out;
mod growth;
mod micro;
mod race;
mod soak;

use anyhow::Result;
use clap::Parser;
use ringfence::Runtime;

#[derive(Parser)]
enum Command {
    /// Answer the jobs on standard input.
    Micro,
    /// Race a timeout against I/O.
    Race(lab::race::Flags),
    /// Be the service in the overload benchmark.
    FanOut(lab::overload::Flags),
    /// Measure one kind of work at one size.
    Growth { work: growth::Work, size: usize },
    /// Race timeouts against I/O on many connections, for a long time.
    Soak {
        #[arg(long, value_parser = clap::value_parser!(u64).range(soak::REPORTS..))]
        races: u64,
    },
}

fn main() -> Result<()> {
    let command = Command::parse();
    lab::process::raise_descriptor_limit()?;
    match command {
        Command::Micro => Runtime::new()?.block_on(micro::serve()),
        Command::Race(flags) => Runtime::new()?.block_on(race::run(flags)),
        Command::FanOut(flags) => Runtime::new()?.block_on(fan_out::serve(flags)),
        Command::Growth { work, size } => growth::run(work, size),
        Command::Soak { races } => Runtime::new()?.block_on(soak::run(races)),
    }
}
