//! A socket: its set-up, and the state that its two directions share.

use super::Address;
use super::backoff::Backoff;
use super::descriptor::into_blocking;
use super::inbound::Inbound;
use super::outbound::Outbound;
use crate::context::{Core, op};
use crate::driver::{Request, SharedFd, Sink};
use crate::memory::Chunk;
use crate::scope::shield;
use socket2::{SockAddr, SockRef, Type};
use std::cell::{Cell, OnceCell};
use std::future::poll_fn;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

/// A stream socket of any family, on which nothing is lost to a cancellation.
///
/// It can be set up outside a runtime, and belongs to the first one in which it waits. Dropping
/// a listener closes it at once. Dropping a stream cancels its standing receive, and the descriptor
/// closes when the kernel has finished with it.
pub struct Socket(pub(super) Rc<Shared>);

/// What outlives the [`Socket`] while an operation is in flight.
pub(super) struct Shared {
    pub(super) handle: Rc<SharedFd>,
    pub(super) core: OnceCell<Rc<Core>>,
    pub(super) inbound: Inbound,
    pub(super) outbound: Outbound,
    pub(super) interrupted: Cell<bool>,
    /// The latest inbound operation is an accept, which a drop need not wait for.
    pub(super) accepting: Cell<bool>,
    /// Bytes that have come from the peer.
    pub(super) received: Cell<u64>,
}

impl Shared {
    #[inline]
    pub(super) fn core(&self) -> &Rc<Core> {
        let core = self.core.get_or_init(Core::current);
        core.assert_current();
        core
    }

    pub(super) fn send_backlog(&self) -> Option<usize> {
        let mut backlog: libc::c_int = 0;
        // SAFETY: on a socket this request writes one `int`. The descriptor is an open socket, which
        // `from_fd` checks, or -1.
        let result = unsafe { libc::ioctl(self.handle.raw(), libc::TIOCOUTQ, &raw mut backlog) };
        usize::try_from(backlog).ok().filter(|_| result == 0)
    }
}

impl Sink for Shared {
    fn received(&self, bytes: Chunk) {
        self.received.update(|count| count + bytes.len() as u64);
        self.inbound.received(bytes);
    }

    fn ended(&self, request: Request, result: i32) {
        match request {
            Request::Send { rest, owed, .. } => {
                self.inbound.note_if_broken(result);
                self.outbound.ended(&rest, owed && result <= 0)
            }
            request => self.inbound.ended(request, result),
        }
    }
}

/// What a [`Socket`] comes apart into. It is `Send`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Parts {
    /// The descriptor, in blocking mode. It is a duplicate if the kernel still has the wait of a
    /// [relay](Socket::relay_to) that was dropped, and the original closes when that wait has ended.
    pub fd: OwnedFd,
    /// Bytes that had been received and not yet read.
    pub unread: Vec<u8>,
    /// Connections that had been accepted and not yet taken, in blocking mode.
    pub connections: Vec<OwnedFd>,
}

impl Socket {
    pub(super) fn new(handle: SharedFd) -> Socket {
        Socket(Rc::new(Shared {
            handle: Rc::new(handle),
            core: OnceCell::new(),
            inbound: Inbound::default(),
            outbound: Outbound::default(),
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
        Core::require_real("descriptors")?;
        if SockRef::from(&fd).r#type()? != Type::STREAM {
            let message = "an empty datagram would read as the end: use a `DatagramSocket`";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        SockRef::from(&fd).set_nonblocking(true)?;
        Ok(Socket::new(SharedFd::new(fd)))
    }

    /// Stops the standing receive, waits for that, and gives up the descriptor with all that had
    /// arrived. This is how a socket moves to another core.
    ///
    /// # Errors
    /// If half a send is [unsent](Self::take_unsent), or a future that uses the socket was forgotten.
    /// Also if the connection was found reset, which the next owner would take for a clean end.
    ///
    /// # Cancellation
    /// It is not refused: the wait is short, and is shielded. Dropping the future closes the socket.
    pub async fn into_parts(self) -> io::Result<Parts> {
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
        let shared = Rc::into_inner(shared).ok_or_else(|| {
            io::Error::other("a forgotten future still uses the socket: drop it instead")
        })?;
        let connections = connections.into_iter().map(Rc::new).map(into_blocking);
        Ok(Parts {
            fd: into_blocking(shared.handle)?,
            unread,
            connections: connections.collect::<Result<_, _>>()?,
        })
    }

    /// The descriptor, for setting options. A simulated socket has none.
    #[must_use]
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.handle.fd().ok()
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

    /// Whether a send or a receive on it has ever been cancelled, refused or dropped before its
    /// end. No byte was lost, but an exchange may be half done, so a pool should not reuse it.
    #[must_use]
    pub fn was_interrupted(&self) -> bool {
        self.0.interrupted.get()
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
