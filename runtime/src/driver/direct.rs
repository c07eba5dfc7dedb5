//! Sending and receiving with memory that is only lent, which the kernel must be done with when the call returns.

use super::SharedFd;
use socket2::SockRef;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;

impl SharedFd {
    /// Sends what the kernel takes of `parts` now. Gives a count or a negated error number, or `None`
    /// if it takes nothing.
    pub(crate) fn send_at_once(&self, parts: &[IoSlice<'_>]) -> Option<i32> {
        let parts = &parts[..parts.len().min(libc::UIO_MAXIOV as usize)];
        let flags = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT;
        let send = || {
            #[cfg(feature = "sim")]
            if let Some(socket) = self.as_simulated() {
                return socket.send(parts);
            }
            SockRef::from(&self.fd()?).send_vectored_with_flags(parts, flags)
        };
        let sent = send().inspect(|&count| self.sent.update(|sent| sent + count as u64));
        result_of(sent).filter(|&result| result != 0)
    }

    /// Receives what has come on a real stream. Gives how many bytes of `room` the kernel wrote, which is 0
    /// at the end, or a negated error number, or `None` if nothing has come.
    pub(crate) fn receive_at_once(&self, room: &mut [MaybeUninit<u8>]) -> Option<i32> {
        result_of(
            self.fd().and_then(|fd| SockRef::from(&fd).recv_with_flags(room, libc::MSG_DONTWAIT)),
        )
    }
}

fn result_of(outcome: io::Result<usize>) -> Option<i32> {
    match outcome {
        // Linux keeps a count within `i32`.
        Ok(count) => Some(count as i32),
        Err(error) => match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => None,
            _ => Some(-error.raw_os_error().unwrap_or(libc::EIO)),
        },
    }
}
