//! Stopping the work behind another crate's future, which a drop would leave running.

use super::shield;
use crate::context::Core;
use crate::error::Cancelled;
use crate::task::cancellable;
use crate::util::OnDrop;
use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::time::Duration;

/// Awaits a future from another crate, and runs `stop` under a [`shield`] if it is cancelled
/// half-way. Use it where dropping the future would leave its work running, as with an SQL query.
///
/// `stop` gets the unfinished future. It may await it, to know that the work has ended, and
/// otherwise the future is dropped after it.
///
/// ```
/// use ringfence::{Runtime, on_cancel, time::timeout};
/// use std::{io, sync::mpsc, thread, time::Duration};
///
/// let (interrupt, interrupted) = mpsc::channel();
/// let (answer, query) = futures_channel::oneshot::channel();
/// thread::spawn(move || interrupted.recv().map(|()| answer.send("stopped")));
///
/// let query = on_cancel("query", Duration::from_secs(60), query, async |query| {
///     interrupt.send(()).map_err(io::Error::other)?;
///     assert_eq!(query.await, Ok("stopped"));
///     io::Result::Ok(())
/// });
/// let late = Runtime::new()?.block_on(timeout(Duration::from_millis(10), query));
/// assert_eq!(late.unwrap_err().kind(), io::ErrorKind::TimedOut);
/// # io::Result::Ok(())
/// ```
///
/// # Errors
/// [`Cancelled`] once `stop` has succeeded. Otherwise as for a shield called `name`: `stop` has
/// `grace` to finish, and its error is a failure of the task.
///
/// # Cancellation
/// In a cancelled scope `future` is never polled, and `stop` does not run. Nor does it if `future`
/// ends as the cancellation comes: its output stands. If this is dropped while it waits, as by another
/// crate's timeout, `stop` cannot run, and is [skipped](crate::Fault::Skipped) cleanup.
pub async fn on_cancel<F: IntoFuture, E: From<Cancelled>>(
    name: &'static str,
    grace: Duration,
    future: F,
    stop: impl AsyncFnOnce(Pin<&mut F::IntoFuture>) -> Result<(), E>,
) -> Result<F::Output, E> {
    let mut future = pin!(future.into_future());
    let (core, is_under_way) = (Core::current(), Cell::new(false));
    let _if_dropped = OnDrop(|| {
        if is_under_way.get() {
            core.skip_cleanup(core.node(), Some(name));
        }
    });
    let watched = poll_fn(|cx| {
        // A panic in the poll leaves nothing to stop.
        is_under_way.set(false);
        let polled = future.as_mut().poll(cx);
        is_under_way.set(polled.is_pending());
        polled
    });
    let cancelled = match cancellable(name, watched).await {
        Ok(output) => return Ok(output),
        Err(cancelled) => cancelled,
    };
    if is_under_way.replace(false) {
        shield(name, grace, stop(future)).await?;
    }
    Err(cancelled.into())
}
