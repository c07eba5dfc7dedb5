//! Each call as blocking system calls, on a thread.

use crate::blocking::{StopFlag, ThreadPool};
use crate::context::Core;
use crate::driver::Payload;
use crate::driver::file::{Answer, FileCall, Lock, Manage, OpenFile, Status};
use crate::time::sleep;
use crate::util::lock;
use nix::errno::Errno;
use nix::fcntl::{self, FallocateFlags, OFlag};
use nix::sys::stat::Mode;
use std::ffi::{CString, OsString};
use std::fs::{self, Permissions};
use std::future::poll_fn;
use std::io::{self, Seek};
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

/// Apart from other blocking jobs, so that neither kind queues behind the other.
static THREADS: ThreadPool = ThreadPool::new("ringfence-fs", 64);

/// The time between two attempts to get what another process holds: a lease or a lock.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// Makes a blocking call on a thread. Its scope waits for it.
pub(super) async fn on_thread<T: Send + 'static>(
    name: &'static str,
    mut call: impl FnMut(&StopFlag) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let job = THREADS.run(name, move |stop| {
        loop {
            match call(stop) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => stop.check()?,
                outcome => return outcome,
            }
        }
    });
    job.await?
}

pub(super) async fn run(mut call: FileCall) -> io::Result<(FileCall, usize)> {
    Core::require_real("files")?;
    let (name, mut count) = (call.name(), 0);
    match &mut call {
        FileCall::Open { path, flags, mode, opened } => {
            let may_wait = *flags & libc::O_NONBLOCK == 0;
            // Nothing could cancel a thread that waits for a FIFO's other end, or for a lease.
            let flags = OFlag::from_bits_retain(*flags) | OFlag::O_NONBLOCK;
            let (path, mode) = (path.clone(), Mode::from_bits_truncate(*mode));
            let open = move |_: &StopFlag| Ok(fcntl::open(path.as_c_str(), flags, mode)?.into());
            *opened = Some(loop {
                match on_thread(name, open.clone()).await {
                    // The holder of a lease has been told to give it up.
                    Err(error) if may_wait && error.raw_os_error() == Some(libc::EWOULDBLOCK) => {
                        sleep(RETRY_PAUSE).await?;
                    }
                    outcome => break OpenFile::new(outcome?),
                }
            });
        }
        FileCall::Read { file, offset, into, len, .. } => {
            let (file, offset, len) = (file.clone(), *offset, *len);
            let read = move |_: &StopFlag| {
                let mut copy = ThreadBuffer::with_room(&file, len);
                copy.bytes.resize(copy.start + len, 0);
                let count = file.real()?.read_at(&mut copy.bytes[copy.start..], offset)?;
                copy.bytes.truncate(copy.start + count);
                Ok(copy)
            };
            count = into.append(&on_thread(name, read).await?);
        }
        FileCall::Write { file, offset, bytes } => {
            let (file, offset, copy) = (file.clone(), *offset, ThreadBuffer::of(file, bytes));
            count = on_thread(name, move |_| file.real()?.write_at(&copy, offset)).await?;
        }
        FileCall::Append { file, bytes, landed_at } => {
            let (file, copy) = (file.clone(), ThreadBuffer::of(file, bytes));
            *landed_at = on_thread(name, move |_| append(&file, &copy)).await?;
        }
        FileCall::Sync { file, data_only } => {
            let sync = if *data_only { fs::File::sync_data } else { fs::File::sync_all };
            let file = file.clone();
            on_thread(name, move |_| sync(file.real()?)).await?;
        }
        // Made here, because a thread could take a lock for a future that is gone.
        FileCall::Lock { file, lock } => {
            poll_fn(|cx| Core::current().admit(cx)).await?;
            match lock {
                Lock::None => file.real()?.unlock()?,
                Lock::Shared => file.real()?.try_lock_shared()?,
                Lock::Exclusive => file.real()?.try_lock()?,
            }
        }
        FileCall::Manage { call, answer } => {
            let call = call.clone();
            *answer = on_thread(name, move |stop| manage(&call, stop)).await?;
        }
    }
    Ok((call, count))
}

/// What a thread works on, since buffers never leave their core. It is aligned as its file needs.
struct ThreadBuffer {
    bytes: Vec<u8>,
    start: usize,
}

