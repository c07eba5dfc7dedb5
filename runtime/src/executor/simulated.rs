//! Starting the cores of a simulated host.

use super::{Builder, Runtime};
use crate::driver::sim::{Scoped, Thread};
use crate::remote::group::set_core_index;
use crate::util::lock;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

/// How often a thread looks whether all cores have been built.
const LOOK_AGAIN: Duration = Duration::from_micros(10);

/// Starts `count` cores. If all have started, it runs `main` on each and `meanwhile` on the caller.
pub(super) fn on_each_core<T: Send>(
    caller: &Thread,
    settings: &Builder,
    count: usize,
    main: impl Fn(usize, Runtime) -> T + Sync,
    meanwhile: impl FnOnce(),
) -> io::Result<Vec<T>> {
    // How many cores have been built, or the first error.
    let built = Mutex::new(io::Result::Ok(0));
    let have_all_started = |thread: &Thread| {
        while lock(&built).as_ref().is_ok_and(|&built| built < count) {
            thread.spend(LOOK_AGAIN);
        }
        lock(&built).is_ok()
    };
    let core = |index| {
        set_core_index(index);
        let runtime = settings.build().map_err(|error| *lock(&built) = Err(error)).ok()?;
        lock(&built).iter_mut().for_each(|built| *built += 1);
        have_all_started(&Thread::current()?).then(|| main(index, runtime))
    };
    let mut results = Vec::from_iter((0..count).map(|_| None));
    let threads = results.iter_mut().enumerate().map(|(index, result)| -> Scoped<'_> {
        let core = &core;
        (format!("ringfence-{index}"), Box::new(move || *result = core(index)))
    });
    caller.run_scoped(threads.collect(), || _ = have_all_started(caller).then(meanwhile));
    built.into_inner().expect("nothing panics under this lock")?;
    Ok(results.into_iter().flatten().collect())
}
