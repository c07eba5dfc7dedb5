//! Real descriptors that stand for simulated sockets, so that those can move between cores as real
//! ones do. A stand-in is the reading end of a pipe, whose other end shows when it has been dropped.

use super::{Network, Protocol, SocketId};
use crate::driver::sim::HostId;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::fstat;
use std::collections::BTreeMap;
use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, OwnedFd};

#[derive(Default)]
pub(super) struct StandIns {
    /// By the pipe's inode, which duplicates share.
    sockets: BTreeMap<u64, SocketId>,
    /// Each of these keeps its socket open, until it is first exchanged or is dropped.
    holding: Vec<(u64, PipeWriter)>,
}

impl Network {
    pub(in crate::driver::sim) fn stand_in(&mut self, id: SocketId) -> io::Result<OwnedFd> {
        let (stand_in, watch) = io::pipe()?;
        let inode = fstat(&stand_in)?.st_ino;
        self.endpoint(id).handles += 1;
        if self.stand_ins.sockets.len() > 2 * self.sockets.len() + 64 {
            self.forget_stand_ins();
        }
        self.stand_ins.sockets.insert(inode, id);
        self.stand_ins.holding.push((inode, watch));
        Ok(stand_in.into())
    }

    /// The socket that `fd` stands for, with a handle that the caller must release.
    pub(in crate::driver::sim) fn exchange(
        &mut self,
        fd: &OwnedFd,
        host: HostId,
        protocol: Protocol,
    ) -> Option<SocketId> {
        let status = fstat(fd).ok().filter(|it| it.st_mode & libc::S_IFMT == libc::S_IFIFO)?;
        let id = *self.stand_ins.sockets.get(&status.st_ino)?;
        let endpoint =
            self.sockets.get_mut(&id).filter(|it| it.host == host && it.protocol == protocol)?;
        let holding = &mut self.stand_ins.holding;
        let was_holding = holding.extract_if(.., |(inode, _)| *inode == status.st_ino).count() > 0;
        endpoint.handles += u32::from(!was_holding);
        Some(id)
    }

    pub(in crate::driver::sim) fn close_dropped_stand_ins(&mut self) {
        let is_dropped = |(_, watch): &mut (u64, PipeWriter)| {
            poll(&mut [PollFd::new(watch.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
        };
        if self.stand_ins.holding.is_empty() {
            return;
        }
        for (inode, _) in Vec::from_iter(self.stand_ins.holding.extract_if(.., is_dropped)) {
            self.release(self.stand_ins.sockets[&inode]);
        }
    }

    /// Forgets those whose sockets are gone.
    pub(super) fn forget_stand_ins(&mut self) {
        let StandIns { sockets, holding } = &mut self.stand_ins;
        sockets.retain(|_, id| self.sockets.contains_key(id));
        holding.retain(|(inode, _)| sockets.contains_key(inode));
    }
}
