//! Sockets in memory, with the answers of Linux's non-blocking calls.

mod connect;
mod datagram;
mod links;
mod stand_ins;
mod stream;

pub(crate) use links::{Conditions, Passage};

use super::agenda::{Agenda, Waiter, between};
use super::timeline::Timeline;
use super::{Errno, HostId};
use datagram::{Mailbox, Packets};
use links::Links;
use stand_ins::StandIns;
use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;
use stream::Stream;

/// Linux's default for `net.ipv4.ip_local_port_range`.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32_768..=60_999;

/// Never reused, so a segment for a closed socket cannot reach another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SocketId(u64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Protocol {
    Tcp,
    Udp,
}

enum Role {
    Fresh,
    Listener { backlog: usize, queue: VecDeque<(SocketId, SocketAddr)> },
    Stream(Stream),
    Datagram(Mailbox),
}

struct Endpoint {
    host: HostId,
    protocol: Protocol,
    local: SocketAddr,
    role: Role,
    /// It closes when the last is released. A connection that waits to be accepted has one.
    handles: u32,
    /// `SO_REUSEPORT`.
    shares_port: bool,
    /// Requests to try again when it changes.
    parked: Vec<Waiter>,
}

pub(super) struct Network {
    pub(super) agenda: Agenda,
    pub(super) links: Links,
    pub(super) timeline: Rc<Timeline>,
    sockets: BTreeMap<SocketId, Box<Endpoint>>,
    /// The sockets that are bound to each port of each host. Accepted ones are not among them.
    ports: BTreeMap<(HostId, Protocol, u16), Vec<SocketId>>,
    packets: Packets,
    stand_ins: StandIns,
    last_id: u64,
}

impl Network {
    pub(super) fn new(agenda: Agenda, timeline: Rc<Timeline>) -> Network {
        let (links, sockets, ports, packets, stand_ins) = Default::default();
        Network { agenda, timeline, links, sockets, ports, packets, stand_ins, last_id: 0 }
    }

    /// False once it has been closed, or its host's program has ended.
    pub(super) fn has(&self, id: SocketId) -> bool {
        self.sockets.contains_key(&id)
    }

    fn endpoint(&mut self, id: SocketId) -> &mut Endpoint {
        self.sockets.get_mut(&id).expect("the caller has seen that it is open")
    }

    pub(super) fn open(&mut self, host: HostId, protocol: Protocol, is_v6: bool) -> SocketId {
        let any = if is_v6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        self.last_id += 1;
        let local = SocketAddr::new(any, 0);
        let role = match protocol {
            Protocol::Tcp => Role::Fresh,
            Protocol::Udp => Role::Datagram(Mailbox::default()),
        };
        let endpoint = Endpoint {
            host,
            protocol,
            local,
            role,
            handles: 1,
            shares_port: false,
            parked: vec![],
        };
        self.sockets.insert(SocketId(self.last_id), Box::new(endpoint));
        SocketId(self.last_id)
    }

    /// Has a request tried again when the socket changes, and forgets those that have ended.
    pub(super) fn park(
        &mut self,
        id: SocketId,
        waiter: Waiter,
        has_ended: impl Fn(Waiter) -> bool,
    ) {
        let parked = &mut self.endpoint(id).parked;
        parked.retain(|&other| !has_ended(other));
        parked.push(waiter);
    }

    fn mark_due(&mut self, id: SocketId) {
        if let Some(endpoint) = self.sockets.get_mut(&id) {
            endpoint.parked.drain(..).for_each(|it| self.agenda.attempt_after(Duration::ZERO, it));
        }
    }

    pub(super) fn local_addr(&mut self, id: SocketId) -> SocketAddr {
        self.endpoint(id).local
    }

    pub(super) fn share_port(&mut self, id: SocketId, shares: bool) {
        self.endpoint(id).shares_port = shares;
    }

    fn bound_to(
        &self,
        host: HostId,
        protocol: Protocol,
        port: u16,
    ) -> impl Iterator<Item = (SocketId, &Endpoint)> {
        self.ports
            .get(&(host, protocol, port))
            .into_iter()
            .flatten()
            .map(|id| (*id, &*self.sockets[id]))
    }

