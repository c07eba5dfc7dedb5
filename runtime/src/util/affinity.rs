//! Starting threads, and which CPUs they may run on.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use std::cell::Cell;
use std::{io, thread};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// What a thread could use before it was pinned.
#[derive(Clone, Copy)]
struct Unpinned {
    cpus: CpuSet,
    parallelism: usize,
}

thread_local! {
    static BEFORE_PINNING: Cell<Option<Unpinned>> = const { Cell::new(None) };
}

/// How many CPUs the calling thread could keep busy, but for its pin.
pub(crate) fn parallelism() -> usize {
    let ask = || thread::available_parallelism().map_or(1, usize::from);
    BEFORE_PINNING.get().map_or_else(ask, |before| before.parallelism)
}

/// The CPUs that the calling thread may run on, but for its pin.
pub(crate) fn allowed() -> io::Result<impl Iterator<Item = usize>> {
    let allowed = BEFORE_PINNING
        .get()
        .map_or_else(|| sched_getaffinity(THIS_THREAD), |before| Ok(before.cpus))?;
    Ok((0..CpuSet::count()).filter(move |&cpu| allowed.is_set(cpu) == Ok(true)))
}

pub(crate) fn pin_to(cpu: usize) -> io::Result<()> {
    let before = Unpinned { cpus: sched_getaffinity(THIS_THREAD)?, parallelism: parallelism() };
    BEFORE_PINNING.set(Some(before));
    let mut set = CpuSet::new();
    set.set(cpu)?;
    sched_setaffinity(THIS_THREAD, &set).map_err(|error| {
        io::Error::other(format!("cannot pin a core to CPU {cpu} ({error}): turn pinning off"))
    })
}

/// A new thread inherits its parent's pin. This returns what it must call to shed that.
pub(crate) fn unpinner() -> impl Fn() + Send + Sync {
    let before = BEFORE_PINNING.get();
    move || {
        // It fails only if all those CPUs were taken away, and then the kernel has chosen others.
        let _ = before.map(|before| sched_setaffinity(THIS_THREAD, &before.cpus));
    }
}

/// Starts a thread that does not share the caller's pin.
pub(crate) fn spawn_unpinned(name: &str, main: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let unpin = unpinner();
    let spawned = thread::Builder::new().name(name.replace('\0', "")).spawn(move || {
        unpin();
        main();
    });
    spawned.map(drop).map_err(no_thread)
}

/// Adds the remedy to an error from starting a thread. At a limit its kind is `WouldBlock`.
pub(crate) fn no_thread(error: io::Error) -> io::Error {
    let remedy = "raise `ulimit -u` or the cgroup's `pids.max`";
    io::Error::new(error.kind(), format!("cannot start a thread ({error}): {remedy}"))
}
