//! Connecting to one address, or to the first of several that answers (RFC 8305).

use super::{TcpOptions, TcpStream};
use crate::target::{Target, ToSocketAddrs};
use ringfence::io::Socket;
use ringfence::{QuorumError, ScopeError, scope};
use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;

/// How many failures an error's message lists.
const LISTED: usize = 8;

impl TcpOptions {
    /// Like [`TcpStream::connect`].
    ///
    /// # Cancellation
    /// As described there.
    pub async fn connect(&self, addr: impl ToSocketAddrs) -> io::Result<TcpStream> {
        let several = 'several: {
            let connecting = match addr.target()? {
                Target::One(addr) => self.start(addr)?,
                // Boxed, so that a connect to a plain address does not carry a race's state.
                target => break 'several Box::pin(self.connect_to_any(target)),
            };
            return Ok(TcpStream { socket: connecting.await? });
        };
        several.await
    }

    fn start(
        &self,
        addr: SocketAddr,
    ) -> io::Result<impl Future<Output = io::Result<Socket>> + use<>> {
        let socket = self.socket(addr)?;
        self.source.map(|source| socket.bind(&source.into())).transpose()?;
        Ok(socket.connect(&addr.into()))
    }

    async fn connect_to_any(&self, target: Target<'_>) -> io::Result<TcpStream> {
        let addrs = interleave(self.resolver.resolve(target).await?);
        let attempt = async |addr| Ok(TcpStream { socket: self.start(addr)?.await? });
        if let [only] = addrs[..] {
            return attempt(only).await;
        }
        let attempts =
            addrs.iter().map(|&addr| async move { attempt(addr).await.map_err(|why| (addr, why)) });
        scope("connect").stagger(self.stagger).expect_failures().race(attempts).await.map_err(
            |error| match error {
                QuorumError::NotReached(error) => explain(&error),
                _ => unreachable!("there are addresses"),
            },
        )
    }
}

/// Drops repeats, and makes the families alternate, starting with that of the first address.
fn interleave(mut addrs: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let mut seen = HashSet::new();
    addrs.retain(|&addr| seen.insert(addr));
    let (preferred, others): (Vec<SocketAddr>, Vec<SocketAddr>) =
        addrs.iter().partition(|addr| addr.is_ipv6() == addrs[0].is_ipv6());
    (0..addrs.len()).flat_map(|at| [preferred.get(at), others.get(at)]).flatten().copied().collect()
}

/// The cancellation, or else every address with its failure, under the kind of the last.
fn explain(error: &ScopeError<(SocketAddr, io::Error)>) -> io::Error {
    if let Some(&cancelled) = error.cancelled() {
        return cancelled.into();
    }
    let failures: Vec<_> = error.failures().iter().filter_map(|failure| failure.error()).collect();
    let listed = failures.iter().take(LISTED).map(|(addr, why)| format!("{addr}: {why}"));
    let more = (failures.len() > LISTED).then(|| "...".to_owned());
    let list = listed.chain(more).collect::<Vec<_>>().join("; ");
    let kind = failures.last().map_or(io::ErrorKind::Other, |(_, why)| why.kind());
    io::Error::new(
        kind,
        format!("none of {} addresses could be connected to: {list}", failures.len()),
    )
}
