//! A connection.

use super::{at, unix};
use crate::stream::stream_calls;
use nix::sys::socket::{getsockopt, sockopt};
use ringfence::io::{Address, Socket};
use std::io;
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;

/// A Unix stream connection, with the calls and the guarantees of a [`TcpStream`](crate::TcpStream).
/// It does not exist in the simulator.
///
/// ```
/// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
/// # let pool = s.pool();
/// let (left, right) = ringfence_net::UnixStream::pair()?;
/// left.send_all("ping").await?;
/// assert_eq!(&*right.read_exact(pool, 4).await?, b"ping");
/// assert_eq!(right.peer_credentials()?.pid, Some(std::process::id()));
/// # std::io::Result::Ok(()) }))?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct UnixStream {
    pub(super) socket: Socket,
}

stream_calls!(UnixStream, net::UnixStream);

/// Who was at the other end of a [`UnixStream`] when it connected, listened or made the pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Credentials {
    /// The process, unless it is outside this one's PID namespace. The number may have been reused.
    pub pid: Option<u32>,
    /// Its effective user.
    pub uid: u32,
    /// Its effective group.
    pub gid: u32,
}

impl UnixStream {
    /// Connects to the listener at `path`. While its backlog is full, this tries again at
    /// intervals of up to 32 ms.
    ///
    /// # Cancellation
    /// If this fails or is dropped, the listener has seen nothing.
    pub async fn connect(path: impl AsRef<Path>) -> io::Result<UnixStream> {
        UnixStream::connect_addr(&at(path.as_ref())?).await
    }

    /// Like [`connect`](Self::connect), for an address that may be an
    /// [abstract name](std::os::linux::net::SocketAddrExt).
    ///
    /// # Cancellation
    /// As for `connect`.
    pub async fn connect_addr(addr: &SocketAddr) -> io::Result<UnixStream> {
        let address = Address::from(addr);
        Ok(UnixStream { socket: Socket::stream(&address)?.connect(&address).await? })
    }

    /// Two unnamed streams that are connected to each other.
    pub fn pair() -> io::Result<(UnixStream, UnixStream)> {
        let (one, other) = net::UnixStream::pair()?;
        Ok((UnixStream::from_std(one)?, UnixStream::from_std(other)?))
    }

    /// Its own address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr().map(unix)
    }

    /// Its peer's address.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.socket.peer_addr().map(unix)
    }

    /// Its peer's credentials, as the kernel recorded them (`SO_PEERCRED`).
    pub fn peer_credentials(&self) -> io::Result<Credentials> {
        let fd = self.socket.fd().ok_or(io::ErrorKind::Unsupported)?;
        let peer = getsockopt(&fd, sockopt::PeerCredentials)?;
        let pid = u32::try_from(peer.pid()).ok().filter(|&pid| pid != 0);
        Ok(Credentials { pid, uid: peer.uid(), gid: peer.gid() })
    }
}
