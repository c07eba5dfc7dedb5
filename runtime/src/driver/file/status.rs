//! What is known about a file.

use nix::errno::Errno;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

/// The kernel's `struct statx`, which not every C library declares.
#[derive(Clone, Default)]
#[repr(C)]
pub(crate) struct Status {
    /// Which of the optional fields are filled in.
    pub(crate) mask: u32,
    pub(crate) block_size: u32,
    attributes: u64,
    pub(crate) links: u32,
    pub(crate) user: u32,
    pub(crate) group: u32,
    pub(crate) mode: u16,
    padding: u16,
    pub(crate) inode: u64,
    pub(crate) size: u64,
    pub(crate) blocks: u64,
    attributes_mask: u64,
    pub(crate) accessed: Timestamp,
    pub(crate) created: Timestamp,
    pub(crate) changed: Timestamp,
    pub(crate) modified: Timestamp,
    /// Major and minor number of the device that it is.
    pub(crate) special_device: [u32; 2],
    /// Major and minor number of the device that it is on.
    pub(crate) device: [u32; 2],
    mount: u64,
    pub(super) direct_memory_alignment: u32,
    pub(super) direct_offset_alignment: u32,
    reserved: [u64; 12],
}

const _: () = assert!(size_of::<Status>() == 256);

/// Since 1970. The padding after it is reserved.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Timestamp {
    pub(crate) seconds: i64,
    pub(crate) nanos: u32,
}

impl Status {
    /// Bits of the mask: `STATX_BASIC_STATS`, `STATX_BTIME` and `STATX_DIOALIGN`.
    const BASIC: u32 = 0x7ff;
    pub(crate) const CREATED: u32 = 0x800;
    const DIRECT_ALIGNMENT: u32 = 0x2000;

    /// It may block.
    pub(crate) fn of_path(path: &CStr, follow: bool) -> io::Result<Status> {
        let flags = if follow { 0 } else { libc::AT_SYMLINK_NOFOLLOW };
        Status::ask(libc::AT_FDCWD, path, flags | libc::AT_NO_AUTOMOUNT, 0)
    }

    /// It may block.
    pub(crate) fn of_file(file: &impl AsRawFd) -> io::Result<Status> {
        Status::ask(file.as_raw_fd(), c"", libc::AT_EMPTY_PATH, 0)
    }

    /// What the kernel has in memory, which on a network file system may be out of date.
    pub(super) fn remembered(file: &impl AsRawFd, is_direct: bool) -> io::Result<Status> {
        const AT_STATX_DONT_SYNC: libc::c_int = 0x4000;
        let more = if is_direct { Status::DIRECT_ALIGNMENT } else { 0 };
        Status::ask(file.as_raw_fd(), c"", libc::AT_EMPTY_PATH | AT_STATX_DONT_SYNC, more)
    }

    fn ask(at: RawFd, path: &CStr, flags: libc::c_int, more: u32) -> io::Result<Status> {
        let (mut status, mask) = (Status::default(), Status::BASIC | Status::CREATED | more);
        // SAFETY: the path ends in a NUL, and the call writes one `struct statx`, which is integers.
        let result = unsafe {
            libc::syscall(libc::SYS_statx, at, path.as_ptr(), flags, mask, &raw mut status)
        };
        Errno::result(result)?;
        Ok(status)
    }
}
