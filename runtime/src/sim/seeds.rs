//! Running a test once for each seed.

use super::explain::explain;
use crate::driver::sim::{Detail, Session};
use crate::executor::Runtime;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::{env, thread};

pub(super) const SEED_VARIABLE: &str = "RINGFENCE_SEED";
pub(super) const FAULTS_VARIABLE: &str = "RINGFENCE_FAULTS";
const REPLAY_VARIABLE: &str = "RINGFENCE_CHECK_REPLAY";

/// Runs `test` on a new simulated runtime for each seed, as [`for_each_seed`] does. A run ends when
/// `test` returns, whatever its hosts are doing.
///
/// # Panics
/// As `for_each_seed`, and if a run deadlocks or a host fails.
#[track_caller]
pub fn run(seeds: impl IntoIterator<Item = u64>, test: impl AsyncFnMut()) {
    for_each_seed(seeds, on_a_runtime(test));
}

/// Like [`run`], but runs each seed twice and compares the runs, step by step. With the environment
/// variable `RINGFENCE_CHECK_REPLAY` set to 1, `run` and [`for_each_seed`] do that too.
///
/// ```should_panic
/// use ringfence::sim;
/// use std::collections::HashSet;
///
/// sim::check_replay(0..10, async || HashSet::<u32>::from_iter(0..100).iter().for_each(sim::note));
/// ```
///
/// # Panics
/// As `run`, and with the first step at which two runs differ.
#[track_caller]
pub fn check_replay(seeds: impl IntoIterator<Item = u64>, test: impl AsyncFnMut()) {
    run_seeds(seeds, true, &mut on_a_runtime(test));
}

/// Calls `test` with each seed, to pass to [`Builder::simulate`](crate::Builder::simulate).
///
/// If it panics, the seed is printed. If the run had hosts, so are their waiting tasks and a timeline.
/// If the seed chose [`Faults`](super::Faults), `test` is first called again, up to 500 times, to find
/// those that matter.
///
/// If the environment variable `RINGFENCE_SEED` is set and not empty, that seed is run instead of
/// `seeds`. `RINGFENCE_FAULTS` then names the faults to keep, as in `2,5`.
///
/// # Panics
/// If `test` does, if there are no seeds, or if one of the variables is malformed.
#[track_caller]
pub fn for_each_seed(seeds: impl IntoIterator<Item = u64>, mut test: impl FnMut(u64)) {
    let parse =
        |text: &str| [("0", false), ("1", true)].iter().find(|it| it.0 == text).map(|it| it.1);
    let runs_twice = variable(REPLAY_VARIABLE, "give 1 or 0", parse);
    run_seeds(seeds, runs_twice == Some(true), &mut test);
}

fn on_a_runtime(mut test: impl AsyncFnMut()) -> impl FnMut(u64) {
    move |seed| {
        let runtime = Runtime::builder().simulate(seed).build();
        runtime.expect("a simulated runtime could not be made").block_on(test());
    }
}

#[track_caller]
fn variable<T>(name: &str, remedy: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let text = env::var_os(name).filter(|text| !text.is_empty())?;
    let value = text.to_str().and_then(parse);
    assert!(value.is_some(), "{name} is {text:?}: {remedy}, or unset it");
    value
}

#[track_caller]
fn run_seeds(seeds: impl IntoIterator<Item = u64>, runs_twice: bool, test: &mut dyn FnMut(u64)) {
    let alone = variable(SEED_VARIABLE, "give a whole number", |text| text.parse().ok());
    let only_faults = variable(FAULTS_VARIABLE, "give numbers such as 2,5, or `none`", |text| {
        text.split(',')
            .filter(|_| text != "none")
            .map(|it| it.parse().ok())
            .collect::<Option<Vec<_>>>()
    });
    assert!(
        alone.is_some() || only_faults.is_none(),
        "{FAULTS_VARIABLE} names the faults of one seed: set {SEED_VARIABLE} too, or unset it"
    );
    let shown = if alone.is_some() { Detail::Long } else { Detail::Brief };
    let mut run = |seed, detail| {
        let session = Session { only_faults: only_faults.clone(), detail, ..Session::default() };
        let (session, ended) = attempt(session, &mut || test(seed));
        if let Err(panic) = ended {
            eprint!("{}", explain(seed, &session, shown, &mut || test(seed)));
            panic::resume_unwind(panic);
        }
        session
    };
    let mut seeds = seeds.into_iter().peekable();
    let mut check = |seed| match runs_twice {
        true => compare(seed, &run(seed, Detail::Complete), &run(seed, Detail::Complete)),
        false => drop(run(seed, shown)),
    };
    if let Some(seed) = alone {
        return check(seed);
    }
    assert!(seeds.peek().is_some(), "nothing would be tested: give at least one seed");
    seeds.for_each(check);
}

/// Calls `test` once, and returns the session with what that has left in it.
pub(super) fn attempt(
    session: Session,
    test: &mut dyn FnMut(),
) -> (Rc<Session>, thread::Result<()>) {
    let session = Rc::new(session);
    let _entered = session.enter();
    (session, panic::catch_unwind(AssertUnwindSafe(test)))
}

fn compare(seed: u64, first: &Session, second: &Session) {
    let (first, second) = (first.timelines.borrow(), second.timelines.borrow());
    let step = first.iter().zip(&*second).find_map(|(one, other)| one.first_difference(other));
    let count =
        || (first.len() != second.len()).then(|| "in their number of runtimes\n".to_owned());
    if let Some(difference) = step.or_else(count) {
        panic!(
            "two runs of seed {seed} differ {difference}Something outside the seed decides: look for \
             `Instant::now`, `elapsed`, the order of a default `HashMap`, tokio's `select!`, a random \
             generator, a real thread, or state that outlives a run"
        );
    }
}
