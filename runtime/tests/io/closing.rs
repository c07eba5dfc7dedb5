//! What was dropped, or has died, is closed for the next call.
//!
//! Each test has a process of its own, since a child that another test starts would have a copy of
//! its descriptors for a moment.

use ringfence::fs::{File, OpenOptions};
use ringfence::io::pipe;
use ringfence::scope;
use ringfence::task::yield_now;
use ringfence_net::{TcpListener, UdpSocket, UnixListener};
use ringfence_testkit::*;
use std::io::{self, ErrorKind, Read, Write};
use std::net;
use std::pin::pin;
use std::process::Command;

/// Begins `wait`, gives the driver that many turns, and drops it, as a `select` would.
async fn abandon(turns: usize, wait: impl Future) {
    let mut wait = pin!(wait);
    assert!(poll_once(wait.as_mut()).await.is_pending());
    for _ in 0..turns {
        yield_now().await.unwrap();
    }
}

#[test]
fn a_listener_dropped_under_an_accept_frees_its_port_at_once() {
    in_own_process(|| {
        on_every_backend(async || {
            let mut listener = TcpListener::bind(ANY_PORT).unwrap();
            let addr = listener.local_addr().unwrap();
            for turns in 0..4 {
                abandon(turns, listener.accept()).await;
                drop(listener);
                listener = TcpListener::bind(addr).unwrap();
            }
            // The new listener has the old ones' descriptor number, and their accepts take nothing.
            let client = ringfence_net::TcpStream::connect(addr).await.unwrap();
            assert_eq!(listener.accept().await.unwrap().1, client.local_addr().unwrap());
        });
    });
}

#[test]
fn other_descriptors_dropped_under_a_wait_are_closed_at_once() {
    in_own_process(|| {
        with_real_pools(async |pool| {
            for turns in 0..4 {
                let socket = UdpSocket::bind(ANY_PORT)?;
                let addr = socket.local_addr()?;
                abandon(turns, socket.recv_from(pool, 100)).await;
                drop(socket);
                UdpSocket::bind(addr)?;

                let name = abstract_name();
                abandon(turns, UnixListener::bind_addr(&name)?.accept()).await;
                UnixListener::bind_addr(&name)?;

                let (reader, writer) = pipe()?;
                abandon(turns, reader.recv(pool)).await;
                drop(reader);
                assert_eq!(writer.send_all("x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
            }
            Ok(())
        });
    });
}

#[test]
fn a_file_that_was_written_and_dropped_is_closed_at_once() {
    in_own_process(|| {
        with_real_pools(async |_| {
            let dir = scratch();
            let (path, options) = (dir.join("script"), OpenOptions::new().write(true).create(true));
            for round in 0..5000 {
                let file = options.clone().mode(0o700).open(&path).await?.into_std()?;
                // A lock lasts until the last hold on the open file is gone, and is quick to try.
                file.try_lock()?;
                let file = File::from_std(file)?;
                file.write_all_at("#!/bin/sh\n", 0).await?;
                drop(file);
                std::fs::File::open(&path)?.try_lock().expect("the file is still open");
                if round % 250 == 0 {
                    assert!(Command::new(&path).status()?.success());
                }
            }
            Ok(())
        });
    });
}

#[test]
fn the_ports_of_a_server_are_free_as_soon_as_it_has_been_killed() {
    in_own_process(|| {
        with_real_backends(|builder| {
            for _ in 0..10 {
                let tcp = net::TcpListener::bind(ANY_PORT).unwrap();
                let udp = net::UdpSocket::bind(ANY_PORT).unwrap();
                let addrs = (tcp.local_addr().unwrap(), udp.local_addr().unwrap());
                let (mut is_serving, mut tell) = io::pipe().unwrap();
                let serve = scope("server").fail_fast(async move |s| -> io::Result<()> {
                    let (tcp, udp) = (TcpListener::from_std(tcp)?, UdpSocket::from_std(udp)?);
                    s.spawn("tcp", async move { tcp.accept().await });
                    s.spawn("udp", async move { udp.recv(s.pool(), 100).await.map(drop) });
                    for _ in 0..4 {
                        yield_now().await?;
                    }
                    tell.write_all(b"!")
                });
                let server = fork(|| builder.build().unwrap().block_on(serve).unwrap());
                is_serving.read_exact(&mut [0]).unwrap();
                server.kill();
                net::TcpListener::bind(addrs.0).unwrap();
                net::UdpSocket::bind(addrs.1).unwrap();
            }
        });
    });
}
