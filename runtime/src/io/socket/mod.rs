//! A stream socket, with every public method of it.
//!
//! A receive is in `recv.rs`, and takes from `queue.rs`. A send is in `send.rs`. The kernel's answers
//! to both arrive in `shared.rs`.

mod boxed_wait;
mod detached;
mod poll_stream;
mod progress;
mod queue;
mod reader;
mod recv;
mod relay;
mod send;
mod send_file;
mod shared;
mod splice;

pub use detached::DetachedSocket;
pub use poll_stream::PollStream;
pub use progress::{Progress, progress_timeout, until_stalled};

use super::Address;
use super::backoff::Backoff;
use super::descriptor::into_blocking;
use crate::buf::{Buf, Pool};
use crate::context::{Core, op, simulation};
use crate::driver::{Payload, Request, SharedFd};
use crate::fs::{File, Source};
use crate::scope::shield;
use recv::{Exact, Next, Receive};
use send::Sending;
use shared::Shared;
use socket2::{SockAddr, SockRef, Type};
use std::cell::{Cell, OnceCell};
use std::future::poll_fn;
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

/// A stream socket of any family, on which nothing is lost to a cancellation.
///
/// It can be set up outside a runtime, and belongs to the first one in which it waits. Dropping
/// a listener closes it at once. Dropping a stream cancels its standing receive, and the descriptor
/// closes when the kernel has finished with it.
///
/// ```
/// use ringfence::io::Socket;
/// use std::os::unix::net::UnixStream;
///
/// # ringfence::Runtime::new()?.block_on(ringfence::scope("example").fail_fast(async |s| {
/// # let pool = s.pool();
/// let (left, right) = UnixStream::pair()?;
/// let (left, right) = (Socket::from_fd(left.into())?, Socket::from_fd(right.into())?);
/// left.send_all("hello").await?;
/// assert_eq!(&*right.read_exact(pool, 5).await?, b"hello");
/// # std::io::Result::Ok(()) }))?;
/// # std::io::Result::Ok(())
/// ```
pub struct Socket(Rc<Shared>);

/// What a [`Socket`] comes apart into. It is `Send`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Parts {
    /// The descriptor, in blocking mode. It is a duplicate if the kernel still has the wait of a
    /// [relay](Socket::relay_to) that was dropped, and the original closes when that wait has ended.
    /// In the simulator it is a stand-in, as from [`Socket::try_clone_fd`].
    pub fd: OwnedFd,
    /// Bytes that had been received and not yet read.
    pub unread: Vec<u8>,
    /// Connections that had been accepted and not yet taken, in blocking mode.
    pub connections: Vec<OwnedFd>,
}

impl Socket {
    fn new(handle: SharedFd) -> Socket {
        Socket(Rc::new(Shared {
            handle: Rc::new(handle),
            core: OnceCell::new(),
            inbound: Default::default(),
            outbound: Default::default(),
            interrupted: Cell::new(false),
            accepting: Cell::new(false),
            received: Cell::new(0),
        }))
    }

    /// A stream socket of the same family as `like`, neither bound nor connected.
    pub fn stream(like: &Address) -> io::Result<Socket> {
        let handle = match Core::try_current() {
            Some(core) => core.driver().socket(like.0.domain(), Type::STREAM),
            None => SharedFd::socket(like.0.domain(), Type::STREAM),
        };
        handle.map(Socket::new)
    }

    /// Takes over a socket from elsewhere, and makes it non-blocking.
    ///
    /// # Errors
    /// If `fd` is not a stream socket: use a [`DatagramSocket`](super::DatagramSocket) or a
    /// [`Descriptor`](super::Descriptor) for that.
    pub fn from_fd(fd: OwnedFd) -> io::Result<Socket> {
        if let Some(handle) = simulation::exchange(&fd, Type::STREAM) {
            return Ok(Socket::new(handle));
        }
        Core::require_real("descriptors")?;
        if SockRef::from(&fd).r#type()? != Type::STREAM {
            let message = "an empty datagram would read as the end: use a `DatagramSocket`";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        SockRef::from(&fd).set_nonblocking(true)?;
        Ok(Socket::new(SharedFd::new(fd)))
    }

