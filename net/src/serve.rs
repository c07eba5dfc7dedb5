//! Accepting connections, each into a task of its own.

use crate::{TcpListener, TcpStream};
use ringfence::buf::Pool;
use ringfence::time::sleep;
use ringfence::{Cancelled, Failure, Fault, scope};
use std::convert::Infallible;
use std::io;
use std::ops::ControlFlow;
use std::time::Duration;

/// The pause after running out of descriptors or memory, when accepting again would fail at once.
const BACK_OFF: Duration = Duration::from_millis(20);

/// Runs `handler` for each connection, at most `limit` at a time, until it is cancelled.
pub async fn accept_loop(
    listener: &TcpListener,
    limit: usize,
    handler: impl AsyncFn(TcpStream, Pool<'_>) -> io::Result<()>,
) -> io::Result<Infallible> {
    let handler = &handler;
    let connections = scope("connections").limit(limit).supervise(log_failure, async |s| {
        loop {
            s.ready().await?;
            match listener.accept().await {
                Ok((stream, _)) => drop(s.spawn("connection", handler(stream, s.pool()))),
                Err(error) if Cancelled::from_io(&error).is_some() => return Err(error),
                Err(error) => match error.raw_os_error() {
                    Some(libc::EBADF | libc::EINVAL | libc::ENOTSOCK) => return Err(error),
                    Some(libc::ECONNABORTED) => {}
                    _ => sleep(BACK_OFF).await?,
                },
            }
        }
    });
    Ok(connections.await?)
}

fn log_failure(failure: Failure<io::Error>) -> ControlFlow<Failure<io::Error>> {
    let level =
        if let Fault::Panic(_) = failure.fault() { log::Level::Error } else { log::Level::Debug };
    log::log!(target: "ringfence", level, "{:?}", failure.to_string());
    ControlFlow::Continue(())
}
