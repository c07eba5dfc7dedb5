//! Sending from memory that is only lent, which the kernel must be done with when the call returns.

use super::SharedFd;
use socket2::SockRef;
use std::io::{self, IoSlice};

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
        match send() {
            Ok(0) => None,
            Ok(count) => {
                self.sent.update(|sent| sent + count as u64);
                // Linux keeps a count within `i32`.
                Some(count as i32)
            }
            Err(error) => match error.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => None,
                _ => Some(-error.raw_os_error().unwrap_or(libc::EIO)),
            },
        }
    }
}
