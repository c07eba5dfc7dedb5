//! The contract of a byte stream. It is a module of both `tcp` and `unix`, which supply the streams.

use super::{narrow_pair, on_its_backends, pair};
use ringfence::observe::stats;
use ringfence::scope;
use ringfence::time::timeout;
use ringfence_testkit::*;
use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::pin::pin;
use std::time::Duration;

#[test]
fn a_timed_out_recv_has_left_the_kernel_and_a_half_closed_stream_goes_on() {
    on_its_backends(async || {
        let (client, server) = pair().await;
        with_pool(async |pool| {
            let error = timeout(SHORT, server.recv(pool)).await.unwrap_err();
            assert_eq!((error.kind(), stats().operations), (ErrorKind::TimedOut, 0));
            client.send_all("request").await?;
            client.shutdown(Shutdown::Write).await?;
            assert_eq!(client.send_all("more").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
            assert_eq!(recv_to_end(&server, pool).await?, b"request");
            assert!(server.recv(pool).await?.is_none(), "the end stays");
            server.send_all("reply").await?;
            assert_eq!(&*client.read_exact(pool, 5).await?, b"reply");
            Ok(())
        })
        .await;
    });
}

#[test]
fn read_exact_cuts_frames_of_any_size_and_keeps_a_short_last_one() {
    const FRAMES: [usize; 7] = [0, 1, 16_383, 16_384, 16_385, 100_000, 3];
    on_its_backends(async || {
        let (client, server) = narrow_pair().await;
        let sent = patterned(FRAMES.iter().sum::<usize>() + 5);
        let exchange = scope("exchange").fail_fast(async |s| {
            s.spawn("send", client.send_all(sent.clone()));
            let mut rest = &sent[..];
            for len in FRAMES {
                assert!(
                    *server.read_exact(s.pool(), len).await? == *rest.split_off(..len).unwrap()
                );
            }
            client.shutdown(Shutdown::Write).await?;
            let short = server.read_exact(s.pool(), usize::MAX).await.unwrap_err();
            assert_eq!(short.kind(), ErrorKind::UnexpectedEof);
            server.unread(b"<");
            assert_eq!(recv_to_end(&server, s.pool()).await?, [b"<", rest].concat());
            io::Result::Ok(())
        });
        exchange.await.unwrap();
    });
}

#[test]
fn a_vectored_send_takes_thousands_of_parts_and_its_unsent_rest_can_be_resumed() {
    on_its_backends(async || {
        let ((client, server), whole) = (narrow_pair().await, patterned(TOO_MUCH));
        let parts = whole.chunks(300).flat_map(|part| [part.to_vec(), Vec::new()]);
        let mut send = Box::pin(client.send_vectored(parts));
        assert!(poll_once(send.as_mut()).await.is_pending());
        wait_until(|| client.bytes_sent() > 0).await;
        drop(send);
        wait_until(|| stats().operations == 0).await;
        let rest = client.take_unsent().unwrap();
        assert_eq!(
            (rest.len() + client.bytes_sent() as usize, client.take_unsent()),
            (TOO_MUCH, None)
        );
        let exchange = scope("exchange").fail_fast(async |s| {
            let received = s.spawn("recv", recv_to_end(&server, s.pool()));
            client.send_vectored(Vec::<Vec<u8>>::new()).await?;
            client.send_vectored(rest.chunks(100).map(<[u8]>::to_vec)).await?;
            client.shutdown(Shutdown::Write).await?;
            Ok(received.await?)
        });
        assert!(exchange.await.unwrap() == whole);
    });
}

#[test]
fn concurrent_senders_and_receivers_share_a_stream_frame_by_frame() {
    const FRAME: usize = 5_000;
    on_its_backends(async || {
        let ((client, server), seen) = (&narrow_pair().await, &RefCell::new(Vec::new()));
        let exchange = scope("exchange").timeout(LONG).fail_fast(async |s| {
            for task in 0..4u8 {
                s.spawn("sender", async move {
                    for frame in 0..10 {
                        client.send_all(vec![task * 10 + frame; FRAME]).await?;
                    }
                    io::Result::Ok(())
                });
                s.spawn("receiver", async move {
                    for _ in 0..10 {
                        let frame = server.read_exact(s.pool(), FRAME).await?;
                        assert!(*frame == [frame[0]; FRAME]);
                        seen.borrow_mut().push(frame[0]);
                    }
                    Ok(())
                });
            }
            Ok(())
        });
        exchange.await.unwrap();
        seen.borrow_mut().sort_unstable();
        assert_eq!(seen.take(), Vec::from_iter(0..40));
    });
}

#[test]
fn a_stream_was_interrupted_by_any_call_that_did_not_reach_its_end() {
    on_its_backends(async || {
        for how in ["timed out", "dropped", "recv refused", "send refused"] {
            let (client, server) = pair().await;
            with_pool(async |pool| {
                client.send_all("x").await?;
                timeout(LONG, server.recv(pool)).await?;
                assert!(!client.was_interrupted() && !server.was_interrupted());
                match how {
                    "timed out" => assert!(timeout(SHORT, server.recv(pool)).await.is_err()),
                    "dropped" => assert!(poll_once(pin!(server.recv(pool))).await.is_pending()),
                    "recv refused" => {
                        assert!(timeout(Duration::ZERO, server.recv(pool)).await.is_err())
                    }
                    _ => assert!(timeout(Duration::ZERO, server.send_all("x")).await.is_err()),
                }
                Ok(())
            })
            .await;
            assert!(server.was_interrupted(), "{how}");
        }
    });
}

#[test]
fn a_receive_that_is_cancelled_at_a_full_pool_leaves_nothing_armed_and_loses_nothing() {
    on_its_backends(async || {
        let (client, server) = pair().await;
        let limited = ringfence::scope("limited").buffer_limit(1).fail_fast(async |s| {
            client.send_all("a").await?;
            let held = server.recv(s.pool()).await?;
            let waited = ringfence::time::timeout(SHORT, server.recv(s.pool())).await;
            assert_eq!(waited.unwrap_err().kind(), std::io::ErrorKind::TimedOut);
            assert_eq!(ringfence::observe::stats().operations, 0);
            client.send_all("b").await?;
            drop(held);
            std::io::Result::Ok(server.read_exact(s.pool(), 1).await?.to_vec())
        });
        assert_eq!(limited.await.unwrap(), b"b");
    });
}

#[test]
fn peeked_bytes_are_still_to_be_read() {
    on_its_backends(async || {
        let (client, server) = pair().await;
        with_pool(async |pool| {
            client.send_all("G").await?;
            for _ in 0..2 {
                assert_eq!(&*server.peek(pool).await?.unwrap(), b"G");
            }
            timeout(SHORT, server.peek_exact(pool, 3)).await.unwrap_err();
            client.send_all("ET /").await?;
            client.shutdown(Shutdown::Write).await?;
            assert_eq!(&*server.peek_exact(pool, 3).await?, b"GET");
            assert_eq!(
                server.peek_exact(pool, 6).await.unwrap_err().kind(),
                ErrorKind::UnexpectedEof
            );
            assert_eq!(recv_to_end(&server, pool).await?, b"GET /");
            assert!(server.peek(pool).await?.is_none());
            Ok(())
        })
        .await;
    });
}

#[test]
fn a_stream_lends_its_descriptor_for_options() {
    on_real_backends(async || {
        let (client, _server) = pair().await;
        socket2::SockRef::from(&client).set_keepalive(true).unwrap();
        assert!(socket2::SockRef::from(&client.as_ref().fd().unwrap()).keepalive().unwrap());
    });
}
