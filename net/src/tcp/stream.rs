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

stream_calls!(TcpStream);

impl TcpStream {
    /// Connects to `addr`. [`TcpOptions`] can set options first.
    ///
    /// # Cancellation
    /// The socket is closed. The peer may have seen the connection.
    pub async fn connect(addr: impl ToSocketAddrs) -> io::Result<TcpStream> {
        TcpOptions::new().connect(addr).await
    }

    /// Takes over a connected socket.
    pub fn from_std(stream: net::TcpStream) -> io::Result<TcpStream> {
        Ok(TcpStream { socket: Socket::from_fd(stream.into())? })
    }

    /// Gives up the socket, in blocking mode, with the bytes that had been received and not read.
    /// To move it to another core, follow this with [`from_std`](Self::from_std) and
    /// [`unread`](Self::unread) there.
    ///
    /// # Errors
    /// If half a send is [unsent](Self::take_unsent).
    ///
    /// # Cancellation
    /// It is not refused. Dropping the future closes the socket.
    pub async fn into_std(self) -> io::Result<(net::TcpStream, Vec<u8>)> {
        let parts = self.socket.into_parts().await?;
        Ok((parts.fd.into(), parts.unread))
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
