//! The flags and the listening socket of the servers.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

/// The size of a read buffer in every echo server.
pub const BUFFER: usize = 16 * 1024;

/// The same flags as ringfence's examples take.
#[derive(clap::Args, Clone, Copy)]
pub struct Flags {
    /// The address to listen on.
    #[arg(long)]
    pub listen: SocketAddr,
    /// Close a connection that sends nothing for this long.
    #[arg(long, default_value = "5s", value_parser = humantime::parse_duration)]
    pub idle_timeout: Duration,
}

/// A blocking listener whose connections inherit `TCP_NODELAY`.
pub fn listen(addr: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.bind(&addr.into())?;
    socket.listen(4096)?;
    Ok(socket.into())
}
