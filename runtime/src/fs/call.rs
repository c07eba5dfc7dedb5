//! Running a call on a file: in the driver if that can, and otherwise on a thread.

use crate::blocking::ThreadPool;
use crate::context::{Core, op};
use crate::driver::{FileCall, Request};
use crate::time::sleep;
use nix::fcntl::{self, OFlag};
use nix::sys::stat::Mode;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

/// Apart from other blocking jobs, so that neither kind queues behind the other.
static THREADS: ThreadPool = ThreadPool::new("ringfence-fs", 64);

/// The time between two attempts to open a file on which another process has a lease.
const LEASE_PAUSE: Duration = Duration::from_millis(10);

/// Makes a blocking call on a thread. Its scope waits for it.
pub(super) async fn on_thread<T: Send + 'static>(
    name: &'static str,
    mut call: impl FnMut() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    Core::require_real("files")?;
    let job = THREADS.run(name, move |stop| {
        loop {
            match call() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => stop.check()?,
                outcome => return outcome,
            }
        }
    });
    job.await?
}

/// Returns the call with what it brought, and the count of a read or a write.
pub(super) async fn run(call: FileCall) -> io::Result<(FileCall, usize)> {
    Core::require_real("files")?;
    let core = Core::current();
    if !core.driver().has_files() {
        return run_on_thread(call).await;
    }
    let (Request::File(call), outcome) = op::run(&core, Request::File(Box::new(call))).await?
    else {
        unreachable!("a request keeps its kind")
    };
    match outcome {
        // Nobody cancelled it: that is the kernel's answer when it cannot start a worker thread.
        // One of ours makes the call, or else fails to start with the true cause.
        Err(error) if error.raw_os_error() == Some(libc::ECANCELED) => run_on_thread(*call).await,
        outcome => Ok((*call, outcome?)),
    }
}

/// Like [`run`], as one blocking system call.
pub(super) async fn run_on_thread(call: FileCall) -> io::Result<(FileCall, usize)> {
    Box::pin(emulate(call)).await
}

/// Buffers never leave their core, so the thread works on a copy.
async fn emulate(mut call: FileCall) -> io::Result<(FileCall, usize)> {
    let name = call.name();
    let count = match &mut call {
        FileCall::Open { path, flags, mode, opened } => {
            let may_wait = *flags & libc::O_NONBLOCK == 0;
            // Nothing could cancel a thread that waits for a FIFO's other end, or for a lease.
            let flags = OFlag::from_bits_retain(*flags) | OFlag::O_NONBLOCK;
            let (path, mode) = (path.clone(), Mode::from_bits_truncate(*mode));
            let open = move || Ok(fcntl::open(path.as_c_str(), flags, mode)?.into());
            *opened = Some(loop {
                match on_thread(name, open.clone()).await {
                    // The holder of a lease has been told to give it up.
                    Err(error) if may_wait && error.raw_os_error() == Some(libc::EWOULDBLOCK) => {
                        sleep(LEASE_PAUSE).await?;
                    }
                    outcome => break outcome?,
                }
            });
            0
        }
        FileCall::Read { file, offset, into, len } => {
            let (file, offset, len) = (file.clone(), *offset, *len);
            let read = move || {
                let mut bytes = vec![0; len];
                let count = file.read_at(&mut bytes, offset)?;
                bytes.truncate(count);
                Ok(bytes)
            };
            into.append(&on_thread(name, read).await?)
        }
        FileCall::Write { file, offset, bytes } => {
            let (file, offset, bytes) = (file.clone(), *offset, bytes.to_vec());
            on_thread(name, move || file.write_at(&bytes, offset)).await?
        }
        FileCall::Sync { file, data_only } => {
            let (file, data_only) = (file.clone(), *data_only);
            let sync = move || if data_only { file.sync_data() } else { file.sync_all() };
            on_thread(name, sync).await?;
            0
        }
    };
    Ok((call, count))
}
