//! The benchmarks on monoio.

use std::io;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use lab::micro::{self, BUDGET, Parked, Peer};
use lab::race::{self, Operation, READ, TIMEOUT};
use lab::server::{self, BUFFER};
use monoio::io::{AsyncReadRent, AsyncWriteRentExt, CancelableAsyncReadRent, Canceller};
use monoio::net::udp::UdpSocket;
use monoio::net::{TcpListener, TcpStream};
use monoio::time::{sleep, timeout};

#[derive(Parser)]
enum Command {
    /// Serve echo.
    Echo(server::Flags),
    /// Answer the jobs on standard input.
    Micro,
    /// Race a timeout against I/O.
    Race(race::Flags),
    /// Race a `Canceller` against I/O.
    RaceCancel(race::Flags),
}

fn main() -> Result<()> {
    let command = Command::parse();
    lab::process::raise_descriptor_limit()?;
    let mut ring = monoio_ring::IoUring::builder();
    // Each workload gets the mode that suits it best, and races get the default.
    match command {
        Command::Echo(_) => ring.setup_single_issuer().setup_defer_taskrun(),
        Command::Micro => ring.setup_coop_taskrun().setup_cqsize(16_384),
        Command::Race(_) | Command::RaceCancel(_) => &mut ring,
    };
    let builder = monoio::RuntimeBuilder::<monoio::IoUringDriver>::new().uring_builder(ring);
    builder.with_entries(1024).enable_timer().build()?.block_on(async {
        match command {
            Command::Echo(flags) => serve_echo(flags).await,
            Command::Micro => micro::serve::<Monoio>().await,
            Command::Race(flags) => race_timeout(flags).await,
            Command::RaceCancel(flags) => race_canceller(flags).await,
        }
    })
}

async fn serve_echo(flags: server::Flags) -> Result<()> {
    let listener = TcpListener::from_std(server::listen(flags.listen)?)?;
    loop {
        let (stream, _) = listener.accept().await?;
        monoio::spawn(echo(stream, flags.idle_timeout));
    }
}

async fn echo(mut stream: TcpStream, idle: Duration) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER);
    loop {
        let (read, filled) = timeout(idle, stream.read(buffer)).await?;
        if read? == 0 {
            return Ok(());
        }
        let (written, emptied) = stream.write_all(filled).await;
        written?;
        buffer = emptied;
        buffer.clear();
    }
}

struct Monoio;

impl Peer for Monoio {
    fn spawn<F: Future + 'static>(task: F) -> impl Future + 'static {
        monoio::spawn(task)
    }

    fn timeout(future: impl Future<Output = ()>) -> impl Future {
        timeout(BUDGET, future)
    }

    async fn sleep(duration: Duration) {
        sleep(duration).await;
    }

    /// monoio cannot abort a task, so each read is given a `Canceller`'s handle.
    fn park(reads: usize, parked: &Parked) -> Result<impl Future<Output = ()>> {
        let canceller = Canceller::new();
        let mut tasks = Vec::new();
        for _ in 0..reads {
            let (socket, handle) = (UdpSocket::from_std(micro::udp_socket()?)?, canceller.handle());
            let read = async move { socket.cancelable_recv(Vec::with_capacity(64), handle).await };
            tasks.push(monoio::spawn(parked.track(read)));
        }
        Ok(async move {
            canceller.cancel();
            for task in tasks {
                let _cancelled = task.await;
            }
        })
    }

    async fn turn() {
        monoio::spawn(micro::yield_once()).await;
    }
}

async fn race_timeout(race::Flags { operation, events }: race::Flags) -> Result<()> {
    let read = async |stream: &mut TcpStream| {
        let read = timeout(TIMEOUT, stream.read(Vec::with_capacity(READ))).await;
        read.ok().map(|(len, _)| len).transpose()
    };
    let accept =
        async |listener: &TcpListener| timeout(TIMEOUT, listener.accept()).await.ok().transpose();
    match operation {
        Operation::Read => race::reads(events, TcpStream::from_std, read).await,
        Operation::Accept => race::accepts(events, TcpListener::from_std, accept).await,
    }
}

async fn race_canceller(race::Flags { operation, events }: race::Flags) -> Result<()> {
    let read = async |stream: &mut TcpStream| {
        let canceller = Canceller::new();
        let read = stream.cancelable_read(Vec::with_capacity(READ), canceller.handle());
        cancel_at_timeout(canceller, async { read.await.0 }).await
    };
    let accept = async |listener: &TcpListener| {
        let canceller = Canceller::new();
        let accept = listener.cancelable_accept(canceller.handle());
        cancel_at_timeout(canceller, accept).await
    };
    match operation {
        Operation::Read => race::reads(events, TcpStream::from_std, read).await,
        Operation::Accept => race::accepts(events, TcpListener::from_std, accept).await,
    }
}

/// Cancels `operation` when the time is up, and still awaits its answer.
async fn cancel_at_timeout<T>(
    canceller: Canceller,
    operation: impl Future<Output = io::Result<T>>,
) -> io::Result<Option<T>> {
    let mut operation = pin!(operation);
    if let Ok(result) = timeout(TIMEOUT, &mut operation).await {
        return result.map(Some);
    }
    canceller.cancel();
    peers::unless_cancelled(operation.await)
}
