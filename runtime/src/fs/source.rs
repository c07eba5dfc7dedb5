//! A file as the source of a send.
//!
//! `sendfile(2)` has no flag that keeps it from waiting for the disk, and io_uring would give a
//! thread to each slow peer. So a piece is first brought into the page cache, or found there.

use super::File;
use super::file::PIECE;
use super::read::read_unpooled;
use super::threads::on_thread;
use crate::driver::file::OpenFile;
use crate::memory::Chunk;
use nix::sys::sendfile::sendfile;
use nix::sys::statfs::fstatfs;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{fs, io};

/// The most that is copied at a time, and so the most that a stalled peer holds in memory.
const COPIED_PIECE: usize = 128 * 1024;

/// The file systems whose cached pages need no further word with a disk or a server: ext4, XFS, Btrfs,
/// F2FS, tmpfs, overlayfs, SquashFS and EROFS.
const LOCAL_FILE_SYSTEMS: [u32; 8] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0xf2f5_2010,
    0x0102_1994,
    0x794c_7630,
    0x7371_7368,
    0xe0f5_e1e2,
];

pub(crate) struct Source {
    file: Arc<OpenFile>,
    way: Way,
}

/// How the next piece is had. It only ever moves down this list.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    /// The kernel is asked whether it is cached.
    Ask,
    /// A thread loads it. Reading ahead is under way, which would make the kernel's answer hopeful.
    Load,
    Copy,
}

pub(crate) enum Piece<'a> {
    /// So many bytes of this descriptor are in the page cache, unless the file ends first.
    Cached(BorrowedFd<'a>, usize),
    /// It is empty at the end of the file.
    Copied(Chunk),
}

impl Source {
    pub(crate) fn new(file: &File) -> Source {
        let has_pages = file.inner.real().is_ok() && file.inner.direct.is_none();
        Source { file: file.inner.clone(), way: if has_pages { Way::Ask } else { Way::Copy } }
    }

    pub(crate) fn copy_from_now_on(&mut self) {
        self.way = Way::Copy;
    }

    /// A first part of the `len` bytes from `offset`. The caller has been admitted.
    pub(crate) async fn piece(&mut self, offset: u64, len: u64) -> io::Result<Piece<'_>> {
        let len = len.min(PIECE as u64) as usize;
        if self.way == Way::Ask && !self.file.is_cached(offset, len) {
            self.way = Way::Load;
        }
        if self.way == Way::Load {
            let file = self.file.clone();
            if !Box::pin(on_thread("load", move |_| Ok(load(file.real()?, offset, len)))).await? {
                self.way = Way::Copy;
            }
        }
        if self.way == Way::Copy {
            let read = read_unpooled(&self.file, offset, len.min(COPIED_PIECE));
            return Box::pin(read).await.map(Piece::Copied);
        }
        Ok(Piece::Cached(self.file.real()?.as_fd(), len))
    }
}

/// Waits until a range is in the page cache, by sending it nowhere, which copies nothing. Returns
/// whether that worked. If not, a plain read will do, or will find the error.
fn load(file: &fs::File, offset: u64, len: usize) -> bool {
    let is_local = fstatfs(file)
        .is_ok_and(|system| LOCAL_FILE_SYSTEMS.contains(&(system.filesystem_type().0 as u32)));
    let Some(Ok(nowhere)) = is_local.then(|| fs::File::options().write(true).open("/dev/null"))
    else {
        return false;
    };
    sendfile(nowhere, file, Some(&mut (offset as i64)), len) == Ok(len)
}
