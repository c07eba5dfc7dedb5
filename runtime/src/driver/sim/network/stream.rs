//! The two directions of a connection.

use super::{Network, Passage, Role, SocketId};
use crate::driver::Tick;
use crate::driver::sim::agenda::Event;
use crate::driver::sim::{Errno, HostId};
use crate::memory::Chunk;
use std::collections::VecDeque;
use std::mem;
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

/// For how long Linux sends a segment again, with the default `net.ipv4.tcp_retries2`.
const PATIENCE: Duration = Duration::from_secs(924);

/// Under a limit on bandwidth, one write is at most a packet, or what is sent in 10 ms.
const PACKET: usize = 1460;

#[derive(Clone, Copy)]
enum Segment {
    /// This many more of [`Stream::bytes`].
    Data(usize),
    Fin,
    Reset,
    /// The reset that answers bytes for a socket that is gone. They must get there first.
    Refusal,
}

impl Segment {
    fn len(self) -> usize {
        if let Segment::Data(count) = self { count } else { 0 }
    }
}

/// One end of a connection.
pub(super) struct Stream {
    host: HostId,
    peer_host: HostId,
    peer: SocketId,
    peer_addr: SocketAddr,
    /// All that the peer has sent and this end has not read. The first `arrived` can be read.
    bytes: VecDeque<u8>,
    arrived: usize,
    /// The peer's sends wait while `bytes` is this long.
    capacity: usize,
    /// Bytes that were read while the peer could not be told. They still count against `capacity`.
    unacknowledged: usize,
    /// Bytes that were sent after the peer had gone.
    unanswered: usize,
    in_transit: VecDeque<Segment>,
    /// Since when the first of those cannot get through.
    stuck_since: Option<Tick>,
    fin_received: bool,
    read_shut: bool,
    write_shut: bool,
    was_reset: bool,
    /// Goes to the first call that asks, as `SO_ERROR` does.
    error: Option<Errno>,
}

impl Stream {
    pub(super) fn new(
        [host, peer_host]: [HostId; 2],
        peer: SocketId,
        peer_addr: SocketAddr,
        capacity: usize,
    ) -> Stream {
        Stream {
            host,
            peer_host,
            peer,
            peer_addr,
            bytes: VecDeque::new(),
            arrived: 0,
            capacity,
            unacknowledged: 0,
            unanswered: 0,
            in_transit: VecDeque::new(),
            stuck_since: None,
            fin_received: false,
            read_shut: false,
            write_shut: false,
            was_reset: false,
            error: None,
        }
    }

    fn reset(&mut self) {
        if self.is_connected() {
            self.error = Some(if self.fin_received { libc::EPIPE } else { libc::ECONNRESET });
        }
        (self.was_reset, self.read_shut, self.write_shut) = (true, true, true);
        self.keep_in_transit(0);
    }

    /// Loses all that is on its way but the first `count` segments.
    fn keep_in_transit(&mut self, count: usize) {
        self.in_transit.truncate(count);
        self.bytes
            .truncate(self.arrived + self.in_transit.iter().map(|it| it.len()).sum::<usize>());
        self.stuck_since = self.stuck_since.filter(|_| count > 0);
    }

    fn is_connected(&self) -> bool {
        !(self.was_reset || self.fin_received && self.write_shut)
    }
}

impl Network {
    fn stream(&mut self, id: SocketId) -> Result<&mut Stream, Errno> {
        match self.sockets.get_mut(&id).map(|endpoint| &mut endpoint.role) {
            Some(Role::Stream(stream)) => Ok(stream),
            _ => Err(libc::ENOTCONN),
        }
    }

    fn connected(&mut self, id: SocketId) -> Result<&mut Stream, Errno> {
        self.stream(id).ok().filter(|stream| stream.is_connected()).ok_or(libc::ENOTCONN)
    }

    pub(in crate::driver::sim) fn has_peer_finished(
        &mut self,
        id: SocketId,
    ) -> Result<bool, Errno> {
        self.stream(id).map(|stream| stream.fin_received || stream.read_shut)
    }

    pub(in crate::driver::sim) fn peer_addr(&mut self, id: SocketId) -> Result<SocketAddr, Errno> {
        match &self.endpoint(id).role {
            Role::Datagram(mailbox) => mailbox.peer.ok_or(libc::ENOTCONN),
            _ => self.connected(id).map(|stream| stream.peer_addr),
        }
    }

    /// Whichever segment's time comes first, the oldest arrives, so they stay in order.
    fn transmit(&mut self, to: SocketId, segment: Segment) {
        if let Some(stream) = self.stream(to).ok().filter(|stream| !stream.was_reset) {
            stream.in_transit.push_back(segment);
            if stream.stuck_since.is_none() {
                let (from, host) = (stream.peer_host, stream.host);
                match self.travel(from, host, segment.len()) {
                    Duration::ZERO => self.arrive(to),
                    time => self.agenda.add(time, Event::Arrival(to)),
                }
            }
        }
    }

