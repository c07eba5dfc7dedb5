//! `journal`, as processes and in the simulator. `RINGFENCE_SEEDS` and `RINGFENCE_KILLS` raise the counts.

// The program's own code, but for `durable`, which wraps the original.
#[path = "../../src/bin/journal/api.rs"]
mod api;
#[path = "../../src/bin/journal/format.rs"]
mod format;
#[path = "../../src/bin/journal/durable.rs"]
mod original;
#[path = "../../src/bin/journal/replica.rs"]
mod replica;
#[path = "../../src/bin/journal/store.rs"]
mod store;
#[path = "../../src/bin/journal/writer.rs"]
mod writer;

mod client;
mod durable;
mod processes;
mod simulated;

fn count(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |count| count.parse().expect(variable))
}
