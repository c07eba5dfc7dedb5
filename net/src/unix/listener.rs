//! Listening.

use super::{UnixStream, at, bind_over_stale, unix};
use crate::stream::listener_calls;
use ringfence::io::Socket;
use std::io;
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;

/// A Unix socket that listens for connections. It does not exist in the simulator.
///
/// ```
/// use ringfence_net::{UnixListener, UnixStream};
///
/// # let dir = tempfile::tempdir()?;
/// # let dir = dir.path();
/// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
/// # let pool = s.pool();
/// let listener = UnixListener::bind(dir.join("control"))?;
/// let client = UnixStream::connect(dir.join("control")).await?;
/// let (server, _) = listener.accept().await?;
/// server.send_all("ready").await?;
/// assert_eq!(&*client.read_exact(pool, 5).await?, b"ready");
/// # std::io::Result::Ok(()) }))?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct UnixListener {
    socket: Socket,
}

listener_calls!(UnixListener, net::UnixListener, net::UnixStream);

impl UnixListener {
    /// Creates a socket file at `path`, and listens on it. Dropping the listener leaves the file,
    /// and the next bind replaces it.
    ///
    /// # Errors
    /// `AddrInUse` if a socket is bound there, or the file is of another kind. `InvalidInput` if the
    /// path is longer than 107 bytes.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<UnixListener> {
        UnixListener::bind_addr(&at(path.as_ref())?)
    }

    /// Like [`bind`](Self::bind), for an address that may be an
    /// [abstract name](std::os::linux::net::SocketAddrExt). Such a name has no file and no
    /// permissions, and is free again when the socket closes.
    pub fn bind_addr(addr: &SocketAddr) -> io::Result<UnixListener> {
        let socket = Socket::stream(&addr.into())?;
        bind_over_stale(addr, |address| socket.bind(address))?;
        socket.listen(u32::MAX)?;
        Ok(UnixListener { socket })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr().map(unix)
    }

    /// Takes the next connection, with its peer's address, which is usually unnamed.
    ///
    /// # Cancellation
    /// A connection that arrives while this is being cancelled is returned, or kept for the next call.
    pub async fn accept(&self) -> io::Result<(UnixStream, SocketAddr)> {
        let (socket, peer) = self.socket.accept().await?;
        Ok((UnixStream { socket }, unix(peer)))
    }
}