    /// Whether the first segment on its way to a socket can get there.
    fn can_arrive(&self, id: SocketId) -> Option<bool> {
        let Role::Stream(stream) = &self.sockets.get(&id)?.role else { return None };
        Some(match stream.in_transit.front()? {
            Segment::Refusal => self.links.answers(stream.host, stream.peer_host),
            _ => self.links.passage(stream.peer_host, stream.host) == Passage::Open,
        })
    }

    pub(in crate::driver::sim) fn arrive(&mut self, id: SocketId) {
        let (can_arrive, now) = (self.can_arrive(id), self.agenda.now());
        let (Some(can_arrive), Ok(stream)) = (can_arrive, self.stream(id)) else { return };
        if !can_arrive {
            if stream.stuck_since.is_none() {
                stream.stuck_since = Some(now);
                self.agenda.add(PATIENCE, Event::GiveUp(id));
            }
            return;
        }
        match stream.in_transit.pop_front() {
            Some(Segment::Data(count)) => stream.arrived += count,
            Some(Segment::Fin) => stream.fin_received = true,
            Some(Segment::Reset | Segment::Refusal) => stream.reset(),
            None => {}
        }
        self.mark_due(id);
    }

    /// Sends again what was stuck, if the links now let it through.
    pub(super) fn carry_on(&mut self, id: SocketId) {
        let can_arrive = self.can_arrive(id) == Some(true);
        let Ok(stream) = self.stream(id) else { return };
        let (host, peer_host, peer) = (stream.host, stream.peer_host, stream.peer);
        if can_arrive && stream.stuck_since.take().is_some() {
            for segment in stream.in_transit.clone() {
                let time = self.travel(peer_host, host, segment.len());
                self.agenda.add(time, Event::Arrival(id));
            }
        }
        if self.links.passage(host, peer_host) == Passage::Open
            && self.stream(id).is_ok_and(|stream| mem::take(&mut stream.unacknowledged) > 0)
        {
            self.mark_due(peer);
        }
    }

    /// Fails the sender of what has been stuck on its way to a socket for too long.
    pub(in crate::driver::sim) fn give_up(&mut self, id: SocketId) {
        let now = self.agenda.now();
        let Ok(stream) = self.stream(id) else { return };
        if stream.stuck_since.is_some_and(|since| now.since(since) >= PATIENCE) {
            let is_own = matches!(stream.in_transit.front(), Some(Segment::Refusal));
            let sender = if is_own { id } else { stream.peer };
            stream.keep_in_transit(0);
            if let Some(sender) = self.stream(sender).ok().filter(|sender| !sender.was_reset) {
                sender.reset();
                sender.error = Some(libc::ETIMEDOUT);
            }
            self.mark_due(sender);
        }
    }

    /// Of what a host that loses power has sent to a socket, only some had left it.
    pub(super) fn lose_unsent(&mut self, id: SocketId, sender: HostId) {
        let chance = self.agenda.random.u32(..) as usize;
        if let Some(stream) = self.stream(id).ok().filter(|stream| stream.peer_host == sender) {
            let is_refusal = |segment: &Segment| matches!(segment, Segment::Refusal);
            let was_refused = stream.in_transit.iter().any(is_refusal);
            let most = if stream.stuck_since.is_some() { 0 } else { stream.in_transit.len() };
            stream.keep_in_transit(chance % (most + 1));
            if was_refused {
                self.transmit(id, Segment::Refusal);
            }
        }
    }

    /// The peer of a socket that has vanished sends again what had not arrived, until it is refused.
    pub(super) fn orphan_peer_of(&mut self, vanished: &Stream) {
        if !vanished.in_transit.is_empty() {
            self.transmit(vanished.peer, Segment::Refusal);
        }
        self.mark_due(vanished.peer);
    }

    pub(in crate::driver::sim) fn has_bytes(&mut self, id: SocketId) -> bool {
        self.stream(id).is_ok_and(|stream| stream.arrived > 0)
    }

    /// How many bytes a read would find. 0 is the end of the stream.
    pub(in crate::driver::sim) fn readable(&mut self, id: SocketId) -> Result<usize, Errno> {
        let stream = self.stream(id)?;
        if stream.arrived > 0 || stream.fin_received {
            return Ok(stream.arrived);
        }
        stream.error.take().or((!stream.read_shut).then_some(libc::EAGAIN)).map_or(Ok(0), Err)
    }

