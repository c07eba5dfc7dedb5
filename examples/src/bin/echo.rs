//! A TCP echo server, one thread per core.

use clap::Parser;
use ringfence::Cores;
use ringfence::time::idle_timeout;
use ringfence_net::{TcpOptions, accept_loop};
use std::io;
use std::net::SocketAddr;

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "127.0.0.1:7000")]
    listen: SocketAddr,
    #[arg(long, default_value_t = Cores::allowed())]
    cores: usize,
    #[arg(long, default_value = "5s")]
    idle_timeout: humantime::Duration,
}

fn main() -> io::Result<()> {
    let args = Args::parse();
    let port = TcpOptions::new().nodelay(true).bind_shared(args.listen)?;
    println!("listening on {}", port.local_addr());
    Cores::new().count(args.cores).run(async |_| {
        accept_loop(&port.listener()?, 10_000, async |stream, pool| {
            idle_timeout(*args.idle_timeout, async |idle| {
                while let Some(buf) = stream.recv(pool).await? {
                    idle.reset();
                    stream.send_all(buf).await?;
                }
                Ok(())
            })
            .await
        })
        .await
    })?;
    Ok(())
}
