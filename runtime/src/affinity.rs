//! Which CPUs a thread may run on.

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use std::cell::Cell;
use std::io;

const THIS_THREAD: Pid = Pid::from_raw(0);

thread_local! {
    static BEFORE_PINNING: Cell<Option<CpuSet>> = const { Cell::new(None) };
}

/// The CPUs that the calling thread may run on.
pub(crate) fn allowed() -> io::Result<impl Iterator<Item = usize>> {
    let allowed = sched_getaffinity(THIS_THREAD)?;
    Ok((0..CpuSet::count()).filter(move |&cpu| allowed.is_set(cpu) == Ok(true)))
}

pub(crate) fn pin_to(cpu: usize) -> io::Result<()> {
    BEFORE_PINNING.set(Some(sched_getaffinity(THIS_THREAD)?));
    let mut set = CpuSet::new();
    set.set(cpu)?;
    sched_setaffinity(THIS_THREAD, &set).map_err(|error| {
        io::Error::other(format!("cannot pin a core to CPU {cpu} ({error}): turn pinning off"))
    })
}

/// A new thread inherits its parent's pin. This returns what it must call to shed that.
pub(crate) fn unpinner() -> impl FnOnce() + Send {
    let before = BEFORE_PINNING.get();
    move || {
        // It fails only if all those CPUs were taken away, and then the kernel has chosen others.
        let _ = before.map(|set| sched_setaffinity(THIS_THREAD, &set));
    }
}
