//! The bytes of a send, and all that happens when only a part of them goes out (G5).
//!
//! The kernel may take less than it is given. [`Outgoing::advance`] then has the rest sent. If the send
//! fails or is cancelled before that, [`Unsent`] keeps the rest, and refuses further sends.

use crate::memory::Chunk;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::{io, mem};

/// A send under way.
pub(crate) struct Outgoing {
    pub(crate) rest: Payload,
    /// The stream would have a hole without `rest`: some has gone out, or the sender has no copy.
    pub(crate) is_owed: bool,
}

impl Outgoing {
    /// The kernel has taken `count` bytes. Returns whether any are left.
    #[inline]
    pub(super) fn advance(&mut self, count: usize) -> bool {
        if matches!(&self.rest, Payload::One(all) if all.len() == count) {
            return false;
        }
        self.rest.advance(count);
        self.is_owed = true;
        !self.rest.is_empty()
    }

    /// The send has ended with `result`.
    #[inline]
    pub(crate) fn end(&self, result: i32, unsent: &Unsent) {
        if self.is_owed && result <= 0 {
            unsent.keep(self.rest.to_vec());
        }
    }
}

/// The rest of a send that stopped half-way.
#[derive(Default)]
pub(crate) struct Unsent(RefCell<Option<Box<Rest>>>);

enum Rest {
    /// A copy, because the buffer must go back to its pool.
    Bytes(Vec<u8>),
    /// Of a file, up to the offset `end`, at which the socket would have sent `sent_at_end` bytes in all.
    Range { end: u64, sent_at_end: u64 },
}

impl Unsent {
    /// A range that is kept covers the bytes already: they were its last piece in flight.
    pub(crate) fn keep(&self, rest: Vec<u8>) {
        let mut kept = self.0.borrow_mut();
        if !matches!(kept.as_deref(), Some(Rest::Range { .. })) {
            *kept = Some(Box::new(Rest::Bytes(rest)));
        }
    }

    pub(crate) fn keep_range(&self, end: u64, sent_at_end: u64) {
        self.0.replace(Some(Box::new(Rest::Range { end, sent_at_end })));
    }

    pub(crate) fn take(&self) -> Option<Vec<u8>> {
        match *self.0.borrow_mut().take_if(|rest| matches!(**rest, Rest::Bytes(_)))? {
            Rest::Bytes(bytes) => Some(bytes),
            Rest::Range { .. } => None,
        }
    }

    /// `sent` is the socket's count, with no send in flight.
    pub(crate) fn take_range(&self, sent: u64) -> Option<Range<u64>> {
        match *self.0.borrow_mut().take_if(|rest| matches!(**rest, Rest::Range { .. }))? {
            Rest::Range { end, sent_at_end } => Some(end - (sent_at_end - sent)..end),
            Rest::Bytes(_) => None,
        }
    }

    /// Fails if there is a rest.
    #[inline]
    pub(crate) fn check(&self) -> io::Result<()> {
        match self.0.borrow().as_deref() {
            None => Ok(()),
            Some(Rest::Bytes(rest)) => Err(io::Error::other(format!(
                "an earlier send stopped with {} bytes to go: call `take_unsent`, or close the connection",
                rest.len()
            ))),
            Some(Rest::Range { .. }) => Err(io::Error::other(
                "an earlier `send_file` was cut short: call `take_unsent_range`, or close the connection",
            )),
        }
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
    /// Describes as many of the next parts as one call takes.
    pub(super) fn vectors(&mut self) -> &[libc::iovec] {
        let parts = self.parts.range(self.done..).take(libc::UIO_MAXIOV as usize);
        self.vectors.clear();
        self.vectors.extend(parts.map(|part| libc::iovec {
            iov_base: part.as_ptr().cast_mut().cast(),
            iov_len: part.len(),
        }));
        &self.vectors
    }

    /// The same for `sendmsg`. The header is valid until this is changed.
    pub(crate) fn header(&mut self) -> *const libc::msghdr {
        self.header.msg_iovlen = self.vectors().len() as _;
        self.header.msg_iov = self.vectors.as_mut_ptr();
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

    /// The part that goes out last.
    pub(crate) fn last_mut(&mut self) -> Option<&mut Chunk> {
        match self {
            Payload::One(chunk) => Some(chunk),
            Payload::Many(gather) => gather.parts.range_mut(gather.done..).next_back(),
        }
    }

    /// Adds a part that is not empty.
    pub(crate) fn push(&mut self, part: Chunk) {
        match self {
            Payload::One(first) => *self = Payload::gather([first.clone(), part].into_iter()),
            Payload::Many(gather) => gather.parts.push_back(part),
        }
    }

    /// What has not gone out.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &[u8]> {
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
    fn advance(&mut self, mut count: usize) {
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
