//! UDP over IPv4 and IPv6.

mod shared;

pub use shared::SharedUdpPort;

use crate::bind::bind_first;
use crate::datagram::datagram_calls;
use crate::resolve::lookup;
use crate::target::ToSocketAddrs;
use crate::tcp::ip;
use ringfence::buf::Pool;
use ringfence::io::{Datagram, DatagramSocket, RecvBatch, Transmit};
use socket2::SockRef;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::{io, net};

/// A UDP socket. All its calls take `&self`, so one task can receive while another sends.
///
/// It holds no pool buffer while it waits.
///
/// ```
/// use ringfence_net::UdpSocket;
///
/// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
/// # let pool = s.pool();
/// let server = UdpSocket::bind(([127, 0, 0, 1], 0).into())?;
/// let client = UdpSocket::bind(([127, 0, 0, 1], 0).into())?;
/// client.send_to("ping", server.local_addr()?).await?;
/// let (datagram, sender) = server.recv_from(pool, 1500).await?;
/// assert_eq!((&*datagram.buf, sender), (&b"ping"[..], client.local_addr()?));
/// # std::io::Result::Ok(()) }))?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct UdpSocket {
    socket: DatagramSocket,
}

datagram_calls!(UdpSocket, net::UdpSocket);

impl UdpSocket {
    /// Binds to `addr`. With port 0, [`local_addr`](Self::local_addr) tells which was chosen.
    /// [`UdpOptions`] can set options first.
    pub fn bind(addr: SocketAddr) -> io::Result<UdpSocket> {
        UdpOptions::new().bind(addr)
    }

    /// Binds to the first address of `host` that this machine has, as
    /// [`TcpListener::bind_host`](crate::TcpListener::bind_host) does.
    ///
    /// # Cancellation
    /// As there.
    pub async fn bind_host(host: impl ToSocketAddrs) -> io::Result<UdpSocket> {
        bind_first(&lookup(host).await?, UdpSocket::bind)
    }

    /// Makes `addr` the peer of [`send`](Self::send), and the only one to receive from. Nothing is
    /// sent. If that port turns out to be closed, a later call fails once with `ConnectionRefused`.
    pub fn connect(&self, addr: SocketAddr) -> io::Result<()> {
        self.socket.connect(&addr.into())
    }

