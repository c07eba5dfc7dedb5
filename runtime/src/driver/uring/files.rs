//! Ending a call on a file only when the kernel has let go of the file.
//!
//! A worker thread posts a call's completion first, and drops its hold on the file afterwards. A
//! file that is closed in between stays open: it keeps its locks, and cannot be run (`ETXTBSY`).
//! A linked entry starts only once that hold has been dropped, so each call that may go to a worker
//! is followed by a no-op.

use crate::driver::OpId;
use crate::driver::file::FileCall;
use io_uring::{opcode, squeue};

/// Marks in `user_data`, above every key of the table.
const CALL: u64 = 1 << 31;
const FOLLOWER: u64 = 1 << 30;

/// The ring may write a first part of an append at once and the rest later, and has no locks. It would
/// hand the calls that manage files to a thread as well.
pub(super) fn is_for_the_ring(call: &FileCall) -> bool {
    !matches!(call, FileCall::Append { .. } | FileCall::Lock { .. } | FileCall::Manage { .. })
}

/// The `user_data` of a call on a file.
pub(super) fn user_data(id: OpId) -> u64 {
    id.to_bits() | CALL
}

/// A call and its follower, which must be queued together.
pub(super) fn linked(id: OpId, call: squeue::Entry) -> [squeue::Entry; 2] {
    // A hard link, because a plain one is broken by an error or a short count.
    let call = call.flags(squeue::Flags::IO_HARDLINK).user_data(user_data(id));
    [call, opcode::Nop::new().build().user_data(id.to_bits() | FOLLOWER)]
}

#[inline]
pub(super) fn is_linked(user_data: u64) -> bool {
    user_data & (CALL | FOLLOWER) != 0
}

/// For each key of the table, the result of the first of its call's two completions.
#[derive(Default)]
pub(super) struct HalfEnded(Vec<Option<i32>>);

impl HalfEnded {
    /// Takes in a completion. At the second of a pair, it returns the call and the call's result.
    /// They come in either order if submission stopped between the two.
    pub(super) fn complete(&mut self, user_data: u64, result: i32) -> Option<(OpId, i32)> {
        let id = OpId::from_bits(user_data & !(CALL | FOLLOWER));
        let key = id.key as usize;
        self.0.resize(self.0.len().max(key + 1), None);
        let Some(first) = self.0[key].take() else {
            self.0[key] = Some(result);
            return None;
        };
        Some((id, if user_data & CALL != 0 { result } else { first }))
    }
}
