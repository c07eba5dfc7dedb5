//! What can be asked of the kernel, as plain data.

use super::{FileCall, SharedFd};
use crate::memory::Chunk;
use socket2::SockAddr;
use std::collections::VecDeque;
use std::mem;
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
    /// Sends some of `rest`. The driver repeats it until it fails, or ends with a count
    /// because all has gone out.
    Send {
        socket: Rc<SharedFd>,
        rest: Payload,
        /// The stream would have a hole without `rest`, as when some of it has gone out.
        owed: bool,
    },
    /// Waits until `poll(2)` would report one of `events`, an error or a hang-up.
    Ready {
        handle: Rc<SharedFd>,
        events: libc::c_short,
    },
    /// Only for a backend that [has files](super::Dispatcher::has_files).
    File(Box<FileCall>),
}

// Each idle connection has one in the table, so what is rare or large is boxed.
const _: () = assert!(size_of::<Request>() <= 48);

impl Request {
    /// Whether it waits in epoll even on io_uring. A ring holds its requests' files open, past a
    /// `close` and for some milliseconds past the death of the process. That would keep a port
    /// bound, or a pipe open, when its owner is gone.
    #[inline]
    pub(super) fn waits_in_epoll(&self) -> bool {
        match self {
            Request::Accept { .. } => true,
            Request::Ready { handle, .. } => handle.is_only_polled,
            _ => false,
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

/// The bytes of a send.
pub(crate) enum Payload {
    One(Chunk),
    Many(Box<Gather>),
}

/// The parts of a vectored send, with room for the kernel's description of them.
pub(crate) struct Gather {
    parts: VecDeque<Chunk>,
    /// How many parts have gone out. They stay until the request ends (rule 4).
    done: usize,
    vectors: Vec<libc::iovec>,
    header: libc::msghdr,
}

impl Gather {
    /// Describes the next parts for `sendmsg`. The header is valid until this is changed.
    pub(crate) fn header(&mut self) -> *const libc::msghdr {
        let parts = self.parts.range(self.done..).take(libc::UIO_MAXIOV as usize);
        self.vectors.clear();
        self.vectors.extend(parts.map(|part| libc::iovec {
            iov_base: part.as_ptr().cast_mut().cast(),
            iov_len: part.len(),
        }));
        self.header.msg_iov = self.vectors.as_mut_ptr();
        self.header.msg_iovlen = self.vectors.len() as _;
        &self.header
    }
}

impl Payload {
    pub(crate) fn gather(parts: impl Iterator<Item = Chunk>) -> Payload {
        let parts = parts.filter(|part| !part.is_empty()).collect();
        // SAFETY: `msghdr` is integers and raw pointers, for which all zeros is a valid value.
        let header = unsafe { mem::zeroed() };
        Payload::Many(Box::new(Gather { parts, done: 0, vectors: Vec::new(), header }))
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        match self {
            Payload::One(chunk) => chunk.is_empty(),
            Payload::Many(gather) => gather.done == gather.parts.len(),
        }
    }

    /// What has not gone out.
    pub(super) fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let (one, many) = match self {
            Payload::One(chunk) => (Some(chunk), None),
            Payload::Many(gather) => (None, Some(gather.parts.range(gather.done..))),
        };
        one.into_iter().chain(many.into_iter().flatten()).map(|part| &**part)
    }

    /// A copy of what has not gone out.
    pub(crate) fn to_vec(&self) -> Vec<u8> {
        self.parts().collect::<Vec<_>>().concat()
    }

    #[inline]
    pub(super) fn advance(&mut self, mut count: usize) {
        match self {
            Payload::One(chunk) => chunk.advance(count),
            Payload::Many(gather) => {
                while count > 0 {
                    let part = &mut gather.parts[gather.done];
                    let step = count.min(part.len());
                    part.advance(step);
                    count -= step;
                    gather.done += usize::from(part.is_empty());
                }
            }
        }
    }
}