    pub(super) fn bind(&mut self, id: SocketId, mut address: SocketAddr) -> Result<(), Errno> {
        self.close_dropped_stand_ins();
        let Endpoint { host, protocol, local, shares_port, .. } = *self.endpoint(id);
        if local.port() != 0 || local.is_ipv6() != address.is_ipv6() {
            return Err(libc::EINVAL);
        }
        if self.links.owner(host, address.ip()) != host {
            return Err(libc::EADDRNOTAVAIL);
        }
        if address.port() == 0 {
            let first = self.agenda.random.u16(EPHEMERAL_PORTS);
            let mut ports = (first..=*EPHEMERAL_PORTS.end()).chain(*EPHEMERAL_PORTS.start()..first);
            let free = ports.find(|&port| !self.ports.contains_key(&(host, protocol, port)));
            address.set_port(free.ok_or(libc::EADDRINUSE)?);
        }
        let is_in_the_way = |(_, other): (_, &Endpoint)| {
            let (ours, theirs) = (address.ip(), other.local.ip());
            !(shares_port && other.shares_port) && (covers(ours, theirs) || covers(theirs, ours))
        };
        if self.bound_to(host, protocol, address.port()).any(is_in_the_way) {
            return Err(libc::EADDRINUSE);
        }
        self.ports.entry((host, protocol, address.port())).or_default().push(id);
        self.endpoint(id).local = address;
        Ok(())
    }

    /// How long `len` bytes take from one host to another, if they set out now.
    fn travel(&mut self, from: HostId, to: HostId, len: usize) -> Duration {
        let Conditions { latency, bandwidth, .. } = self.links.conditions(from, to);
        let queued =
            bandwidth.map(|rate| self.links.queue((from, to), len, rate, self.agenda.now()));
        between(&mut self.agenda.random, latency).saturating_add(queued.unwrap_or_default())
    }

    /// Changes what lies between hosts. Whatever was stuck and now can move, moves at once.
    pub(super) fn change_links<T>(&mut self, change: impl FnOnce(&mut Links) -> T) -> T {
        let result = change(&mut self.links);
        for id in Vec::from_iter(self.sockets.keys().copied()) {
            match self.endpoint(id).role {
                Role::Stream(_) => self.carry_on(id),
                Role::Fresh => self.mark_due(id),
                Role::Listener { .. } | Role::Datagram(_) => {}
            }
        }
        self.release_held();
        result
    }

    /// Gives up one handle.
    pub(super) fn release(&mut self, id: SocketId) {
        let Some(endpoint) = self.sockets.get_mut(&id) else { return };
        endpoint.handles -= 1;
        if endpoint.handles == 0 {
            self.close(id);
        }
    }

    fn close(&mut self, id: SocketId) {
        self.hang_up(id);
        if let Some(Role::Listener { queue, .. }) = self.remove(id) {
            for (unaccepted, _) in queue {
                self.abort(unaccepted);
                self.close(unaccepted);
            }
        }
    }

    fn remove(&mut self, id: SocketId) -> Option<Role> {
        self.mark_due(id);
        let mut endpoint = self.sockets.remove(&id)?;
        let port = (endpoint.host, endpoint.protocol, endpoint.local.port());
        if let Some(bound) = self.ports.get_mut(&port) {
            bound.retain(|&other| other != id);
            if bound.is_empty() {
                self.ports.remove(&port);
            }
        }
        Some(mem::replace(&mut endpoint.role, Role::Fresh))
    }

    fn sockets_of(&self, host: HostId) -> Vec<SocketId> {
        self.sockets.iter().filter(|(_, it)| it.host == host).map(|(&id, _)| id).collect()
    }

    /// What the kernel does when a process dies.
    pub(super) fn close_all_of(&mut self, host: HostId) {
        self.sockets_of(host).into_iter().for_each(|id| self.close(id));
        self.forget_stand_ins();
    }

    pub(super) fn reset_all_of(&mut self, host: HostId) {
        self.sockets_of(host).into_iter().for_each(|id| self.abort(id));
    }

    /// A host's sockets vanish, and their peers are told nothing.
    pub(super) fn cut_power(&mut self, host: HostId) {
        self.links.set_powered(host, false);
        for id in Vec::from_iter(self.sockets.keys().copied()) {
            self.lose_unsent(id, host);
        }
        for id in self.sockets_of(host) {
            if let Some(Role::Stream(stream)) = self.remove(id) {
                self.orphan_peer_of(&stream);
            }
        }
    }
}

/// Whether a socket bound to `bound` takes what is addressed to `ip`.
fn covers(bound: IpAddr, ip: IpAddr) -> bool {
    let (bound, ip) = (bound.to_canonical(), ip.to_canonical());
    bound == ip || bound.is_unspecified() && (bound.is_ipv6() || ip.is_ipv4())
}

/// An address as a socket of the given family sees it.
fn in_family(address: SocketAddr, is_v6: bool) -> SocketAddr {
    match address.ip().to_canonical() {
        IpAddr::V4(ip) if is_v6 => (ip.to_ipv6_mapped(), address.port()).into(),
        ip => (ip, address.port()).into(),
    }
}

/// As a destination, the unspecified address means the host itself.
fn destination(to: SocketAddr) -> SocketAddr {
    match to.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, to.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, to.port()).into(),
        _ => to,
    }
}
