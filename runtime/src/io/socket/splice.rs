//! Moving bytes from one stream to another inside the kernel, with `splice(2)`.
//!
//! The call needs a pipe in between. Bytes stay in it only within one [`step`], which never waits:
//! what the destination does not take at once goes into the source's queue, as if it had been
//! received. So one pipe serves a whole core, and a cancellation finds nothing half done (G5).
//!
//! Whatever is out of the ordinary ends the splicing, and is left to receives and sends.

use super::shared::Shared;
use crate::io::descriptor::{Interest, until_ready};
use crate::io::pipe::{read_into, without_sigpipe};
use crate::time::within;
use crate::util::OnDrop;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, splice};
use std::cell::Cell;
use std::io::{self, PipeReader, PipeWriter};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::{Rc, Weak};
use std::time::Duration;

/// Splicing begins when this much comes at once. At half of it, copying costs the same.
const BULK: usize = 64 * 1024;
/// It ends after this many steps in a row that move less than that half,
const SMALL_STEPS: u32 = 4;
/// or when nothing has come for this long, which is more than a distant sender's round trip.
const LULL: Duration = Duration::from_millis(250);
/// The most that one step moves, and so the most that it can leave in the source's queue.
const PIPE_SIZE: usize = 256 * 1024;

/// Whether to splice, now that `copied` bytes have gone through buffers of `buffer_size`.
#[inline]
pub(super) fn is_worthwhile(from: &Shared, to: &Shared, copied: usize, buffer_size: usize) -> bool {
    // A receive that did not fill its buffer left nothing behind, so asking would be in vain.
    copied >= buffer_size.min(BULK) && is_clear(from, to) && copied + unreceived(from) >= BULK
}

/// Whether bytes can go from one descriptor to the other without overtaking any. On io_uring a
/// standing receive ends by itself in bulk, at its cap, so it need not be cancelled.
fn is_clear(from: &Shared, to: &Shared) -> bool {
    (from.handle.fd().is_ok() && to.handle.fd().is_ok())
        && from.inbound.is_drained()
        && to.outbound.is_quiet()
        && to.outbound.unsent.check().is_ok()
}

/// Splices for as long as that pays.
pub(super) async fn splice_while_busy(
    from: &Shared,
    to: &Shared,
    mut on_progress: impl FnMut(),
) -> io::Result<()> {
    let (shared_pipe, mut small_steps) = (SharedPipe::of_this_core(), 0);
    while small_steps < SMALL_STEPS && is_clear(from, to) {
        let interrupted = OnDrop(|| from.interrupted.set(true));
        // Even if bytes are known to be there: the wait gives the other tasks their turn.
        let readable = until_ready(from.core(), &from.handle, Interest::Read);
        let is_readable = matches!(within(LULL, readable).await, Ok(Ok(_)));
        from.core().check()?;
        mem::forget(interrupted);

        let sent =
            if is_readable && is_clear(from, to) { step(from, to, &shared_pipe)? } else { 0 };
        if sent == 0 {
            break;
        }
        on_progress();
        small_steps = if sent < BULK / 2 { small_steps + 1 } else { 0 };
    }
    Ok(())
}

/// Moves what can go without waiting, and returns how much `to` took.
fn step(from: &Shared, to: &Shared, shared_pipe: &SharedPipe) -> io::Result<usize> {
    let (source, destination) = (from.handle.fd()?, to.handle.fd()?);
    let Some(pipe) = shared_pipe.0.take().or_else(|| Pipe::new().ok()) else { return Ok(0) };
    let len = room_to_send(to).clamp(BULK, PIPE_SIZE);
    let taken = transfer(source, pipe.writer.as_fd(), len).unwrap_or_else(|error| {
        from.inbound.recv_ended(-(error as i32));
        0
    });

    from.received.update(|count| count + taken as u64);

    let (mut sent, mut outcome) = (0, Ok(()));
    while sent < taken && outcome.is_ok() {
        let left = taken - sent;
        match without_sigpipe(left, || transfer(pipe.reader.as_fd(), destination, left)) {
            Ok(0) => break,
            Ok(count) => sent += count,
            // The kernel tells of a reset once, and a splice that has moved bytes keeps it quiet.
            Err(Errno::EPIPE) if sent > 0 => outcome = Err(Errno::ECONNRESET),
            Err(error) => outcome = Err(error),
        }
    }
    to.handle.sent.set(to.handle.sent.get() + sent as u64);

    let mut left = taken - sent;
    while left > 0 {
        let mut block = from.core().arena.take();
        left -= read_into(pipe.reader.as_fd(), &mut block)?;
        from.inbound.received(block);
    }
    shared_pipe.0.set(Some(pipe));
    outcome.inspect_err(|&error| to.inbound.note_if_broken(-(error as i32)))?;
    Ok(sent)
}

