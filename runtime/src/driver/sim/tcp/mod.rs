//! TCP in memory, with the answers of Linux's non-blocking calls. One host has every address.

mod stream;

use super::agenda::Agenda;
use crate::driver::OpId;
use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;
use stream::Stream;

/// Linux's defaults for `net.ipv4.ip_local_port_range` and `net.core.somaxconn`.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32_768..=60_999;
const LONGEST_BACKLOG: usize = 4096;

pub(super) type Errno = i32;

/// Never reused, so a segment for a closed socket cannot reach another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SocketId(u64);

enum Role {
    Fresh,
    Listener { backlog: usize, queue: VecDeque<(SocketId, SocketAddr)> },
    Stream(Stream),
}

struct Endpoint {
    local: SocketAddr,
    role: Role,
    /// Requests to try again when it changes.
    parked: Vec<OpId>,
}

pub(super) struct Network {
    pub(super) agenda: Agenda,
    sockets: BTreeMap<SocketId, Endpoint>,
    /// The sockets that are bound to each port. Accepted ones are not among them.
    ports: BTreeMap<u16, Vec<SocketId>>,
    last_id: u64,
}

impl Network {
    pub(super) fn new(agenda: Agenda) -> Network {
        Network { agenda, sockets: BTreeMap::new(), ports: BTreeMap::new(), last_id: 0 }
    }

    fn endpoint(&mut self, id: SocketId) -> &mut Endpoint {
        self.sockets.get_mut(&id).expect("a handle keeps its socket open")
    }

    pub(super) fn open(&mut self, is_v6: bool) -> SocketId {
        let any = if is_v6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        self.last_id += 1;
        let endpoint =
            Endpoint { local: SocketAddr::new(any, 0), role: Role::Fresh, parked: Vec::new() };
        self.sockets.insert(SocketId(self.last_id), endpoint);
        SocketId(self.last_id)
    }

    /// Has `op` tried again when the socket changes, and forgets requests that have ended.
    pub(super) fn park(&mut self, id: SocketId, op: OpId, in_flight: impl Fn(OpId) -> bool) {
        let parked = &mut self.endpoint(id).parked;
        parked.retain(|&other| in_flight(other));
        parked.push(op);
    }

    fn mark_due(&mut self, id: SocketId) {
        let parked = self.sockets.get_mut(&id).map(|endpoint| mem::take(&mut endpoint.parked));
        parked.into_iter().flatten().for_each(|op| self.agenda.attempt_after(Duration::ZERO, op));
    }

    pub(super) fn local_addr(&mut self, id: SocketId) -> SocketAddr {
        self.endpoint(id).local
    }

    fn bound_to(&self, port: u16) -> impl Iterator<Item = (SocketId, &Endpoint)> {
        self.ports.get(&port).into_iter().flatten().map(|id| (*id, &self.sockets[id]))
    }

    pub(super) fn bind(&mut self, id: SocketId, mut address: SocketAddr) -> Result<(), Errno> {
        let local = self.local_addr(id);
        if local.port() != 0 || local.is_ipv6() != address.is_ipv6() {
            return Err(libc::EINVAL);
        }
        if address.port() == 0 {
            let first = self.agenda.random.u16(EPHEMERAL_PORTS);
            let mut ports = (first..=*EPHEMERAL_PORTS.end()).chain(*EPHEMERAL_PORTS.start()..first);
            let free = ports.find(|port| !self.ports.contains_key(port));
            address.set_port(free.ok_or(libc::EADDRINUSE)?);
        }
        let mut others = self.bound_to(address.port()).map(|(_, other)| other.local.ip());
        if others.any(|other| covers(other, address.ip()) || covers(address.ip(), other)) {
            return Err(libc::EADDRINUSE);
        }
        drop(others);
        self.ports.entry(address.port()).or_default().push(id);
        self.endpoint(id).local = address;
        Ok(())
    }

    /// Gives a socket that is about to listen or connect a port, unless it has one.
    fn ensure_bound(&mut self, id: SocketId) -> Result<(), Errno> {
        match *self.endpoint(id) {
            Endpoint { role: Role::Fresh, local, .. } if local.port() == 0 => self.bind(id, local),
            Endpoint { role: Role::Fresh, .. } => Ok(()),
            _ => Err(libc::EINVAL),
        }
    }

    pub(super) fn listen(&mut self, id: SocketId, backlog: usize) -> Result<(), Errno> {
        self.ensure_bound(id)?;
        self.endpoint(id).role =
            Role::Listener { backlog: backlog.min(LONGEST_BACKLOG), queue: VecDeque::new() };
        Ok(())
    }

    /// Connects, or returns the listener whose backlog is full.
    pub(super) fn connect(
        &mut self,
        id: SocketId,
        mut to: SocketAddr,
    ) -> Result<Option<SocketId>, Errno> {
        self.ensure_bound(id)?;
        if self.local_addr(id).is_ipv6() != to.is_ipv6() {
            return Err(libc::EAFNOSUPPORT);
        }
        match to.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => to.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => to.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        let found = self.bound_to(to.port()).find_map(|(id, other)| match &other.role {
            // Linux queues one more than the backlog.
            Role::Listener { backlog, queue } if covers(other.local.ip(), to.ip()) => {
                Some((id, other.local.is_ipv6(), queue.len() > *backlog))
            }
            _ => None,
        });
        let (listener, is_v6, is_full) = found.ok_or(libc::ECONNREFUSED)?;
        if is_full {
            return Ok(Some(listener));
        }

        let local = &mut self.endpoint(id).local;
        if local.ip().is_unspecified() {
            local.set_ip(to.ip());
        }
        let (from, server) = (in_family(*local, is_v6), self.open(is_v6));
        let seeded = (64 * 1024) << self.agenda.random.u32(..3);
        let capacity = self.agenda.conditions.capacity.unwrap_or(seeded);
        self.endpoint(id).role = Role::Stream(Stream::new(server, to, capacity));
        self.endpoint(server).role = Role::Stream(Stream::new(id, from, capacity));
        self.endpoint(server).local = in_family(to, is_v6);
        if let Role::Listener { queue, .. } = &mut self.endpoint(listener).role {
            queue.push_back((server, from));
        }
        self.mark_due(listener);
        Ok(None)
    }

    pub(super) fn accept(&mut self, id: SocketId) -> Result<(SocketId, SocketAddr), Errno> {
        let Role::Listener { queue, .. } = &mut self.endpoint(id).role else {
            return Err(libc::EINVAL);
        };
        let accepted = queue.pop_front().ok_or(libc::EAGAIN)?;
        self.mark_due(id);
        Ok(accepted)
    }

    pub(super) fn close(&mut self, id: SocketId) {
        self.mark_due(id);
        self.hang_up(id);
        let endpoint = self.sockets.remove(&id).expect("a socket closes once");
        if let Some(bound) = self.ports.get_mut(&endpoint.local.port()) {
            bound.retain(|&other| other != id);
            if bound.is_empty() {
                self.ports.remove(&endpoint.local.port());
            }
        }
        if let Role::Listener { queue, .. } = endpoint.role {
            for (unaccepted, _) in queue {
                self.abort(unaccepted);
                self.close(unaccepted);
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
