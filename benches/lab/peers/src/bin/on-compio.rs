//! The benchmarks on compio.

use std::future::poll_fn;
use std::io;
use std::num::NonZeroU16;
use std::pin::pin;
use std::task::Context;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use compio::BufResult;
use compio::driver::ProactorBuilder;
use compio::io::{AsyncRead, AsyncReadMulti, AsyncWriteExt};
use compio::net::{TcpListener, TcpStream, UdpSocket};
use compio::runtime::{CancelToken, FutureExt, Runtime, spawn};
use compio::time::{sleep, timeout};
use futures_util::StreamExt;
use lab::micro::{self, BUDGET, Parked, Peer};
use lab::race::{self, Operation, READ, TIMEOUT};
use lab::server::{self, BUFFER};

#[derive(Parser)]
enum Command {
    /// Serve echo with a buffer for each connection.
    Echo(server::Flags),
    /// Serve echo with multishot reads from a pool.
    EchoMultishot {
        #[command(flatten)]
        flags: server::Flags,
        /// The size of the pool. A connection that finds it empty is closed.
        #[arg(long)]
        buffers: NonZeroU16,
    },
    /// Answer the jobs on standard input.
    Micro,
    /// Race a timeout against I/O.
    Race(race::Flags),
    /// Race a `CancelToken` against I/O.
    RaceCancel(race::Flags),
}

fn main() -> Result<()> {
    let command = Command::parse();
    lab::process::raise_descriptor_limit()?;
    let mut ring = ProactorBuilder::new();
    // Each workload gets the mode that suits it best, and races get the default.
    match command {
        Command::Echo(_) => ring.single_issuer(true).defer_taskrun(true).taskrun_flag(true),
        Command::EchoMultishot { buffers, .. } => ring
            .coop_taskrun(true)
            .taskrun_flag(true)
            .buffer_pool_size(buffers)
            .buffer_pool_buffer_len(BUFFER),
        Command::Micro => {
            ring.single_issuer(true).coop_taskrun(true).taskrun_flag(true).cqsize(16_384)
        }
        Command::Race(_) | Command::RaceCancel(_) => &mut ring,
    };
    Runtime::builder().with_proactor(ring).build()?.block_on(async {
        match command {
            Command::Echo(flags) => serve(flags, echo).await,
            Command::EchoMultishot { flags, .. } => serve(flags, echo_multishot).await,
            Command::Micro => micro::serve::<Compio>().await,
            Command::Race(flags) => race_timeout(flags).await,
            Command::RaceCancel(flags) => race_token(flags).await,
        }
    })
}

async fn serve<F: Future + 'static>(
    flags: server::Flags,
    echo: fn(TcpStream, Duration) -> F,
) -> Result<()> {
    let listener = TcpListener::from_std(server::listen(flags.listen)?)?;
    loop {
        let (stream, _) = listener.accept().await?;
        spawn(echo(stream, flags.idle_timeout)).detach();
    }
}

async fn echo(mut stream: TcpStream, idle: Duration) {
    let mut buffer = Vec::with_capacity(BUFFER);
    while let Ok(BufResult(Ok(1..), filled)) = timeout(idle, stream.read(buffer)).await {
        let BufResult(Ok(()), emptied) = stream.write_all(filled).await else { return };
        buffer = emptied;
        buffer.clear();
    }
}

async fn echo_multishot(stream: TcpStream, idle: Duration) {
    let (mut reader, mut writer) = (&stream, &stream);
    let mut reads = pin!(reader.read_multi(0));
    while let Ok(Some(Ok(filled))) = timeout(idle, reads.next()).await {
        let BufResult(Ok(()), _) = writer.write_all(filled).await else { return };
    }
}

struct Compio;

impl Peer for Compio {
    fn spawn<F: Future + 'static>(task: F) -> impl Future + 'static {
        spawn(task)
    }

    fn timeout(future: impl Future<Output = ()>) -> impl Future {
        timeout(BUDGET, future)
    }

    async fn sleep(duration: Duration) {
        sleep(duration).await;
    }

    /// Dropping a task's handle cancels it.
    fn park(reads: usize, parked: &Parked) -> Result<impl Future<Output = ()>> {
        let mut tasks = Vec::new();
        for _ in 0..reads {
            let socket = UdpSocket::from_std(micro::udp_socket()?)?;
            tasks.push(spawn(
                parked.track(async move { socket.recv(Vec::with_capacity(64)).await }),
            ));
        }
        Ok(async move { drop(tasks) })
    }

    async fn turn() {
        sleep(Duration::from_micros(20)).await;
    }
}

async fn race_timeout(race::Flags { operation, events }: race::Flags) -> Result<()> {
    let read =
        async |stream: &mut TcpStream| timeout(TIMEOUT, read_some(stream)).await.ok().transpose();
    let accept =
        async |listener: &TcpListener| timeout(TIMEOUT, listener.accept()).await.ok().transpose();
    match operation {
        Operation::Read => race::reads(events, TcpStream::from_std, read).await,
        Operation::Accept => race::accepts(events, TcpListener::from_std, accept).await,
    }
}

async fn race_token(race::Flags { operation, events }: race::Flags) -> Result<()> {
    let read = async |stream: &mut TcpStream| cancel_at_timeout(read_some(stream)).await;
    let accept = async |listener: &TcpListener| cancel_at_timeout(listener.accept()).await;
    match operation {
        Operation::Read => race::reads(events, TcpStream::from_std, read).await,
        Operation::Accept => race::accepts(events, TcpListener::from_std, accept).await,
    }
}

async fn read_some(stream: &mut TcpStream) -> io::Result<usize> {
    stream.read(Vec::with_capacity(READ)).await.0
}

/// Cancels `operation` when the time is up, and still awaits its answer.
async fn cancel_at_timeout<T>(
    operation: impl Future<Output = io::Result<T>>,
) -> io::Result<Option<T>> {
    let token = CancelToken::new();
    // compio recognises the waker that carries a token by its function addresses, and an optimised
    // build duplicates one of them, so the token is missed. It does recognise a clone.
    let mut operation = pin!(operation);
    let operation =
        poll_fn(|cx| operation.as_mut().poll(&mut Context::from_waker(&cx.waker().clone())));
    let mut operation = pin!(operation.with_cancel(token.clone()));
    if let Ok(result) = timeout(TIMEOUT, &mut operation).await {
        return result.map(Some);
    }
    token.cancel();
    peers::unless_cancelled(operation.await)
}
