//! What has come in on a socket. Whatever the kernel delivers goes into the socket's queue, and calls
//! take it from there, so it does not matter whether the call that asked for it is still there (G5).

use crate::buf::Pool;
use crate::context::Core;
use crate::driver::SharedFd;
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
pub(super) struct Queue {
    arrivals: VecDeque<Arrival>,
    pub(super) bytes: usize,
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
    pub(super) fn pop_bytes(&mut self) -> io::Result<Option<Chunk>> {
        match self.arrivals.pop_front_if(|first| matches!(first, Arrival::Bytes(_))) {
            Some(Arrival::Bytes(chunk)) => {
                self.bytes -= chunk.len();
                Ok(Some(chunk))
            }
            _ => ending(self.arrivals.front()).map(|()| None),
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
    }

    /// Whether `len` bytes have come, or never will.
    pub(super) fn has_exact(&self, len: usize) -> bool {
        self.bytes >= len
            || self.arrivals.back().is_some_and(|last| !matches!(last, Arrival::Bytes(_)))
    }

    pub(super) fn pop_exact(&mut self, pool: Pool<'_>, len: usize) -> io::Result<Chunk> {
        if self.bytes < len {
            ending(self.arrivals.back())?;
            let message = format!("the stream ended after {} of {len} bytes", self.bytes);
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
        }
        self.bytes -= len;
        if let Some(Arrival::Bytes(whole)) = self
            .arrivals
            .pop_front_if(|first| matches!(first, Arrival::Bytes(chunk) if chunk.len() == len))
        {
            return Ok(whole);
        }
        // A copy, because a block that is handed out must not share with what stays behind.
        let mut frame = if len <= pool.buffer_size() {
            pool.account.take_block()
        } else {
            Chunk::from(Vec::with_capacity(len))
        };
        while frame.len() < len {
            let Some(Arrival::Bytes(first)) = self.arrivals.front_mut() else {
                unreachable!("the bytes were counted")
            };
            first.advance(frame.append(&first[..first.len().min(len - frame.len())]));
            if first.is_empty() {
                self.arrivals.pop_front();
            }
        }
        Ok(frame)
    }

    pub(super) fn pop_connection(&mut self) -> io::Result<(SharedFd, SockAddr)> {
        match self
            .arrivals
            .pop_front_if(|first| matches!(first, Arrival::Connection(_) | Arrival::Failed(_)))
        {
            Some(Arrival::Connection(connection)) => Ok(*connection),
            Some(Arrival::Failed(number)) => Err(io::Error::from_raw_os_error(number)),
            _ => Err(io::Error::from_raw_os_error(libc::EINVAL)),
        }
    }

    pub(super) fn unread(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len();
        self.arrivals.push_front(Arrival::Bytes(bytes.to_vec().into()));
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
    pub(super) queue: RefCell<Queue>,
    /// The one operation in flight.
    pub(super) op: Cell<Option<NodePtr>>,
    /// Calls that wait while another holds that operation, or while it is stopping.
    pub(super) others: WaitList,
    /// The error number with which the connection broke.
    broken: Cell<Option<i32>>,
}

impl Inbound {
    #[inline]
    pub(super) fn received(&self, bytes: Chunk) {
        self.queue.borrow_mut().push_bytes(bytes);
        self.others.wake_all();
    }

    pub(super) fn recv_ended(&self, result: i32) {
        self.note_if_broken(result);
        self.ended(
            result,
            (result == 0).then(|| self.broken.get().map_or(Arrival::End, Arrival::Failed)),
        );
    }

    pub(super) fn accept_ended(&self, accepted: Option<(SharedFd, SockAddr)>, result: i32) {
        self.ended(result, accepted.map(|accepted| Arrival::Connection(Box::new(accepted))));
    }

    /// For a wait for readiness, which brings nothing.
    pub(super) fn wait_ended(&self, result: i32) {
        self.ended(result, None);
    }

    fn ended(&self, result: i32, on_success: Option<Arrival>) {
        self.op.set(None);
        let arrival = if result < 0 {
            (result != -libc::ECANCELED).then_some(Arrival::Failed(-result))
        } else {
            on_success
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
