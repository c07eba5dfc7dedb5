//! UDP.

use super::{Endpoint, Network, Passage, Protocol, Role, SocketId, covers, destination, in_family};
use crate::driver::datagram::{Ecn, Received};
use crate::driver::sim::agenda::Event;
use crate::driver::sim::{Errno, HostId};
use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// Linux's default for `net.core.rmem_default`, and about what it adds to each datagram's length.
const RECEIVE_BUFFER: usize = 212_992;
const OVERHEAD: usize = 768;

/// The network drops a datagram while so many are on their way, or held.
const MOST_IN_TRANSIT: usize = 16_384;

#[derive(Clone)]
struct Packet {
    bytes: Vec<u8>,
    sender: SocketId,
    hosts: [HostId; 2],
    from: SocketAddr,
    to: SocketAddr,
    ecn: Ecn,
}

/// What a UDP socket has.
#[derive(Default)]
pub(super) struct Mailbox {
    pub(super) peer: Option<SocketAddr>,
    queue: VecDeque<Packet>,
    charged: usize,
    /// Goes to the first call that asks, as `SO_ERROR` does.
    error: Option<Errno>,
    reports_ancillary_data: bool,
}

/// The datagrams that are on their way.
#[derive(Default)]
pub(super) struct Packets {
    travelling: BTreeMap<u64, Packet>,
    held: Vec<Packet>,
}

impl Network {
    fn mailbox(&mut self, id: SocketId) -> Result<&mut Mailbox, Errno> {
        match self.sockets.get_mut(&id).map(|endpoint| &mut endpoint.role) {
            Some(Role::Datagram(mailbox)) => Ok(mailbox),
            _ => Err(libc::EOPNOTSUPP),
        }
    }

    pub(in crate::driver::sim) fn report_ancillary_data(
        &mut self,
        id: SocketId,
    ) -> Result<(), Errno> {
        self.mailbox(id).map(|mailbox| mailbox.reports_ancillary_data = true)
    }

    /// Gives a socket a port unless it has one. Returns its host, and its address as `to` sees it.
    fn origin(&mut self, id: SocketId, to: SocketAddr) -> Result<(HostId, SocketAddr), Errno> {
        let local = self.endpoint(id).local;
        if local.is_ipv4() && to.is_ipv6() {
            return Err(libc::EAFNOSUPPORT);
        }
        if local.port() == 0 {
            self.bind(id, local)?;
        }
        let Endpoint { host, mut local, .. } = *self.endpoint(id);
        if local.ip().is_unspecified() {
            local = (self.links.source(host, to.ip()), local.port()).into();
        }
        Ok((host, local))
    }

    pub(in crate::driver::sim) fn connect_datagram(
        &mut self,
        id: SocketId,
        to: SocketAddr,
    ) -> Result<(), Errno> {
        let (to, is_v6) = (destination(to), self.endpoint(id).local.is_ipv6());
        self.endpoint(id).local = in_family(self.origin(id, to)?.1, is_v6);
        self.mailbox(id).map(|mailbox| mailbox.peer = Some(in_family(to, is_v6)))
    }

    pub(in crate::driver::sim) fn send_datagram(
        &mut self,
        id: SocketId,
        bytes: &[u8],
        (source, to): (Option<IpAddr>, Option<SocketAddr>),
        ecn: Ecn,
    ) -> Result<(), Errno> {
        let to = destination(to.or(self.mailbox(id)?.peer).ok_or(libc::EDESTADDRREQ)?);
        let (host, mut from) = self.origin(id, to)?;
        if bytes.len() > if to.ip().to_canonical().is_ipv4() { 65_507 } else { 65_527 } {
            return Err(libc::EMSGSIZE);
        }
        match source {
            _ if to.port() == 0 => return Err(libc::EINVAL),
            Some(ip) if self.links.owner(host, ip) != host => return Err(libc::ENETUNREACH),
            Some(ip) => from.set_ip(ip),
            None => {}
        }
        self.mailbox(id)?.error.take().map_or(Ok(()), Err)?;
        self.timeline.call(host, "sends a datagram to", to, Ok(Some(bytes.len())));
        let hosts = [host, self.links.owner(host, to.ip())];
        let conditions = self.links.conditions(host, hosts[1]);
        let packet = Packet { bytes: bytes.to_vec(), sender: id, hosts, from, to, ecn };
        if self.agenda.random.f64() < conditions.loss {
            self.lose(&packet);
            return Ok(());
        }
        if self.agenda.random.f64() < conditions.duplicates {
            self.dispatch(packet.clone());
        }
        self.dispatch(packet);
        Ok(())
    }

