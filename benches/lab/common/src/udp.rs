//! `recvmmsg` and `sendmmsg` with nothing around them, for the UDP load and the bare servers.

use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::{io, mem, ptr};

/// Messages in one call, and datagrams in one burst of the load.
pub const BATCH: usize = 32;

/// Room for the largest message. It is no power of two, which spreads the starts over the cache.
const ROOM: usize = 65_536 + 192;

pub struct Batch {
    memory: Vec<u8>,
    names: Vec<libc::sockaddr_in>,
    vectors: Vec<libc::iovec>,
    /// They point into the three above, whose heap parts never move.
    headers: Vec<libc::mmsghdr>,
    filled: usize,
}

impl Default for Batch {
    fn default() -> Batch {
        // SAFETY: these are integers and raw pointers, for which all zeros is a valid value.
        let (name, vector, header) = unsafe { mem::zeroed() };
        let mut batch = Batch {
            memory: vec![0; BATCH * ROOM],
            names: vec![name; BATCH],
            vectors: vec![vector; BATCH],
            headers: vec![header; BATCH],
            filled: 0,
        };
        for (index, libc::mmsghdr { msg_hdr, .. }) in batch.headers.iter_mut().enumerate() {
            let iov_base = batch.memory.as_mut_ptr().wrapping_add(index * ROOM).cast();
            batch.vectors[index] = libc::iovec { iov_base, iov_len: ROOM };
            msg_hdr.msg_name = batch.names.as_mut_ptr().wrapping_add(index).cast();
            msg_hdr.msg_namelen = size_of::<libc::sockaddr_in>() as u32;
            msg_hdr.msg_iov = batch.vectors.as_mut_ptr().wrapping_add(index);
            msg_hdr.msg_iovlen = 1;
        }
        batch
    }
}

impl Batch {
    /// Replaces its messages with those that have come to an IPv4 socket.
    pub fn receive(&mut self, socket: &UdpSocket, flags: i32) -> io::Result<()> {
        self.vectors[..mem::take(&mut self.filled)].iter_mut().for_each(|it| it.iov_len = ROOM);
        self.headers[0].msg_hdr.msg_iovlen = 1;
        let (fd, headers) = (socket.as_raw_fd(), self.headers.as_mut_ptr());
        // SAFETY: each header points to its own name and its own room, with their sizes.
        self.filled =
            count(unsafe { libc::recvmmsg(fd, headers, BATCH as u32, flags, ptr::null_mut()) })?;
        for (vector, header) in self.vectors.iter_mut().zip(&self.headers[..self.filled]) {
            vector.iov_len = header.msg_len as usize;
        }
        Ok(())
    }

    pub fn messages(&self) -> impl Iterator<Item = &[u8]> {
        let filled = self.memory.chunks(ROOM).zip(&self.vectors[..self.filled]);
        filled.map(|(room, vector)| &room[..vector.iov_len])
    }

    /// Sends each message back to its sender, or if `as_one`, all together to the first sender.
    pub fn send_back(&mut self, socket: &UdpSocket, as_one: bool) -> io::Result<()> {
        let (vectors, messages) = if as_one { (self.filled, 1) } else { (1, self.filled) };
        self.headers[0].msg_hdr.msg_iovlen = vectors;
        let (fd, headers) = (socket.as_raw_fd(), self.headers.as_mut_ptr());
        // SAFETY: as in `receive`. The vectors lie side by side, and have the lengths received.
        count(unsafe { libc::sendmmsg(fd, headers, messages as u32, 0) }).map(drop)
    }
}

/// Has the kernel cut what the socket sends into datagrams of `size` bytes.
pub fn set_segment_size(socket: &UdpSocket, size: usize) -> io::Result<()> {
    set(socket, libc::UDP_SEGMENT, size as i32)
}

/// Whether the socket takes a run of datagrams as one message.
pub fn set_gro(socket: &impl AsRawFd, is_on: bool) -> io::Result<()> {
    set(socket, libc::UDP_GRO, is_on.into())
}

fn set(socket: &impl AsRawFd, name: i32, value: i32) -> io::Result<()> {
    let (fd, value) = (socket.as_raw_fd(), (&raw const value).cast());
    // SAFETY: the call reads the four bytes of the value.
    count(unsafe { libc::setsockopt(fd, libc::SOL_UDP, name, value, 4) }).map(drop)
}

fn count(result: i32) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
