use std::io;
use std::time::Duration;

use lab::server::{BUFFER, Flags};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

pub async fn serve(flags: Flags) -> anyhow::Result<()> {
    let listener = crate::listen(flags.listen)?;
    loop {
        let (stream, _) = listener.accept().await?;
        tokio::spawn(echo(stream, flags.idle_timeout));
    }
}

async fn echo(mut stream: TcpStream, idle: Duration) -> io::Result<()> {
    // Left uninitialised, so that untouched pages are not resident.
    let mut buffer = Vec::with_capacity(BUFFER);
    while timeout(idle, stream.read_buf(&mut buffer)).await?? > 0 {
        stream.write_all(&buffer).await?;
        buffer.clear();
    }
    Ok(())
}
