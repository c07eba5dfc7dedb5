//! What only UDP has: batches, offload and ancillary data.

use super::DatagramSocket;
use super::ahead::Ahead;
use crate::context::Core;
use crate::driver::datagram::{RecvBatch, Sender, Transmit};
use crate::error::Cancelled;
use crate::io::Interest;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

/// How many messages a socket receives ahead.
const AHEAD: usize = 32;

/// So many messages of a batch count as one wait against a task's share of the core.
const MESSAGES_A_WAIT: usize = 4;

/// The kernel charges a receive buffer more than this for any message, on top of its bytes.
const LEAST_CHARGE: usize = 256;

/// These fail with `InvalidInput` on a socket that is not UDP.
impl DatagramSocket {
    /// Waits for a datagram, and fills `batch` with those that have come. Its old contents go first.
    ///
    /// # Cancellation
    /// Datagrams that arrive while this is being cancelled are returned, or kept for the next call.
    pub async fn recv_batch(&self, batch: &mut RecvBatch) -> io::Result<()> {
        let previous = batch.len();
        batch.clear();
        self.require_udp()?;
        let _turn = self.descriptor.turn(Interest::Read).await?;
        account_for(previous).await?;
        let receive =
            || match self.ahead.borrow_mut().as_mut().is_some_and(|it| it.pop_message(batch)) {
                true => Ok(()),
                false => self.descriptor.handle.receive_batch(batch),
            };
        self.descriptor.persist(Interest::Read, receive).await
    }

    /// Sends all of `batch` in order, after any sends that were begun earlier, and removes what has
    /// gone. Neighbours of one length and one route go through the kernel together, where it can do that.
    ///
    /// # Errors
    /// That of the transmit which is then first in `batch`. Remove it to go on with the rest.
    ///
    /// # Cancellation
    /// If this fails or is dropped, `batch` holds exactly what has not been sent and will not be.
    pub async fn send_batch(&self, batch: &mut Vec<Transmit<'_>>) -> io::Result<()> {
        self.require_udp()?;
        let (handle, _turn) =
            (&self.descriptor.handle, self.descriptor.turn(Interest::Write).await?);
        loop {
            let send = || {
                let new = || Box::new(Sender::new(handle, self.may_offload.get()));
                let mut sender = self.sender.borrow_mut();
                let sender = sender.get_or_insert_with(new);
                sender.send(handle, batch).map(|work| self.unaccounted.set(work))
            };
            account_for(self.unaccounted.take()).await?;
            self.descriptor.persist(Interest::Write, send).await?;
            if batch.is_empty() {
                return Ok(());
            }
        }
    }

    /// From now on, takes up to 32 messages from the kernel at a time, and lets the kernel join
    /// datagrams into runs (`UDP_GRO`) if it can. [`recv_from`](Self::recv_from) still gives one
    /// datagram a call. What it holds is not lost to a cancellation, and counts against no pool.
    ///
    /// Such a socket is given up with [`into_parts`](Self::into_parts).
    pub fn receive_ahead(&self) -> io::Result<()> {
        self.require_udp()?;
        self.ahead.borrow_mut().get_or_insert_with(|| Ahead::new(AHEAD));
        // Without it, each datagram is a message.
        let _ = self.set_option(libc::SOL_UDP, libc::UDP_GRO, 1);
        Ok(())
    }

