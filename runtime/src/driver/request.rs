//! What can be asked of the kernel, as plain data.

use super::file::FileCall;
use super::{Outgoing, SharedFd};
use crate::memory::Chunk;
use socket2::SockAddr;
use std::rc::Rc;

/// One kernel operation, with everything that the kernel may touch for it. What the kernel is
/// pointed at lives on the heap, so a request may move while it is in flight (rule 1).
#[repr(u64)] // A narrower tag leaves padding, which is slow to move.
pub(crate) enum Request {
    Accept {
        socket: Rc<SharedFd>,
        peer: Box<Peer>,
    },
    Connect {
        socket: Rc<SharedFd>,
        address: Box<SockAddr>,
    },
    /// Receives from a stream, once or many times as the backend likes, into blocks that it picks
    /// when bytes are there. It ends with 0 at the end of the stream.
    Recv {
        socket: Rc<SharedFd>,
        /// Set after `ENOBUFS`: receive once into this, and answer `EAGAIN` rather than wait.
        private: Option<Chunk>,
    },
    /// Sends some of what is left. The driver repeats it until it fails, or ends with a count
    /// because all has gone out.
    Send {
        socket: Rc<SharedFd>,
        outgoing: Outgoing,
    },
    /// Waits until `poll(2)` would report one of `events`, an error or a hang-up.
    Ready {
        handle: Rc<SharedFd>,
        events: libc::c_short,
    },
    /// Only for a backend that [runs the call](super::Dispatcher::runs_file_call).
    File(Box<FileCall>),
}

// Each idle connection has one in the table, so what is rare or large is boxed.
const _: () = assert!(size_of::<Request>() <= 48);

/// How the io_uring backend runs a request.
pub(super) enum RingRoute {
    Plain,
    /// With a no-op linked to it, which ends when a worker thread has let go of the file.
    Linked,
    /// It waits in epoll. A ring holds its requests' files open, past a `close` and for some
    /// milliseconds past the death of the process. That would keep a port bound, or a pipe open.
    Epoll,
}

impl Request {
    #[inline]
    pub(super) fn ring_route(&self) -> RingRoute {
        match self {
            Request::Accept { .. } => RingRoute::Epoll,
            Request::Ready { handle, .. } if handle.is_only_polled => RingRoute::Epoll,
            Request::File(call) => match **call {
                FileCall::Read { avoids_worker: true, .. } => RingRoute::Plain,
                _ => RingRoute::Linked,
            },
            Request::Connect { .. }
            | Request::Recv { .. }
            | Request::Send { .. }
            | Request::Ready { .. } => RingRoute::Plain,
        }
    }

    /// The name under which it shows in the task tree.
    #[inline]
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Request::Accept { .. } => "accept",
            Request::Connect { .. } => "connect",
            Request::Recv { .. } => "recv",
            Request::Send { .. } => "send",
            Request::Ready { events: libc::POLLIN, .. } => "readable",
            Request::Ready { .. } => "writable",
            Request::File(call) => call.name(),
        }
    }
}

/// Where an accept leaves its connection.
pub(crate) struct Peer {
    pub(crate) accepted: Option<(SharedFd, SockAddr)>,
}

impl Peer {
    pub(crate) fn new() -> Box<Peer> {
        Box::new(Peer { accepted: None })
    }
}
