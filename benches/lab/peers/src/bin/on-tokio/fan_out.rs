//! The service of the overload benchmark, written two ways.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use lab::overload::{DEADLINE, DONE, FAILED, FAN_OUT, Flags, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

#[derive(clap::ValueEnum, Clone, Copy)]
pub enum Style {
    /// `spawn` and `timeout`: the calls go on after the deadline.
    Common,
    /// `JoinSet`: dropping it at the deadline aborts the calls.
    Careful,
}

pub async fn serve(style: Style, flags: Flags) -> anyhow::Result<()> {
    let listener = crate::listen(flags.listen)?;
    let admitted = Arc::new(Semaphore::new(flags.limit));
    loop {
        let (client, _) = listener.accept().await?;
        tokio::spawn(answer(client, style, flags.backend, Arc::clone(&admitted)));
    }
}

async fn answer(
    mut client: TcpStream,
    style: Style,
    backend: SocketAddr,
    admitted: Arc<Semaphore>,
) -> io::Result<()> {
    let mut request = Request::default();
    loop {
        client.read_exact(&mut request).await?;
        let done = match (admitted.try_acquire(), style) {
            (Ok(_permit), Style::Common) => common(backend, request).await.is_ok(),
            (Ok(_permit), Style::Careful) => careful(backend, request).await.is_ok(),
            (Err(_), _) => false,
        };
        client.write_u8(if done { DONE } else { FAILED }).await?;
    }
}

async fn common(backend: SocketAddr, request: Request) -> io::Result<()> {
    let calls: [_; FAN_OUT] = std::array::from_fn(|_| tokio::spawn(call(backend, request)));
    let all = async {
        for call in calls {
            call.await??;
        }
        Ok(())
    };
    timeout(DEADLINE, all).await?
}

async fn careful(backend: SocketAddr, request: Request) -> io::Result<()> {
    let mut calls: JoinSet<_> = (0..FAN_OUT).map(|_| call(backend, request)).collect();
    let all = async {
        while let Some(call) = calls.join_next().await {
            call??;
        }
        Ok(())
    };
    timeout(DEADLINE, all).await?
}

async fn call(backend: SocketAddr, request: Request) -> io::Result<u8> {
    let mut stream = TcpStream::connect(backend).await?;
    stream.write_all(&request).await?;
    stream.read_u8().await
}
