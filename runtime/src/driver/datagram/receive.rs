//! Receiving many UDP datagrams with one call.

use super::Ecn;
use super::encoding::{Control, Name, field, header};
use crate::driver::SharedFd;
use nix::errno::Errno;
use std::net::{IpAddr, SocketAddr};
use std::{fmt, io, ptr};

/// Room for the largest message. The rest keeps the starts of two from sharing a set of the CPU's cache.
const STRIDE: usize = 65_536 + 192;

/// Room for what we ask for, and for timestamps and the like, which the kernel puts first.
const CONTROL: usize = 320;

/// One datagram or, on a socket that [receives ahead](crate::io::DatagramSocket::receive_ahead), a run
/// of them that agree in all but their bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received<B> {
    /// The datagrams, end to end. [`datagrams`](Received::datagrams) gives them one by one.
    pub bytes: B,
    /// The length of each, except that the last may be shorter. It is at least 1.
    pub segment_size: usize,
    /// Where they came from.
    pub sender: SocketAddr,
    /// The address that they were sent to. It needs
    /// [`report_ancillary_data`](crate::io::DatagramSocket::report_ancillary_data).
    pub destination: Option<IpAddr>,
    /// Their congestion mark, which needs the same.
    pub ecn: Option<Ecn>,
}

impl<B> Received<B> {
    /// The same, with other bytes.
    #[inline]
    pub(crate) fn with<C>(&self, bytes: C) -> Received<C> {
        let &Received { segment_size, sender, destination, ecn, .. } = self;
        Received { bytes, segment_size, sender, destination, ecn }
    }
}

impl<'a> Received<&'a [u8]> {
    /// Each datagram. There is at least one, which may be empty.
    #[inline]
    pub fn datagrams(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.bytes.chunks(self.segment_size).chain(self.bytes.is_empty().then_some(self.bytes))
    }
}

/// Shows no payload, so that none gets into a log.
impl<B: AsRef<[u8]>> fmt::Debug for Received<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Received")
            .field("len", &self.bytes.as_ref().len())
            .field("segment_size", &self.segment_size)
            .field("sender", &self.sender)
            .field("destination", &self.destination)
            .field("ecn", &self.ecn)
            .finish()
    }
}

/// What one [`recv_batch`](crate::io::DatagramSocket::recv_batch) brings. Use it again for the next.
///
/// Each message has room for the largest datagram, so none is cut. That is 64 KiB of address space,
/// of which only what has been filled takes memory. It counts against no pool.
pub struct RecvBatch {
    memory: Vec<u8>,
    slots: Vec<Slot>,
    /// They point into the two above, whose heap parts never move.
    headers: Vec<libc::mmsghdr>,
    /// With their lengths. The kernel has changed the headers of these, and of no others.
    messages: Vec<Received<usize>>,
}

#[derive(Clone, Copy)]
struct Slot {
    vector: libc::iovec,
    name: Name,
    control: Control<CONTROL>,
}

impl RecvBatch {
    /// Room for `capacity` messages. 32 is a good number.
    ///
    /// # Panics
    /// Unless `capacity` is from 1 to 1,024, which is the kernel's limit.
    #[must_use]
    #[track_caller]
    pub fn new(capacity: usize) -> RecvBatch {
        let is_possible = (1..=libc::UIO_MAXIOV as usize).contains(&capacity);
        assert!(is_possible, "a batch cannot hold {capacity} messages: use 1 to 1024");
        let mut memory = vec![0_u8; capacity * STRIDE];
        let slot = |index| Slot {
            vector: libc::iovec {
                iov_base: memory.as_mut_ptr().wrapping_add(index * STRIDE).cast(),
                iov_len: STRIDE,
            },
            name: Name::default(),
            control: Control([0; CONTROL]),
        };
        let mut slots = Vec::from_iter((0..capacity).map(slot));
        let first = slots.as_mut_ptr();
        let header = |index| {
            // SAFETY: there is a slot for each index. Only addresses are taken.
            let (name, vector, control) = unsafe {
                let slot = first.add(index);
                (&raw mut (*slot).name, &raw mut (*slot).vector, &raw mut (*slot).control)
            };
            header((name, size_of::<Name>()), (vector, 1), (control.cast(), CONTROL))
        };
        let headers = (0..capacity).map(header).collect();
        RecvBatch { memory, slots, headers, messages: Vec::with_capacity(capacity) }
    }

