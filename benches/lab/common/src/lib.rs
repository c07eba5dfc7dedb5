//! What the benchmark programs share, so that each runtime does the same work.
//!
//! Every program prints its results as one JSON object a line, which `benches/run` reads.

pub mod calls;
pub mod files;
pub mod micro;
pub mod overload;
pub mod ping_pong;
pub mod process;
pub mod race;
pub mod ring;
pub mod server;
pub mod surge;
pub mod udp;

/// Prints one result.
pub fn report(result: &impl serde::Serialize) -> anyhow::Result<()> {
    println!("{}", serde_json::to_string(result)?);
    Ok(())
}
