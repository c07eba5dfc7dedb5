//! Sending many UDP datagrams with one call.
//!
//! Neighbours of one length and one route are joined into a message that the kernel cuts up again
//! (`UDP_SEGMENT`), so that they pass through its network stack once.

use super::Ecn;
use super::encoding::{Control, Name, header};
use crate::driver::SharedFd;
use nix::errno::Errno;
use std::net::{IpAddr, SocketAddr};
use std::{fmt, io, ptr};

/// The most that every kernel with offload takes in one message.
const MOST_SEGMENTS: usize = 64;
const LONGEST_MESSAGE: usize = 65_507;

/// A call takes no further message once it has this many datagrams.
const DATAGRAMS_A_CALL: usize = 256;

/// Cutting off so many segments can be as much work as sending one message.
const SEGMENTS_A_MESSAGE: usize = 4;

/// A datagram to send, or a run of them, for [`send_batch`](crate::io::DatagramSocket::send_batch).
#[derive(Clone, Copy)]
#[must_use]
pub struct Transmit<'a> {
    bytes: &'a [u8],
    segment_size: usize,
    route: Route,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Route {
    to: Option<SocketAddr>,
    from: Option<IpAddr>,
    ecn: Ecn,
}

impl<'a> Transmit<'a> {
    /// One datagram, to the connected peer.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Transmit<'a> {
        Transmit { bytes, segment_size: usize::MAX, route: Route::default() }
    }

    /// Sends it to `address`.
    #[inline]
    pub fn to(self, address: SocketAddr) -> Self {
        Self { route: Route { to: Some(address), ..self.route }, ..self }
    }

    /// Sends it from `address`, which must be one of this host's. A socket that is bound to all of
    /// them should answer from the [`destination`](super::Received::destination) of the question.
    #[inline]
    pub fn source(self, address: IpAddr) -> Self {
        Self { route: Route { from: Some(address.to_canonical()), ..self.route }, ..self }
    }

    /// Marks it. The other bits of its traffic class are those that the socket had at its first batch.
    #[inline]
    pub fn ecn(self, ecn: Ecn) -> Self {
        Self { route: Route { ecn, ..self.route }, ..self }
    }

    /// Cuts it into datagrams of `len` bytes, of which the last may be shorter. There may be any
    /// number of them. With 0, the send fails.
    #[inline]
    pub fn segment_size(self, len: usize) -> Self {
        Self { segment_size: len, ..self }
    }

    /// What has yet to be sent.
    #[must_use]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Why it cannot be sent. The kernel would pass over a source of the other family.
    #[inline]
    fn fault(&self) -> Option<&'static str> {
        let is_mixed =
            |(to, from): (SocketAddr, IpAddr)| to.ip().to_canonical().is_ipv4() != from.is_ipv4();
        match self.route.to.zip(self.route.from).is_some_and(is_mixed) {
            true => Some("the source and the receiver must both be IPv4, or both IPv6"),
            false => (self.segment_size == 0).then_some("a `segment_size` must be at least 1"),
        }
    }
}

/// Shows no payload, so that none gets into a log.
impl fmt::Debug for Transmit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transmit")
            .field("len", &self.bytes.len())
            .field("route", &self.route)
            .finish_non_exhaustive()
    }
}

/// A place in a batch: so many transmits, and so many bytes of the next.
#[derive(Clone, Copy, Default)]
struct Position {
    transmit: usize,
    offset: usize,
}

/// What the kernel is given under one header.
struct Message {
    route: Route,
    segment_size: usize,
    datagrams: usize,
    len: usize,
    /// How many of the vectors are its own.
    vectors: usize,
    end: Position,
    name: Name,
    control: Control<112>,
}

impl Message {
    /// How many bytes of `rest`, which is to be cut into datagrams of `size`, it can still take.
    #[inline]
    fn room_for(&self, rest: usize, size: usize) -> usize {
        let is_full_so_far = self.len == self.datagrams * self.segment_size;
        let fits = size == self.segment_size || (rest == size && size < self.segment_size);
        let room = ((MOST_SEGMENTS - self.datagrams) * self.segment_size)
            .min(LONGEST_MESSAGE.saturating_sub(self.len));
        match is_full_so_far && fits {
            false => 0,
            true if rest <= room => rest,
            true => room - room % self.segment_size,
        }
    }
}

/// What a socket needs for sending batches. The vectors are kept for their capacity.
pub(crate) struct Sender {
    has_offload: bool,
    /// The socket's `IP_TOS` and `IPV6_TCLASS`, without their ECN bits.
    traffic_classes: [libc::c_int; 2],
    messages: Vec<Message>,
    vectors: Vec<libc::iovec>,
    headers: Vec<libc::mmsghdr>,
}

impl Sender {
    pub(crate) fn new(socket: &SharedFd, may_offload: bool) -> Sender {
        let classes = [(libc::SOL_IP, libc::IP_TOS), (libc::SOL_IPV6, libc::IPV6_TCLASS)];
        Sender {
            // A kernel without it would ignore the request, and send one large datagram.
            has_offload: may_offload && socket.option(libc::SOL_UDP, libc::UDP_SEGMENT).is_ok(),
            traffic_classes: classes
                .map(|(level, name)| socket.option(level, name).unwrap_or(0) & 0xfc),
            messages: Vec::new(),
            vectors: Vec::new(),
            headers: Vec::new(),
        }
    }