    /// How many messages it holds.
    #[must_use]
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    /// Whether it holds none.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// The messages, in the order of their arrival.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Received<&[u8]>> {
        (0..self.len()).map_while(|index| self.get(index))
    }

    /// The same, for changing them in place, as decryption does.
    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = Received<&mut [u8]>> {
        let rooms = self.memory.chunks_mut(STRIDE);
        self.messages.iter().zip(rooms).map(|(it, room)| it.with(&mut room[..it.bytes]))
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<Received<&[u8]>> {
        self.messages.get(index).map(|it| it.with(&self.memory[index * STRIDE..][..it.bytes]))
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        for libc::mmsghdr { msg_hdr, .. } in &mut self.headers[..self.messages.len()] {
            (msg_hdr.msg_namelen, msg_hdr.msg_controllen) = (size_of::<Name>() as _, CONTROL as _);
        }
        self.messages.clear();
    }

    /// Adds a copy of a message. There must be room.
    pub(crate) fn push(&mut self, message: Received<&[u8]>) {
        let (start, len) = (self.len() * STRIDE, message.bytes.len());
        self.memory[start..][..len].copy_from_slice(message.bytes);
        self.messages.push(message.with(len));
    }
}

impl fmt::Debug for RecvBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl SharedFd {
    /// Empties `batch`, and fills it with at least one message of a UDP socket, or fails.
    pub(crate) fn receive_batch(&self, batch: &mut RecvBatch) -> io::Result<()> {
        batch.clear();
        #[cfg(feature = "sim")]
        if let Some(socket) = self.as_simulated() {
            return socket.receive_datagram().map(|it| batch.push(it.with(&it.bytes[..])));
        }
        let (headers, capacity) = (batch.headers.as_mut_ptr(), batch.headers.len() as u32);
        // SAFETY: each header points to its own slot and its own room, with their sizes, and all of
        // those are borrowed for the call.
        let count = unsafe { libc::recvmmsg(self.raw(), headers, capacity, 0, ptr::null_mut()) };
        let count = self.after_receiving(Errno::result(count).map_err(io::Error::from))?;
        let filled = batch.headers.iter().zip(&batch.slots).take(count as usize);
        batch.messages.extend(filled.map(|(header, slot)| decode(header, slot)));
        Ok(())
    }
}

#[inline]
fn decode(header: &libc::mmsghdr, slot: &Slot) -> Received<usize> {
    let (len, sender) = (header.msg_len as usize, slot.name.address());
    let mut message =
        Received { bytes: len, segment_size: len.max(1), sender, destination: None, ecn: None };
    for (kind, data) in slot.control.messages(header.msg_hdr.msg_controllen as _) {
        let number = u32::from_ne_bytes(field(data, 0));
        match kind {
            (libc::SOL_UDP, libc::UDP_GRO) => message.segment_size = number.max(1) as usize,
            (libc::SOL_IP, libc::IP_TOS) => message.ecn = data.first().copied().map(Ecn::from_bits),
            (libc::SOL_IPV6, libc::IPV6_TCLASS) => message.ecn = Some(Ecn::from_bits(number as u8)),
            (libc::SOL_IP, libc::IP_PKTINFO) => {
                message.destination = Some(field::<4>(data, 8).into())
            }
            (libc::SOL_IPV6, libc::IPV6_PKTINFO) => {
                message.destination = Some(field::<16>(data, 0).into())
            }
            _ => {}
        }
    }
    message
}
