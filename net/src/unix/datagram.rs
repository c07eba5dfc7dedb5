//! Datagrams.

use super::{at, bind_over_stale, unix, unnamed};
use crate::datagram::datagram_calls;
use ringfence::buf::Pool;
use ringfence::io::{Datagram, DatagramSocket};
use std::io;
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;

/// A Unix datagram socket. Unlike UDP it drops nothing: a send waits while the receiver is full.
///
/// It holds no buffer while it waits, and does not exist in the simulator.
///
/// ```
/// use ringfence_net::UnixDatagram;
///
/// # let dir = tempfile::tempdir()?;
/// # let dir = dir.path();
/// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
/// # let pool = s.pool();
/// let log = UnixDatagram::bind(dir.join("log"))?;
/// UnixDatagram::unbound()?.send_to("started", dir.join("log")).await?;
/// assert_eq!(&*log.recv(pool, 1024).await?.buf, b"started");
/// # std::io::Result::Ok(()) }))?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct UnixDatagram {
    socket: DatagramSocket,
}

datagram_calls!(UnixDatagram, net::UnixDatagram);

impl UnixDatagram {
    /// Creates a socket file at `path`. Dropping the socket leaves the file, and the next bind
    /// replaces it.
    ///
    /// # Errors
    /// As for [`UnixListener::bind`](crate::UnixListener::bind).
    pub fn bind(path: impl AsRef<Path>) -> io::Result<UnixDatagram> {
        UnixDatagram::bind_addr(&at(path.as_ref())?)
    }

    /// Like [`bind`](Self::bind), for an address that may be an
    /// [abstract name](std::os::linux::net::SocketAddrExt).
    pub fn bind_addr(addr: &SocketAddr) -> io::Result<UnixDatagram> {
        let unbound = UnixDatagram::unbound()?;
        bind_over_stale(addr, |address| unbound.socket.bind(address))?;
        Ok(unbound)
    }

    /// A socket with no address, which can send and cannot be answered.
    pub fn unbound() -> io::Result<UnixDatagram> {
        Ok(UnixDatagram { socket: DatagramSocket::new(&(&unnamed()).into())? })
    }

    /// Two unnamed sockets that are connected to each other.
    pub fn pair() -> io::Result<(UnixDatagram, UnixDatagram)> {
        let (one, other) = net::UnixDatagram::pair()?;
        Ok((UnixDatagram::from_std(one)?, UnixDatagram::from_std(other)?))
    }

    /// Makes the socket at `path` the peer of [`send`](Self::send), and the only one to receive from.
    pub fn connect(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.connect_addr(&at(path.as_ref())?)
    }

    /// Like [`connect`](Self::connect), for an address that may be an abstract name.
    pub fn connect_addr(&self, addr: &SocketAddr) -> io::Result<()> {
        self.socket.connect(&addr.into())
    }

    /// Its own address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr().map(unix)
    }

    /// The address that it is connected to.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.socket.peer_addr().map(unix)
    }

    /// Receives the next datagram, with its sender's address. One that is longer than `max_len` is
    /// cut there and flagged as [`truncated`](Datagram::truncated).
    ///
    /// `max_len` may be more than a pool buffer holds, which costs a system call a datagram.
    ///
    /// # Cancellation
    /// A datagram that arrives while this is being cancelled is returned, or kept for the next call.
    pub async fn recv_from<'s>(
        &self,
        pool: Pool<'s>,
        max_len: usize,
    ) -> io::Result<(Datagram<'s>, SocketAddr)> {
        let (datagram, sender) = self.socket.recv_from(pool, max_len).await?;
        Ok((datagram, unix(sender)))
    }

    /// Sends `bytes` as one datagram to the socket at `path`, after any sends that were begun earlier.
    ///
    /// While that receiver is full, this tries again at intervals of up to 32 ms and later sends wait
    /// behind it, so put a timeout around a send to a peer that may have stopped reading.
    ///
    /// # Errors
    /// `EMSGSIZE` if it does not fit the socket's send buffer.
    ///
    /// # Cancellation
    /// If this fails or is dropped, the datagram has not been sent and will not be.
    pub async fn send_to(&self, bytes: impl AsRef<[u8]>, path: impl AsRef<Path>) -> io::Result<()> {
        self.send_to_addr(bytes, &at(path.as_ref())?).await
    }

    /// Like [`send_to`](Self::send_to), for an address that may be an abstract name.
    ///
    /// # Cancellation
    /// As for `send_to`.
    pub async fn send_to_addr(&self, bytes: impl AsRef<[u8]>, addr: &SocketAddr) -> io::Result<()> {
        self.socket.send_to(bytes.as_ref(), Some(&addr.into())).await
    }
}
