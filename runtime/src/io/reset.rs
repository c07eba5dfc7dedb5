//! Making a cut visible to the peer (G5).

use super::Socket;

impl Socket {
    /// Makes dropping the stream reset its connection, so that the peer cannot take what it has got
    /// for the whole. What the kernel has yet to deliver is then discarded.
    ///
    /// A later send or [`shutdown`](Self::shutdown) of the writing direction takes this back, since
    /// the stream has then been carried on. A Unix socket has no reset, and ends as usual.
    pub fn reset_on_drop(&self) {
        self.0.outbound.is_cut.set(true);
    }
}
