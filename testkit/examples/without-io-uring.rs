//! Runs a command with io_uring refused. `scripts/without-io-uring` calls this.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

fn main() -> io::Result<()> {
    let mut words = env::args_os().skip(1);
    let program = words.next().ok_or_else(|| io::Error::other("name a command to run"))?;
    ringfence_testkit::refuse_io_uring()?;
    Err(Command::new(program).args(words).exec())
}
