//! Choosing which of a name's addresses to bind.

use std::io;
use std::net::SocketAddr;

/// Binds the first of `addrs` that this machine has. Any other failure is final: passing over a port
/// that is in use would let two servers answer to one name.
pub(crate) fn bind_first<T>(
    addrs: &[SocketAddr],
    bind: impl Fn(SocketAddr) -> io::Result<T>,
) -> io::Result<T> {
    for &addr in addrs {
        match bind(addr) {
            Ok(bound) => return Ok(bound),
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT)
                ) => {}
            Err(error) => {
                return Err(io::Error::new(error.kind(), format!("cannot bind {addr}: {error}")));
            }
        }
    }
    let message = format!("this machine has none of the addresses {addrs:?}: bind one of its own");
    Err(io::Error::new(io::ErrorKind::AddrNotAvailable, message))
}