impl ThreadBuffer {
    fn with_room(file: &OpenFile, len: usize) -> ThreadBuffer {
        let alignment = file.direct.map_or(1, |direct| direct.memory);
        let mut bytes = Vec::<u8>::with_capacity(len + alignment - 1);
        let start = bytes.as_ptr().addr().wrapping_neg() % alignment;
        bytes.resize(start, 0);
        ThreadBuffer { bytes, start }
    }

    fn of(file: &OpenFile, payload: &Payload) -> ThreadBuffer {
        let mut copy = ThreadBuffer::with_room(file, payload.parts().map(<[u8]>::len).sum());
        payload.parts().for_each(|part| copy.bytes.extend_from_slice(part));
        copy
    }
}

impl Deref for ThreadBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

/// Returns where the bytes begin. A short write is carried on, which brings out its cause.
fn append(file: &OpenFile, mut bytes: &[u8]) -> io::Result<u64> {
    let (_position, mut landed_at) = (lock(file.position_lock()?), None);
    loop {
        let vector =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        // SAFETY: the vector describes `bytes`, which the call only reads.
        let result = unsafe { libc::pwritev2(file.raw(), &vector, 1, -1, libc::RWF_APPEND) };
        let count = match Errno::result(result) {
            Err(Errno::EINTR) => continue,
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            result => result? as usize,
        };
        let start = file.real()?.stream_position()?.saturating_sub(count as u64);
        let first = *landed_at.get_or_insert(start);
        bytes = &bytes[count..];
        if bytes.is_empty() {
            return Ok(first);
        }
    }
}

fn manage(call: &Manage, stop: &StopFlag) -> io::Result<Answer> {
    let status = |status| Answer::Status(Box::new(status));
    let done = match call {
        Manage::Status { path, follow } => {
            let path = CString::new(path.as_os_str().as_bytes())?;
            return Status::of_path(&path, *follow).map(status);
        }
        Manage::FileStatus(file) => return Status::of_file(file.real()?).map(status),
        Manage::ReadDir(path) => return entries(path, stop).map(Answer::Entries),
        Manage::ReadLink(path) => return fs::read_link(path).map(Answer::Path),
        Manage::Canonicalize(path) => return fs::canonicalize(path).map(Answer::Path),
        Manage::SetLen { file, len } => file.real()?.set_len(*len),
        Manage::Allocate { file, mode, offset, len } => {
            let mode = FallocateFlags::from_bits_retain(*mode);
            Ok(fcntl::fallocate(file.real()?, mode, *offset as i64, *len as i64)?)
        }
        Manage::SetMode { path, mode } => fs::set_permissions(path, Permissions::from_mode(*mode)),
        Manage::SetFileMode { file, mode } => {
            file.real()?.set_permissions(Permissions::from_mode(*mode))
        }
        Manage::Rename { from, to } => fs::rename(from, to),
        Manage::RemoveFile(path) => fs::remove_file(path),
        Manage::CreateDir { path, recursive } => {
            fs::DirBuilder::new().recursive(*recursive).create(path)
        }
        Manage::RemoveDir { path, recursive: false } => fs::remove_dir(path),
        Manage::RemoveDir { path, recursive: true } => fs::remove_dir_all(path),
        Manage::HardLink { original, link } => fs::hard_link(original, link),
        Manage::Symlink { original, link } => std::os::unix::fs::symlink(original, link),
    };
    done.map(|()| Answer::None)
}

fn entries(path: &Path, stop: &StopFlag) -> io::Result<Vec<(OsString, u32)>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(path)? {
        stop.check()?;
        let entry = entry?;
        let kind = match entry.file_type() {
            Ok(kind) if kind.is_file() => libc::S_IFREG,
            Ok(kind) if kind.is_dir() => libc::S_IFDIR,
            Ok(kind) if kind.is_symlink() => libc::S_IFLNK,
            Ok(kind) if kind.is_fifo() => libc::S_IFIFO,
            Ok(kind) if kind.is_socket() => libc::S_IFSOCK,
            Ok(kind) if kind.is_char_device() => libc::S_IFCHR,
            Ok(_) => libc::S_IFBLK,
            // It was removed while the directory was being read.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(error) => return Err(error),
        };
        entries.push((entry.file_name(), kind));
    }
    // On this thread, so that the core finds them in order.
    entries.sort_unstable();
    Ok(entries)
}
