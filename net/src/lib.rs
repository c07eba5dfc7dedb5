//! Sockets and servers for the [`ringfence`] runtime.
//!
//! Every wait can be cancelled, and no socket loses a byte or a connection when it is.
//!
//! ```
//! use ringfence::{buf::Pool, time::timeout};
//! use ringfence_net::TcpStream;
//! use std::{io, time::Duration};
//!
//! async fn echo(stream: TcpStream, pool: Pool<'_>) -> io::Result<()> {
//!     while let Some(buf) = timeout(Duration::from_secs(5), stream.recv(pool)).await? {
//!         stream.send_all(buf).await?;
//!     }
//!     Ok(())
//! }
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokio-io`, `futures-io` | `Adapter`, which gives a stream those crates' I/O traits |
//! | `hyper` | `http`: a server and a client for HTTP/1.1 and HTTP/2 |
//! | `tokio` | `Server::tokio`, which hosts a tokio runtime on each core |
//! | `axum` | `HttpServer::serve_router`, to await from an async `main`, and `http::DeadlineLayer` |
//! | `tls` | `tls`: rustls settings from PEM files, and TLS for that server and client |

#![deny(unsafe_code)]

mod stream;

mod datagram;

mod target;

mod resolve;

mod tcp;

mod udp;

mod unix;

mod bell;
mod bind;
mod copy;

mod serve;

#[cfg(any(feature = "tokio-io", feature = "futures-io"))]
mod compat;

#[cfg(feature = "tls")]
pub mod tls;

#[cfg(feature = "hyper")]
pub mod http;

#[cfg(any(feature = "tokio-io", feature = "futures-io"))]
pub use compat::Adapter;
pub use copy::{Copied, CopyError, copy_both_ways};
pub use resolve::lookup;
pub use ringfence::io::{Datagram, Ecn, Received, RecvBatch, Transmit};
pub use serve::{Acceptor, Connection, Listener, Server, StopHandle, Stopped, accept_loop};
pub use target::ToSocketAddrs;
pub use tcp::{SharedPort, TcpListener, TcpOptions, TcpStream};
pub use udp::{SharedUdpPort, UdpOptions, UdpSocket};
pub use unix::{Credentials, UnixDatagram, UnixListener, UnixStream};
