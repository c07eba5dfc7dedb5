//! The receiving direction. Whatever the kernel delivers goes into the socket's queue, and calls
//! take it from there, so it does not matter whether the call that asked for it is still there (G5).

mod calls;
pub(super) mod polled;
mod receive;

use crate::context::Core;
use crate::driver::{Request, SharedFd};
use crate::error::Cancelled;
use crate::memory::Chunk;
use crate::task::cancellable;
use crate::tree::NodePtr;
use crate::util::WaitList;
use socket2::SockAddr;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;

enum Arrival {
    Bytes(Chunk),
    Connection(Box<(SharedFd, SockAddr)>),
    /// The peer has finished sending.
    End,
    /// An error number.
    Failed(i32),
}

/// What has arrived and not been taken.
#[derive(Default)]
struct Queue {
    arrivals: VecDeque<Arrival>,
    bytes: usize,
}

impl Queue {
    #[inline]
    fn push(&mut self, arrival: Arrival) {
        // Most sockets never queue more than one.
        if self.arrivals.capacity() == 0 {
            self.arrivals.reserve_exact(1);
        }
        self.arrivals.push_back(arrival);
    }

    #[inline]
    fn push_bytes(&mut self, bytes: Chunk) {
        self.bytes += bytes.len();
        // Packed together, so that the cap on bytes also bounds the buffers that tiny messages take.
        match self.arrivals.back_mut() {
            Some(Arrival::Bytes(last)) if last.room() >= bytes.len() => _ = last.append(&bytes),
            _ => self.push(Arrival::Bytes(bytes)),
        }
    }

    /// The next bytes of a stream that has brought something, or `None` at its end.
    #[inline]
    fn pop_bytes(&mut self) -> io::Result<Option<Chunk>> {
        match self.arrivals.pop_front_if(|first| matches!(first, Arrival::Bytes(_))) {
            Some(Arrival::Bytes(chunk)) => {
                self.bytes -= chunk.len();
                Ok(Some(chunk))
            }
            _ => ending(self.arrivals.front()).map(|()| None),
        }
    }
}

/// How a stream ended. That stays in the queue, so that a reset never turns into a clean end.
#[cold]
fn ending(last: Option<&Arrival>) -> io::Result<()> {
    match last {
        Some(Arrival::End) => Ok(()),
        Some(&Arrival::Failed(number)) => Err(io::Error::from_raw_os_error(number)),
        _ => Err(io::Error::from_raw_os_error(libc::ENOTCONN)),
    }
}

#[derive(Default)]
pub(super) struct Inbound {
    /// Its chunks are charged to no pool, so dropping one runs no user code.
    queue: RefCell<Queue>,
    /// The one operation in flight.
    op: Cell<Option<NodePtr>>,
    /// Calls that wait while another holds that operation, or while it is stopping.
    others: WaitList,
    /// The error number with which the connection broke.
    broken: Cell<Option<i32>>,
}

impl Inbound {
    #[inline]
    pub(super) fn received(&self, bytes: Chunk) {
        self.queue.borrow_mut().push_bytes(bytes);
        self.others.wake_all();
    }

    pub(super) fn ended(&self, request: Request, result: i32) {
        self.op.set(None);
        if let Request::Recv { .. } = request {
            self.note_if_broken(result);
        }
        let arrival = match request {
            _ if result == -libc::ECANCELED => None,
            _ if result < 0 => Some(Arrival::Failed(-result)),
            Request::Accept { peer, .. } => {
                peer.accepted.map(|accepted| Arrival::Connection(Box::new(accepted)))
            }
            _ => (result == 0).then(|| self.broken.get().map_or(Arrival::End, Arrival::Failed)),
        };
        arrival.into_iter().for_each(|arrival| self.queue.borrow_mut().push(arrival));
        self.others.wake_all();
    }

    /// The kernel tells of a broken connection once, perhaps to a send. To every later receive it
    /// looks like a clean end. `EPIPE` is not among these: it follows the peer's own clean end.
    #[inline]
    pub(super) fn note_if_broken(&self, result: i32) {
        use libc::{ECONNABORTED, ECONNRESET, EHOSTUNREACH, ENETUNREACH, ETIMEDOUT};
        if matches!(-result, ECONNRESET | ECONNABORTED | ETIMEDOUT | EHOSTUNREACH | ENETUNREACH) {
            self.broken.set(Some(-result));
        }
    }

    pub(super) fn check_unbroken(&self) -> io::Result<()> {
        self.broken.get().map_or(Ok(()), |number| Err(io::Error::from_raw_os_error(number)))
    }

    pub(super) fn stop(&self, core: &Core) {
        if let Some(op) = self.op.get() {
            core.with_tree(|tree| tree.stop(op));
        }
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.op.get().is_none()
    }

    /// The stream's next bytes are still in the kernel, and nothing has asked for them.
    pub(super) fn is_drained(&self) -> bool {
        self.is_quiet() && self.queue.borrow().arrivals.is_empty()
    }

    pub(super) async fn quiet(&self) -> Result<(), Cancelled> {
        cancellable("recv", self.others.until(|_| self.is_quiet())).await
    }

    /// Empties the queue into its bytes and its connections.
    pub(super) fn drain(&self) -> (Vec<u8>, Vec<SharedFd>) {
        let (mut bytes, mut connections) = (Vec::new(), Vec::new());
        for arrival in self.queue.take().arrivals {
            match arrival {
                Arrival::Bytes(chunk) => bytes.extend_from_slice(&chunk),
                Arrival::Connection(connection) => connections.push(connection.0),
                Arrival::End | Arrival::Failed(_) => {}
            }
        }
        (bytes, connections)
    }
}
