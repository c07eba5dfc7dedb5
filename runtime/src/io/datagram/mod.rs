//! Sockets that carry whole messages.

mod ahead;
mod udp;

use super::{Address, Descriptor, Interest};
use crate::buf::{Buf, Pool};
use crate::context::{Core, simulation};
use crate::driver::SharedFd;
use crate::driver::datagram::Sender;
use ahead::Ahead;
use socket2::{Protocol, SockRef, Type};
use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{fmt, io};

/// One message from a datagram socket. An empty one is a message like any other.
#[derive(Debug)]
#[non_exhaustive]
pub struct Datagram<'s> {
    /// Its bytes, or as many of them as were asked for.
    pub buf: Buf<'s>,
    /// It was longer than that, and the rest is gone.
    pub truncated: bool,
}

/// A datagram socket of any family. The simulator has only UDP.
///
/// Unless it [receives ahead](Self::receive_ahead), a datagram stays in the kernel until the poll that
/// returns it. So an idle socket holds no buffer, and none is lost to a cancellation.
///
/// ```
/// use ringfence::io::DatagramSocket;
/// use std::net::SocketAddr;
///
/// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
/// # let pool = s.pool();
/// let any_port = SocketAddr::from(([127, 0, 0, 1], 0)).into();
/// let socket = DatagramSocket::new(&any_port)?;
/// socket.bind(&any_port)?;
/// socket.send_to(b"hello", Some(&socket.local_addr()?)).await?;
/// let (datagram, _sender) = socket.recv_from(pool, 4).await?;
/// assert!(*datagram.buf == *b"hell" && datagram.truncated);
/// # std::io::Result::Ok(()) }))?;
/// # std::io::Result::Ok(())
/// ```
pub struct DatagramSocket {
    descriptor: Descriptor,
    is_udp: bool,
    /// A simulated socket always has this, so that it needs only one way to receive.
    ahead: RefCell<Option<Box<Ahead>>>,
    may_offload: Cell<bool>,
    /// The work of the last batch that was sent, in messages.
    unaccounted: Cell<usize>,
    /// Made for the first batch.
    sender: RefCell<Option<Box<Sender>>>,
}

impl DatagramSocket {
    fn of(descriptor: Descriptor, is_udp: bool) -> DatagramSocket {
        DatagramSocket {
            ahead: RefCell::new(descriptor.handle.fd().is_err().then(|| Ahead::new(1))),
            descriptor,
            is_udp,
            may_offload: Cell::new(true),
            unaccounted: Cell::new(0),
            sender: RefCell::new(None),
        }
    }

    /// A socket of the same family as `like`, neither bound nor connected.
    pub fn new(like: &Address) -> io::Result<DatagramSocket> {
        let handle = match Core::try_current() {
            Some(core) => core.driver().socket(like.0.domain(), Type::DGRAM),
            None => SharedFd::socket(like.0.domain(), Type::DGRAM),
        };
        Ok(DatagramSocket::of(Descriptor::of(handle?), like.as_ip().is_some()))
    }

    /// Takes over a socket from elsewhere, and makes it non-blocking. One that has `UDP_GRO` set
    /// [receives ahead](Self::receive_ahead), so that its runs are taken apart.
    ///
    /// # Errors
    /// `InvalidInput` for a stream socket.
    pub fn from_fd(fd: OwnedFd) -> io::Result<DatagramSocket> {
        if let Some(handle) = simulation::exchange(&fd, Type::DGRAM) {
            return Ok(DatagramSocket::of(Descriptor::of(handle), true));
        }
        if SockRef::from(&fd).r#type()? == Type::STREAM {
            let message = "a stream socket has no datagrams: use a stream type for it";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let socket = SockRef::from(&fd);
        let is_udp = socket.r#type()? == Type::DGRAM
            && socket.protocol()? == Some(Protocol::UDP)
            && socket.local_addr()?.as_socket().is_some();
        let socket = DatagramSocket::of(Descriptor::nonblocking(fd)?, is_udp);
        let gro = socket.descriptor.handle.option(libc::SOL_UDP, libc::UDP_GRO);
        if is_udp && gro.is_ok_and(|is_on| is_on != 0) {
            socket.receive_ahead()?;
        }
        Ok(socket)
    }

