//! The one way from `fs` to a disk: through the driver if that can run the call, or else a thread.

use super::threads;
use crate::context::{Core, op};
use crate::driver::Request;
use crate::driver::file::{Answer, FileCall, Manage};
use std::io;

/// Returns the call with what it brought, and the count of a read or a write.
pub(super) async fn run(call: FileCall) -> io::Result<(FileCall, usize)> {
    let core = Core::current();
    if !core.driver().runs_file_call(&call) {
        return Box::pin(threads::run(call)).await;
    }
    let (Request::File(call), outcome) = op::run(&core, Request::File(Box::new(call))).await?
    else {
        unreachable!("a request keeps its kind")
    };
    match outcome {
        // Nobody cancelled it: that is the kernel's answer when it cannot start a worker thread.
        // One of ours makes the call, or else fails to start with the true cause.
        Err(error) if error.raw_os_error() == Some(libc::ECANCELED) => {
            Box::pin(threads::run(*call)).await
        }
        outcome => Ok((*call, outcome?)),
    }
}

pub(super) async fn manage(call: Manage) -> io::Result<Answer> {
    match run(FileCall::Manage { call, answer: Answer::None }).await? {
        (FileCall::Manage { answer, .. }, _) => Ok(answer),
        _ => unreachable!("a call keeps its kind"),
    }
}