    /// Sends at least one datagram from the front of `batch`, if it has any, and removes what has gone.
    /// Returns the work that this was, in messages. An error is that of the first datagram.
    pub(crate) fn send(
        &mut self,
        socket: &SharedFd,
        batch: &mut Vec<Transmit<'_>>,
    ) -> io::Result<usize> {
        use Errno::{EINVAL, EIO, EMSGSIZE, EOPNOTSUPP};
        let Some(first) = batch.first() else { return Ok(0) };
        if let Some(fault) = first.fault() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, fault));
        }
        #[cfg(feature = "sim")]
        if let Some(socket) = socket.as_simulated() {
            let (Route { to, from, ecn }, len) =
                (first.route, first.segment_size.min(first.bytes.len()));
            socket.send_datagram(&first.bytes[..len], (from, to), ecn)?;
            batch[0].bytes = &batch[0].bytes[len..];
            batch.drain(..usize::from(batch[0].bytes.is_empty()));
            return Ok(1);
        }
        self.plan(batch, self.has_offload);
        let count = match self.send_planned(socket) {
            // The device cannot (`EIO`), or the segments are larger than the route's MTU.
            Err(error @ (EIO | EINVAL | EMSGSIZE | EOPNOTSUPP))
                if self.messages[0].datagrams > 1 =>
            {
                self.has_offload = error != EIO;
                self.plan(batch, false);
                self.send_planned(socket)
            }
            outcome => outcome,
        }?;
        socket.after_sending(count);
        let Position { transmit, offset } = self.messages[count - 1].end;
        batch.drain(..transmit);
        batch.iter_mut().take(1).for_each(|next| next.bytes = &next.bytes[offset..]);
        Ok(self.messages[..count]
            .iter()
            .map(|sent| sent.datagrams.div_ceil(SEGMENTS_A_MESSAGE))
            .sum())
    }

    /// Divides the front of `batch` into messages.
    fn plan(&mut self, batch: &[Transmit<'_>], may_join: bool) {
        self.messages.clear();
        self.vectors.clear();
        let (mut at, mut datagrams) = (Position::default(), 0);
        while let Some(transmit) = batch.get(at.transmit).filter(|it| it.fault().is_none()) {
            let rest = &transmit.bytes[at.offset..];
            let size = transmit.segment_size.min(rest.len());
            let last = self.messages.last().filter(|last| may_join && last.route == transmit.route);
            let mut len = last.map_or(0, |last| last.room_for(rest.len(), size));
            if len == 0 {
                if datagrams >= DATAGRAMS_A_CALL {
                    return;
                }
                let message = Message {
                    route: transmit.route,
                    segment_size: size,
                    datagrams: 0,
                    len: 0,
                    vectors: 0,
                    end: at,
                    name: Name::default(),
                    control: Control([0; _]),
                };
                len = if may_join { message.room_for(rest.len(), size).max(size) } else { size };
                self.messages.push(message);
            }
            let count = if len <= size { 1 } else { len.div_ceil(size) };
            at = match len == rest.len() {
                true => Position { transmit: at.transmit + 1, offset: 0 },
                false => Position { offset: at.offset + len, ..at },
            };
            self.vectors
                .push(libc::iovec { iov_base: rest.as_ptr().cast_mut().cast(), iov_len: len });
            let message = self.messages.last_mut().expect("one was found or made");
            message.datagrams += count;
            message.len += len;
            message.vectors += 1;
            message.end = at;
            datagrams += count;
        }
    }

    /// The batch that was planned must still be borrowed.
    fn send_planned(&mut self, socket: &SharedFd) -> Result<usize, Errno> {
        self.headers.clear();
        let mut vectors = self.vectors.as_mut_ptr();
        for message in &mut self.messages {
            let control_len = message.write_control(self.traffic_classes);
            let name =
                message.route.to.map(Name::of).map_or((ptr::null_mut(), 0), |(name, len)| {
                    message.name = name;
                    (&raw mut message.name, len)
                });
            let control = (message.control.0.as_mut_ptr(), control_len);
            self.headers.push(header(name, (vectors, message.vectors), control));
            vectors = vectors.wrapping_add(message.vectors);
        }
        let (headers, count) = (self.headers.as_mut_ptr(), self.headers.len() as u32);
        // SAFETY: the headers point into the messages and the vectors, which have not changed since, and
        // the vectors into the batch that `send` borrows.
        let sent = unsafe { libc::sendmmsg(socket.raw(), headers, count, libc::MSG_NOSIGNAL as _) };
        Errno::result(sent).map(|sent| sent as usize)
    }
}

impl Message {
    /// Returns its length.
    #[inline]
    fn write_control(&mut self, [tos, class]: [libc::c_int; 2]) -> usize {
        let mut len = 0;
        let mut push = |kind, data: &[u8]| self.control.push(&mut len, kind, data);
        if self.datagrams > 1 {
            push((libc::SOL_UDP, libc::UDP_SEGMENT), &(self.segment_size as u16).to_ne_bytes());
        }
        // Each family passes over the other's, and an IPv6 socket may carry either.
        if self.route.ecn != Ecn::NotEct {
            push((libc::SOL_IP, libc::IP_TOS), &(tos | self.route.ecn as i32).to_ne_bytes());
            push(
                (libc::SOL_IPV6, libc::IPV6_TCLASS),
                &(class | self.route.ecn as i32).to_ne_bytes(),
            );
        }
        let mut info = [0; size_of::<libc::in6_pktinfo>()];
        match self.route.from {
            Some(IpAddr::V4(source)) => {
                info[4..8].copy_from_slice(&source.octets());
                push((libc::SOL_IP, libc::IP_PKTINFO), &info[..size_of::<libc::in_pktinfo>()]);
            }
            Some(IpAddr::V6(source)) => {
                info[..16].copy_from_slice(&source.octets());
                push((libc::SOL_IPV6, libc::IPV6_PKTINFO), &info);
            }
            None => {}
        }
        len
    }
}
