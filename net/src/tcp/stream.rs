//! A connection.

use super::{TcpOptions, ip};
use crate::stream::stream_calls;
use crate::target::ToSocketAddrs;
use ringfence::io::Socket;
use socket2::SockRef;
use std::net::SocketAddr;
use std::{io, net};

/// A TCP connection. All its calls take `&self`, so one task can receive while another sends.
///
/// Dropping it closes it, as soon as the kernel has finished with it.
///
/// ```
/// use ringfence_net::{TcpListener, TcpStream};
///
/// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
/// # let pool = s.pool();
/// let listener = TcpListener::bind(([127, 0, 0, 1], 0).into())?;
/// let client = TcpStream::connect(listener.local_addr()?).await?;
/// let (server, _) = listener.accept().await?;
///
/// client.send_all("ping").await?;
/// drop(client);
/// assert_eq!(&*server.read_exact(pool, 4).await?, b"ping");
/// assert!(server.recv(pool).await?.is_none());
/// # std::io::Result::Ok(()) }))?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct TcpStream {
    pub(super) socket: Socket,
}

stream_calls!(TcpStream, net::TcpStream);

impl TcpStream {
    /// Connects to `addr`: an address, several, or a name such as `"db.internal:5432"`, which goes
    /// through [`lookup`](crate::lookup). [`TcpOptions`] can set options first.
    ///
    /// Of several addresses the first to answer wins, and the other attempts are closed. They are
    /// tried in order, with IPv6 and IPv4 alternating. The next starts as soon as one fails, or when
    /// 250 ms have passed without an answer.
    ///
    /// # Errors
    /// If every address fails, the error has the kind of the last failure, and lists them.
    ///
    /// # Cancellation
    /// It returns on time, even during a lookup. The sockets are closed, and a peer may have seen
    /// the connection.
    pub fn connect(addr: impl ToSocketAddrs) -> impl Future<Output = io::Result<TcpStream>> {
        static DEFAULTS: TcpOptions = TcpOptions::new();
        DEFAULTS.connect(addr)
    }

    /// Its own address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        ip(self.socket.local_addr()?)
    }

    /// Its peer's address.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        ip(self.socket.peer_addr()?)
    }

    /// Sets `TCP_NODELAY`. For other options, the stream is [`AsFd`](std::os::fd::AsFd).
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        self.socket.fd().map_or(Ok(()), |fd| SockRef::from(&fd).set_tcp_nodelay(nodelay))
    }
}
