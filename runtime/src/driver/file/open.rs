//! An open file, and the calls on it that are known not to wait for a disk.

use super::{Status, position};
use crate::driver::page_size;
use crate::memory::Chunk;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use socket2::SockRef;
use std::fs::File;
use std::io::{self, Seek};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

/// An open file. Calls share it, so it closes only after the last has ended (rule 3).
#[derive(Debug)]
pub(crate) struct OpenFile {
    kind: FileKind,
    /// It is open with `O_APPEND`.
    pub(crate) appends: bool,
    /// Set if it is open with `O_DIRECT`.
    pub(crate) direct: Option<Alignment>,
    position_lock: OnceLock<Arc<Mutex<()>>>,
    /// Cleared once its file system has refused `RWF_NOWAIT`.
    may_read_cached: AtomicBool,
}

#[derive(Debug)]
enum FileKind {
    Real(File),
    #[cfg(feature = "sim")]
    Simulated(crate::driver::sim::File),
}

/// What direct I/O on a file demands. Both are powers of two.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Alignment {
    /// Of offsets and lengths.
    pub(crate) offset: usize,
    /// Of addresses.
    pub(crate) memory: usize,
}

impl Alignment {
    /// Enough for any usual disk. It is assumed where the file system does not say.
    pub(crate) const USUAL: usize = 4096;
}

impl OpenFile {
    /// Wraps a file as it is. [`inspect`](Self::inspect) must come before any call on it.
    pub(crate) fn new(file: File) -> OpenFile {
        OpenFile::of(FileKind::Real(file))
    }

    fn of(kind: FileKind) -> OpenFile {
        OpenFile {
            kind,
            appends: false,
            direct: None,
            position_lock: OnceLock::new(),
            may_read_cached: AtomicBool::new(false),
        }
    }

    /// Finds out how a real file is open, and puts it in blocking mode.
    pub(crate) fn inspect(&mut self) -> io::Result<()> {
        let Ok(mut file) = self.real() else { return Ok(()) };
        if file.stream_position().is_err_and(|error| error.kind() == io::ErrorKind::NotSeekable) {
            let message =
                "this has no offsets: use a pipe type or `Descriptor` from `ringfence::io`";
            return Err(io::Error::new(io::ErrorKind::NotSeekable, message));
        }
        let flags = fcntl(file, FcntlArg::F_GETFL)?;
        if flags & libc::O_NONBLOCK != 0 {
            SockRef::from(file).set_nonblocking(false)?;
        }
        if flags & libc::O_DIRECT != 0 {
            let status = Status::remembered(file, true)?;
            let or_usual = |bytes| if bytes == 0 { Alignment::USUAL } else { bytes as usize };
            self.direct = Some(Alignment {
                offset: or_usual(status.direct_offset_alignment),
                memory: or_usual(status.direct_memory_alignment),
            });
        }
        self.appends = flags & libc::O_APPEND != 0;
        // A direct read waits for the disk even with `RWF_NOWAIT`.
        self.may_read_cached = AtomicBool::new(self.direct.is_none());
        Ok(())
    }

    /// The kernel's file.
    #[inline]
    pub(crate) fn real(&self) -> io::Result<&File> {
        match &self.kind {
            FileKind::Real(file) => Ok(file),
            #[cfg(feature = "sim")]
            FileKind::Simulated(_) => Err(no_descriptor()),
        }
    }

    pub(crate) fn into_real(self) -> io::Result<File> {
        match self.kind {
            FileKind::Real(file) => Ok(file),
            #[cfg(feature = "sim")]
            FileKind::Simulated(_) => Err(no_descriptor()),
        }
    }

    /// The descriptor's number, or -1, which every system call refuses, if there is none.
    #[inline]
    pub(crate) fn raw(&self) -> RawFd {
        self.real().map_or(-1, File::as_raw_fd)
    }

    /// What an append holds, since it learns from the file's position where it landed. It may block.
    pub(crate) fn position_lock(&self) -> io::Result<&Mutex<()>> {
        if let Some(lock) = self.position_lock.get() {
            return Ok(lock);
        }
        let status = Status::remembered(self.real()?, false)?;
        Ok(self.position_lock.get_or_init(|| position::lock_of(&status)))
    }

