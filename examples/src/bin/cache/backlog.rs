//! Requests that arrive while their client is not reading.
//!
//! Most clients write a whole pipeline before they read. If the server stopped reading whenever its
//! replies had no room, each side would wait for the other. Requests are smaller than replies, so it
//! is they that are kept.

use ringfence::buf::Pool;
use ringfence::io::until_stalled;
use ringfence::time::sleep;
use ringfence_net::TcpStream;
use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// The most that one connection keeps, and that all keep together.
const MAX_EACH: usize = 24 << 20;
const MAX_TOTAL: usize = 256 << 20;
pub(crate) const OVERFLOW: &str = "too many requests wait for their replies to be read; the limit is 24 MiB, so send less at a time";

const CHUNK: usize = 64 << 10;
/// A send that ends within this time needs no reading beside it.
const BLOCKED: Duration = Duration::from_millis(10);
/// At a limit, a client that takes no reply for this long is waiting for the server to read.
const STUCK: Duration = Duration::from_secs(2);

static TOTAL: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
pub(crate) struct Backlog {
    chunks: VecDeque<Vec<u8>>,
    has_overflowed: bool,
}

impl Backlog {
    /// Requests were discarded, so no later one may be carried out.
    pub(crate) fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    pub(crate) fn pop(&mut self) -> Option<Vec<u8>> {
        self.chunks.pop_front().inspect(|_| _ = TOTAL.fetch_sub(CHUNK, Relaxed))
    }

    /// Reads for as long as a send beside it takes.
    pub(crate) async fn fill(&mut self, stream: &TcpStream, pool: Pool<'_>) -> io::Result<()> {
        sleep(BLOCKED).await?;
        while self.chunks.len() * CHUNK < MAX_EACH && TOTAL.load(Relaxed) < MAX_TOTAL {
            let Some(buf) = stream.recv(pool).await? else { return Ok(()) };
            if !self.has_overflowed {
                self.push(&buf);
            }
        }
        let progress = stream.as_ref().progress();
        until_stalled(STUCK, || progress.acknowledged()).await?;
        // The client reads the error only once its write has ended, so the rest is read and discarded.
        self.has_overflowed = true;
        self.clear();
        while stream.recv(pool).await?.is_some() {}
        Ok(())
    }

    fn push(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            match self.chunks.back_mut().filter(|last| last.len() < CHUNK) {
                Some(last) => {
                    let (piece, rest) = bytes.split_at(bytes.len().min(CHUNK - last.len()));
                    last.extend_from_slice(piece);
                    bytes = rest;
                }
                None => {
                    self.chunks.push_back(Vec::with_capacity(CHUNK));
                    TOTAL.fetch_add(CHUNK, Relaxed);
                }
            }
        }
    }

    fn clear(&mut self) {
        while self.pop().is_some() {}
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.clear();
    }
}