/// One `splice`. An error is the connection's: a call that would block or is refused moves nothing.
fn transfer(from: BorrowedFd<'_>, to: BorrowedFd<'_>, len: usize) -> Result<usize, Errno> {
    use Errno::{EAGAIN, EINTR, EINVAL, ENOMEM, ENOSYS, EOPNOTSUPP, EPERM};
    match splice(from, None, to, None, len, SpliceFFlags::SPLICE_F_NONBLOCK) {
        Err(EAGAIN | EINTR | EINVAL | ENOMEM | ENOSYS | EOPNOTSUPP | EPERM) => Ok(0),
        outcome => outcome,
    }
}

/// How many bytes wait in the kernel to be received, or 0 if it cannot say.
fn unreceived(socket: &Shared) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: on a socket this request writes one `int`.
    unsafe { libc::ioctl(socket.handle.raw(), libc::FIONREAD, &raw mut count) };
    count.try_into().unwrap_or(0)
}

/// About how much a send would take now, or 0 if the kernel cannot say. Taking no more than this
/// from the source keeps the bytes for a slow reader out of the process's memory.
fn room_to_send(socket: &Shared) -> usize {
    let mut memory = [0_u32; libc::SK_MEMINFO_WMEM_QUEUED as usize + 1];
    let mut len = size_of_val(&memory) as libc::socklen_t;
    let (fd, into) = (socket.handle.raw(), memory.as_mut_ptr().cast());
    // SAFETY: the call writes at most `len` bytes, which is the size of the array.
    unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, into, &raw mut len) };
    // TCP counts what it holds in the one, and a Unix socket in the other.
    let [limit, queued, allocated] =
        [libc::SK_MEMINFO_SNDBUF, libc::SK_MEMINFO_WMEM_QUEUED, libc::SK_MEMINFO_WMEM_ALLOC]
            .map(|field| memory[field as usize] as usize);
    limit.saturating_sub(queued.max(allocated))
}

struct Pipe {
    reader: PipeReader,
    writer: PipeWriter,
}

impl Pipe {
    /// Fails if the process is out of descriptors, or the user out of pages for pipes.
    fn new() -> io::Result<Pipe> {
        let (reader, writer) = io::pipe()?;
        fcntl(&writer, FcntlArg::F_SETPIPE_SZ(PIPE_SIZE as i32))?;
        Ok(Pipe { reader, writer })
    }
}

/// Where a core's pipe lies between steps. It is put back only when it is empty, so no stream can
/// get another's bytes. The streams that are splicing share it, and the last to stop closes it.
#[derive(Default)]
struct SharedPipe(Cell<Option<Pipe>>);

impl SharedPipe {
    fn of_this_core() -> Rc<SharedPipe> {
        thread_local!(static SHELF: Cell<Weak<SharedPipe>> = const { Cell::new(Weak::new()) });
        let shared = SHELF.try_with(|known| {
            let shared_pipe = known.take().upgrade().unwrap_or_default();
            known.set(Rc::downgrade(&shared_pipe));
            shared_pipe
        });
        // While the thread's locals are being destroyed, a stream may have a pipe to itself.
        shared.unwrap_or_default()
    }
}
