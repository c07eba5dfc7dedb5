//! The protocol: each message is one byte of length and then text. Text after a `!` is an error.

use ringfence::buf::Pool;
use ringfence_net::TcpStream;
use std::io;

pub(crate) async fn send(stream: &TcpStream, text: &str) -> io::Result<()> {
    let len = u8::try_from(text.len()).map_err(io::Error::other)?;
    stream.send_all([&[len], text.as_bytes()].concat()).await
}

pub(crate) async fn receive(stream: &TcpStream, pool: Pool<'_>) -> io::Result<String> {
    let len = stream.read_exact(pool, 1).await?[0];
    let text = String::from_utf8_lossy(&stream.read_exact(pool, len.into()).await?).into_owned();
    match text.strip_prefix('!') {
        Some(error) => Err(io::Error::other(error)),
        None => Ok(text),
    }
}
