//! Sending a range of a file, as one send among the stream's others (G5).
//!
//! It keeps the first place among the senders from its start to its end. What is in the page cache
//! goes out in the caller's own poll, so a cancellation finds nothing half done.

use super::shared::Shared;
use crate::driver::Payload;
use crate::error::Cancelled;
use crate::fs::{Piece, Source, check_range};
use crate::io::descriptor::{Interest, until_ready};
use crate::io::pipe::without_sigpipe;
use crate::memory::Chunk;
use crate::task::{cancellable, yield_now};
use crate::util::OnDrop;
use nix::errno::Errno;
use nix::sys::sendfile::sendfile;
use std::future::poll_fn;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::task::Poll;
use std::{io, mem};

/// Up to this length a copy costs less than the calls that avoid it.
const SMALL: u64 = 16 * 1024;

pub(super) async fn send_file(
    socket: Rc<Shared>,
    source: Source,
    range: Range<u64>,
) -> io::Result<()> {
    let interrupted = OnDrop(|| socket.interrupted.set(true));
    let outcome = send_in_turn(&socket, source, range).await;
    if !outcome.as_ref().is_err_and(|error| Cancelled::from_io(error).is_some()) {
        mem::forget(interrupted);
    }
    outcome
}

async fn send_in_turn(
    socket: &Rc<Shared>,
    mut source: Source,
    range: Range<u64>,
) -> io::Result<()> {
    let Some(len) = range.end.checked_sub(range.start) else {
        let message = format!("the range {range:?} ends before it starts");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    };
    check_range(range.start, len as usize)?;
    let (core, outbound, sent) = (socket.core(), &socket.outbound, &socket.handle.sent);
    let place = outbound.turns.join();
    let turn = poll_fn(|cx| {
        if !outbound.sending.get() && place.is_first() {
            return Poll::Ready(());
        }
        place.register(cx.waker());
        Poll::Pending
    });
    cancellable("send", turn).await?;
    core.check()?;
    outbound.unsent.check()?;

    if len <= SMALL || socket.handle.fd().is_err() {
        source.copy_from_now_on();
    }
    let (sent_at_start, sent_at_end) = (sent.get(), sent.get() + len);
    // Declared after the place, so that the next sender finds what it leaves.
    let _rest = OnDrop(|| {
        if outbound.sending.get() || (sent_at_start + 1..sent_at_end).contains(&sent.get()) {
            outbound.unsent.keep_range(range.end, sent_at_end);
        }
    });
    while sent.get() < sent_at_end {
        let (before, left) = (sent.get(), sent_at_end - sent.get());
        let step = match source.piece(range.end - left, left).await? {
            Piece::Copied(bytes) if bytes.is_empty() => Step::FileEnded,
            Piece::Copied(bytes) => send_copy(socket, bytes).await?,
            Piece::Cached(file, len) => {
                core.check()?;
                send_cached(socket, file, range.end - left, len)?
            }
        };
        outbound.is_cut.update(|is_cut| is_cut && sent.get() == before);
        match step {
            _ if sent.get() == sent_at_end => {}
            Step::Sent => yield_now().await?,
            Step::SocketFull => until_ready(core, &socket.handle, Interest::Write).await?,
            Step::Refused => source.copy_from_now_on(),
            Step::FileEnded => {
                let done = sent.get() - sent_at_start;
                let message = format!("the file ended after {done} of the {len} bytes to send");
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
            }
        }
    }
    Ok(())
}

/// Why the sending of a piece stopped.
enum Step {
    Sent,
    SocketFull,
    FileEnded,
    /// The kernel has no `sendfile` for these two.
    Refused,
}

async fn send_copy(socket: &Rc<Shared>, bytes: Chunk) -> io::Result<Step> {
    let core = socket.core();
    let notify = poll_fn(|cx| core.admit(cx).map_ok(|()| core.notify(cx.waker()))).await?;
    let op = socket.start_send(notify, false, || Payload::One(bytes));
    op.outcome(poll_fn(|cx| op.poll_end(cx)).await)?;
    Ok(Step::Sent)
}

/// Sends what the socket takes without waiting.
fn send_cached(socket: &Shared, file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Step> {
    use Errno::{EAGAIN, EINTR, EINVAL, ENOSYS, EOPNOTSUPP, EPERM};
    let (destination, mut sent) = (socket.handle.fd()?, 0);
    let step = loop {
        let (mut at, left) = ((offset + sent as u64) as i64, len - sent);
        match without_sigpipe(left, || sendfile(destination, file, Some(&mut at), left)) {
            Ok(0) => break Ok(Step::FileEnded),
            Ok(count) => sent += count,
            Err(EAGAIN | EINTR) => break Ok(Step::SocketFull),
            Err(EINVAL | ENOSYS | EOPNOTSUPP | EPERM) => break Ok(Step::Refused),
            // The kernel tells of a reset once, and a call that has moved bytes keeps it quiet.
            Err(Errno::EPIPE) if sent > 0 => break Err(Errno::ECONNRESET),
            Err(error) => break Err(error),
        }
        if sent == len {
            break Ok(Step::Sent);
        }
    };
    socket.handle.sent.update(|total| total + sent as u64);
    Ok(step.inspect_err(|&error| socket.inbound.note_if_broken(-(error as i32)))?)
}