    /// Its own address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        ip(self.socket.local_addr()?)
    }

    /// The address that it is connected to.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        ip(self.socket.peer_addr()?)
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
        Ok((datagram, ip(sender)?))
    }

    /// Sends `bytes` as one datagram, after any sends that were begun earlier.
    ///
    /// # Errors
    /// `EMSGSIZE` past 65,507 bytes over IPv4, or 65,527 over IPv6.
    ///
    /// # Cancellation
    /// If this fails or is dropped, the datagram has not been sent and will not be.
    pub async fn send_to(&self, bytes: impl AsRef<[u8]>, addr: SocketAddr) -> io::Result<()> {
        self.socket.send_to(bytes.as_ref(), Some(&addr.into())).await
    }

    /// Waits for a datagram, and fills `batch` with those that have come. Its old contents go first.
    ///
    /// # Cancellation
    /// Datagrams that arrive while this is being cancelled are returned, or kept for the next call.
    pub fn recv_batch(&self, batch: &mut RecvBatch) -> impl Future<Output = io::Result<()>> {
        self.socket.recv_batch(batch)
    }

    /// Sends all of `batch` in order, after any sends that were begun earlier, and removes what has
    /// gone. Neighbours of one length and one route go through the kernel together, where it can do that.
    ///
    /// ```
    /// use ringfence_net::{RecvBatch, Transmit, UdpSocket};
    ///
    /// # ringfence::Runtime::new()?.block_on(async {
    /// let socket = UdpSocket::bind(([127, 0, 0, 1], 0).into())?;
    /// let three = Transmit::new(b"onetwosix").segment_size(3).to(socket.local_addr()?);
    /// socket.send_batch(&mut vec![three]).await?;
    ///
    /// let (mut batch, mut words) = (RecvBatch::new(32), Vec::new());
    /// while words.len() < 3 {
    ///     socket.recv_batch(&mut batch).await?;
    ///     words.extend(batch.iter().flat_map(|message| message.datagrams()).map(Vec::from));
    /// }
    /// assert_eq!(words, [b"one", b"two", b"six"]);
    /// # std::io::Result::Ok(()) })?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    /// That of the transmit which is then first in `batch`. Remove it to go on with the rest.
    ///
    /// # Cancellation
    /// If this fails or is dropped, `batch` holds exactly what has not been sent and will not be.
    pub fn send_batch(
        &self,
        batch: &mut Vec<Transmit<'_>>,
    ) -> impl Future<Output = io::Result<()>> {
        self.socket.send_batch(batch)
    }

    /// From now on, takes many datagrams from the kernel at a time, as
    /// [`DatagramSocket::receive_ahead`] describes. [`into_std`](Self::into_std) then fails: use
    /// [`into_parts`](Self::into_parts).
    pub fn receive_ahead(&self) -> io::Result<()> {
        self.socket.receive_ahead()
    }

    /// Has [`recv_batch`](Self::recv_batch) report each message's destination address and ECN mark.
    ///
    /// ```
    /// use ringfence_net::{Ecn, RecvBatch, Transmit, UdpSocket};
    ///
    /// # ringfence::Runtime::new()?.block_on(async {
    /// let socket = UdpSocket::bind(([127, 0, 0, 1], 0).into())?;
    /// socket.report_ancillary_data()?;
    /// let address = socket.local_addr()?;
    /// socket.send_batch(&mut vec![Transmit::new(b"ping").to(address).ecn(Ecn::Ect0)]).await?;
    ///
    /// let mut batch = RecvBatch::new(1);
    /// socket.recv_batch(&mut batch).await?;
    /// let message = batch.iter().next().unwrap();
    /// assert_eq!((message.destination, message.ecn), (Some(address.ip()), Some(Ecn::Ect0)));
    /// # std::io::Result::Ok(()) })?;
    /// # std::io::Result::Ok(())
    /// ```
    pub fn report_ancillary_data(&self) -> io::Result<()> {
        self.socket.report_ancillary_data()
    }

    /// Forbids IP fragments, as [`DatagramSocket::forbid_fragments`] describes.
    pub fn forbid_fragments(&self) -> io::Result<()> {
        self.socket.forbid_fragments()
    }

    /// Whether [`send_batch`](Self::send_batch) may use segmentation offload. It may by default.
    pub fn set_send_offload(&self, may_offload: bool) {
        self.socket.set_send_offload(may_offload);
    }

    /// Like [`into_std`](Self::into_std), with the datagrams that had been
    /// [received ahead](Self::receive_ahead) and their senders.
    #[expect(clippy::type_complexity, reason = "a name would say no more")]
    pub fn into_parts(self) -> io::Result<(net::UdpSocket, Vec<(Vec<u8>, SocketAddr)>)> {
        self.socket.into_parts().map(|(fd, unread)| (fd.into(), unread))
    }

    fn for_multicast(&self, set: impl FnOnce(SockRef<'_>) -> io::Result<()>) -> io::Result<()> {
        let message = "the simulator has no multicast: test this on a real driver";
        let fd =
            self.socket.fd().ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, message))?;
        set(SockRef::from(&fd))
    }

    /// Joins an IPv4 multicast group, on the interface that has the address `interface`. With
    /// `UNSPECIFIED` the kernel chooses.
    pub fn join_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.for_multicast(|socket| socket.join_multicast_v4(&group, &interface))
    }

    /// Undoes [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.for_multicast(|socket| socket.leave_multicast_v4(&group, &interface))
    }

    /// Joins an IPv6 multicast group, on the interface that has the index `interface`. With 0 the
    /// kernel chooses.
    pub fn join_multicast_v6(&self, group: Ipv6Addr, interface: u32) -> io::Result<()> {
        self.for_multicast(|socket| socket.join_multicast_v6(&group, interface))
    }

    /// Undoes [`join_multicast_v6`](Self::join_multicast_v6).
    pub fn leave_multicast_v6(&self, group: Ipv6Addr, interface: u32) -> io::Result<()> {
        self.for_multicast(|socket| socket.leave_multicast_v6(&group, interface))
    }
}

/// Makes UDP sockets with options. What is not set keeps the kernel's default.
///
/// ```
/// let shared = ringfence_net::UdpOptions::new().reuse_port(true);
/// let first = shared.bind(([127, 0, 0, 1], 0).into())?;
/// let second = shared.bind(first.local_addr()?)?;
/// assert_eq!(first.local_addr()?, second.local_addr()?);
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct UdpOptions {
    reuse_address: bool,
    reuse_port: bool,
    broadcast: bool,
    only_v6: Option<bool>,
    send_buffer_size: Option<usize>,
    recv_buffer_size: Option<usize>,
    ttl: Option<u8>,
    multicast_ttl: Option<u8>,
    multicast_loop: Option<bool>,
}

