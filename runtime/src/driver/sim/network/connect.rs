//! Listening, connecting and accepting.

use super::{Endpoint, Network, Protocol, Role, SocketId, Stream, covers, destination, in_family};
use crate::driver::sim::{Errno, HostId};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

/// Linux's default for `net.core.somaxconn`.
const LONGEST_BACKLOG: usize = 4096;

impl Network {
    /// Gives a socket that is about to listen or connect a port, unless it has one.
    fn ensure_bound(&mut self, id: SocketId) -> Result<(), Errno> {
        match *self.endpoint(id) {
            Endpoint { role: Role::Fresh, local, .. } if local.port() == 0 => self.bind(id, local),
            Endpoint { role: Role::Fresh, .. } => Ok(()),
            _ => Err(libc::EINVAL),
        }
    }

    pub(in crate::driver::sim) fn listen(
        &mut self,
        id: SocketId,
        backlog: usize,
    ) -> Result<(), Errno> {
        self.ensure_bound(id)?;
        self.endpoint(id).role =
            Role::Listener { backlog: backlog.min(LONGEST_BACKLOG), queue: VecDeque::new() };
        Ok(())
    }

    /// The time of the two trips that a connect takes.
    pub(in crate::driver::sim) fn handshake(&mut self, from: HostId, to: SocketAddr) -> Duration {
        let to = self.links.owner(from, to.ip());
        self.travel(from, to, 0).saturating_add(self.travel(to, from, 0))
    }

    /// Connects, or returns the socket whose change to wait for: a listener whose backlog is full,
    /// or this one if nothing answers.
    pub(in crate::driver::sim) fn connect(
        &mut self,
        id: SocketId,
        to: SocketAddr,
    ) -> Result<Option<SocketId>, Errno> {
        self.close_dropped_stand_ins();
        self.ensure_bound(id)?;
        let Endpoint { host, mut local, .. } = *self.endpoint(id);
        let to = destination(to);
        if local.is_ipv6() != to.is_ipv6() {
            return Err(libc::EAFNOSUPPORT);
        }
        let target = self.links.owner(host, to.ip());
        if !self.links.answers(host, target) {
            return Ok(Some(id));
        }
        let listeners =
            self.bound_to(target, Protocol::Tcp, to.port()).filter_map(|(id, other)| match &other
                .role
            {
                // Linux queues one more than the backlog.
                Role::Listener { backlog, queue } if covers(other.local.ip(), to.ip()) => {
                    Some((id, other.local.is_ipv6(), queue.len() > *backlog))
                }
                _ => None,
            });
        let listeners = Vec::from_iter(listeners);
        let chosen = self.agenda.random.choice(listeners);
        let (listener, is_v6, is_full) = chosen.ok_or(libc::ECONNREFUSED)?;
        if is_full {
            return Ok(Some(listener));
        }

        if local.ip().is_unspecified() {
            local =
                in_family((self.links.source(host, to.ip()), local.port()).into(), to.is_ipv6());
        }
        let (from, server) = (in_family(local, is_v6), self.open(target, Protocol::Tcp, is_v6));
        let seeded = (64 * 1024) << self.agenda.random.u32(..3);
        let ends = [(id, local, host), (server, in_family(to, is_v6), target)];
        for ([(id, local, host), (peer, _, peer_host)], peer_addr) in
            [(ends, to), ([ends[1], ends[0]], from)]
        {
            let capacity = self.links.conditions(peer_host, host).capacity.unwrap_or(seeded);
            let stream = Stream::new([host, peer_host], peer, peer_addr, capacity);
            let endpoint = self.endpoint(id);
            (endpoint.local, endpoint.role) = (local, Role::Stream(stream));
        }
        if let Role::Listener { queue, .. } = &mut self.endpoint(listener).role {
            queue.push_back((server, from));
        }
        self.mark_due(listener);
        Ok(None)
    }

    pub(in crate::driver::sim) fn accept(
        &mut self,
        id: SocketId,
    ) -> Result<(SocketId, SocketAddr), Errno> {
        let Role::Listener { queue, .. } = &mut self.endpoint(id).role else {
            return Err(libc::EINVAL);
        };
        let accepted = queue.pop_front().ok_or(libc::EAGAIN)?;
        self.mark_due(id);
        Ok(accepted)
    }
}
