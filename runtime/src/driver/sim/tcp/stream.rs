//! The two directions of a connection.

use super::{Errno, Network, Role, SocketId};
use crate::driver::sim::agenda::Event;
use crate::memory::Chunk;
use std::collections::VecDeque;
use std::mem;
use std::net::{Shutdown, SocketAddr};

enum Segment {
    /// This many more of [`Stream::bytes`].
    Data(usize),
    Fin,
    Reset,
}

/// One end of a connection.
pub(super) struct Stream {
    peer: SocketId,
    peer_addr: SocketAddr,
    /// All that the peer has sent and this end has not read. The first `arrived` can be read.
    bytes: VecDeque<u8>,
    arrived: usize,
    /// The peer's sends wait while `bytes` is this long.
    capacity: usize,
    in_transit: VecDeque<Segment>,
    fin_received: bool,
    read_shut: bool,
    write_shut: bool,
    was_reset: bool,
    /// Goes to the first call that asks, as `SO_ERROR` does.
    error: Option<Errno>,
}

impl Stream {
    pub(super) fn new(peer: SocketId, peer_addr: SocketAddr, capacity: usize) -> Stream {
        Stream {
            peer,
            peer_addr,
            bytes: VecDeque::new(),
            arrived: 0,
            capacity,
            in_transit: VecDeque::new(),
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
        self.bytes.truncate(self.arrived);
        self.in_transit.clear();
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

    pub(in crate::driver::sim) fn peer_addr(&mut self, id: SocketId) -> Result<SocketAddr, Errno> {
        self.connected(id).map(|stream| stream.peer_addr)
    }

    /// Whichever segment's time comes first, the oldest arrives, so they stay in order.
    fn transmit(&mut self, to: SocketId, segment: Segment) {
        let latency = self.agenda.latency();
        if let Some(stream) = self.stream(to).ok().filter(|stream| !stream.was_reset) {
            stream.in_transit.push_back(segment);
            match latency.is_zero() {
                true => self.arrive(to),
                false => self.agenda.add(latency, Event::Arrival(to)),
            }
        }
    }

    pub(in crate::driver::sim) fn arrive(&mut self, id: SocketId) {
        let Ok(stream) = self.stream(id) else { return };
        match stream.in_transit.pop_front() {
            Some(Segment::Data(count)) => stream.arrived += count,
            Some(Segment::Fin) => stream.fin_received = true,
            Some(Segment::Reset) => stream.reset(),
            None => {}
        }
        self.mark_due(id);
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
        let arrived = self.stream(id).expect("it has bytes").arrived;
        let count = self.agenda.portion(arrived.min(block.room()));
        let stream = self.stream(id).expect("it has bytes");
        let (front, back) = stream.bytes.as_slices();
        let from_front = block.append(&front[..count.min(front.len())]);
        block.append(&back[..count - from_front]);
        stream.bytes.drain(..count);
        stream.arrived -= count;
        let peer = stream.peer;
        self.mark_due(peer);
    }

    /// Takes some of `parts`, which are not all empty, and returns how many bytes that was.
    pub(in crate::driver::sim) fn send<'a>(
        &mut self,
        id: SocketId,
        parts: impl Iterator<Item = &'a [u8]>,
    ) -> Result<usize, Errno> {
        if self.agenda.random.f64() < self.agenda.conditions.resets {
            self.abort(id);
        }
        let stream = self.stream(id).map_err(|_| libc::EPIPE)?;
        if stream.write_shut {
            return Err(stream.error.take().unwrap_or(libc::EPIPE));
        }
        let (peer, capacity) = (stream.peer, stream.capacity);
        let parts: Vec<_> = parts.take(libc::UIO_MAXIOV as usize).collect();
        let wanted = parts.iter().map(|part| part.len()).sum();
        let Some(receiver) = self.stream(peer).ok().filter(|receiver| !receiver.was_reset) else {
            // The kernel takes the bytes, and learns only from the answer that nobody is there.
            self.transmit(id, Segment::Reset);
            return Ok(capacity.min(wanted));
        };
        let room = receiver.capacity - receiver.bytes.len();
        if room == 0 {
            return Err(libc::EAGAIN);
        }
        let count = self.agenda.portion(room.min(wanted));
        let bytes = &mut self.stream(peer)?.bytes;
        let goal = bytes.len() + count;
        parts.iter().for_each(|part| bytes.extend(&part[..part.len().min(goal - bytes.len())]));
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
            let peer = stream.peer;
            self.transmit(peer, Segment::Fin);
        }
        self.mark_due(id);
        Ok(())
    }

    /// Resets a connection at this end, and tells the other.
    pub(in crate::driver::sim) fn abort(&mut self, id: SocketId) {
        if let Some(stream) = self.stream(id).ok().filter(|stream| !stream.was_reset) {
            stream.reset();
            let peer = stream.peer;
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
