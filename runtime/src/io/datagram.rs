//! Sockets that carry whole messages.

use super::{Address, Descriptor, Interest};
use crate::buf::{Buf, Pool};
use crate::context::Core;
use socket2::{MaybeUninitSlice, SockRef, Type};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// One message from a datagram socket. An empty one is a message like any other.
#[derive(Debug)]
#[non_exhaustive]
pub struct Datagram<'s> {
    /// Its bytes, or as many of them as were asked for.
    pub buf: Buf<'s>,
    /// It was longer than that, and the rest is gone.
    pub truncated: bool,
}

/// A datagram socket of any family. It does not exist in the simulator.
///
/// A datagram stays in the kernel until the poll that returns it, so an idle socket holds no
/// buffer, and none is lost to a cancellation.
#[derive(Debug)]
pub struct DatagramSocket(Descriptor);

impl DatagramSocket {
    /// A socket of the same family as `like`, neither bound nor connected.
    pub fn new(like: &Address) -> io::Result<DatagramSocket> {
        Core::require_real("datagram sockets")?;
        let socket = socket2::Socket::new(like.0.domain(), Type::DGRAM, None)?;
        Descriptor::nonblocking(socket.into()).map(DatagramSocket)
    }

    /// Takes over a socket from elsewhere, and makes it non-blocking.
    ///
    /// # Errors
    /// `InvalidInput` for a stream socket.
    pub fn from_fd(fd: OwnedFd) -> io::Result<DatagramSocket> {
        if SockRef::from(&fd).r#type()? == Type::STREAM {
            let message = "a stream socket has no datagrams: use a stream type for it";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        Descriptor::nonblocking(fd).map(DatagramSocket)
    }

    /// Gives up the socket, in blocking mode. The datagrams that were not received are still in it.
    pub fn into_fd(self) -> io::Result<OwnedFd> {
        self.0.into_fd()
    }

    /// Gives the socket its local address.
    pub fn bind(&self, address: &Address) -> io::Result<()> {
        self.0.handle.bind(&address.0)
    }

    /// Makes `address` the default for sending, and the only one to receive from. Nothing is sent,
    /// so there is nothing to wait for.
    pub fn connect(&self, address: &Address) -> io::Result<()> {
        SockRef::from(self).connect(&address.0)
    }

    /// Its own address.
    pub fn local_addr(&self) -> io::Result<Address> {
        self.0.handle.local_addr().map(Address)
    }

    /// The address that it is connected to.
    pub fn peer_addr(&self) -> io::Result<Address> {
        self.0.handle.peer_addr().map(Address)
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
        self.0.read_with(pool, |fd| receive(&SockRef::from(&fd), pool, max_len)).await
    }

    /// Sends `bytes` as one datagram, after any sends that were begun earlier: to `address`, or
    /// without one to the connected peer.
    ///
    /// # Cancellation
    /// If this fails or is dropped, the datagram has not been sent and will not be.
    pub async fn send_to(&self, bytes: &[u8], address: Option<&Address>) -> io::Result<()> {
        let send = |fd: BorrowedFd<'_>| match (SockRef::from(&fd), address) {
            (socket, Some(to)) => socket.send_to_with_flags(bytes, &to.0, libc::MSG_NOSIGNAL),
            (socket, None) => socket.send_with_flags(bytes, libc::MSG_NOSIGNAL),
        };
        self.0.when_ready(Interest::Write, send).await.map(drop)
    }
}

/// Takes a datagram if one is there. The pool must have room.
fn receive<'s>(
    socket: &socket2::Socket,
    pool: Pool<'s>,
    max_len: usize,
) -> io::Result<(Datagram<'s>, Address)> {
    let needed = match max_len > pool.buffer_size() {
        true => max_len.min(socket.recv_with_flags(&mut [], libc::MSG_PEEK | libc::MSG_TRUNC)?),
        false => max_len,
    };
    let mut buf = pool.take(needed)?;
    let room = buf.room().min(max_len);
    let spare = MaybeUninitSlice::new(&mut buf.chunk.spare()[..room]);
    let (len, flags, sender) = socket.recv_from_vectored(&mut [spare])?;
    // SAFETY: without `MSG_TRUNC`, `recvmsg` returns how many bytes it wrote to the spare room.
    unsafe { buf.chunk.assume_filled(len) };
    Ok((Datagram { buf, truncated: flags.is_truncated() }, Address(sender)))
}

/// For setting options, with `socket2::SockRef` for instance.
impl AsFd for DatagramSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