    fn lose(&self, packet: &Packet) {
        let (host, len) = (packet.hosts[1], packet.bytes.len());
        self.timeline.call(host, "misses a datagram from", packet.from, Ok(Some(len)));
    }

    fn dispatch(&mut self, packet: Packet) {
        let [from, to] = packet.hosts;
        let is_full = self.packets.travelling.len() + self.packets.held.len() >= MOST_IN_TRANSIT;
        if is_full || self.links.passage(from, to) == Passage::Cut {
            return self.lose(&packet);
        }
        match self.travel(from, to, packet.bytes.len()) {
            Duration::ZERO => self.deliver(packet),
            time => {
                self.last_id += 1;
                self.packets.travelling.insert(self.last_id, packet);
                self.agenda.add(time, Event::Datagram(self.last_id));
            }
        }
    }

    pub(in crate::driver::sim) fn datagram_arrives(&mut self, number: u64) {
        self.packets.travelling.remove(&number).into_iter().for_each(|it| self.deliver(it));
    }

    /// Looks again at what the links hold.
    pub(super) fn release_held(&mut self) {
        mem::take(&mut self.packets.held).into_iter().for_each(|packet| self.deliver(packet));
    }

    fn deliver(&mut self, packet: Packet) {
        let [from, to] = packet.hosts;
        match self.links.passage(from, to) {
            Passage::Held => return self.packets.held.push(packet),
            Passage::Open if self.links.is_powered(to) => {}
            _ => return self.lose(&packet),
        }
        let Some(id) = self.receiver_of(&packet) else {
            let is_heard = self.links.passage(to, from) == Passage::Open;
            if let Ok(sender) = self.mailbox(packet.sender)
                && is_heard
                && sender.peer.is_some_and(|peer| is_same(peer, packet.to))
            {
                sender.error = Some(libc::ECONNREFUSED);
                self.mark_due(packet.sender);
            }
            return self.lose(&packet);
        };
        match self.mailbox(id) {
            Ok(mailbox) if mailbox.charged < RECEIVE_BUFFER => {
                mailbox.charged += OVERHEAD + packet.bytes.len();
                mailbox.queue.push_back(packet);
                self.mark_due(id);
            }
            _ => self.lose(&packet),
        }
    }

    /// Where sockets share a port, each sender keeps to one of them.
    fn receiver_of(&self, packet: &Packet) -> Option<SocketId> {
        let bound = self.bound_to(packet.hosts[1], Protocol::Udp, packet.to.port());
        let willing = Vec::from_iter(bound.filter(|(_, it)| {
            let Role::Datagram(Mailbox { peer, .. }) = it.role else { return false };
            covers(it.local.ip(), packet.to.ip()) && peer.is_none_or(|it| is_same(it, packet.from))
        }));
        Some(willing[usize::from(packet.from.port()).checked_rem(willing.len())?].0)
    }

    /// Whether a receive would not block.
    pub(in crate::driver::sim) fn has_datagram(&mut self, id: SocketId) -> Result<bool, Errno> {
        self.mailbox(id).map(|mailbox| mailbox.error.is_some() || !mailbox.queue.is_empty())
    }

    pub(in crate::driver::sim) fn receive_datagram(
        &mut self,
        id: SocketId,
    ) -> Result<Received<Vec<u8>>, Errno> {
        let Endpoint { host, local, .. } = *self.endpoint(id);
        let mailbox = self.mailbox(id)?;
        mailbox.error.take().map_or(Ok(()), Err)?;
        let Packet { bytes, from, to, ecn, .. } = mailbox.queue.pop_front().ok_or(libc::EAGAIN)?;
        mailbox.charged -= OVERHEAD + bytes.len();
        let reports = mailbox.reports_ancillary_data;
        self.timeline.call(host, "receives a datagram from", from, Ok(Some(bytes.len())));
        Ok(Received {
            segment_size: bytes.len().max(1),
            bytes,
            sender: in_family(from, local.is_ipv6()),
            destination: reports.then(|| in_family(to, local.is_ipv6()).ip()),
            ecn: reports.then_some(ecn),
        })
    }
}

fn is_same(one: SocketAddr, other: SocketAddr) -> bool {
    in_family(one, false) == in_family(other, false)
}
