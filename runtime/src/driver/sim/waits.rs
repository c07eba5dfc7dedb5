//! What the tasks of each host wait for, to explain a run that cannot go on or has failed.

use super::{HostId, TEST_HOST, Thread, World};
use crate::driver::Tick;
use std::cell::RefCell;
use std::io::{self, Write};
use std::rc::Weak;
use std::time::Duration;

/// A run may hang once it has taken this long by both the real clock and its own.
const LONG_IN_REALITY: Duration = Duration::from_secs(5);
const LONG_IN_SIMULATION: Duration = Duration::from_hours(1);

/// A runtime. It is asked from the test's thread while its own is suspended, so it runs no user code.
pub(crate) trait Waits {
    /// The path of each innermost wait.
    fn waits(&self) -> Vec<Vec<&'static str>>;
}

/// Those of one program.
#[derive(Default)]
struct Runtimes(RefCell<Vec<Weak<dyn Waits>>>);

impl Thread {
    pub(crate) fn add_runtime(&self, runtime: Weak<dyn Waits>) {
        let runtimes = self.global::<Runtimes>();
        runtimes.0.borrow_mut().retain(|other| other.strong_count() > 0);
        runtimes.0.borrow_mut().push(runtime);
    }
}

impl World {
    /// A line for each path, each after a line break.
    fn waits_on(&self, host: HostId) -> String {
        let runtimes = self.global_of::<Runtimes>(host).unwrap_or_default();
        let runtimes = runtimes.0.borrow();
        let paths = runtimes.iter().filter_map(Weak::upgrade).flat_map(|runtime| runtime.waits());
        let mut paths = Vec::from_iter(paths);
        paths.sort();
        let line = |same: &[Vec<&str>]| {
            let path = same[0].join("/").replace(char::is_control, " ");
            match same.len() {
                1 => format!("\n  /{path}"),
                count => format!("\n  /{path} ({count} times)"),
            }
        };
        paths.chunk_by(Vec::eq).map(line).collect()
    }

    /// The same for each host but the test's, under its name.
    fn waits_on_other_hosts(&self) -> String {
        let part = |host| {
            let state = if self.is_paused(host) { ", which is paused" } else { "" };
            let (name, waits) = (self.name(host), self.waits_on(host));
            (!waits.is_empty()).then(|| format!("\non the host `{name}`{state}:{waits}"))
        };
        self.other_hosts().into_iter().filter_map(part).collect()
    }

    fn all_waits(&self) -> String {
        self.waits_on(TEST_HOST) + &self.waits_on_other_hosts()
    }

    /// Fails the test, once every thread waits and nothing is due.
    pub(crate) fn deadlock(&self) -> ! {
        self.is_deadlocked.set(true);
        panic!("deadlock: nothing can wake these any more:{}", self.all_waits())
    }

    /// Keeps what the hosts wait for as the test fails, unless its panic has said that.
    pub(super) fn keep_waits(&self) {
        if !self.is_deadlocked.get() {
            self.session.waits.replace(self.waits_on_other_hosts());
        }
    }

    /// A timer that repeats keeps a stuck run going for ever. That cannot be told from a long test,
    /// so this only says, once, what waits.
    pub(super) fn warn_if_long(&self) {
        let simulated = self.now.get().since(Tick::default());
        if simulated >= LONG_IN_SIMULATION
            && self.jumps.get().is_multiple_of(256)
            && self.epoch.elapsed() >= LONG_IN_REALITY
            && !self.session.is_quiet
            && !self.has_warned.replace(true)
        {
            let (seed, seconds, waits) = (self.seed, simulated.as_secs(), self.all_waits());
            let text = format!(
                "ringfence: seed {seed} is still running after {seconds} simulated seconds. \
                 If it hangs, look at these waits:{waits}\n"
            );
            // The test harness would hold `eprint!` back until the test ends.
            let _ = io::stderr().write_all(text.as_bytes());
        }
    }
}
