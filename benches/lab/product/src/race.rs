use std::io;
use std::time::Duration;

use lab::race::{self, Flags, Operation, TIMEOUT};
use ringfence::time::timeout;
use ringfence::{ScopeError, scope};
use ringfence_net::{TcpListener, TcpStream};

pub async fn run(Flags { operation, events }: Flags) -> anyhow::Result<()> {
    let races = scope("races").fail_fast(async |s| {
        let read = async |stream: &mut TcpStream| {
            let received = attempt(TIMEOUT, stream.recv(s.pool())).await?;
            Ok(received.map(|buf| buf.map_or(0, |buf| buf.len())))
        };
        let accept = async |listener: &TcpListener| attempt(TIMEOUT, listener.accept()).await;
        match operation {
            Operation::Read => race::reads(events, TcpStream::from_std, read).await,
            Operation::Accept => race::accepts(events, TcpListener::from_std, accept).await,
        }
    });
    races.await.map_err(ScopeError::into_cause)
}

/// A plain `timeout`, which gives `None` if it wins.
pub async fn attempt<T>(
    budget: Duration,
    operation: impl Future<Output = io::Result<T>>,
) -> io::Result<Option<T>> {
    match timeout(budget, operation).await {
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Ok(None),
        other => other.map(Some),
    }
}
