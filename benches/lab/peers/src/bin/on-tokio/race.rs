use lab::race::{self, Flags, Operation, READ, TIMEOUT};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

pub async fn run(flags: Flags) -> anyhow::Result<()> {
    match flags.operation {
        Operation::Read => {
            let adopt = |stream: std::net::TcpStream| {
                stream.set_nonblocking(true)?;
                TcpStream::from_std(stream)
            };
            let read = async |stream: &mut TcpStream| {
                timeout(TIMEOUT, stream.read(&mut [0; READ])).await.ok().transpose()
            };
            race::reads(flags.events, adopt, read).await
        }
        Operation::Accept => {
            let accept = async |listener: &TcpListener| {
                timeout(TIMEOUT, listener.accept()).await.ok().transpose()
            };
            race::accepts(flags.events, crate::adopt_listener, accept).await
        }
    }
}
