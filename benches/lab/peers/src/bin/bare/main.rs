//! The floor: the benchmarks on a bare io_uring, with no runtime.

mod echo;
mod stop;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Serve echo.
    Echo(lab::server::Flags),
    /// Answer the `stop` jobs on standard input.
    Micro,
}

fn main() -> Result<()> {
    let command = Command::parse();
    let descriptor_limit = lab::process::raise_descriptor_limit()?;
    match command {
        Command::Echo(flags) => echo::serve(flags, descriptor_limit),
        Command::Micro => stop::serve(),
    }
}
