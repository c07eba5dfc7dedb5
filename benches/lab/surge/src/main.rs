//! The service that `lab::surge` describes.

mod on_ringfence;
mod on_tokio;

use clap::Parser;
use lab::surge::Flags;

#[derive(Parser)]
enum Command {
    /// With every setting at its default.
    Ringfence(Flags),
    /// On the work-stealing runtime.
    Tokio {
        #[command(flatten)]
        flags: Flags,
        /// Refuse a request at once while this many others are being served.
        #[arg(long)]
        limit: Option<usize>,
    },
}

fn main() -> anyhow::Result<()> {
    lab::process::raise_descriptor_limit()?;
    match Command::parse() {
        Command::Ringfence(flags) => on_ringfence::serve(flags),
        Command::Tokio { flags, limit } => on_tokio::serve(flags, limit),
    }
}
