//! The calls of a datagram socket. None waits: each fails with `WouldBlock`, and its caller then
//! waits with a [`Request::Ready`](super::Request::Ready).

mod encoding;
mod receive;
mod send;

pub use receive::{Received, RecvBatch};
pub(crate) use send::Sender;
pub use send::Transmit;

use super::SharedFd;
use crate::memory::Chunk;
use nix::errno::Errno;
use socket2::{MaybeUninitSlice, SockAddr, SockRef};
use std::io;

/// The two bits of explicit congestion notification in an IP header (RFC 3168).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ecn {
    /// The sender does not take part.
    #[default]
    NotEct = 0,
    /// The sender takes part, and marks with ECT(1).
    Ect1 = 1,
    /// The sender takes part, and marks with ECT(0).
    Ect0 = 2,
    /// A router on the way was congested.
    Ce = 3,
}

impl Ecn {
    /// The two lowest of `bits`.
    #[must_use]
    pub fn from_bits(bits: u8) -> Ecn {
        [Ecn::NotEct, Ecn::Ect1, Ecn::Ect0, Ecn::Ce][usize::from(bits & 3)]
    }
}

impl SharedFd {
    pub(crate) fn connect_datagram(&self, address: &SockAddr) -> io::Result<()> {
        #[cfg(feature = "sim")]
        if let Some(socket) = self.as_simulated() {
            return socket.connect_datagram(address);
        }
        SockRef::from(&self.fd()?).connect(address)
    }

    #[inline]
    pub(crate) fn send_datagram(&self, bytes: &[u8], to: Option<&SockAddr>) -> io::Result<()> {
        #[cfg(feature = "sim")]
        if let Some(socket) = self.as_simulated() {
            let to = to.map(|to| to.as_socket().ok_or(Errno::EAFNOSUPPORT)).transpose()?;
            return socket.send_datagram(bytes, (None, to), Ecn::NotEct);
        }
        let fd = self.fd()?;
        match to {
            Some(to) => SockRef::from(&fd).send_to_with_flags(bytes, to, libc::MSG_NOSIGNAL)?,
            None => SockRef::from(&fd).send_with_flags(bytes, libc::MSG_NOSIGNAL)?,
        };
        self.after_sending(1);
        Ok(())
    }

    #[inline]
    fn after_sending(&self, messages: usize) {
        self.registration.borrow_mut().take_if(|it| it.is_wasted_after(messages));
    }

    /// The length of the next datagram of a real socket.
    pub(crate) fn next_datagram_len(&self) -> io::Result<usize> {
        let flags = libc::MSG_PEEK | libc::MSG_TRUNC;
        self.after_receiving(SockRef::from(&self.fd()?).recv_with_flags(&mut [], flags))
    }

    /// Appends up to `max_len` bytes of a real socket's next datagram to `into`. Returns whether it was
    /// longer, and its sender.
    #[inline]
    pub(crate) fn receive_datagram(
        &self,
        into: &mut Chunk,
        max_len: usize,
        is_udp: bool,
    ) -> io::Result<(bool, SockAddr)> {
        let (fd, spare) = (self.fd()?, into.spare());
        let (socket, room) = (SockRef::from(&fd), spare.len().min(max_len));
        // The first call is cheaper, but not every protocol gives the true length for that flag.
        let received = if is_udp {
            let received = socket.recv_from_with_flags(&mut spare[..room], libc::MSG_TRUNC);
            received.map(|(len, sender)| (len.min(room), len > room, sender))
        } else {
            let received =
                socket.recv_from_vectored(&mut [MaybeUninitSlice::new(&mut spare[..room])]);
            received.map(|(len, flags, sender)| (len, flags.is_truncated(), sender))
        };
        let (len, truncated, sender) = self.after_receiving(received)?;
        // SAFETY: the kernel wrote that many bytes to the spare room.
        unsafe { into.assume_filled(len) };
        Ok((truncated, sender))
    }

    /// Tells epoll of a receive that would block. The next datagram is an event, so a wait then needs
    /// no system call of its own.
    #[inline]
    fn after_receiving<T>(&self, outcome: io::Result<T>) -> io::Result<T> {
        if outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            self.reports_blocked_reads.set(true);
            if let Some(registration) = &*self.registration.borrow() {
                registration.with_reading_side(|side| side.blocked = true);
            }
        }
        outcome
    }

    pub(crate) fn set_option(&self, level: i32, name: i32, value: libc::c_int) -> io::Result<()> {
        #[cfg(feature = "sim")]
        if let Some(socket) = self.as_simulated() {
            return socket.set_option(level, name);
        }
        let (value, len) = ((&raw const value).cast(), size_of::<libc::c_int>() as libc::socklen_t);
        // SAFETY: the call reads `len` bytes, which is the size of the value.
        Errno::result(unsafe { libc::setsockopt(self.raw(), level, name, value, len) })?;
        Ok(())
    }

    pub(crate) fn option(&self, level: i32, name: i32) -> io::Result<libc::c_int> {
        let (mut value, mut len) = (0, size_of::<libc::c_int>() as libc::socklen_t);
        let into = (&raw mut value).cast();
        // SAFETY: the call writes at most `len` bytes, which is the size of the value.
        Errno::result(unsafe { libc::getsockopt(self.raw(), level, name, into, &raw mut len) })?;
        Ok(value)
    }
}
