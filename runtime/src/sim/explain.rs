//! What is printed for a seed that fails, and finding the faults that it needs to fail.

use super::seeds::{FAULTS_VARIABLE, SEED_VARIABLE, attempt};
use crate::driver::sim::{Detail, Session};
use std::panic;
use std::rc::Rc;
use std::sync::Once;

/// How often a seed is run again with fewer faults.
const MOST_ATTEMPTS: usize = 500;

/// Every pair of faults is tried, if there are no more faults than this.
const MOST_FOR_PAIRS: usize = 20;

/// `failed` is the session in which `test` has just panicked.
pub(super) fn explain(
    seed: u64,
    failed: &Rc<Session>,
    detail: Detail,
    test: &mut dyn FnMut(),
) -> String {
    let alone = format!("{SEED_VARIABLE}={seed}");
    let mut text = format!("seed {seed} failed: run it alone with {alone}\n");
    let (faults, mut shown) = (failed.faults.borrow(), failed.clone());
    let kept = Vec::from_iter((1..=faults.len()).filter(|&number| failed.keeps_fault(number)));
    if !kept.is_empty() {
        text += "its faults:\n";
        text.extend(kept.iter().map(|number| format!("{number:>4}. {}\n", faults[number - 1])));
    }
    if !kept.is_empty() && failed.only_faults.is_none() {
        match Shrinker::new(&kept, detail, test).map(Shrinker::shrink) {
            None => text += "it did not fail again: find out why with `sim::check_replay`\n",
            Some((needed, session)) => {
                let list = Vec::from_iter(needed.iter().map(usize::to_string)).join(",");
                let (list, count) = (if needed.is_empty() { "none" } else { &list }, needed.len());
                text += &format!(
                    "it fails at the same place with {count} of them: {alone} {FAULTS_VARIABLE}={list}\n"
                );
                shown = session;
            }
        }
    }
    if !shown.waits.borrow().is_empty() {
        text += &format!("what still waited at its end:{}\n", shown.waits.borrow());
    }
    if let Some(lines) = shown.timelines.borrow().last().and_then(|timeline| timeline.print()) {
        text += "the timeline of that run, with its last calls:\n";
        text += &lines;
    }
    text
}

struct Shrinker<'a> {
    test: &'a mut dyn FnMut(),
    detail: Detail,
    /// Where the test panics. A run that panics elsewhere has found something else.
    place: Option<String>,
    /// The fewest faults that have failed so far, and their run.
    best: (Vec<usize>, Rc<Session>),
    attempts_left: usize,
}

impl<'a> Shrinker<'a> {
    /// `None` if the test does not fail again with all of `faults`.
    fn new(faults: &[usize], detail: Detail, test: &'a mut dyn FnMut()) -> Option<Shrinker<'a>> {
        let session = fail_quietly(faults, detail, test)?;
        let (place, best) = (session.panicked_at.take(), (faults.to_vec(), session));
        Some(Shrinker { test, detail, place, best, attempts_left: MOST_ATTEMPTS })
    }

    fn fails_with(&mut self, faults: Vec<usize>) -> bool {
        if self.attempts_left == 0 || faults.len() >= self.best.0.len() {
            return false;
        }
        self.attempts_left -= 1;
        let failed = fail_quietly(&faults, self.detail, self.test);
        let same = failed.filter(|session| session.panicked_at.take() == self.place);
        same.map(|session| self.best = (faults, session)).is_some()
    }

    /// Leaving a fault out changes all that comes after it. So a few faults can fail where more do
    /// not, and the smallest sets are tried first.
    fn shrink(mut self) -> (Vec<usize>, Rc<Session>) {
        let all = self.best.0.clone();
        let singles = all.iter().map(|&one| vec![one]);
        let paired = if all.len() <= MOST_FOR_PAIRS { &all[..] } else { &[] };
        let pairs = (0..paired.len())
            .flat_map(|at| paired[..at].iter().map(move |&other| vec![other, paired[at]]));
        if [vec![]]
            .into_iter()
            .chain(singles)
            .take(MOST_ATTEMPTS / 5)
            .chain(pairs)
            .any(|it| self.fails_with(it))
        {
            return self.best;
        }
        let mut width = all.len().div_ceil(2);
        loop {
            let faults = self.best.0.clone();
            let without =
                |part: &[usize]| faults.iter().filter(|it| !part.contains(it)).copied().collect();
            // Later faults first, since the run stays the same until they would have begun.
            match faults.rchunks(width).any(|part| self.fails_with(without(part))) {
                true => {}
                false if width == 1 => return self.best,
                false => width = width.div_ceil(2),
            }
        }
    }
}

/// Runs the test with only these faults, and returns its session if it panics. The panic is not printed.
fn fail_quietly(faults: &[usize], detail: Detail, test: &mut dyn FnMut()) -> Option<Rc<Session>> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let others = panic::take_hook();
        panic::set_hook(Box::new(move |panic| match Session::current().filter(|it| it.is_quiet) {
            Some(session) => {
                let place = panic.location().map(ToString::to_string);
                session.panicked_at.set(session.panicked_at.take().or(place));
            }
            None => others(panic),
        }));
    });
    let only_faults = Some(faults.to_vec());
    let (session, ended) =
        attempt(Session { only_faults, detail, is_quiet: true, ..Session::default() }, test);
    ended.is_err().then_some(session)
}
