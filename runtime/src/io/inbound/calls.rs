//! `recv`, `read_exact` and `accept`.

use super::receive::{Receive, RecvKind};
use super::{Arrival, Queue, ending};
use crate::buf::{Buf, Pool};
use crate::driver::{Peer, Request, SharedFd};
use crate::io::backoff::Backoff;
use crate::io::{Address, Socket};
use crate::memory::Chunk;
use std::io;
use std::rc::Rc;

/// Connections in a row that an accept passes over, before further attempts are paced.
const FAILED_CONNECTIONS: u32 = 64;

impl Socket {
    /// Receives the next bytes of a stream, or `None` once the peer has finished sending.
    ///
    /// # Cancellation
    /// Bytes that arrive while this is being cancelled are returned, or kept for the next call.
    #[inline]
    pub fn recv<'s>(&self, pool: Pool<'s>) -> impl Future<Output = io::Result<Option<Buf<'s>>>> {
        Receive::new(&self.0, Next(pool))
    }

    /// Takes the next bytes that have been received already, if `pool` has room. It never waits and
    /// starts nothing, so it is for gathering what came along with a [`recv`](Self::recv).
    #[inline]
    pub(in crate::io) fn take_received<'s>(&self, pool: Pool<'s>) -> Option<Buf<'s>> {
        let mut queue = self.0.inbound.queue.borrow_mut();
        if queue.bytes == 0 || !pool.account.has_room(1) {
            return None;
        }
        Next(pool).take(&mut queue).ok()?
    }

    /// Receives exactly `len` bytes of a stream, as one buffer of any size. Memory is taken as they
    /// arrive, so bound a `len` that comes from the peer.
    ///
    /// # Errors
    /// `UnexpectedEof` if the stream ends first. The bytes that did come are kept.
    ///
    /// # Cancellation
    /// The bytes that have arrived are kept for the next call.
    pub fn read_exact<'s>(
        &self,
        pool: Pool<'s>,
        len: usize,
    ) -> impl Future<Output = io::Result<Buf<'s>>> {
        Receive::new(&self.0, Exact(pool, len))
    }

    /// Takes the next connection of a listening socket. One that failed while it waited to be
    /// accepted is passed over.
    ///
    /// # Cancellation
    /// A connection that arrives while this is being cancelled is returned, or kept for the next call.
    pub async fn accept(&self) -> io::Result<(Socket, Address)> {
        let mut backoff = Backoff::after(FAILED_CONNECTIONS);
        loop {
            match Receive::new(&self.0, Accept).await {
                Err(error) if is_of_one_connection(&error) => {}
                outcome => return outcome,
            }
            backoff.pause().await?;
        }
    }

    /// Puts a copy of `bytes` in front of what a stream has yet to be read. Use it for what a parser
    /// did not need, or for the [`unread`](crate::io::Parts::unread) bytes of a socket that moved.
    pub fn unread(&self, bytes: &[u8]) {
        if !bytes.is_empty() {
            let inbound = &self.0.inbound;
            let mut queue = inbound.queue.borrow_mut();
            queue.bytes += bytes.len();
            queue.arrivals.push_front(Arrival::Bytes(bytes.to_vec().into()));
            drop(queue);
            inbound.others.wake_all();
            if let Some(op) = inbound.op.get() {
                self.0.core().with_tree(|tree| tree.wake(op));
            }
        }
    }
}

struct Next<'s>(Pool<'s>);

impl<'s> RecvKind for Next<'s> {
    type Output = Option<Buf<'s>>;

    fn request(&self, socket: Rc<SharedFd>) -> Request {
        Request::Recv { socket, private: None }
    }

    #[inline]
    fn pool(&self) -> Option<Pool<'_>> {
        Some(self.0)
    }

    #[inline]
    fn is_ready(&self, queue: &Queue) -> bool {
        !queue.arrivals.is_empty()
    }

    #[inline]
    fn take(&self, queue: &mut Queue) -> io::Result<Option<Buf<'s>>> {
        Ok(queue.pop_bytes()?.map(|chunk| self.0.hand_out(chunk)))
    }
}

struct Exact<'s>(Pool<'s>, usize);

impl<'s> RecvKind for Exact<'s> {
    type Output = Buf<'s>;

    fn request(&self, socket: Rc<SharedFd>) -> Request {
        Next(self.0).request(socket)
    }

    fn pool(&self) -> Option<Pool<'_>> {
        Some(self.0)
    }

    fn is_ready(&self, queue: &Queue) -> bool {
        queue.bytes >= self.1
            || queue.arrivals.back().is_some_and(|last| !matches!(last, Arrival::Bytes(_)))
    }

    fn take(&self, queue: &mut Queue) -> io::Result<Buf<'s>> {
        let Exact(pool, len) = *self;
        if queue.bytes < len {
            ending(queue.arrivals.back())?;
            let message = format!("the stream ended after {} of {len} bytes", queue.bytes);
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
        }
        queue.bytes -= len;
        if let Some(Arrival::Bytes(whole)) = queue
            .arrivals
            .pop_front_if(|first| matches!(first, Arrival::Bytes(chunk) if chunk.len() == len))
        {
            return Ok(pool.hand_out(whole));
        }
        // A copy, because a block that is handed out must not share with what stays behind.
        let mut frame = if len <= pool.buffer_size() {
            pool.account.take_block()
        } else {
            Chunk::from(Vec::with_capacity(len))
        };
        while frame.len() < len {
            let Some(Arrival::Bytes(first)) = queue.arrivals.front_mut() else {
                unreachable!("the bytes were counted")
            };
            first.advance(frame.append(&first[..first.len().min(len - frame.len())]));
            if first.is_empty() {
                queue.arrivals.pop_front();
            }
        }
        Ok(pool.hand_out(frame))
    }
}

/// Whether `accept(2)` has passed on a new connection's error, and the listener is as good as before.
fn is_of_one_connection(error: &io::Error) -> bool {
    use libc::{ECONNABORTED, EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH};
    use libc::{ENONET, ENOPROTOOPT, EPROTO};
    let unreachable = [EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH, ENONET];
    // Not `EOPNOTSUPP`, which is also the lasting answer of a socket that cannot accept.
    let broken = [ECONNABORTED, ENOPROTOOPT, EPROTO];
    error.raw_os_error().is_some_and(|it| unreachable.contains(&it) || broken.contains(&it))
}

struct Accept;

impl RecvKind for Accept {
    type Output = (Socket, Address);

    fn request(&self, socket: Rc<SharedFd>) -> Request {
        Request::Accept { socket, peer: Peer::new() }
    }

    fn pool(&self) -> Option<Pool<'_>> {
        None
    }

    fn is_ready(&self, queue: &Queue) -> bool {
        !queue.arrivals.is_empty()
    }

    fn take(&self, queue: &mut Queue) -> io::Result<(Socket, Address)> {
        match queue
            .arrivals
            .pop_front_if(|first| matches!(first, Arrival::Connection(_) | Arrival::Failed(_)))
        {
            Some(Arrival::Connection(connection)) => {
                Ok((Socket::new(connection.0), Address(connection.1)))
            }
            Some(Arrival::Failed(number)) => Err(io::Error::from_raw_os_error(number)),
            _ => Err(io::Error::from_raw_os_error(libc::EINVAL)),
        }
    }
}