    /// Appends some of the bytes that a socket has to an empty `block`.
    pub(in crate::driver::sim) fn read(&mut self, id: SocketId, block: &mut Chunk) {
        let Stream { arrived, host, peer_host, peer_addr, .. } =
            *self.stream(id).expect("it has bytes");
        let count = self.agenda.portion(arrived.min(block.room()));
        let is_heard = self.links.passage(host, peer_host) == Passage::Open;
        self.timeline.call(host, "receives from", peer_addr, Ok(Some(count)));
        let stream = self.stream(id).expect("it has bytes");
        let (front, back) = stream.bytes.as_slices();
        let from_front = block.append(&front[..count.min(front.len())]);
        block.append(&back[..count - from_front]);
        stream.bytes.drain(..count);
        stream.arrived -= count;
        stream.unacknowledged += if is_heard { 0 } else { count };
        let peer = stream.peer;
        self.mark_due(peer);
    }

    /// Takes some of `parts`, which are not all empty, and returns how many bytes that was.
    pub(in crate::driver::sim) fn send<'a, I: Iterator<Item = &'a [u8]>>(
        &mut self,
        id: SocketId,
        parts: impl Fn() -> I,
    ) -> Result<usize, Errno> {
        let Stream { host, peer_host, peer_addr, .. } =
            *self.stream(id).map_err(|_| libc::EPIPE)?;
        let conditions = self.links.conditions(host, peer_host);
        if self.agenda.random.f64() < conditions.resets {
            self.abort(id);
        }
        let stream = self.stream(id).map_err(|_| libc::EPIPE)?;
        if stream.write_shut {
            return Err(stream.error.take().unwrap_or(libc::EPIPE));
        }
        let (peer, unanswered_room) = (stream.peer, stream.capacity - stream.unanswered);
        let parts = || parts().take(libc::UIO_MAXIOV as usize);
        let most = conditions.bandwidth.map_or(usize::MAX, |rate| PACKET.max(rate as usize / 100));
        let wanted = most.min(parts().map(|part| part.len()).sum());
        let Some(receiver) = self.stream(peer).ok().filter(|receiver| !receiver.was_reset) else {
            // The kernel takes the bytes, and learns only from the answer that nobody is there.
            let count = Some(unanswered_room.min(wanted)).filter(|&count| count > 0);
            let count = count.ok_or(libc::EAGAIN)?;
            self.stream(id)?.unanswered += count;
            self.timeline.call(host, "sends to nobody at", peer_addr, Ok(Some(count)));
            self.transmit(id, Segment::Refusal);
            return Ok(count);
        };
        let room = receiver.capacity - receiver.bytes.len() - receiver.unacknowledged;
        if room == 0 {
            return Err(libc::EAGAIN);
        }
        let count = self.agenda.portion(room.min(wanted));
        let bytes = &mut self.stream(peer)?.bytes;
        let goal = bytes.len() + count;
        parts().for_each(|part| bytes.extend(&part[..part.len().min(goal - bytes.len())]));
        self.timeline.call(host, "sends to", peer_addr, Ok(Some(count)));
        self.transmit(peer, Segment::Data(count));
        Ok(count)
    }

    pub(in crate::driver::sim) fn shutdown(
        &mut self,
        id: SocketId,
        how: Shutdown,
    ) -> Result<(), Errno> {
        let stream = self.connected(id)?;
        stream.read_shut |= how != Shutdown::Write;
        if how != Shutdown::Read && !mem::replace(&mut stream.write_shut, true) {
            let Stream { host, peer, peer_addr, .. } = *stream;
            self.timeline.call(host, "ends its stream to", peer_addr, Ok(None));
            self.transmit(peer, Segment::Fin);
        }
        self.mark_due(id);
        Ok(())
    }

    /// Resets a connection at this end, and tells the other.
    pub(in crate::driver::sim) fn abort(&mut self, id: SocketId) {
        if let Some(stream) = self.stream(id).ok().filter(|stream| !stream.was_reset) {
            stream.reset();
            let Stream { host, peer, peer_addr, .. } = *stream;
            self.timeline.call(host, "resets its connection to", peer_addr, Ok(None));
            self.mark_due(id);
            self.transmit(peer, Segment::Reset);
        }
    }

    /// Tells the peer that a socket closes. If bytes are left unread, that is a reset.
    pub(super) fn hang_up(&mut self, id: SocketId) {
        let Ok(stream) = self.stream(id) else { return };
        let (unread, on_the_way) = (stream.arrived > 0, stream.bytes.len() > stream.arrived);
        if !unread {
            // It fails only if the connection has ended already.
            let _ = self.shutdown(id, Shutdown::Write);
        }
        if unread || on_the_way {
            self.abort(id);
        }
    }
}
