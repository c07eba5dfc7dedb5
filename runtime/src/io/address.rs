//! Socket addresses of any family.

use socket2::SockAddr;
use std::ffi::OsStr;
use std::fmt;
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net as unix;

/// The address of a [`Socket`](super::Socket) or a [`DatagramSocket`](super::DatagramSocket).
///
/// ```
/// let ip = std::net::SocketAddr::from(([127, 0, 0, 1], 8080));
/// assert_eq!(ringfence::io::Address::from(ip).as_ip(), Some(ip));
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address(pub(super) SockAddr);

impl Address {
    /// The IP address and port, if it is of that kind.
    #[must_use]
    pub fn as_ip(&self) -> Option<SocketAddr> {
        self.0.as_socket()
    }

    /// The path or the abstract name, if it is a Unix address that has one. (A path of 108 bytes,
    /// which Linux allows and the standard library does not, gives `None` too.)
    #[must_use]
    pub fn as_unix(&self) -> Option<unix::SocketAddr> {
        match self.0.as_abstract_namespace() {
            Some(name) => unix::SocketAddr::from_abstract_name(name).ok(),
            None => unix::SocketAddr::from_pathname(self.0.as_pathname()?).ok(),
        }
    }
}

impl From<&unix::SocketAddr> for Address {
    fn from(address: &unix::SocketAddr) -> Address {
        let path = match (address.as_abstract_name(), address.as_pathname()) {
            (Some(name), _) => [b"\0", name].concat(),
            (_, Some(path)) => path.as_os_str().as_bytes().to_vec(),
            (None, None) => Vec::new(),
        };
        // The standard library can hold a peer's path of 108 bytes, which leaves no room for a NUL.
        // That becomes the unnamed address, to which nothing can be sent or connected.
        let address = SockAddr::unix(OsStr::from_bytes(&path)).or_else(|_| SockAddr::unix(""));
        Address(address.expect("an empty path fits"))
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Address {
        Address(address.into())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.as_ip(), self.as_unix()) {
            (Some(address), _) => address.fmt(f),
            (_, Some(address)) => address.fmt(f),
            (None, None) => self.0.fmt(f),
        }
    }
}
