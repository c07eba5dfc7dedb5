//! Each request as a submission entry, and what its completion leaves in it.

use super::buffers::GROUP;
use super::registered::RegisteredBlocks;
use super::setup::Features;
use crate::driver::file::{FileCall, OpenFile};
use crate::driver::table::Table;
use crate::driver::{OpId, Payload, Request};
use io_uring::types::{Fd, FsyncFlags};
use io_uring::{opcode, squeue};
use std::fs::File;
use std::os::fd::FromRawFd;
use std::ptr;

/// A multishot receive ends after this many bytes, so one sender cannot take a core's buffers.
const MULTISHOT_CAP: u32 = 64 * 1024;

/// `IORING_RECVSEND_POLL_FIRST`: wait for bytes before picking a buffer. Without it an empty ring
/// fails even a receive that has nothing to read.
const POLL_FIRST: u16 = 1;

/// A length for the kernel, whose counts are `i32`.
fn clamp(len: usize) -> u32 {
    len.min(i32::MAX as usize) as u32
}

#[inline]
pub(super) fn prepare(
    request: &mut Request,
    features: &Features,
    registered: &RegisteredBlocks,
) -> squeue::Entry {
    match request {
        Request::Accept { .. } => unreachable!("an accept waits in epoll"),
        Request::Connect { socket, address } => {
            opcode::Connect::new(Fd(socket.raw()), address.as_ptr().cast(), address.len()).build()
        }
        Request::Recv { socket, private: Some(block) } => {
            let spare = block.spare();
            opcode::Recv::new(Fd(socket.raw()), spare.as_mut_ptr().cast(), clamp(spare.len()))
                .flags(libc::MSG_DONTWAIT)
                .build()
        }
        Request::Recv { socket, private: None } if features.capped_multishot => {
            opcode::RecvMulti::new(Fd(socket.raw()), GROUP).total_len(MULTISHOT_CAP).build()
        }
        Request::Recv { socket, private: None } => {
            opcode::Recv::new(Fd(socket.raw()), ptr::null_mut(), 0)
                .ioprio(POLL_FIRST)
                .buf_group(GROUP)
                .build()
                .flags(squeue::Flags::BUFFER_SELECT)
        }
        Request::Send { socket, outgoing } => match &mut outgoing.rest {
            Payload::One(bytes) => {
                opcode::Send::new(Fd(socket.raw()), bytes.as_ptr(), clamp(bytes.len()))
                    .flags(libc::MSG_NOSIGNAL)
                    .build()
            }
            Payload::Many(parts) => opcode::SendMsg::new(Fd(socket.raw()), parts.header())
                .flags(libc::MSG_NOSIGNAL as u32)
                .build(),
        },
        Request::Ready { handle, events } => {
            opcode::PollAdd::new(Fd(handle.raw()), *events as u32).build()
        }
        Request::File(call) => prepare_file(call, registered),
    }
}

fn prepare_file(call: &mut FileCall, registered: &RegisteredBlocks) -> squeue::Entry {
    match call {
        FileCall::Open { path, flags, mode, .. } => {
            opcode::OpenAt::new(Fd(libc::AT_FDCWD), path.as_ptr()).flags(*flags).mode(*mode).build()
        }
        FileCall::Read { file, offset, into, len, avoids_worker } => {
            let (fd, room) = (Fd(file.raw()), into.spare()[..*len].as_mut_ptr().cast::<u8>());
            let (len, flags) = (clamp(*len), if *avoids_worker { libc::RWF_NOWAIT } else { 0 });
            match registered.index_of(into, room) {
                Some(index) => opcode::ReadFixed::new(fd, room, len, index)
                    .offset(*offset)
                    .rw_flags(flags)
                    .build(),
                None => opcode::Read::new(fd, room, len).offset(*offset).rw_flags(flags).build(),
            }
        }
        FileCall::Write { file, offset, bytes: Payload::Many(parts) } => {
            let vectors = parts.vectors();
            opcode::Writev::new(Fd(file.raw()), vectors.as_ptr(), vectors.len() as u32)
                .offset(*offset)
                .build()
        }
        FileCall::Write { file, offset, bytes: Payload::One(bytes) } => {
            let (fd, start, len) = (Fd(file.raw()), bytes.as_ptr(), clamp(bytes.len()));
            match registered.index_of(bytes, start) {
                Some(index) => {
                    opcode::WriteFixed::new(fd, start, len, index).offset(*offset).build()
                }
                None => opcode::Write::new(fd, start, len).offset(*offset).build(),
            }
        }
        FileCall::Sync { file, data_only } => {
            let flags = if *data_only { FsyncFlags::DATASYNC } else { FsyncFlags::empty() };
            opcode::Fsync::new(Fd(file.raw())).flags(flags).build()
        }
        FileCall::Append { .. } | FileCall::Lock { .. } | FileCall::Manage { .. } => {
            unreachable!("those are not for the ring")
        }
    }
}

/// Takes over what the kernel left in a request, and ends it.
///
/// # Safety
/// `result` must be the kernel's final answer to the entry that [`prepare`] made of this request.
#[inline]
#[deny(clippy::wildcard_enum_match_arm)]
pub(super) unsafe fn finish(id: OpId, result: i32, table: &mut Table) {
    match table.request(id) {
        Request::Recv { private, .. } if result > 0 => {
            if let Some(mut block) = private.take() {
                // SAFETY: the kernel wrote `result` bytes to the block's spare room.
                unsafe { block.assume_filled(result as usize) };
                table.received(id, block);
            }
        }
        Request::File(call) if result >= 0 => match &mut **call {
            FileCall::Open { opened, .. } => {
                // SAFETY: a successful open returns a new descriptor.
                *opened = Some(OpenFile::new(unsafe { File::from_raw_fd(result) }));
            }
            // SAFETY: the kernel wrote `result` bytes to the buffer's spare room.
            FileCall::Read { into, .. } => unsafe { into.assume_filled(result as usize) },
            FileCall::Write { .. }
            | FileCall::Append { .. }
            | FileCall::Sync { .. }
            | FileCall::Lock { .. }
            | FileCall::Manage { .. } => {}
        },
        // They leave nothing behind. A request that can return a descriptor must take it over here.
        Request::Accept { .. }
        | Request::Connect { .. }
        | Request::Recv { .. }
        | Request::Send { .. }
        | Request::Ready { .. }
        | Request::File(_) => {}
    }
    table.end(id, result);
}
