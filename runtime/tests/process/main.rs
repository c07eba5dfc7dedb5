//! Child processes, and the standard streams. Only processes that a test has started get signals.

mod running;
mod stdio;
mod stopping;

use ringfence::process::Command;
use std::fs;
use std::path::Path;

fn sh(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

/// Whether there is no such process, not even a zombie.
fn is_reaped(id: u32) -> bool {
    !Path::new(&format!("/proc/{id}")).exists()
}

/// Whether it has exited. An orphan is for `init` to reap.
fn has_exited(id: u32) -> bool {
    fs::read_to_string(format!("/proc/{id}/stat"))
        .map_or(true, |stat| stat.contains(") Z ") || stat.contains(") X "))
}
