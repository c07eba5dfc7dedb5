//! Options that are set before a socket binds or connects.

use super::{SharedPort, TcpListener, TcpStream};
use crate::resolve::ToSocketAddrs;
use ringfence::io::Socket;
use socket2::{SockRef, TcpKeepalive};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

/// Makes listeners and streams with options. Accepted streams inherit those of their listener.
///
/// What is not set keeps the kernel's default. The simulator ignores all but the addresses.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TcpOptions {
    nodelay: bool,
    keepalive: Option<Duration>,
    send_buffer_size: Option<usize>,
    recv_buffer_size: Option<usize>,
    only_v6: Option<bool>,
    backlog: Option<u32>,
    source: Option<SocketAddr>,
}

impl TcpOptions {
    /// The kernel's defaults.
    pub fn new() -> TcpOptions {
        TcpOptions::default()
    }

    /// `TCP_NODELAY`: send small writes at once.
    pub fn nodelay(self, nodelay: bool) -> Self {
        Self { nodelay, ..self }
    }

    /// Probes a peer that has been silent for `idle`, which is kept within the kernel's range of
    /// 1 to 32,767 seconds.
    pub fn keepalive(self, idle: Duration) -> Self {
        Self {
            keepalive: Some(idle.clamp(Duration::from_secs(1), Duration::from_secs(32_767))),
            ..self
        }
    }

    /// `SO_SNDBUF`.
    pub fn send_buffer_size(self, bytes: usize) -> Self {
        Self { send_buffer_size: Some(bytes.min(i32::MAX as usize)), ..self }
    }

    /// `SO_RCVBUF`.
    pub fn recv_buffer_size(self, bytes: usize) -> Self {
        Self { recv_buffer_size: Some(bytes.min(i32::MAX as usize)), ..self }
    }

    /// `IPV6_V6ONLY`: whether an IPv6 socket refuses IPv4.
    pub fn only_v6(self, only: bool) -> Self {
        Self { only_v6: Some(only), ..self }
    }

    /// How many connections may wait to be accepted. The default is the kernel's most,
    /// `net.core.somaxconn`.
    pub fn backlog(self, connections: u32) -> Self {
        Self { backlog: Some(connections), ..self }
    }

    /// The local address to connect from.
    pub fn source(self, address: SocketAddr) -> Self {
        Self { source: Some(address), ..self }
    }

    /// Like [`TcpListener::bind`].
    pub fn bind(&self, addr: SocketAddr) -> io::Result<TcpListener> {
        self.listen(addr, false)
    }

    /// Like [`SharedPort::bind`].
    pub fn bind_shared(&self, addr: SocketAddr) -> io::Result<SharedPort> {
        SharedPort::new(self.clone(), addr)
    }

    /// Like [`TcpStream::connect`].
    ///
    /// # Cancellation
    /// The socket is closed. The peer may have seen the connection.
    pub async fn connect(&self, addr: impl ToSocketAddrs) -> io::Result<TcpStream> {
        self.connect_to(addr.address()).await
    }

    async fn connect_to(&self, addr: SocketAddr) -> io::Result<TcpStream> {
        let socket = self.socket(addr)?;
        if let Some(source) = self.source {
            socket.bind(&source.into())?;
        }
        Ok(TcpStream { socket: socket.connect(&addr.into()).await? })
    }

    pub(super) fn listen(&self, addr: SocketAddr, join_port: bool) -> io::Result<TcpListener> {
        let socket = self.socket(addr)?;
        if let Some(fd) = socket.fd() {
            // Lets a restarted server bind while its old connections are in TIME_WAIT.
            SockRef::from(&fd).set_reuse_address(true)?;
            SockRef::from(&fd).set_reuse_port(join_port)?;
        }
        socket.bind(&addr.into())?;
        socket.listen(self.backlog.unwrap_or(u32::MAX))?;
        Ok(TcpListener { socket })
    }

    fn socket(&self, like: SocketAddr) -> io::Result<Socket> {
        let socket = Socket::stream(&like.into())?;
        if let Some(fd) = socket.fd() {
            let options = SockRef::from(&fd);
            self.nodelay.then(|| options.set_tcp_nodelay(true)).transpose()?;
            self.keepalive
                .map(|idle| options.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle)))
                .transpose()?;
            self.send_buffer_size.map(|bytes| options.set_send_buffer_size(bytes)).transpose()?;
            self.recv_buffer_size.map(|bytes| options.set_recv_buffer_size(bytes)).transpose()?;
            self.only_v6
                .filter(|_| like.is_ipv6())
                .map(|only| options.set_only_v6(only))
                .transpose()?;
        }
        Ok(socket)
    }
}
