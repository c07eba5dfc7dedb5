//! UDP echo on ringfence.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use anyhow::Result;
use clap::Parser;
use ringfence::{Runtime, buf::Pool, scope};
use ringfence_net::{RecvBatch, Transmit, UdpSocket};

#[derive(Parser)]
struct Flags {
    listen: SocketAddr,
    /// Use `recv_batch` and `send_batch`, and not a call for each datagram.
    #[arg(long)]
    batches: bool,
    #[arg(long)]
    receive_ahead: bool,
    /// Take no runs of datagrams, as if each came from another sender.
    #[arg(long)]
    no_gro: bool,
    /// Send no runs of datagrams.
    #[arg(long)]
    no_gso: bool,
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    let server = scope("echo").fail_fast(async |s| {
        let socket = UdpSocket::bind(flags.listen)?;
        socket.set_send_offload(!flags.no_gso);
        if flags.receive_ahead {
            socket.receive_ahead()?;
            lab::udp::set_gro(&socket.as_fd(), !flags.no_gro)?;
        }
        if flags.batches { in_batches(&socket).await } else { singly(&socket, s.pool()).await }
    });
    Ok(Runtime::new()?.block_on(server).map_err(io::Error::from)?)
}

async fn singly(socket: &UdpSocket, pool: Pool<'_>) -> io::Result<()> {
    loop {
        let (datagram, sender) = socket.recv_from(pool, 1500).await?;
        socket.send_to(datagram.buf, sender).await?;
    }
}

async fn in_batches(socket: &UdpSocket) -> io::Result<()> {
    let mut batch = RecvBatch::new(lab::udp::BATCH);
    loop {
        socket.recv_batch(&mut batch).await?;
        let mut replies = Vec::from_iter(batch.iter().map(|message| {
            Transmit::new(message.bytes).segment_size(message.segment_size).to(message.sender)
        }));
        socket.send_batch(&mut replies).await?;
    }
}
