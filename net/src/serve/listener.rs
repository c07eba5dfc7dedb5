//! The listeners that a server can accept from, and how each core gets one.

use crate::{SharedPort, TcpListener, TcpStream, UnixListener, UnixStream};
use ringfence::io::Socket;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

/// What a Unix socket has for an IP address.
pub(crate) const NO_ADDR: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// A [`TcpListener`] or a [`UnixListener`], for a [`Server`](crate::Server).
pub trait Listener: sealed::Calls<<Self as Listener>::Stream> + AsRef<Socket> + 'static {
    /// What a handler gets.
    type Stream: AsRef<Socket> + Into<Socket> + 'static;
}

impl Listener for TcpListener {
    type Stream = TcpStream;
}

impl Listener for UnixListener {
    type Stream = UnixStream;
}

mod sealed {
    use super::*;

    /// The calls that both kinds of listener have, with descriptors for the standard library's types.
    pub trait Calls<Stream>: Sized {
        fn from_fd(fd: OwnedFd) -> io::Result<Self>;
        fn stream_from_fd(fd: OwnedFd) -> io::Result<Stream>;
        fn stream_from_socket(socket: Socket) -> Stream;
        fn next(&self) -> impl Future<Output = io::Result<(Stream, SocketAddr)>>;
        fn into_fds(self) -> impl Future<Output = io::Result<(OwnedFd, Vec<OwnedFd>)>>;
    }

    macro_rules! calls {
        ($listener:ty, $stream:ty, $ip:expr) => {
            impl Calls<$stream> for $listener {
                fn from_fd(fd: OwnedFd) -> io::Result<Self> {
                    Self::from_std(fd.into())
                }

                fn stream_from_fd(fd: OwnedFd) -> io::Result<$stream> {
                    <$stream>::from_std(fd.into())
                }

                fn stream_from_socket(socket: Socket) -> $stream {
                    <$stream>::from_socket(socket)
                }

                async fn next(&self) -> io::Result<($stream, SocketAddr)> {
                    self.accept().await.map(|(stream, peer)| (stream, $ip(peer)))
                }

                async fn into_fds(self) -> io::Result<(OwnedFd, Vec<OwnedFd>)> {
                    let (listener, accepted) = self.into_std().await?;
                    Ok((listener.into(), accepted.into_iter().map(Into::into).collect()))
                }
            }
        };
    }

    calls!(TcpListener, TcpStream, |peer| peer);
    calls!(UnixListener, UnixStream, |_| NO_ADDR);
}

/// Where a server's connections come from.
#[derive(Debug)]
pub(super) enum Source {
    /// Each core has a listener of its own.
    Port(SharedPort),
    /// Each core has a duplicate of this one.
    OneListener(OwnedFd),
}

impl Source {
    /// A listener for the calling core.
    pub(super) fn listener<L: Listener>(&self) -> io::Result<L> {
        L::from_fd(match self {
            Source::Port(port) => port.listener()?.as_ref().try_clone_fd()?,
            Source::OneListener(fd) => fd.try_clone()?,
        })
    }
}
