//! The benchmarks on glommio.

use std::io;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use futures_util::{AsyncReadExt, AsyncWriteExt};
use glommio::net::{TcpListener, TcpStream, UdpSocket};
use glommio::timer::{sleep, timeout};
use glommio::{LocalExecutorBuilder, spawn_local};
use lab::micro::{self, BUDGET, Parked, Peer};
use lab::race::{self, Operation, READ, TIMEOUT};
use lab::server::{self, BUFFER};

#[derive(Parser)]
enum Command {
    /// Serve echo.
    Echo(server::Flags),
    /// Answer the jobs on standard input.
    Micro,
    /// Race a timeout against I/O.
    Race(race::Flags),
}

fn main() -> Result<()> {
    let command = Command::parse();
    lab::process::raise_descriptor_limit()?;
    let depth = if matches!(command, Command::Micro) { 4096 } else { 1024 };
    let executor = LocalExecutorBuilder::default().ring_depth(depth).make();
    executor.map_err(io::Error::from)?.run(async {
        match command {
            Command::Echo(flags) => serve_echo(flags).await,
            Command::Micro => micro::serve::<Glommio>().await,
            Command::Race(flags) => race_timeout(flags).await,
        }
    })
}

/// Moves a std socket into glommio's type for the same kind of socket.
fn adopt<T: FromRawFd>(socket: impl IntoRawFd) -> io::Result<T> {
    // SAFETY: the descriptor is open, and its only owner has just given it up.
    Ok(unsafe { T::from_raw_fd(socket.into_raw_fd()) })
}

async fn serve_echo(flags: server::Flags) -> Result<()> {
    let listener: TcpListener = adopt(server::listen(flags.listen)?)?;
    loop {
        let stream = listener.accept().await.map_err(io::Error::from)?;
        spawn_local(echo(stream, flags.idle_timeout)).detach();
    }
}

async fn echo(mut stream: TcpStream, idle: Duration) -> io::Result<()> {
    stream.set_read_timeout(Some(idle))?;
    let mut buffer = vec![0; BUFFER];
    while let len @ 1.. = stream.read(&mut buffer).await? {
        stream.write_all(&buffer[..len]).await?;
    }
    Ok(())
}

/// glommio's `timeout`, for a future of any output.
async fn within<F: Future>(budget: Duration, future: F) -> Option<F::Output> {
    timeout(budget, async { Ok(future.await) }).await.ok()
}

struct Glommio;

impl Peer for Glommio {
    fn spawn<F: Future + 'static>(task: F) -> impl Future + 'static {
        spawn_local(task)
    }

    fn timeout(future: impl Future<Output = ()>) -> impl Future {
        within(BUDGET, future)
    }

    async fn sleep(duration: Duration) {
        sleep(duration).await;
    }

    /// Dropping a task's handle cancels it.
    fn park(reads: usize, parked: &Parked) -> Result<impl Future<Output = ()>> {
        let mut tasks = Vec::new();
        for _ in 0..reads {
            let socket = UdpSocket::bind("127.0.0.1:0").map_err(io::Error::from)?;
            tasks.push(spawn_local(
                parked.track(async move { socket.recv_from(&mut [0; 64]).await }),
            ));
        }
        Ok(async move { drop(tasks) })
    }

    async fn turn() {
        sleep(Duration::from_micros(20)).await;
    }
}

async fn race_timeout(race::Flags { operation, events }: race::Flags) -> Result<()> {
    let read = async |stream: &mut TcpStream| {
        within(TIMEOUT, stream.read(&mut [0; READ])).await.transpose()
    };
    let accept =
        async |listener: &TcpListener| Ok(within(TIMEOUT, listener.accept()).await.transpose()?);
    match operation {
        Operation::Read => race::reads(events, adopt, read).await,
        Operation::Accept => race::accepts(events, adopt, accept).await,
    }
}
