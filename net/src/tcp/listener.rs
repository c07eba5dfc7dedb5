//! Listening, on one core or on all.

use super::{TcpOptions, TcpStream, ip};
use crate::stream::listener_calls;
use crate::target::ToSocketAddrs;
use ringfence::io::Socket;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};
use std::{io, net};

/// A TCP socket that listens for connections.
///
/// ```
/// use ringfence_net::{TcpListener, TcpStream};
///
/// # ringfence::Runtime::new()?.block_on(async {
/// let listener = TcpListener::bind(([127, 0, 0, 1], 0).into())?;
/// let client = TcpStream::connect(listener.local_addr()?).await?;
/// let (stream, peer) = listener.accept().await?;
/// assert_eq!(peer, client.local_addr()?);
/// stream.send_all("welcome\n").await?;
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct TcpListener {
    pub(super) socket: Socket,
}

listener_calls!(TcpListener, net::TcpListener, net::TcpStream);

impl TcpListener {
    /// Listens on `addr`. With port 0, [`local_addr`](Self::local_addr) tells which was chosen.
    pub fn bind(addr: SocketAddr) -> io::Result<TcpListener> {
        TcpOptions::new().bind(addr)
    }

    /// Listens on the first address of `host` that this machine has. `host` is what
    /// [`connect`](TcpStream::connect) takes, such as `"localhost:8080"`.
    ///
    /// ```
    /// # ringfence::Runtime::new()?.block_on(async {
    /// let listener = ringfence_net::TcpListener::bind_host("localhost:0").await?;
    /// assert!(listener.local_addr()?.ip().is_loopback());
    /// # std::io::Result::Ok(()) })?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    /// Those of [`lookup`](crate::lookup) and of the bind. An address that is in use is an error, and
    /// no reason to try the next.
    ///
    /// # Cancellation
    /// As for `lookup`. Nothing is bound.
    pub async fn bind_host(host: impl ToSocketAddrs) -> io::Result<TcpListener> {
        TcpOptions::new().bind_host(host).await
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        ip(self.socket.local_addr()?)
    }

    /// Takes the next connection, with its peer's address.
    ///
    /// # Cancellation
    /// A connection that arrives while this is being cancelled is returned, or kept for the next call.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (socket, peer) = self.socket.accept().await?;
        Ok((TcpStream { socket }, ip(peer)?))
    }
}

/// A port on which every core has a listener of its own, and the kernel spreads the connections.
///
/// Binding it fails with `AddrInUse` if another server has the port, though it uses `SO_REUSEPORT`.
/// (A program of the same user that sets that option itself can still join.) It is `Send + Sync`.
///
/// ```
/// # ringfence::Runtime::new()?.block_on(async {
/// let port = ringfence_net::SharedPort::bind(([127, 0, 0, 1], 0).into())?;
/// // On each core:
/// let listener = port.listener()?;
/// assert_eq!(listener.local_addr()?, port.local_addr());
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct SharedPort {
    options: TcpOptions,
    addr: SocketAddr,
    /// The listener that claimed the port, until a core takes it.
    first: Mutex<Option<OwnedFd>>,
}

impl SharedPort {
    /// Claims `addr` and starts listening. With port 0, all cores share the one that is chosen.
    pub fn bind(addr: SocketAddr) -> io::Result<SharedPort> {
        TcpOptions::new().bind_shared(addr)
    }

    pub(super) fn new(options: TcpOptions, addr: SocketAddr) -> io::Result<SharedPort> {
        // The port is claimed alone and only then opened to others, so that of two servers which
        // start together exactly one gets it.
        let first = options.listen(addr, false)?;
        first.socket.set_reuse_port(true)?;
        Ok(SharedPort {
            options,
            addr: first.local_addr()?,
            first: Mutex::new(Some(first.socket.try_clone_fd()?)),
        })
    }

    /// The address that it listens on.
    #[must_use]
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// A listener for the calling core. Each must be accepted from, since each gets its share.
    pub fn listener(&self) -> io::Result<TcpListener> {
        let first = self.first.lock().unwrap_or_else(PoisonError::into_inner).take();
        first.map_or_else(
            || self.options.listen(self.addr, true),
            |fd| TcpListener::from_std(fd.into()),
        )
    }
}
