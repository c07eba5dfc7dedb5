//! What a stream can connect to.

use std::net::{IpAddr, SocketAddr};

/// Something that gives socket addresses.
pub trait ToSocketAddrs: Sealed {}

pub(crate) use private::Sealed;

mod private {
    pub trait Sealed {
        fn address(&self) -> std::net::SocketAddr;
    }
}

impl<T: Sealed> ToSocketAddrs for T {}

impl Sealed for SocketAddr {
    fn address(&self) -> SocketAddr {
        *self
    }
}

impl Sealed for (IpAddr, u16) {
    fn address(&self) -> SocketAddr {
        (*self).into()
    }
}
