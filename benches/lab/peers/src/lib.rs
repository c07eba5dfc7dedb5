//! What the peers' programs share.

use std::io;

/// Turns the error of a cancelled io_uring request into `None`.
pub fn unless_cancelled<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.raw_os_error() == Some(libc::ECANCELED) => Ok(None),
        other => other.map(Some),
    }
}
