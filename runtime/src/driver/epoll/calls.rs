//! Each request as a system call that does not block.

use super::readiness::Direction::{self, Read, Write};
use super::readiness::{Place, Readiness};
use crate::driver::{Payload, Request, SharedFd};
use crate::memory::{Arena, Chunk};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::SockRef;
use std::io;
use std::rc::Rc;

/// What came of one attempt at a request.
pub(super) enum Outcome {
    /// A count, or a negated error number.
    Ended(i32),
    /// It has ended with these bytes, which are at least one.
    Received(Chunk),
    /// It is to be tried again when this is ready.
    Blocked(Place),
}

#[inline]
pub(super) fn attempt(request: &mut Request, readiness: &Readiness, arena: &Rc<Arena>) -> Outcome {
    match request {
        Request::Accept { socket, peer } => when_ready(readiness, socket, Read, || {
            peer.accepted = Some(socket.accept()?);
            Ok(Outcome::Ended(0))
        }),
        // Connecting again tells how the first call has fared.
        Request::Connect { socket, address } => when_ready(readiness, socket, Write, || {
            match SockRef::from(&socket.fd()?).connect(address).map_err(|error| number(&error)) {
                Ok(()) => Ok(Outcome::Ended(0)),
                Err(libc::EINPROGRESS | libc::EALREADY) => Err(Errno::EAGAIN.into()),
                // `EAGAIN` too, which is a Unix listener's full backlog: no event tells of room.
                Err(number) => Ok(Outcome::Ended(-number)),
            }
        }),
        // Once, so that nothing is read which nobody has asked for.
        Request::Recv { socket, private } => when_ready(readiness, socket, Read, || {
            let mut block = private.take().unwrap_or_else(|| arena.take());
            let spare = block.spare();
            let count = SockRef::from(&socket.fd()?).recv(spare)?;
            if count == 0 {
                return Ok(Outcome::Ended(0));
            }
            if count < spare.len() {
                readiness.read_short(socket);
            }
            // SAFETY: the kernel wrote `count` bytes to the block's spare room.
            unsafe { block.assume_filled(count) };
            Ok(Outcome::Received(block))
        }),
        Request::Send { socket, outgoing } => when_ready(readiness, socket, Write, || {
            let (fd, flags) = (socket.raw(), libc::MSG_NOSIGNAL);
            // SAFETY: the pointers describe the payload, which is borrowed for the call.
            counted(unsafe {
                match &mut outgoing.rest {
                    Payload::One(bytes) => {
                        libc::send(fd, bytes.as_ptr().cast(), bytes.len(), flags)
                    }
                    Payload::Many(parts) => libc::sendmsg(fd, parts.header(), flags),
                }
            })
        }),
        Request::Ready { handle, events } => {
            let direction = if *events == libc::POLLIN { Read } else { Write };
            when_ready(readiness, handle, direction, || {
                if matches!(direction, Read) && readiness.has_had_event(handle) {
                    return Ok(Outcome::Ended(1));
                }
                let wanted = PollFd::new(handle.fd()?, PollFlags::from_bits_retain(*events));
                match poll(&mut [wanted], PollTimeout::ZERO)? {
                    0 => Err(Errno::EAGAIN.into()),
                    count => Ok(Outcome::Ended(count)),
                }
            })
        }
        // A file always counts as ready, and then blocks, so `fs` gives these to threads.
        Request::File(_) => Outcome::Ended(-libc::EOPNOTSUPP),
    }
}

/// Makes `call` unless it is known to block. `EAGAIN` from it means waiting for `direction`.
fn when_ready(
    readiness: &Readiness,
    handle: &SharedFd,
    direction: Direction,
    call: impl FnOnce() -> io::Result<Outcome>,
) -> Outcome {
    if let Some(place) = readiness.blocked(handle, direction) {
        return Outcome::Blocked(place);
    }
    call().unwrap_or_else(|error| match number(&error) {
        libc::EAGAIN => readiness
            .block(handle, direction)
            .map_or_else(|error| Outcome::Ended(-(error as i32)), Outcome::Blocked),
        number => Outcome::Ended(-number),
    })
}

/// The outcome of a call that returns a count, which Linux keeps within `i32`, or -1.
#[inline]
fn counted(result: isize) -> io::Result<Outcome> {
    Ok(Outcome::Ended(Errno::result(result)? as i32))
}

fn number(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EIO)
}
