//! A connection.

use super::{TcpOptions, ip};
use crate::resolve::ToSocketAddrs;
use crate::stream::stream_calls;
use ringfence::io::Socket;
use socket2::SockRef;
use std::net::SocketAddr;
use std::{io, net};

/// A TCP connection. All its calls take `&self`, so one task can receive while another sends.
///
/// Dropping it closes it, as soon as the kernel has finished with it.
#[derive(Debug)]
pub struct TcpStream {
    pub(super) socket: Socket,
}

stream_calls!(TcpStream, net::TcpStream);

impl TcpStream {
    /// Connects to `addr`. [`TcpOptions`] can set options first.
    ///
    /// # Cancellation
    /// The socket is closed. The peer may have seen the connection.
    pub async fn connect(addr: impl ToSocketAddrs) -> io::Result<TcpStream> {
        TcpOptions::new().connect(addr).await
    }

    /// Its own address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        ip(self.socket.local_addr()?)
    }

    /// Its peer's address.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        ip(self.socket.peer_addr()?)
    }

    /// Sets `TCP_NODELAY`. For other options, [`Socket::fd`] gives the descriptor through `as_ref()`.
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        self.socket.fd().map_or(Ok(()), |fd| SockRef::from(&fd).set_tcp_nodelay(nodelay))
    }
}
