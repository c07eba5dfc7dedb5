//! TCP over IPv4 and IPv6.

mod connect;
mod listener;
mod options;
mod stream;

pub use listener::{SharedPort, TcpListener};
pub use options::TcpOptions;
pub use stream::TcpStream;

use ringfence::io::Address;
use std::io;
use std::net::SocketAddr;

pub(crate) fn ip(address: Address) -> io::Result<SocketAddr> {
    address
        .as_ip()
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "this is not an IP socket"))
}
