//! Unix sockets, at paths and at abstract names.

mod datagram;
mod listener;
mod stream;

pub use datagram::UnixDatagram;
pub use listener::UnixListener;
pub use stream::{Credentials, UnixStream};

use ringfence::io::Address;
use std::io;
use std::os::unix::net::SocketAddr;
use std::path::Path;

/// The address of a socket file.
fn at(path: &Path) -> io::Result<SocketAddr> {
    // An empty path would ask the kernel to make up an abstract name.
    SocketAddr::from_pathname(path).ok().filter(|addr| !addr.is_unnamed()).ok_or_else(|| {
        let message = format!(
            "{path:?} cannot name a Unix socket: use a path of 1 to 107 bytes, none of them NUL"
        );
        io::Error::new(io::ErrorKind::InvalidInput, message)
    })
}

/// It cannot fail, so that no choice of name by a peer costs a connection or a datagram.
fn unix(address: Address) -> SocketAddr {
    address.as_unix().unwrap_or_else(unnamed)
}

fn unnamed() -> SocketAddr {
    SocketAddr::from_pathname("").expect("an empty path fits")
}
