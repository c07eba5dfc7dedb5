//! Makes a module of each program in the tutorial, so that the page is their only source.

use std::path::Path;
use std::{env, fs, io};

const PAGE: &str = "../docs/tutorial.md";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={PAGE}");
    let page = fs::read_to_string(PAGE)?;
    let programs = page.split("```rust\n").skip(1).filter_map(|rest| rest.split("```").next());
    let (mut modules, mut starts) = (String::new(), String::new());
    for (step, program) in (1..).zip(programs) {
        let start = "pub(crate) fn start() -> anyhow::Result<()> { main() }";
        modules += &format!("mod step{step} {{\n{program}\n{start}\n}}\n");
        starts += &format!("step{step}::start, ");
    }
    let list = format!("const STEPS: &[fn() -> anyhow::Result<()>] = &[{starts}];");
    let folder = env::var("OUT_DIR").map_err(io::Error::other)?;
    fs::write(Path::new(&folder).join("steps.rs"), modules + &list)
}