    /// Stops the standing receive, waits for that, and gives up the descriptor with all that had
    /// arrived.
    ///
    /// # Errors
    /// If half a send is [unsent](Self::take_unsent), or a future that uses the socket was forgotten.
    /// Also if the connection was found reset, which the next owner would take for a clean end.
    ///
    /// # Cancellation
    /// It is not refused: the wait is short, and is shielded. Dropping the future closes the socket.
    pub async fn into_parts(self) -> io::Result<Parts> {
        let (handle, unread, connections) = self.take_apart().await?;
        let connections = connections.into_iter().map(Rc::new).map(into_blocking);
        Ok(Parts {
            fd: into_blocking(handle)?,
            unread,
            connections: connections.collect::<Result<_, _>>()?,
        })
    }

    /// Frees a stream from its core, so that it can be sent to another. No byte is lost, and
    /// [`bytes_sent`](Self::bytes_sent) counts on. It works in the simulator too.
    ///
    /// # Errors
    /// As for [`into_parts`](Self::into_parts), which is also the call for a listener that has accepted.
    ///
    /// # Cancellation
    /// As for `into_parts`.
    pub async fn detach(self) -> io::Result<DetachedSocket> {
        let (handle, unread, connections) = self.take_apart().await?;
        if !connections.is_empty() {
            let message = "the listener held connections: move a listener with `into_parts`";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        DetachedSocket::new(handle, unread)
    }

    async fn take_apart(self) -> io::Result<(Rc<SharedFd>, Vec<u8>, Vec<SharedFd>)> {
        let shared = self.0.clone();
        shared.outbound.is_cut.set(false);
        // So that the drop stops an accept, and leaves the descriptor open.
        shared.accepting.set(false);
        drop(self);
        if !(shared.inbound.is_quiet() && shared.outbound.is_quiet()) {
            let quiet = async {
                shared.inbound.quiet().await?;
                shared.outbound.quiet().await
            };
            shield("into_parts", Duration::from_secs(10), quiet).await?;
        }
        shared.inbound.check_unbroken()?;
        shared.outbound.unsent.check()?;
        let (unread, connections) = shared.inbound.drain();
        #[cfg(feature = "sim")]
        let connections =
            Vec::from_iter(connections.into_iter().chain(shared.handle.simulated_backlog()));
        let shared = Rc::into_inner(shared).ok_or_else(|| {
            io::Error::other("a forgotten future still uses the socket: drop it instead")
        })?;
        Ok((shared.handle, unread, connections))
    }

    /// The descriptor, for setting options. A simulated socket has none.
    #[must_use]
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.handle.fd().ok()
    }

    /// Another descriptor for this socket, as for accepting on several cores.
    ///
    /// In the simulator it is a stand-in, of use only to [`from_fd`](Self::from_fd) on the same host.
    pub fn try_clone_fd(&self) -> io::Result<OwnedFd> {
        self.0.handle.duplicate()
    }

    /// `SO_REUSEPORT`: whether other sockets that ask for it may bind the same port.
    pub fn set_reuse_port(&self, reuse: bool) -> io::Result<()> {
        self.0.handle.set_reuse_port(reuse)
    }

    /// Gives the socket its local address.
    pub fn bind(&self, address: &Address) -> io::Result<()> {
        self.0.handle.bind(&address.0)
    }

    /// Starts listening. The kernel caps `backlog` at `net.core.somaxconn`.
    pub fn listen(&self, backlog: u32) -> io::Result<()> {
        self.0.handle.listen(backlog.try_into().unwrap_or(i32::MAX))
    }

    /// Its own address.
    pub fn local_addr(&self) -> io::Result<Address> {
        self.0.handle.local_addr().map(Address)
    }

    /// Its peer's address.
    pub fn peer_addr(&self) -> io::Result<Address> {
        self.0.handle.peer_addr().map(Address)
    }

    /// Connects to `address`. While a Unix listener's backlog is full, it tries again at intervals
    /// of up to 32 ms.
    ///
    /// # Cancellation
    /// The socket is closed, since the kernel would go on connecting. The peer may have seen it.
    pub fn connect(self, address: &Address) -> impl Future<Output = io::Result<Socket>> + use<> {
        let address = Box::new(address.0.clone());
        async move {
            if address.is_unix() {
                Box::pin(self.connect_unix(address)).await?;
            } else {
                let request = Request::Connect { socket: self.0.handle.clone(), address };
                op::run(self.0.core(), request).await?.1?;
            }
            Ok(self)
        }
    }

