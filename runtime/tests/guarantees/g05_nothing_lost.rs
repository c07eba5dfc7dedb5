//! G5: no byte, connection or descriptor is lost to a cancellation.

use crate::support::*;
use ringfence::observe::stats;
use ringfence::task::yield_now;
use ringfence::time::{sleep, timeout};
use ringfence_net::{TcpListener, TcpStream};
use ringfence_testkit::*;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{self, Shutdown};
use std::pin::pin;
use std::thread;
use std::time::Duration;

/// Tries `operation` once, and gives up early: by a timeout in some rounds, by dropping it in others.
async fn impatiently<T>(round: u64, operation: impl Future<Output = Outcome<T>>) -> Option<T> {
    if round.is_multiple_of(2) {
        let budget = Duration::from_micros(1 + round % 7 * 150);
        let result = timeout(budget, operation).await;
        return result.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::TimedOut)).ok();
    }
    let polled = poll_once(pin!(operation).as_mut()).await;
    match polled {
        std::task::Poll::Ready(result) => Some(result.unwrap()),
        std::task::Poll::Pending => None,
    }
}

#[test]
fn accepts_raced_with_a_timer_see_every_client_once_and_leak_no_descriptor() {
    const CLIENTS: u32 = 2_000;
    let test = async || {
        let before = open_descriptors();
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let address = listener.local_addr().unwrap();
        let clients = thread::spawn(move || {
            for id in 0..CLIENTS {
                net::TcpStream::connect(address).unwrap().write_all(&id.to_le_bytes()).unwrap();
            }
        });
        let mut ids = Vec::new();
        let accept_all = with_pool(async |pool| {
            for round in 0.. {
                if let Some((stream, _)) = impatiently(round, listener.accept()).await {
                    let id = stream.read_exact(pool, 4).await?;
                    ids.push(u32::from_le_bytes(id[..].try_into().unwrap()));
                }
                if ids.len() == CLIENTS as usize {
                    break;
                }
            }
            Ok(())
        });
        ringfence::time::within(LONG, accept_all).await.unwrap();
        clients.join().unwrap();
        drop(listener);
        ids.sort_unstable();
        assert!(ids.into_iter().eq(0..CLIENTS));
        assert_eq!(open_descriptors(), before);
    };
    in_own_process(|| on_real_backends(test));
}

#[test]
fn a_connection_for_a_dropped_accept_goes_to_the_next() {
    on_every_backend(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let mut accept = Box::pin(listener.accept());
        assert!(poll_once(accept.as_mut()).await.is_pending());
        let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        wait_until(|| stats().operations == 0).await;
        drop(accept);
        let (_, peer) = timeout(LONG, listener.accept()).await.unwrap();
        assert_eq!(peer, client.local_addr().unwrap());
    });
}

#[test]
fn bytes_for_a_dropped_recv_go_to_the_next_though_its_pool_has_closed() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        with_pool(async |pool| {
            let mut recv = pin!(server.recv(pool));
            assert!(poll_once(recv.as_mut()).await.is_pending());
            client.send_all("kept").await?;
            client.shutdown(Shutdown::Write).await?;
            Ok(wait_until(|| stats().operations == 0).await)
        })
        .await;
        assert_eq!(stats().buffers, 0);
        assert_eq!(with_pool(async |pool| recv_to_end(&server, pool).await).await, b"kept");
    });
}

#[test]
fn a_stream_read_under_tiny_timeouts_is_exact() {
    on_every_backend(async || {
        let ((client, server), sent) = (narrow_pair().await, patterned(40_000));
        let exchange = job(async |s, _| {
            s.spawn("writer", async {
                for (index, part) in (0..).zip(sent.chunks(100)) {
                    client.send_all(part.to_vec()).await?;
                    sleep(Duration::from_micros(index % 5 * 100)).await?;
                }
                client.shutdown(Shutdown::Write).await
            });
            let mut received = Vec::new();
            for round in 0.. {
                match impatiently(round, server.recv(s.pool())).await {
                    Some(Some(buf)) => received.extend_from_slice(&buf),
                    Some(None) => break,
                    None => {}
                }
            }
            Ok(received)
        });
        assert!(exchange.await.unwrap() == sent);
    });
}

#[test]
fn a_cancelled_read_exact_leaves_its_bytes_for_the_retry() {
    on_every_backend(async || {
        let ((client, server), frame) = (pair().await, patterned(128));
        with_pool(async |pool| {
            client.send_all(frame[..100].to_vec()).await?;
            for _ in 0..2 {
                let error = timeout(SHORT, server.read_exact(pool, 128)).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::TimedOut);
            }
            client.send_all(frame[100..].to_vec()).await?;
            assert_eq!(*timeout(LONG, server.read_exact(pool, 128)).await?, frame);
            Ok(())
        })
        .await;
    });
}

