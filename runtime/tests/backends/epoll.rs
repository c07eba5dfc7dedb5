//! The epoll backend's registrations, and the system calls that it saves.

use crate::waiting::{WAITS, assert_sleeps, find_empty, next_bytes, with_peer};
use ringfence::{scope, task};
use ringfence_net::TcpStream;
use ringfence_testkit::*;
use std::collections::HashMap;
use std::io::{self, Write};
use std::pin::pin;
use std::{net, thread};

/// Receives one byte, which is sent only once the receive has been through the driver.
async fn ping(stream: &TcpStream, peer: &net::TcpStream) {
    let ping = scope("ping").timeout(LONG).fail_fast(async |s| -> io::Result<()> {
        let mut byte = pin!(stream.recv(s.pool()));
        assert!(poll_once(byte.as_mut()).await.is_pending());
        task::yield_now().await?;
        (&*peer).write_all(b"x")?;
        assert_eq!(&*byte.await?.unwrap(), b"x");
        Ok(())
    });
    ping.await.unwrap();
}

#[test]
fn an_echo_costs_one_receive_one_send_and_one_wait() {
    const ROUNDS: usize = 100;
    with_epoll(|builder| {
        let (listener, mut counts) = (net::TcpListener::bind(ANY_PORT).unwrap(), HashMap::new());
        let mut peer = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let client = thread::spawn(move || {
            for _ in 0..ROUNDS {
                io::Read::read_exact(&mut peer, &mut [0]).unwrap();
                peer.write_all(b"x").unwrap();
            }
            io::Read::read_exact(&mut peer, &mut [0]).unwrap();
        });
        let echo = async || {
            let stream = TcpStream::from_std(listener.accept().unwrap().0).unwrap();
            find_empty(stream.as_ref()).await;
            stream.send_all("x").await.unwrap();
            let echo = scope("echo").fail_fast(async |s| -> io::Result<()> {
                while let Some(buf) = stream.recv(s.pool()).await? {
                    stream.send_all(buf).await?;
                }
                Ok(())
            });
            echo.await.unwrap();
        };
        let count = |call: Call| {
            let number = if WAITS.contains(&call.number) { WAITS[0] } else { call.number };
            *counts.entry(number).or_insert(0) += 1;
            None
        };
        let calls = [WAITS, &[libc::SYS_recvfrom, libc::SYS_sendto, libc::SYS_epoll_ctl]].concat();
        intercept(&calls, count, || run(&builder, echo()));
        client.join().unwrap();
        assert_eq!(counts[&libc::SYS_sendto], ROUNDS + 1);
        assert_eq!(counts[&libc::SYS_epoll_ctl], 3, "the doorbell, one addition and one removal");
        assert!(counts[&libc::SYS_recvfrom] < ROUNDS + 10, "{counts:?}");
        assert!(counts[&WAITS[0]] < ROUNDS + 10, "{counts:?}");
    });
}

#[test]
fn a_new_socket_with_an_old_number_is_watched_afresh() {
    with_epoll(|builder| {
        run(&builder, async {
            let mut duplicates = Vec::new();
            for round in 0..50 {
                let (stream, peer) = with_peer();
                ping(&stream, &peer).await;
                if round % 2 == 0 {
                    let duplicate = stream.as_ref().fd().unwrap().try_clone_to_owned().unwrap();
                    drop(stream);
                    (&peer).write_all(b"for the duplicate").unwrap();
                    duplicates.push(duplicate);
                }
            }
        });
    });
}

#[test]
fn a_socket_can_leave_and_come_back() {
    on_real_backends(async || {
        let (mut stream, peer) = with_peer();
        for _ in 0..3 {
            ping(&stream, &peer).await;
            stream = TcpStream::from_std(stream.into_std().await.unwrap().0).unwrap();
        }
    });
}

#[test]
fn a_socket_that_has_left_does_not_wake_the_core() {
    with_real_backends(|builder| {
        assert_sleeps(&builder, async || {
            let ((stream, mut peer), (done, tell_done)) = (with_peer(), with_peer());
            find_empty(done.as_ref()).await;
            ping(&stream, &peer).await;
            let (gone, _) = stream.into_std().await.unwrap();
            let traffic = thread::spawn(move || {
                for _ in 0..200 {
                    peer.write_all(b"x").unwrap();
                    io::Read::read_exact(&mut &gone, &mut [0]).unwrap();
                }
                drop(tell_done);
                gone
            });
            assert_eq!(next_bytes(done.as_ref()).await.unwrap(), None);
            traffic.join().unwrap();
        });
    });
}

#[test]
fn a_descriptor_that_cannot_be_watched_fails_its_call() {
    with_epoll(|builder| {
        let mut answers = [None, Some(libc::ENOSPC)].into_iter();
        let test = || {
            run(&builder, async {
                let listener = ringfence_net::TcpListener::bind(ANY_PORT).unwrap();
                let error = listener.accept().await.unwrap_err();
                assert_eq!(error.raw_os_error(), Some(libc::ENOSPC));
                let _client = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
                listener.accept().await.unwrap();
            });
        };
        intercept(&[libc::SYS_epoll_ctl], |_| answers.next().flatten(), test);
    });
}