    /// A Unix socket connects at once or not at all, and nothing signals room in a full backlog. As
    /// a request, its `EAGAIN` would be repeated without a pause.
    async fn connect_unix(&self, address: Box<SockAddr>) -> io::Result<()> {
        let mut backoff = Backoff::after(0);
        loop {
            poll_fn(|cx| self.0.core().admit(cx)).await?;
            match SockRef::from(&self.0.handle.fd()?).connect(&address) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => backoff.pause().await?,
                outcome => return outcome,
            }
        }
    }

    /// How much of what was sent the peer has yet to acknowledge (`SIOCOUTQ`). While this changes,
    /// the peer is reading. `None` if the socket cannot say, as in the simulator.
    #[must_use]
    pub fn send_backlog(&self) -> Option<usize> {
        self.0.send_backlog()
    }

    /// Whether the peer's end of the stream or a reset has arrived, though unread bytes may lie before it.
    #[must_use]
    pub fn has_peer_finished(&self) -> bool {
        self.0.handle.has_peer_finished()
    }

    /// Whether a send or a receive on it has ever been cancelled, refused or dropped before its
    /// end. No byte was lost, but an exchange may be half done, so a pool should not reuse it.
    #[must_use]
    pub fn was_interrupted(&self) -> bool {
        self.0.interrupted.get()
    }
}

/// Receiving.
impl Socket {
    /// Receives the next bytes of a stream, or `None` once the peer has finished sending.
    ///
    /// # Cancellation
    /// Bytes that arrive while this is being cancelled are returned, or kept for the next call.
    #[inline]
    pub fn recv<'s>(&self, pool: Pool<'s>) -> impl Future<Output = io::Result<Option<Buf<'s>>>> {
        Receive::new(&self.0, Next(pool))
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
        let (fd, address) = recv::accept(&self.0).await?;
        Ok((Socket::new(fd), Address(address)))
    }

    /// Puts a copy of `bytes` in front of what a stream has yet to be read. Use it for what a parser
    /// did not need, or for the [`unread`](crate::io::Parts::unread) bytes of a socket that moved.
    pub fn unread(&self, bytes: &[u8]) {
        self.0.unread(bytes);
    }
}

