//! Looking names up, off the core's thread.

use crate::target::{Target, ToSocketAddrs};
use dns_lookup::{AddrInfoHints, LookupErrorKind, getaddrinfo};
use ringfence::ThreadPool;
use ringfence::io::simulated_addresses;
use ringfence::task::check_cancelled;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

/// Apart from other blocking jobs, so that a dead name server cannot take their threads.
static LOOKUPS: ThreadPool = ThreadPool::new("ringfence-dns", 64);

/// How long `block_on` waits at its end for a lookup that nobody wants any more.
const GRACE: Duration = Duration::from_millis(250);

/// The addresses that `addr` stands for, in the order that the system's resolver prefers. There is
/// at least one. A numeric address needs no thread and no wait.
///
/// A name is looked up with `getaddrinfo`, on one of 64 threads that the process shares, and nothing
/// is cached. In the simulator, the names are those of its hosts.
///
/// ```
/// # ringfence::Runtime::new()?.block_on(async {
/// let addresses = ringfence_net::lookup("localhost:8080").await?;
/// assert!(addresses.iter().all(|it| it.ip().is_loopback() && it.port() == 8080));
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
/// `InvalidInput` for a malformed address, and `NotFound` if the name has no address. `WouldBlock`
/// if a later try may succeed: no name server answered, or no thread could be started.
///
/// # Cancellation
/// Fails at once. A lookup that has begun cannot be stopped, so it belongs to the core's root. At
/// its end, `block_on` gives it 250 ms and then abandons it, with a report.
pub async fn lookup(addr: impl ToSocketAddrs) -> io::Result<Vec<SocketAddr>> {
    Resolver::SYSTEM.resolve(addr.target()?).await
}

type Resolve = dyn Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync;

/// What looks names up: a function of the user's, or else the system.
#[derive(Clone)]
pub(crate) struct Resolver(pub(crate) Option<Arc<Resolve>>);

impl Resolver {
    pub(crate) const SYSTEM: Resolver = Resolver(None);

    pub(crate) async fn resolve(&self, target: Target<'_>) -> io::Result<Vec<SocketAddr>> {
        let (host, port) = match target {
            Target::One(addr) => return Ok(vec![addr]),
            Target::Many(addrs) => return Ok(addrs.to_vec()),
            Target::Name(host, port) => (host.to_owned(), port),
        };
        let own = self.0.clone();
        if let (None, Some(ips)) = (&own, simulated_addresses(&host)) {
            check_cancelled()?;
            return checked(&host, Ok(ips.into_iter().map(|ip| (ip, port).into()).collect()));
        }
        let job = LOOKUPS.run_abandonable("name lookup", GRACE, move |_| {
            let found = match own {
                Some(resolve) => resolve(&host, port),
                None => ask_the_system(&host, port),
            };
            checked(&host, found)
        });
        job.await?
    }
}

fn checked(host: &str, found: io::Result<Vec<SocketAddr>>) -> io::Result<Vec<SocketAddr>> {
    match found {
        Ok(addrs) if !addrs.is_empty() => Ok(addrs),
        Ok(_) => Err(failed(host, io::ErrorKind::NotFound, &"it has no address")),
        Err(error) => Err(failed(host, error.kind(), &error)),
    }
}

fn ask_the_system(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let hints = AddrInfoHints { socktype: libc::SOCK_STREAM, ..AddrInfoHints::default() };
    // Not through the standard library, whose error does not tell one failure from another.
    let found = getaddrinfo(Some(host), Some(&port.to_string()), Some(hints)).map_err(|error| {
        let kind = match error.kind() {
            LookupErrorKind::NoName | LookupErrorKind::NoData => io::ErrorKind::NotFound,
            LookupErrorKind::Again => io::ErrorKind::WouldBlock,
            LookupErrorKind::Memory => io::ErrorKind::OutOfMemory,
            _ => return error.into(),
        };
        io::Error::new(kind, error)
    })?;
    Ok(found.flatten().map(|info| info.sockaddr).collect())
}

fn failed(host: &str, kind: io::ErrorKind, why: &dyn fmt::Display) -> io::Error {
    io::Error::new(kind, format!("cannot resolve {host:?}: {why}"))
}

impl fmt::Debug for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Custom" } else { "System" })
    }
}
