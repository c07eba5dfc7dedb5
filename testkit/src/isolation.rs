//! Tests that look at the whole process, and so cannot share it.

use std::process::Command;
use std::{env, fs, thread};

const ALONE: &str = "RINGFENCE_TEST_ALONE";

/// Runs the calling test again in a process of its own, and calls `test` there.
pub fn in_own_process(test: impl FnOnce()) {
    if env::var_os(ALONE).is_some() {
        return test();
    }
    let name = thread::current().name().expect("the harness names each test's thread").to_owned();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&name, "--exact"]).env(ALONE, "1").stderr(std::process::Stdio::inherit());
    let printed = String::from_utf8_lossy(&command.output().unwrap().stdout).into_owned();
    assert!(printed.contains("test result: ok. 1 passed"), "{printed}");
}

/// How many descriptors the process has open.
pub fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}
