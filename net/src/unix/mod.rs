//! Unix sockets, at paths and at abstract names.

mod datagram;
mod listener;
mod stream;

pub use datagram::UnixDatagram;
pub use listener::UnixListener;
pub use stream::{Credentials, UnixStream};

use ringfence::io::Address;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{self, SocketAddr};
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

/// Calls `bind` with `addr`, in place of a socket file that its owner has left behind.
fn bind_over_stale(addr: &SocketAddr, bind: impl Fn(&Address) -> io::Result<()>) -> io::Result<()> {
    let address = Address::from(addr);
    match (bind(&address), addr.as_pathname()) {
        (Err(error), Some(path)) if error.kind() == io::ErrorKind::AddrInUse => {
            // Of two that start together, the second must not remove the new file of the first.
            let directory = File::open(path.with_file_name(".")).ok();
            match directory.filter(|directory| directory.try_lock().is_ok()) {
                Some(locked) => {
                    let is_free = is_stale(path) && fs::remove_file(path).is_ok();
                    let outcome = if is_free { bind(&address) } else { Err(error) };
                    // Closing would leave it locked while a child that is being started has a copy.
                    let _ = locked.unlock();
                    outcome
                }
                None => Err(error),
            }
        }
        (outcome, _) => outcome,
    }
}

/// Whether `path` is a socket file to which no socket is bound. The owner of a live one notices
/// nothing, since connecting a datagram socket sends nothing, and fails otherwise at a stream.
fn is_stale(path: &Path) -> bool {
    let probe = || net::UnixDatagram::unbound()?.connect(path);
    fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && probe().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// It cannot fail, so that no choice of name by a peer costs a connection or a datagram.
fn unix(address: Address) -> SocketAddr {
    address.as_unix().unwrap_or_else(unnamed)
}

fn unnamed() -> SocketAddr {
    SocketAddr::from_pathname("").expect("an empty path fits")
}
