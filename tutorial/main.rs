//! Runs the step of the tutorial that the variable `STEP` names.

use anyhow::Context;

include!(concat!(env!("OUT_DIR"), "/steps.rs"));

fn main() -> anyhow::Result<()> {
    let index =
        std::env::var("STEP").ok().and_then(|step| step.parse::<usize>().ok()?.checked_sub(1));
    let start = index.and_then(|index| STEPS.get(index));
    start.context("set STEP to the number of a step in docs/tutorial.md")?()
}
