//! The calls on files that a backend may be able to make without blocking.

use crate::memory::Chunk;
use std::ffi::CString;
use std::fs::File;
use std::sync::Arc;

/// The body of a [`Request::File`](super::Request::File). Offsets are at most `i64::MAX`.
pub(crate) enum FileCall {
    Open {
        path: CString,
        flags: libc::c_int,
        mode: libc::mode_t,
        /// The result, which closes with the request if nobody takes it.
        opened: Option<File>,
    },
    /// Appends up to `len` bytes to `into`, which has the room.
    Read {
        file: Arc<File>,
        offset: u64,
        into: Chunk,
        len: usize,
    },
    /// Writes some of `bytes`.
    Write {
        file: Arc<File>,
        offset: u64,
        bytes: Chunk,
    },
    Sync {
        file: Arc<File>,
        data_only: bool,
    },
}

impl FileCall {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            FileCall::Open { .. } => "open",
            FileCall::Read { .. } => "read",
            FileCall::Write { .. } => "write",
            FileCall::Sync { .. } => "sync",
        }
    }
}