/// Sending.
impl Socket {
    /// Sends all of `buf` on a stream, after any sends that were begun earlier.
    ///
    /// # Cancellation
    /// Once this or its scope has returned, nothing more goes out and [`bytes_sent`](Self::bytes_sent)
    /// is exact. If only a part went out, further sends fail until [`take_unsent`](Self::take_unsent)
    /// is called. What the peer has seen cannot be undone.
    pub fn send_all<'s>(&self, buf: impl Into<Buf<'s>>) -> impl Future<Output = io::Result<()>> {
        Sending::new(&self.0, Payload::One(buf.into().chunk), None)
    }

    /// Sends several buffers as one [`send_all`](Self::send_all), without joining them first.
    ///
    /// # Cancellation
    /// As for `send_all`.
    pub fn send_vectored<'s>(
        &self,
        bufs: impl IntoIterator<Item: Into<Buf<'s>>>,
    ) -> impl Future<Output = io::Result<()>> {
        Sending::new(&self.0, Payload::gather(bufs.into_iter().map(|buf| buf.into().chunk)), None)
    }

    /// Sends `range` of `file` as one send, after any that were begun earlier. Its bytes go from the
    /// page cache to the socket without a copy, where that is possible. Changes to the file may show in
    /// what the peer has yet to read.
    ///
    /// So that the core does not wait for the disk, a thread first loads each piece of up to 1 MiB,
    /// unless the kernel says that it is cached. Asking needs Linux 6.5, no seccomp filter, and a file
    /// that the process owns or may write to. The core can still wait for a page that is evicted just
    /// after the check, or that another reader is loading. Ranges of up to 16 KiB, direct files and
    /// files on uncommon or remote file systems are copied instead.
    ///
    /// The future borrows nothing, so a poll-style stream can keep it. It keeps the connection open.
    ///
    /// # Errors
    /// `UnexpectedEof` if the file ends before the range does, even if it shrinks meanwhile.
    ///
    /// # Cancellation
    /// As for [`send_all`](Self::send_all), but the rest is in
    /// [`take_unsent_range`](Self::take_unsent_range). The scope waits for a piece of up to 1 MiB that
    /// is being read from the disk.
    pub fn send_file(
        &self,
        file: &File,
        range: Range<u64>,
    ) -> impl Future<Output = io::Result<()>> + use<> {
        send_file::send_file(self.0.clone(), Source::new(file), range)
    }

    /// Closes one direction of a stream or both. The writing one closes after earlier sends. It
    /// succeeds on a connection that is over already, even by a reset.
    ///
    /// # Cancellation
    /// Closing is not refused, but waiting for earlier sends is a wait. In a scope that is cancelled
    /// already, sends get 100 ms to stop, which is ample for those that were cancelled too.
    pub async fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        let outbound = &self.0.outbound;
        if how != Shutdown::Read && !outbound.is_quiet() {
            match self.0.core().node().cancelled() {
                None => Box::pin(outbound.quiet()).await?,
                Some(_) => {
                    Box::pin(shield("shutdown", Duration::from_millis(100), outbound.quiet()))
                        .await?
                }
            }
        }
        outbound.is_cut.update(|is_cut| is_cut && how == Shutdown::Read);
        self.0.handle.shutdown(how)
    }

    /// How many bytes the kernel has taken from sends.
    #[must_use]
    pub fn bytes_sent(&self) -> u64 {
        self.0.handle.sent.get()
    }

    /// The rest of a send that stopped half-way, if there is one. Taking it allows sends again.
    #[must_use = "dropping the rest breaks the stream's framing"]
    pub fn take_unsent(&self) -> Option<Vec<u8>> {
        self.0.outbound.unsent.take()
    }

    /// What a [`send_file`](Self::send_file) that was cut short has left of its range. Taking it allows
    /// sends again. After a dropped future, it is there once that future's scope has returned.
    #[must_use = "dropping the rest breaks the stream's framing"]
    pub fn take_unsent_range(&self) -> Option<Range<u64>> {
        let outbound = &self.0.outbound;
        (!outbound.sending.get()).then(|| outbound.unsent.take_range(self.bytes_sent()))?
    }

    /// Makes dropping the stream reset its connection, so that the peer cannot take what it has got
    /// for the whole. What the kernel has yet to deliver is then discarded.
    ///
    /// A later send or [`shutdown`](Self::shutdown) of the writing direction takes this back, since
    /// the stream has then been carried on. A Unix socket has no reset, and ends as usual.
    pub fn reset_on_drop(&self) {
        self.0.outbound.is_cut.set(true);
    }

    /// A view of how far the peer has got, for timeouts that spare a slow peer.
    #[must_use]
    pub fn progress(&self) -> Progress {
        Progress(Rc::downgrade(&self.0))
    }

    /// Sends all that this stream receives on to `to`, and then its end, as a half-close. It calls
    /// `on_progress` whenever something has come in or gone out.
    ///
    /// Bulk goes from socket to socket inside the kernel, where that is possible. Either way,
    /// [`bytes_sent`](Self::bytes_sent) of `to` counts it, and other sends on `to` stay whole.
    ///
    /// # Errors
    /// The first of either socket. The end is then not passed on, and `to` is set to
    /// [reset when it is dropped](Self::reset_on_drop).
    ///
    /// # Cancellation
    /// No byte is lost. Each has gone out, or is in [`take_unsent`](Self::take_unsent) of `to`, or is
    /// still to be received from this stream. To resume, send the unsent ones first. If `to` is
    /// dropped instead, its peer gets a reset.
    pub fn relay_to(
        &self,
        to: &Socket,
        pool: Pool<'_>,
        on_progress: impl FnMut(),
    ) -> impl Future<Output = io::Result<()>> {
        relay::relay(self, to, pool, on_progress)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.0.outbound.is_cut.get() {
            self.0.handle.reset_on_close();
        }
        let has_one_request =
            || !self.0.inbound.is_quiet() && Rc::strong_count(&self.0.handle) == 2;
        if self.0.accepting.get() && has_one_request() {
            // SAFETY: `fd` borrows from `self`, and the one request is an accept.
            drop(unsafe { self.0.handle.release() });
        }
        if let Some(core) = self.0.core.get() {
            self.0.inbound.stop(core);
        }
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Socket").field("fd", &self.fd()).finish_non_exhaustive()
    }
}