#[test]
fn sends_go_out_whole_in_the_order_of_their_first_polls() {
    on_every_backend(async || {
        let (client, server) = narrow_pair().await;
        let message = |index: usize| vec![index as u8; [200_000, 1, 70_000][index % 3]];
        let exchange = job(async |s, _| {
            for index in 0..12 {
                let mut send = Box::pin(client.send_all(message(index)));
                assert!(poll_once(send.as_mut()).await.is_pending());
                s.spawn("send", send);
            }
            s.spawn("shutdown", client.shutdown(Shutdown::Write));
            recv_to_end(&server, s.pool()).await
        });
        assert!(exchange.await.unwrap() == (0..12).flat_map(message).collect::<Vec<_>>());
    });
}

#[test]
fn after_half_a_send_the_count_is_exact_and_sends_fail_until_the_rest_is_taken() {
    on_every_backend(async || {
        for dropped in [false, true] {
            let ((client, server), message) = (narrow_pair().await, patterned(TOO_MUCH));
            let half = job(async |_, cancel| {
                let mut send = pin!(client.send_all(message.clone()));
                assert!(poll_once(send.as_mut()).await.is_pending());
                wait_until(|| client.bytes_sent() > 0).await;
                if !dropped {
                    cancel();
                    send.await?;
                }
                Ok(())
            });
            assert_eq!(half.await.is_ok(), dropped);
            assert!(client.was_interrupted());
            let sent = client.bytes_sent() as usize;
            let error = client.send_all("the next frame").await.unwrap_err();
            assert!(error.to_string().contains("take_unsent"), "{error}");
            assert!(client.take_unsent().unwrap() == message[sent..]);

            let rest = job(async |s, _| {
                s.spawn("mark", async {
                    client.send_all("|").await?;
                    client.shutdown(Shutdown::Write).await
                });
                recv_to_end(&server, s.pool()).await
            });
            assert!(rest.await.unwrap() == [&message[..sent], b"|"].concat());
        }
    });
}

#[test]
fn a_send_that_queued_behind_half_a_send_fails_too() {
    on_every_backend(async || {
        let (client, _server) = narrow_pair().await;
        let mut first = Box::pin(client.send_all(patterned(TOO_MUCH)));
        let mut second = pin!(client.send_all("would break the frame"));
        assert!(poll_once(first.as_mut()).await.is_pending());
        assert!(poll_once(second.as_mut()).await.is_pending());
        wait_until(|| client.bytes_sent() > 0).await;
        drop(first);
        assert!(second.await.unwrap_err().to_string().contains("take_unsent"));
    });
}

#[test]
fn a_reused_descriptor_number_never_gets_the_operations_of_the_old_socket() {
    let test = async || {
        let listener = net::TcpListener::bind(ANY_PORT).unwrap();
        let connect = || net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        for round in 0..200 {
            let a = TcpStream::from_std(connect()).unwrap();
            let _peer_of_a = listener.accept().unwrap();
            let mut send = Box::pin(a.send_all("for a"));
            assert!(poll_once(send.as_mut()).await.is_pending());
            match round % 2 {
                0 => drop(send),
                // Forgotten, so that nothing cancels it.
                _ => std::mem::forget(send),
            }
            drop(a);
            let b = TcpStream::from_std(connect()).unwrap();
            let (mut peer_of_b, _) = listener.accept().unwrap();
            b.send_all("for b").await.unwrap();
            drop(b);
            assert_eq!(io::read_to_string(&mut peer_of_b).unwrap(), "for b");
        }
    };
    in_own_process(|| on_real_backends(test));
}

#[test]
fn cancelled_connects_leak_no_descriptor_and_leave_no_connection_open() {
    let test = async || {
        let listener = net::TcpListener::bind(ANY_PORT).unwrap();
        let before = open_descriptors();
        for turns in 0..60 {
            let connecting = job(async |s, cancel| {
                s.spawn("connect", TcpStream::connect(listener.local_addr()?));
                for _ in 0..turns % 3 {
                    yield_now().await?;
                }
                Ok(cancel())
            });
            let _either_way = connecting.await;
            assert_eq!(open_descriptors(), before);
        }
        listener.set_nonblocking(true).unwrap();
        while let Ok((mut peer, _)) = listener.accept() {
            assert_eq!(peer.read(&mut [0]).unwrap_or(0), 0);
        }
    };
    in_own_process(|| on_real_backends(test));
}
