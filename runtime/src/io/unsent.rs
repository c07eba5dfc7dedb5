//! What keeps half a send from breaking a stream's framing in silence (G5).

use std::cell::RefCell;
use std::io;

/// The rest of a send that stopped half-way. It is a copy, because the buffer must go back to its
/// pool.
#[derive(Default)]
pub(super) struct Unsent(RefCell<Option<Box<[u8]>>>);

impl Unsent {
    pub(super) fn keep(&self, rest: Vec<u8>) {
        self.0.replace(Some(rest.into()));
    }

    pub(super) fn take(&self) -> Option<Vec<u8>> {
        self.0.take().map(Vec::from)
    }

    /// Fails if there is a rest.
    #[inline]
    pub(super) fn check(&self) -> io::Result<()> {
        match &*self.0.borrow() {
            None => Ok(()),
            Some(rest) => Err(io::Error::other(format!(
                "an earlier send stopped with {} bytes to go: call `take_unsent`, or close the connection",
                rest.len()
            ))),
        }
    }
}
