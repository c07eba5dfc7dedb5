//! Every call on a file or a directory, as plain data. A backend runs those that it
//! [can](super::Dispatcher::runs_file_call), and `fs` gives the rest to threads.

mod open;
mod position;
mod status;

pub(crate) use open::{Alignment, OpenFile};
pub(crate) use status::{Status, Timestamp};

use super::Payload;
use crate::memory::Chunk;
use std::ffi::{CString, OsString};
use std::path::PathBuf;
use std::sync::Arc;

/// The body of a [`Request::File`](super::Request::File). Offsets are at most `i64::MAX`.
pub(crate) enum FileCall {
    Open {
        path: CString,
        flags: libc::c_int,
        mode: libc::mode_t,
        /// The result, which closes with the request if nobody takes it.
        opened: Option<OpenFile>,
    },
    /// Appends up to `len` bytes to `into`, which has the room.
    Read {
        file: Arc<OpenFile>,
        offset: u64,
        into: Chunk,
        len: usize,
        /// The ring first makes a direct read with `RWF_NOWAIT`, which keeps it from a worker thread.
        /// This is cleared if the kernel refuses that, and the read is made again.
        avoids_worker: bool,
    },
    /// Writes some of `bytes`.
    Write {
        file: Arc<OpenFile>,
        offset: u64,
        bytes: Payload,
    },
    /// Writes all of `bytes` at the end, in one piece, or fails.
    Append {
        file: Arc<OpenFile>,
        bytes: Payload,
        /// The result: the offset of the first byte.
        landed_at: u64,
    },
    Sync {
        file: Arc<OpenFile>,
        data_only: bool,
    },
    /// Sets what this open file holds, as `flock(2)` does, or fails with `EWOULDBLOCK`.
    Lock {
        file: Arc<OpenFile>,
        lock: Lock,
    },
    Manage {
        call: Manage,
        answer: Answer,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lock {
    None,
    Shared,
    Exclusive,
}

/// A call that moves no buffer, and so can go to another thread as it is. Each does what its
/// namesake in `std::fs` does.
#[derive(Clone)]
pub(crate) enum Manage {
    /// Answers with a status.
    Status {
        path: PathBuf,
        follow: bool,
    },
    /// Answers with a status.
    FileStatus(Arc<OpenFile>),
    SetLen {
        file: Arc<OpenFile>,
        len: u64,
    },
    /// `fallocate(2)`. The length is not zero.
    Allocate {
        file: Arc<OpenFile>,
        mode: libc::c_int,
        offset: u64,
        len: u64,
    },
    SetMode {
        path: PathBuf,
        mode: u32,
    },
    SetFileMode {
        file: Arc<OpenFile>,
        mode: u32,
    },
    Rename {
        from: PathBuf,
        to: PathBuf,
    },
    RemoveFile(PathBuf),
    CreateDir {
        path: PathBuf,
        recursive: bool,
    },
    RemoveDir {
        path: PathBuf,
        recursive: bool,
    },
    /// Answers with entries, sorted by name.
    ReadDir(PathBuf),
    HardLink {
        original: PathBuf,
        link: PathBuf,
    },
    Symlink {
        original: PathBuf,
        link: PathBuf,
    },
    /// Answers with a path.
    ReadLink(PathBuf),
    /// Answers with a path.
    Canonicalize(PathBuf),
}

/// What a [`Manage`] that succeeds leaves behind.
pub(crate) enum Answer {
    None,
    Status(Box<Status>),
    Path(PathBuf),
    /// Names, each with its `S_IF` constant.
    Entries(Vec<(OsString, u32)>),
}

impl FileCall {
    /// Takes account of an attempt that ended with `result`, and says whether another is needed.
    pub(super) fn goes_on(&mut self, result: i32) -> bool {
        match (self, -result) {
            (FileCall::Read { avoids_worker, .. }, libc::EAGAIN | libc::EOPNOTSUPP) => {
                std::mem::take(avoids_worker)
            }
            // Nothing signals that a file is ready, so repeating any other `EAGAIN` would be a spin.
            (_, error) => error == libc::EINTR,
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            FileCall::Open { .. } => "open",
            FileCall::Read { .. } => "read",
            FileCall::Write { .. } => "write",
            FileCall::Append { .. } => "append",
            FileCall::Sync { .. } => "sync",
            FileCall::Lock { .. } => "lock",
            FileCall::Manage { call, .. } => call.name(),
        }
    }
}

impl Manage {
    fn name(&self) -> &'static str {
        match self {
            Manage::Status { .. } | Manage::FileStatus(_) => "metadata",
            Manage::SetLen { .. } => "set_len",
            Manage::Allocate { .. } => "allocate",
            Manage::SetMode { .. } | Manage::SetFileMode { .. } => "set_permissions",
            Manage::Rename { .. } => "rename",
            Manage::RemoveFile(_) => "remove_file",
            Manage::CreateDir { recursive: false, .. } => "create_dir",
            Manage::CreateDir { recursive: true, .. } => "create_dir_all",
            Manage::RemoveDir { recursive: false, .. } => "remove_dir",
            Manage::RemoveDir { recursive: true, .. } => "remove_dir_all",
            Manage::ReadDir(_) => "read_dir",
            Manage::HardLink { .. } => "hard_link",
            Manage::Symlink { .. } => "symlink",
            Manage::ReadLink(_) => "read_link",
            Manage::Canonicalize(_) => "canonicalize",
        }
    }
}
