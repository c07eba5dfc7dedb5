//! UDP echo on tokio, and as bare loops of blocking batch calls.

use std::net::{SocketAddr, UdpSocket};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use lab::udp::{self, Batch};

#[derive(Parser)]
struct Flags {
    way: Way,
    listen: SocketAddr,
    /// The bytes in each datagram that will come.
    size: usize,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Way {
    /// One datagram a call.
    Tokio,
    /// `recvmmsg` and `sendmmsg`.
    Batches,
    /// The replies go out as one message, which the kernel cuts up.
    Gso,
    /// Runs of datagrams also come in as one message.
    GsoGro,
}

fn main() -> Result<()> {
    let Flags { way, listen, size } = Flags::parse();
    let socket = UdpSocket::bind(listen)?;
    if way == Way::Tokio {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        return runtime.block_on(async { tokio::spawn(on_tokio(socket)).await? });
    }
    udp::set_segment_size(&socket, if way == Way::Batches { 0 } else { size })?;
    udp::set_gro(&socket, way == Way::GsoGro)?;
    let mut batch = Batch::default();
    loop {
        batch.receive(&socket, libc::MSG_WAITFORONE)?;
        batch.send_back(&socket, way == Way::Gso)?;
    }
}

async fn on_tokio(socket: UdpSocket) -> Result<()> {
    socket.set_nonblocking(true)?;
    let (socket, mut buffer) = (tokio::net::UdpSocket::from_std(socket)?, [0; 1500]);
    loop {
        let (len, sender) = socket.recv_from(&mut buffer).await?;
        socket.send_to(&buffer[..len], sender).await?;
    }
}