    /// Has [`recv_batch`](Self::recv_batch) report each message's destination address and ECN mark.
    pub fn report_ancillary_data(&self) -> io::Result<()> {
        self.require_udp()?;
        self.set_option(libc::SOL_IP, libc::IP_RECVTOS, 1)?;
        if !self.is_ipv6()? {
            return self.set_option(libc::SOL_IP, libc::IP_PKTINFO, 1);
        }
        self.set_option(libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        self.set_option(libc::SOL_IPV6, libc::IPV6_RECVTCLASS, 1)
    }

    /// Forbids cutting its datagrams into IP fragments, as QUIC demands. One that is too large for the
    /// interface then fails with `EMSGSIZE`, and one too large for the path is lost on the way.
    pub fn forbid_fragments(&self) -> io::Result<()> {
        self.require_udp()?;
        self.set_option(libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
        if self.is_ipv6()? {
            self.set_option(libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
        }
        Ok(())
    }

    /// Whether [`send_batch`](Self::send_batch) may have the kernel or the device cut up runs of
    /// datagrams (`UDP_SEGMENT`). It may by default. Turn that off for a device that loses them.
    pub fn set_send_offload(&self, may_offload: bool) {
        self.may_offload.set(may_offload);
        self.sender.take();
    }

    /// Gives up the socket, in blocking mode, with the datagrams that had been
    /// [received ahead](Self::receive_ahead) and their senders. Later ones are still in it, unless
    /// they come faster than they can be taken out: then up to a receive buffer of them is dropped.
    #[expect(clippy::type_complexity, reason = "a name would say no more")]
    pub fn into_parts(self) -> io::Result<(OwnedFd, Vec<(Vec<u8>, SocketAddr)>)> {
        self.descriptor.handle.fd()?;
        let mut unread = Vec::new();
        if let Some(mut ahead) = self.ahead.take() {
            let mut keep = |batch: &mut RecvBatch| {
                for message in batch.iter() {
                    unread.extend(message.datagrams().map(|it| (it.to_vec(), message.sender)));
                }
                batch.clear();
            };
            let mut batch = RecvBatch::new(1);
            while ahead.pop_message(&mut batch) {
                keep(&mut batch);
            }
            self.take_out_runs(&mut batch, keep)?;
        }
        Ok((self.descriptor.into_fd()?, unread))
    }

    /// Turns `UDP_GRO` off with no run left in the kernel, since the next owner would take a run for one
    /// datagram. The kernel tells a run's segment size only while it also accepts new runs.
    fn take_out_runs(
        &self,
        batch: &mut RecvBatch,
        mut keep: impl FnMut(&mut RecvBatch),
    ) -> io::Result<()> {
        let handle = &self.descriptor.handle;
        let set_gro = |on: bool| _ = self.set_option(libc::SOL_UDP, libc::UDP_GRO, on.into());
        // Any other error is the answer to an earlier send.
        let would_block = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        let charge = |batch: &RecvBatch| LEAST_CHARGE + batch.get(0).map_or(0, |it| it.bytes.len());
        let buffer = handle.option(libc::SOL_SOCKET, libc::SO_RCVBUF)? as usize + 65_536;
        let mut taken = 0;
        while taken < 2 * buffer {
            if handle.receive_batch(batch).is_err_and(would_block) {
                set_gro(false);
                if handle.next_datagram_len().is_err_and(would_block) {
                    return Ok(());
                }
                set_gro(true);
            }
            taken += charge(batch);
            keep(batch);
        }
        // They come faster than they can be taken, so some are dropped, as by a full buffer.
        set_gro(false);
        while taken < 3 * buffer && !handle.receive_batch(batch).is_err_and(would_block) {
            taken += charge(batch);
        }
        Ok(())
    }

    fn is_ipv6(&self) -> io::Result<bool> {
        Ok(self.descriptor.handle.local_addr()?.is_ipv6())
    }

    fn set_option(&self, level: i32, name: i32, value: i32) -> io::Result<()> {
        self.descriptor.handle.set_option(level, name, value)
    }

    #[inline]
    fn require_udp(&self) -> io::Result<()> {
        let refusal =
            || io::Error::new(io::ErrorKind::InvalidInput, "only a UDP socket has this call");
        self.is_udp.then_some(()).ok_or_else(refusal)
    }
}

/// Uses up as much of the task's turn as the last batch took.
async fn account_for(messages: usize) -> Result<(), Cancelled> {
    for _ in 0..messages / MESSAGES_A_WAIT {
        poll_fn(|cx| Core::current().admit(cx)).await?;
    }
    Ok(())
}
