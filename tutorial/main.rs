//! Runs the step of the tutorial that the variable `STEP` names.

use std::process::ExitCode;

include!(concat!(env!("OUT_DIR"), "/steps.rs"));

fn main() -> ExitCode {
    std::env::var("STEP").ok().and_then(|step| run(&step)).unwrap_or_else(|| {
        eprintln!("set STEP to the number of a step in docs/tutorial.md");
        ExitCode::FAILURE
    })
}