impl UdpOptions {
    /// The kernel's defaults.
    pub fn new() -> UdpOptions {
        UdpOptions::default()
    }

    /// `SO_REUSEADDR`: lets several sockets bind one port, as the members of a multicast group do.
    pub fn reuse_address(self, reuse: bool) -> Self {
        Self { reuse_address: reuse, ..self }
    }

    /// `SO_REUSEPORT`: lets any program of the same user bind the port too, and spreads the senders
    /// between them. For the cores of one program, use a [`SharedUdpPort`].
    pub fn reuse_port(self, reuse: bool) -> Self {
        Self { reuse_port: reuse, ..self }
    }

    /// `SO_BROADCAST`: allows sending to a broadcast address.
    pub fn broadcast(self, allow: bool) -> Self {
        Self { broadcast: allow, ..self }
    }

    /// `IPV6_V6ONLY`: whether an IPv6 socket refuses IPv4.
    pub fn only_v6(self, only: bool) -> Self {
        Self { only_v6: Some(only), ..self }
    }

    /// `SO_SNDBUF`.
    pub fn send_buffer_size(self, bytes: usize) -> Self {
        Self { send_buffer_size: Some(bytes.min(i32::MAX as usize)), ..self }
    }

    /// `SO_RCVBUF`. The kernel drops datagrams that arrive while this much is waiting.
    pub fn recv_buffer_size(self, bytes: usize) -> Self {
        Self { recv_buffer_size: Some(bytes.min(i32::MAX as usize)), ..self }
    }

    /// How many hops a datagram may make: at least 1.
    pub fn ttl(self, hops: u8) -> Self {
        Self { ttl: Some(hops), ..self }
    }

    /// How many hops a datagram to a multicast group may make.
    pub fn multicast_ttl(self, hops: u8) -> Self {
        Self { multicast_ttl: Some(hops), ..self }
    }

    /// Whether what it sends to a multicast group also reaches the members on this host.
    pub fn multicast_loop(self, deliver: bool) -> Self {
        Self { multicast_loop: Some(deliver), ..self }
    }

    /// Like [`UdpSocket::bind`].
    pub fn bind(&self, addr: SocketAddr) -> io::Result<UdpSocket> {
        if self.ttl == Some(0) {
            let message = "no datagram could be sent with a `ttl` of 0: use 1 to 255";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let socket = DatagramSocket::new(&addr.into())?;
        socket.fd().map(|fd| self.apply(&SockRef::from(&fd), addr)).transpose()?;
        self.reuse_port.then(|| socket.set_reuse_port(true)).transpose()?;
        socket.bind(&addr.into())?;
        Ok(UdpSocket { socket })
    }

    /// Like [`SharedUdpPort::bind`], with these options on every socket. The port is claimed alone,
    /// so `reuse_address` and `reuse_port` do not apply.
    pub fn bind_shared(&self, addr: SocketAddr) -> io::Result<SharedUdpPort> {
        SharedUdpPort::new(self.clone(), addr)
    }

    fn apply(&self, set: &SockRef<'_>, addr: SocketAddr) -> io::Result<()> {
        self.reuse_address.then(|| set.set_reuse_address(true)).transpose()?;
        self.broadcast.then(|| set.set_broadcast(true)).transpose()?;
        self.send_buffer_size.map(|bytes| set.set_send_buffer_size(bytes)).transpose()?;
        self.recv_buffer_size.map(|bytes| set.set_recv_buffer_size(bytes)).transpose()?;
        // An IPv6 socket may carry IPv4 too, so it gets both kinds.
        self.ttl.map(|hops| set.set_ttl_v4(hops.into())).transpose()?;
        self.multicast_ttl.map(|hops| set.set_multicast_ttl_v4(hops.into())).transpose()?;
        self.multicast_loop.map(|on| set.set_multicast_loop_v4(on)).transpose()?;
        if addr.is_ipv6() {
            self.only_v6.map(|only| set.set_only_v6(only)).transpose()?;
            self.ttl.map(|hops| set.set_unicast_hops_v6(hops.into())).transpose()?;
            self.multicast_ttl.map(|hops| set.set_multicast_hops_v6(hops.into())).transpose()?;
            self.multicast_loop.map(|on| set.set_multicast_loop_v6(on)).transpose()?;
        }
        Ok(())
    }
}