    /// Gives up the socket, in blocking mode. The datagrams that were not received are still in it.
    ///
    /// # Errors
    /// `InvalidInput` if it [receives ahead](Self::receive_ahead).
    pub fn into_fd(self) -> io::Result<OwnedFd> {
        self.descriptor.handle.fd()?;
        if self.ahead.borrow().is_some() {
            let message = "a socket that receives ahead may hold datagrams: use `into_parts`";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        self.descriptor.into_fd()
    }

    /// The descriptor, for setting options. A simulated socket has none.
    #[must_use]
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.descriptor.handle.fd().ok()
    }

    /// Another descriptor for this socket, as for handing it to another core. Datagrams that were
    /// [received ahead](Self::receive_ahead) stay here.
    ///
    /// In the simulator it is a stand-in, of use only to [`from_fd`](Self::from_fd) on the same host.
    pub fn try_clone_fd(&self) -> io::Result<OwnedFd> {
        self.descriptor.handle.duplicate()
    }

    /// `SO_REUSEPORT`: whether other sockets that ask for it may bind the same port.
    pub fn set_reuse_port(&self, reuse: bool) -> io::Result<()> {
        self.descriptor.handle.set_reuse_port(reuse)
    }

    /// Gives the socket its local address.
    pub fn bind(&self, address: &Address) -> io::Result<()> {
        self.descriptor.handle.bind(&address.0)
    }

    /// Makes `address` the default for sending, and the only one to receive from. Nothing is sent,
    /// so there is nothing to wait for.
    pub fn connect(&self, address: &Address) -> io::Result<()> {
        self.descriptor.handle.connect_datagram(&address.0)
    }

    /// Its own address.
    pub fn local_addr(&self) -> io::Result<Address> {
        self.descriptor.handle.local_addr().map(Address)
    }

    /// The address that it is connected to.
    pub fn peer_addr(&self) -> io::Result<Address> {
        self.descriptor.handle.peer_addr().map(Address)
    }

    /// Receives up to `max_len` bytes of the next datagram, with its sender's address.
    ///
    /// If `max_len` is more than a pool buffer holds, each datagram is measured first, at the cost
    /// of a system call. One that needs it gets a larger buffer, which counts as one of the pool's.
    ///
    /// # Cancellation
    /// A datagram that arrives while this is being cancelled is returned, or kept for the next call.
    pub async fn recv_from<'s>(
        &self,
        pool: Pool<'s>,
        max_len: usize,
    ) -> io::Result<(Datagram<'s>, Address)> {
        self.descriptor.read_with(pool, || self.receive(pool, max_len)).await
    }

    /// Sends `bytes` as one datagram, after any sends that were begun earlier: to `address`, or
    /// without one to the connected peer.
    ///
    /// # Cancellation
    /// If this fails or is dropped, the datagram has not been sent and will not be.
    pub async fn send_to(&self, bytes: &[u8], address: Option<&Address>) -> io::Result<()> {
        let send = || self.descriptor.handle.send_datagram(bytes, address.map(|to| &to.0));
        self.descriptor.in_turn(Interest::Write, send).await
    }

    /// Takes a datagram if one is there. The pool must have room.
    #[inline]
    fn receive<'s>(&self, pool: Pool<'s>, max_len: usize) -> io::Result<(Datagram<'s>, Address)> {
        let handle = &self.descriptor.handle;
        if let Some(ahead) = &mut *self.ahead.borrow_mut() {
            return ahead.pop_datagram(handle, |next| {
                let kept = &next.bytes[..next.bytes.len().min(max_len)];
                let mut buf = pool.take(kept.len())?;
                let truncated = buf.append(kept) < next.bytes.len();
                Ok((Datagram { buf, truncated }, next.sender.into()))
            });
        }
        let needed = match max_len > pool.buffer_size() {
            true => max_len.min(handle.next_datagram_len()?),
            false => max_len,
        };
        let mut buf = pool.take(needed)?;
        let (truncated, sender) = handle.receive_datagram(&mut buf.chunk, max_len, self.is_udp)?;
        Ok((Datagram { buf, truncated }, Address(sender)))
    }
}

/// For setting options, with `socket2::SockRef` for instance.
///
/// # Panics
/// In the simulator, which has no descriptors. [`DatagramSocket::fd`] gives `None` there.
impl AsFd for DatagramSocket {
    #[track_caller]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd().expect("a simulated socket has no descriptor")
    }
}

impl fmt::Debug for DatagramSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DatagramSocket").field("fd", &self.fd()).finish_non_exhaustive()
    }
}
