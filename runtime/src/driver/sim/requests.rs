//! One attempt at each kind of request.

use super::agenda::{Event, Waiter};
use super::backend::{Flight, Simulator};
use super::network::{Network, SocketId};
use super::{Errno, Socket};
use crate::driver::table::Table;
use crate::driver::{OpId, Request, SharedFd};
use crate::memory::Chunk;
use std::net::SocketAddr;
use std::time::Duration;

/// For how long Linux tries to connect, with the default `net.ipv4.tcp_syn_retries`.
const CONNECT_PATIENCE: Duration = Duration::from_secs(127);
/// A multishot receive ends after this many bytes, as on io_uring.
const MULTISHOT_CAP: usize = 64 * 1024;
/// One receive in this many finds that others have emptied the buffer ring.
const EMPTY_RING_ODDS: u32 = 16;
/// A multishot receive ends for no reason of its own after one message in this many.
const EARLY_END_ODDS: u32 = 8;

enum Outcome {
    /// A count, or a negated error number.
    Ended(i32),
    /// It waits for this socket to change.
    Blocked(SocketId),
}

impl Outcome {
    fn of(result: Result<usize, Errno>, socket: SocketId) -> Outcome {
        match result {
            Ok(count) => Outcome::Ended(count as i32),
            Err(libc::EAGAIN) => Outcome::Blocked(socket),
            Err(number) => Outcome::Ended(-number),
        }
    }
}

impl Simulator {
    /// How long a request takes at the least and, for a file, the last change to its disk.
    pub(super) fn begin(&self, request: &Request, network: &mut Network) -> (Duration, u64) {
        match request {
            Request::Connect { address, .. } if let Some(to) = address.as_socket() => {
                (network.handshake(self.thread.host(), to), 0)
            }
            Request::File(call) => self.thread.begin_file_call(call, network),
            _ => (Duration::ZERO, 0),
        }
    }

    pub(super) fn attempt(&mut self, id: OpId, network: &mut Network, table: &mut Table) {
        let Some(mut flight) = self.flights.remove(&id) else { return };
        // The seed decides whether the cancel gets there before the request has had its chance.
        if flight.stopping && network.agenda.one_in(2) {
            return table.end(id, -libc::ECANCELED);
        }
        match self.perform(id, &mut flight, network, table) {
            Some(Outcome::Ended(result)) => table.end(id, result),
            Some(Outcome::Blocked(_)) if flight.stopping => table.end(id, -libc::ECANCELED),
            Some(Outcome::Blocked(socket)) => {
                let has_ended =
                    |Waiter(core, id)| core == self.core && !self.flights.contains_key(&id);
                network.park(socket, Waiter(self.core, id), has_ended);
                self.flights.insert(id, flight);
            }
            None => table.end(id, -libc::EOPNOTSUPP),
        }
    }

    /// `None` if the request or its descriptor is not one of this simulator's.
    fn perform(
        &mut self,
        id: OpId,
        flight: &mut Flight,
        network: &mut Network,
        table: &mut Table,
    ) -> Option<Outcome> {
        let (world, host) = (self.thread.world.clone(), self.thread.host());
        let ours = |fd: &SharedFd| fd.as_simulated()?.id_in(&world).filter(|&id| network.has(id));
        Some(match table.request(id) {
            Request::Accept { socket, peer } => {
                let socket = ours(socket)?;
                let accepted = network.accept(socket).map(|(accepted, address)| {
                    network.timeline.call(host, "accepts from", address, Ok(None));
                    let handle = SharedFd::simulated(Socket::new(&world, accepted));
                    peer.accepted = Some((handle, address.into()));
                    0
                });
                Outcome::of(accepted, socket)
            }
            Request::Connect { socket, address } => {
                self.connect(id, ours(socket)?, address.as_socket()?, flight, network)
            }
            Request::Recv { socket, private } => match (ours(socket)?, private.is_some()) {
                (socket, false) => self.receive(id, socket, flight, network, table),
                (socket, true) => Outcome::Ended(match network.readable(socket) {
                    Ok(0) => 0,
                    Ok(_) => {
                        let block = private.take()?;
                        fill(id, socket, block, network, table) as i32
                    }
                    Err(number) => -number,
                }),
            },
            Request::Send { socket, outgoing } => {
                let socket = ours(socket)?;
                Outcome::of(network.send(socket, || outgoing.rest.parts()), socket)
            }
            Request::Ready { handle, events } => {
                let socket = ours(handle)?;
                match network.has_datagram(socket).ok()? || *events != libc::POLLIN {
                    true => Outcome::Ended((*events).into()),
                    false => Outcome::Blocked(socket),
                }
            }
            Request::File(call) => {
                let result = self.thread.finish_file_call(call, flight.last_change, network);
                Outcome::Ended(
                    result
                        .map_or_else(|number| -number, |count| count.min(i32::MAX as usize) as i32),
                )
            }
        })
    }

    fn connect(
        &self,
        id: OpId,
        socket: SocketId,
        to: SocketAddr,
        flight: &Flight,
        network: &mut Network,
    ) -> Outcome {
        let (now, last_try) = (network.agenda.now(), flight.earliest.after(CONNECT_PATIENCE));
        let unanswered = flight.stopping && (now < flight.earliest || network.agenda.one_in(2));
        let result = match network.connect(socket, to) {
            // A cancelled connect can have connected all the same.
            _ if unanswered => Err(libc::ECANCELED),
            Ok(Some(_)) if now >= last_try => Err(libc::ETIMEDOUT),
            Ok(Some(in_the_way)) => {
                network.agenda.add_at(last_try, Event::Attempt(Waiter(self.core, id)));
                return Outcome::Blocked(in_the_way);
            }
            result => result.map(|_| None),
        };
        network.timeline.call(self.thread.host(), "connects to", to, result);
        Outcome::Ended(result.map_or_else(|number| -number, |_| 0))
    }

    /// Receives into the buffer ring.
    fn receive(
        &mut self,
        id: OpId,
        socket: SocketId,
        flight: &mut Flight,
        network: &mut Network,
        table: &mut Table,
    ) -> Outcome {
        loop {
            // Unlike a single-shot receive, a multishot picks its buffer before it looks for bytes.
            if (self.multishot || network.has_bytes(socket))
                && (self.buffers_left == 0 || network.agenda.one_in(EMPTY_RING_ODDS))
            {
                return Outcome::Ended(-libc::ENOBUFS);
            }
            if let ended @ (Ok(0) | Err(_)) = network.readable(socket) {
                return Outcome::of(ended, socket);
            }
            self.buffers_left -= 1;
            let count = fill(id, socket, self.arena.take(), network, table);
            flight.received += count;
            if !self.multishot
                || flight.received >= MULTISHOT_CAP
                || network.agenda.one_in(EARLY_END_ODDS)
            {
                return Outcome::Ended(count as i32);
            }
            // The rest comes in a later turn, so that the reader can see a short read.
            if network.has_bytes(socket) && network.agenda.one_in(2) {
                network.agenda.attempt_after(Duration::from_micros(1), Waiter(self.core, id));
                return Outcome::Blocked(socket);
            }
        }
    }
}

/// Moves bytes from a socket that has some into `block`, and passes that on.
fn fill(
    id: OpId,
    socket: SocketId,
    mut block: Chunk,
    network: &mut Network,
    table: &mut Table,
) -> usize {
    network.read(socket, &mut block);
    let count = block.len();
    table.received(id, block);
    count
}
