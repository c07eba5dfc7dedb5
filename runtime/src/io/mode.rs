//! Giving a descriptor its blocking mode back.
//!
//! The mode belongs to the open file, which duplicates share, even in other processes. Standard
//! input and output are often one open file, so the mode comes back with the last of them.

use crate::util::lock;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::fstat;
use socket2::SockRef;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Mutex;

/// A device, an inode, and a number for one of its open files.
type OpenFile = (libc::dev_t, libc::ino_t, u64);

/// Each open file that was found blocking, with the descriptors that need it non-blocking.
static CHANGED: Mutex<BTreeMap<OpenFile, Vec<RawFd>>> = Mutex::new(BTreeMap::new());

/// One descriptor's entry in [`CHANGED`].
pub(super) struct ChangedMode(OpenFile, RawFd);

impl ChangedMode {
    /// Makes `fd` non-blocking. It returns `None` if that was its owner's choice already.
    ///
    /// # Safety
    /// The result must be dropped before `fd` is closed.
    pub(super) unsafe fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<Option<ChangedMode>> {
        let stat = fstat(fd)?;
        // The mode means nothing to a regular file, and `O_APPEND` must not be flipped on one.
        if stat.st_mode & libc::S_IFMT == libc::S_IFREG {
            return Ok(None);
        }
        let numbered = |number| (stat.st_dev, stat.st_ino, number);
        let mut changed = lock(&CHANGED);
        let mut of_inode = changed.range(numbered(0)..=numbered(u64::MAX));
        let file = if flags(fd)?.contains(OFlag::O_NONBLOCK) {
            // SAFETY: a descriptor is open for as long as it is listed.
            let is_shared = |other| is_same_open_file(fd, unsafe { BorrowedFd::borrow_raw(other) });
            let Some((&file, _)) = of_inode.find(|(_, fds)| is_shared(fds[0])) else {
                return Ok(None);
            };
            file
        } else {
            SockRef::from(&fd).set_nonblocking(true)?;
            numbered(of_inode.next_back().map_or(0, |(last, _)| last.2 + 1))
        };
        changed.entry(file).or_default().push(fd.as_raw_fd());
        Ok(Some(ChangedMode(file, fd.as_raw_fd())))
    }
}

impl Drop for ChangedMode {
    fn drop(&mut self) {
        let ChangedMode(file, fd) = *self;
        let mut changed = lock(&CHANGED);
        let fds = changed.get_mut(&file).expect("it is listed until now");
        fds.retain(|&other| other != fd);
        if fds.is_empty() {
            changed.remove(&file);
            // SAFETY: it is still open, as `set_nonblocking` requires.
            let _ = SockRef::from(&unsafe { BorrowedFd::borrow_raw(fd) }).set_nonblocking(false);
        }
    }
}

fn flags(fd: BorrowedFd<'_>) -> nix::Result<OFlag> {
    fcntl(fd, FcntlArg::F_GETFL).map(OFlag::from_bits_retain)
}

/// Flips a flag of one for a moment, and looks at the other. `kcmp(2)` would tell directly, but
/// containers forbid it. `O_APPEND` means nothing to a file that has no offsets.
fn is_same_open_file(one: BorrowedFd<'_>, other: BorrowedFd<'_>) -> bool {
    let Some(before) = flags(one).ok().filter(|&ours| flags(other) == Ok(ours)) else {
        return false;
    };
    let _ = fcntl(one, FcntlArg::F_SETFL(before ^ OFlag::O_APPEND));
    let is_same = flags(other) != Ok(before);
    let _ = fcntl(one, FcntlArg::F_SETFL(before));
    is_same
}
