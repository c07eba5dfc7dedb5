//! What a caller may name as the other end, and its syntax.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

/// The longest name in DNS, with its final dot.
const LONGEST_NAME: usize = 254;

/// Socket addresses, or a name for some. Unlike the standard library's trait it never blocks.
///
/// | Kind | Types |
/// |---|---|
/// | One address | `SocketAddr`, `SocketAddrV4`, `SocketAddrV6`, and an `IpAddr`, `Ipv4Addr` or `Ipv6Addr` paired with a `u16` |
/// | Several | `[SocketAddr]`, `[SocketAddr; N]`, `Vec<SocketAddr>` |
/// | `"host:port"` or `"[::1]:port"` | `str`, `String` |
/// | A host and a port | `(&str, u16)`, `(String, u16)` |
///
/// References to all these work too. It cannot be implemented outside this crate.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an address to connect to",
    note = "use a `SocketAddr`, a slice of them, `\"host:port\"` or `(host, port)`"
)]
pub trait ToSocketAddrs: Sealed {}

#[diagnostic::do_not_recommend]
impl<T: Sealed + ?Sized> ToSocketAddrs for T {}

pub(crate) use private::{Sealed, Target};

mod private {
    use std::net::SocketAddr;

    pub trait Sealed {
        #[doc(hidden)]
        fn target(&self) -> std::io::Result<Target<'_>>;
    }

    #[derive(Clone, Copy, Debug)]
    pub enum Target<'a> {
        One(SocketAddr),
        /// At least two.
        Many(&'a [SocketAddr]),
        Name(&'a str, u16),
    }
}

macro_rules! one_address {
    ($($type:ty),*) => {$(
        impl Sealed for $type {
            fn target(&self) -> io::Result<Target<'_>> {
                Ok(Target::One((*self).into()))
            }
        }
    )*};
}

one_address!(SocketAddr, SocketAddrV4, SocketAddrV6);
one_address!((IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16));

impl Sealed for [SocketAddr] {
    fn target(&self) -> io::Result<Target<'_>> {
        match self {
            [] => Err(invalid("the list of addresses is empty: give at least one".into())),
            [addr] => Ok(Target::One(*addr)),
            addrs => Ok(Target::Many(addrs)),
        }
    }
}

impl<const N: usize> Sealed for [SocketAddr; N] {
    fn target(&self) -> io::Result<Target<'_>> {
        self.as_slice().target()
    }
}

impl Sealed for Vec<SocketAddr> {
    fn target(&self) -> io::Result<Target<'_>> {
        self.as_slice().target()
    }
}

impl Sealed for str {
    fn target(&self) -> io::Result<Target<'_>> {
        if let Ok(addr) = self.parse() {
            return Ok(Target::One(addr));
        }
        let split = self.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        match split {
            // Without brackets, the end of an IPv6 address would pass for a port.
            Some((host, port)) if !host.contains(':') || host.starts_with('[') => named(host, port),
            _ => Err(invalid(format!(
                "{:?} is not an address: write `host:port` or `[IPv6]:port`, with a port up to 65535",
                excerpt(self)
            ))),
        }
    }
}

impl Sealed for String {
    fn target(&self) -> io::Result<Target<'_>> {
        self.as_str().target()
    }
}

impl Sealed for (&str, u16) {
    fn target(&self) -> io::Result<Target<'_>> {
        named(self.0, self.1)
    }
}

impl Sealed for (String, u16) {
    fn target(&self) -> io::Result<Target<'_>> {
        named(&self.0, self.1)
    }
}

impl<T: Sealed + ?Sized> Sealed for &T {
    fn target(&self) -> io::Result<Target<'_>> {
        T::target(self)
    }
}

/// `host` may be numeric, and in brackets as it is in a URL.
fn named(host: &str, port: u16) -> io::Result<Target<'_>> {
    let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let host = bare.filter(|bare| bare.contains(':')).unwrap_or(host);
    if let Ok(ip) = host.parse::<IpAddr>() {
        return Ok(Target::One((ip, port).into()));
    }
    let is_stray = |c: char| c.is_control() || matches!(c, ' ' | '/' | '[' | ']');
    if !(1..=LONGEST_NAME).contains(&host.len()) || host.contains(is_stray) {
        return Err(invalid(format!(
            "{:?} is not a host: give an IP address, or a name of 1 to {LONGEST_NAME} bytes",
            excerpt(host)
        )));
    }
    Ok(Target::Name(host, port))
}

fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_NAME)]
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}
