//! Options that are set before a socket binds or connects.

use super::{SharedPort, TcpListener};
use crate::bind::bind_first;
use crate::resolve::Resolver;
use crate::target::ToSocketAddrs;
use ringfence::io::Socket;
use socket2::{SockRef, TcpKeepalive};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

/// Makes listeners and streams with options. Accepted streams inherit those of their listener.
///
/// What is not set keeps the kernel's default. The simulator ignores all but the addresses and the
/// backlog.
///
/// ```
/// use ringfence_net::TcpOptions;
/// use std::time::Duration;
///
/// # ringfence::Runtime::new()?.block_on(async {
/// let options = TcpOptions::new().nodelay(true).keepalive(Duration::from_secs(60));
/// let listener = options.bind(([127, 0, 0, 1], 0).into())?;
/// let client = options.connect(listener.local_addr()?).await?;
/// assert_eq!(client.peer_addr()?, listener.local_addr()?);
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TcpOptions {
    nodelay: bool,
    keepalive: Option<Duration>,
    send_buffer_size: Option<usize>,
    recv_buffer_size: Option<usize>,
    only_v6: Option<bool>,
    backlog: Option<u32>,
    pub(super) source: Option<SocketAddr>,
    pub(super) stagger: Duration,
    pub(super) resolver: Resolver,
}

impl Default for TcpOptions {
    fn default() -> TcpOptions {
        TcpOptions::new()
    }
}

impl TcpOptions {
    /// The kernel's defaults.
    pub const fn new() -> TcpOptions {
        TcpOptions {
            nodelay: false,
            keepalive: None,
            send_buffer_size: None,
            recv_buffer_size: None,
            only_v6: None,
            backlog: None,
            source: None,
            stagger: Duration::from_millis(250),
            resolver: Resolver::SYSTEM,
        }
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

    /// How long a connect gives one address before it tries the next as well. The default is
    /// 250 ms. Zero tries all at once, and `Duration::MAX` one at a time.
    pub fn stagger(self, delay: Duration) -> Self {
        Self { stagger: delay, ..self }
    }

    /// Looks names up with `resolve` instead of the system's resolver. It gets the host and the
    /// port, on a thread like those of [`lookup`](crate::lookup), so it may block.
    ///
    /// An asynchronous resolver needs no hook: pass its addresses to [`connect`](Self::connect).
    pub fn resolver(
        self,
        resolve: impl Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Self {
        Self { resolver: Resolver(Some(Arc::new(resolve))), ..self }
    }

    /// Like [`TcpListener::bind`].
    pub fn bind(&self, addr: SocketAddr) -> io::Result<TcpListener> {
        self.listen(addr, false)
    }

    /// Like [`TcpListener::bind_host`].
    ///
    /// # Cancellation
    /// As there.
    pub async fn bind_host(&self, host: impl ToSocketAddrs) -> io::Result<TcpListener> {
        bind_first(&self.resolver.resolve(host.target()?).await?, |addr| self.bind(addr))
    }

    /// Like [`SharedPort::bind`].
    pub fn bind_shared(&self, addr: SocketAddr) -> io::Result<SharedPort> {
        SharedPort::new(self.clone(), addr)
    }

    pub(super) fn listen(&self, addr: SocketAddr, join_port: bool) -> io::Result<TcpListener> {
        let socket = self.socket(addr)?;
        if let Some(fd) = socket.fd() {
            // Lets a restarted server bind while its old connections are in TIME_WAIT.
            SockRef::from(&fd).set_reuse_address(true)?;
        }
        socket.set_reuse_port(join_port)?;
        socket.bind(&addr.into())?;
        socket.listen(self.backlog.unwrap_or(u32::MAX))?;
        Ok(TcpListener { socket })
    }

    pub(super) fn socket(&self, like: SocketAddr) -> io::Result<Socket> {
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
