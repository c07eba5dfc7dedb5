//! Races a short timeout against reads or accepts, and counts what goes missing.
//!
//! A thread makes the events at random moments around the timeout. The runtime under test gives
//! one `attempt`, which answers `None` if the timeout won.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde_json::json;

use crate::process::Process;
use crate::{report, server};

pub const TIMEOUT: Duration = Duration::from_millis(1);
/// The size of an attempt's read buffer.
pub const READ: usize = 64;
const MESSAGE: [u8; 8] = [0; 8];
/// After the last event, this many timeouts in a row mean that nothing more will come.
const QUIET: usize = 50;

#[derive(clap::Args, Clone, Copy)]
pub struct Flags {
    /// What races with the timeout.
    pub operation: Operation,
    /// How many messages or connections to make.
    #[arg(long)]
    pub events: usize,
}

#[derive(clap::ValueEnum, Clone, Copy)]
pub enum Operation {
    Read,
    Accept,
}

/// Counts lost bytes. `attempt` gives the length of one read.
pub async fn reads<S>(
    events: usize,
    adopt: impl FnOnce(TcpStream) -> io::Result<S>,
    mut attempt: impl AsyncFnMut(&mut S) -> io::Result<Option<usize>>,
) -> Result<()> {
    let listener = listen()?;
    let mut client = TcpStream::connect(listener.local_addr()?)?;
    client.set_nodelay(true)?;
    let _keeps_it_open = client.try_clone()?;
    let mut stream = adopt(listener.accept()?.0)?;
    let sender = at_random(events, move || client.write_all(&MESSAGE));
    let (received, timeouts) = count(sender, async || attempt(&mut stream).await).await?;
    let sent = events * MESSAGE.len();
    report(&json!({ "sent": sent, "lost": sent - received, "timeouts": timeouts }))
}

/// Counts lost connections and leaked descriptors. `attempt` gives one accepted connection.
pub async fn accepts<L, S>(
    events: usize,
    adopt: impl FnOnce(TcpListener) -> io::Result<L>,
    attempt: impl AsyncFn(&L) -> io::Result<Option<S>>,
) -> Result<()> {
    let listener = listen()?;
    let addr = listener.local_addr()?;
    let listener = adopt(listener)?;
    let process = Process::this()?;
    let before = process.descriptors()?;
    let client = at_random(events, move || TcpStream::connect(addr).map(drop));
    let accept = async || Ok(attempt(&listener).await?.map(|_connection| 1));
    let (accepted, timeouts) = count(client, accept).await?;
    let leaked = process.descriptors()? - before;
    report(
        &json!({ "sent": events, "lost": events - accepted, "leaked": leaked, "timeouts": timeouts }),
    )
}

fn listen() -> io::Result<TcpListener> {
    server::listen(([127, 0, 0, 1], 0).into())
}

/// The gaps reach past twice the timeout, since some runtimes round timers up to a millisecond.
fn at_random(
    events: usize,
    mut event: impl FnMut() -> io::Result<()> + Send + 'static,
) -> JoinHandle<io::Result<()>> {
    thread::spawn(move || {
        let mut random = fastrand::Rng::with_seed(1);
        (0..events).try_for_each(|_| {
            thread::sleep(TIMEOUT.mul_f64(0.5 + 1.7 * random.f64()));
            event()
        })
    })
}

/// Returns the sum of what the attempts gave, and how many timed out while `source` ran.
async fn count(
    source: JoinHandle<io::Result<()>>,
    mut attempt: impl AsyncFnMut() -> io::Result<Option<usize>>,
) -> Result<(usize, usize)> {
    let (mut total, mut timeouts, mut quiet) = (0, 0, 0);
    while quiet < QUIET {
        match attempt().await? {
            Some(amount) => (total, quiet) = (total + amount, 0),
            None if source.is_finished() => quiet += 1,
            None => timeouts += 1,
        }
    }
    source.join().map_err(|_| anyhow!("the source of events panicked"))??;
    Ok((total, timeouts))
}