    /// Its status, if that can be had without waiting. A file system on a block device keeps the
    /// inode of an open file in memory. One on no device may have to ask a server.
    pub(crate) fn status_at_once(&self) -> Option<Status> {
        Status::remembered(self.real().ok()?, false).ok().filter(|status| status.device[0] != 0)
    }

    #[inline]
    pub(crate) fn may_read_cached(&self) -> bool {
        self.may_read_cached.load(Ordering::Relaxed)
    }

    /// Appends up to `len` bytes to `into`, as far as they are in the page cache. Returns whether
    /// that was all of them, or all that the file has. Errors are left for a proper read to find.
    #[inline]
    pub(crate) fn read_cached(&self, into: &mut Chunk, offset: u64, len: usize) -> bool {
        match self.read_at_once(&mut into.spare()[..len], offset) {
            Ok(count) => {
                // SAFETY: the kernel wrote that many bytes.
                unsafe { into.assume_filled(count) };
                // Not even 0 proves the end: Linux 5.9 and 5.10 answer that for a cold page.
                let is_end = |status: Status| status.size <= offset + count as u64;
                count == len || self.status_at_once().is_some_and(is_end)
            }
            Err(Errno::EAGAIN | Errno::EINTR) => false,
            Err(_) => {
                self.may_read_cached.store(false, Ordering::Relaxed);
                false
            }
        }
    }

    #[inline]
    fn read_at_once(&self, room: &mut [MaybeUninit<u8>], offset: u64) -> Result<usize, Errno> {
        let vector = libc::iovec { iov_base: room.as_mut_ptr().cast(), iov_len: room.len() };
        // SAFETY: the vector describes `room`, which is borrowed for the call.
        let result =
            unsafe { libc::preadv2(self.raw(), &vector, 1, offset as i64, libc::RWF_NOWAIT) };
        Errno::result(result).map(|count| count as usize)
    }

    /// Whether a range that is not empty is known to be in the page cache. The kernel tells from Linux
    /// 6.5 on, and later versions only to those who own the file or may write to it.
    pub(crate) fn is_cached(&self, offset: u64, len: usize) -> bool {
        /// The same on every architecture that has the usual numbers.
        const SYS_CACHESTAT: libc::c_long = 451;
        // A filter that does not know so new a call may kill the process for it.
        // SAFETY: it takes only integers.
        if unsafe { libc::prctl(libc::PR_GET_SECCOMP) } != 0 {
            return false;
        }
        let (range, mut counts) = ([offset, len as u64], [0_u64; 5]);
        // SAFETY: the call reads a `cachestat_range` and writes a `cachestat`, which these arrays match.
        let result = unsafe {
            libc::syscall(SYS_CACHESTAT, self.raw(), &raw const range, &raw mut counts, 0)
        };
        let (last, page) = (offset + len as u64 - 1, page_size() as u64);
        // Pages count as soon as the disk has been asked for them, so the last is tried as well.
        (result == 0 && counts[0] == last / page - offset / page + 1)
            && self.read_at_once(&mut [MaybeUninit::uninit()], last) == Ok(1)
    }
}

#[cfg(feature = "sim")]
impl OpenFile {
    pub(in crate::driver) fn simulated(file: crate::driver::sim::File, flags: i32) -> OpenFile {
        let sector = crate::driver::sim::File::ALIGNMENT;
        OpenFile {
            appends: flags & libc::O_APPEND != 0,
            direct: (flags & libc::O_DIRECT != 0)
                .then_some(Alignment { offset: sector, memory: sector }),
            ..OpenFile::of(FileKind::Simulated(file))
        }
    }

    pub(in crate::driver) fn as_simulated(&self) -> Option<&crate::driver::sim::File> {
        match &self.kind {
            FileKind::Real(_) => None,
            FileKind::Simulated(file) => Some(file),
        }
    }
}

#[cfg(feature = "sim")]
fn no_descriptor() -> io::Error {
    let message = "a simulated file has no descriptor: test this on a real driver";
    io::Error::new(io::ErrorKind::Unsupported, message)
}
