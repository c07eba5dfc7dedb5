use ringfence::io::PollStream;
use ringfence::observe::stats;
use ringfence::time::{sleep, within};
use ringfence::{Builder, CancelHandle, Cancelled, ReportKind, scope};
use ringfence_testkit::*;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::sync::mpsc;
use std::time::Duration;

async fn read(stream: &mut PollStream) -> io::Result<Vec<u8>> {
    let bytes = poll_fn(|cx| stream.poll_fill(cx).map_ok(<[u8]>::to_vec)).await?;
    stream.consume(bytes.len());
    Ok(bytes)
}

async fn write(stream: &mut PollStream, bytes: &[u8]) -> io::Result<usize> {
    let (head, tail) = bytes.split_at(bytes.len().min(5));
    let parts = [IoSlice::new(head), IoSlice::new(&[]), IoSlice::new(tail)];
    poll_fn(|cx| stream.poll_write(cx, &parts)).await
}

/// Writes until the peer's window is full, and returns how much was accepted.
async fn stuff(stream: &mut PollStream) -> usize {
    let mut accepted = 0;
    while let Ok(count) = within(SHORT * 10, write(stream, &[1; 1 << 16])).await {
        accepted += count.unwrap();
    }
    accepted
}

#[test]
fn bytes_cross_in_order_under_any_buffer_limit() {
    let sent: Vec<u8> = (0..700_001u32).map(|n| (n % 251) as u8).collect();
    on_every_backend(async || {
        for limit in [1, 3, 1000] {
            let (client, server) = pair().await;
            let service = scope("service").buffer_limit(limit).fail_fast(async |s| {
                let mut writer = PollStream::new(client.into(), &s.spawner());
                let mut rest = &sent[..];
                s.spawn("writer", async move {
                    while !rest.is_empty() {
                        rest = &rest[write(&mut writer, rest).await?..];
                    }
                    poll_fn(|cx| writer.poll_shutdown(cx)).await
                });
                let (mut reader, mut all) = (PollStream::new(server.into(), &s.spawner()), vec![]);
                loop {
                    match read(&mut reader).await? {
                        bytes if bytes.is_empty() => return Ok(all),
                        bytes => all.extend(bytes),
                    }
                }
            });
            assert!(service.await.unwrap() == sent);
        }
    });
}

#[test]
fn a_write_goes_out_unflushed_and_a_timeout_loses_no_read() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let service = scope("service").fail_fast(async |s| -> io::Result<_> {
            let mut stream = PollStream::new(server.into(), &s.spawner());
            within(SHORT, read(&mut stream)).await.unwrap_err();
            assert_eq!(stats().cancels_sent, 0);
            write(&mut stream, b"question").await?;
            assert_eq!(&*client.read_exact(s.pool(), 8).await?, b"question");
            client.send_all("!").await?;
            read(&mut stream).await
        });
        assert_eq!(service.await.unwrap(), b"!");
    });
}

#[test]
fn the_small_writes_of_one_turn_share_a_send_and_a_large_one_waits_behind_them() {
    let sent: Vec<u8> = (0..200_000u32).map(|n| (n % 251) as u8).collect();
    on_every_backend(async || {
        let (client, server) = pair().await;
        let service = scope("service").fail_fast(async |s| -> io::Result<_> {
            let mut stream = PollStream::new(server.into(), &s.spawner());
            let received = s.spawn("reader", client.read_exact(s.pool(), sent.len()));
            let ((small, mut large), mut polls) = (sent.split_at(40_000), 0);
            for piece in small.chunks(1000) {
                assert_eq!(counting_polls(&mut polls, write(&mut stream, piece)).await?, 1000);
            }
            assert_eq!(polls, 40);
            while !large.is_empty() {
                large = &large[write(&mut stream, large).await?..];
            }
            Ok(*received.await? == sent)
        });
        assert!(service.await.unwrap());
    });
}

#[test]
fn a_large_write_to_a_broken_connection_fails_for_good_and_so_does_reading() {
    on_real_backends(async || {
        let (client, server) = pair().await;
        client.as_ref().reset_on_drop();
        drop(client);
        let service = scope("service").fail_fast(async |s| -> io::Result<_> {
            let mut stream = PollStream::new(server.into(), &s.spawner());
            let first = write(&mut stream, &[1; 1 << 16]).await.unwrap_err().kind();
            let next = write(&mut stream, b"x").await.unwrap_err().kind();
            Ok([first, next, read(&mut stream).await.unwrap_err().kind()])
        });
        assert_eq!(service.await.unwrap(), [io::ErrorKind::ConnectionReset; 3]);
    });
}

#[test]
fn a_socket_that_is_taken_out_and_detached_keeps_every_byte() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let service = scope("service").fail_fast(async |s| -> io::Result<_> {
            let mut stream = PollStream::new(server.into(), &s.spawner());
            client.send_all("abc").await?;
            poll_fn(|cx| stream.poll_fill(cx).map_ok(drop)).await?;
            stream.consume(1);
            write(&mut stream, b"reply").await?;
            poll_fn(|cx| stream.poll_flush(cx)).await?;
            client.send_all("def").await?;
            let detached = stream.into_socket().detach().await?;
            client.send_all("ghi").await?;
            let server = detached.attach();
            assert_eq!(server.bytes_sent(), 5);
            Ok(server.read_exact(s.pool(), 8).await?.to_vec())
        });
        assert_eq!(service.await.unwrap(), b"bcdefghi");
    });
    assert_travels!(true: ringfence::io::DetachedSocket);
}

#[test]
fn accepted_bytes_go_out_after_a_drop() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let both = scope("service").fail_fast(async |s| -> io::Result<_> {
            let mut stream = PollStream::new(server.into(), &s.spawner()).linger(LONG);
            let accepted = stuff(&mut stream).await;
            drop(stream);
            Ok((accepted, recv_to_end(&client, s.pool()).await?.len()))
        });
        let (accepted, received) = both.await.unwrap();
        assert_eq!(accepted, received);
    });
}

/// Runs `abandon` on a stream whose peer reads only afterwards, and must then get a reset. Returns
/// whether the scope succeeded, and whether discarded bytes were reported.
fn after_abandoning(
    builder: Builder,
    abandon: impl AsyncFnOnce(PollStream, &CancelHandle) -> Option<PollStream>,
) -> (bool, bool) {
    let (reports, reported) = mpsc::channel();
    let builder = builder.on_report(move |report| reports.send(report.kind()).unwrap());
    let mut succeeded = false;
    run(&builder, async {
        let ((client, server), handle) = (pair().await, CancelHandle::new());
        let service = scope("service").cancel_on(&handle).fail_fast(async |s| -> io::Result<_> {
            let mut stream = PollStream::new(server.into(), &s.spawner());
            stuff(&mut stream).await;
            Ok(abandon(stream, &handle).await)
        });
        succeeded = service.await.is_ok();
        let end = with_pool(async |pool| Ok(recv_to_end(&client, pool).await.map(drop))).await;
        assert_eq!(end.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    });
    (succeeded, Vec::from_iter(reported.try_iter()) == [ReportKind::DiscardedBytes])
}

#[test]
fn bytes_that_outlast_the_linger_are_reported_and_the_peer_is_reset() {
    with_every_backend(|builder| {
        let abandon = async |stream: PollStream, _: &_| {
            drop(stream.linger(SHORT));
            None
        };
        assert_eq!(after_abandoning(builder, abandon), (true, true));
    });
}

#[test]
fn bytes_that_outlast_their_scope_are_reported_and_the_peer_is_reset() {
    with_every_backend(|builder| {
        assert_eq!(after_abandoning(builder, async |stream, _| Some(stream)), (true, true));
    });
}

#[test]
fn bytes_that_a_cancellation_discards_fail_the_scope_and_the_peer_is_reset() {
    with_every_backend(|builder| {
        let abandon = async |_stream, handle: &CancelHandle| {
            handle.cancel();
            None
        };
        assert_eq!(after_abandoning(builder, abandon), (false, false));
    });
}

#[test]
fn a_send_timeout_ends_writing_for_good_and_the_peer_is_reset() {
    with_every_backend(|builder| {
        let abandon = async |stream: PollStream, _: &_| {
            let mut stream = stream.send_timeout(SHORT);
            while write(&mut stream, &[1; 1 << 16]).await.is_ok() {}
            let error = write(&mut stream, b"more").await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::TimedOut);
            None
        };
        assert_eq!(after_abandoning(builder, abandon), (true, false));
    });
}

/// One write takes the reader longer than the limit.
#[test]
fn the_send_timeout_and_the_linger_spare_a_slow_reader() {
    const LIMIT: Duration = Duration::from_secs(1);
    with_simulator(|builder| {
        run(&builder, async {
            let (client, server) = pair().await;
            let both = scope("service").fail_fast(async |s| -> io::Result<_> {
                let stream = PollStream::new(server.into(), &s.spawner());
                let mut stream = stream.send_timeout(LIMIT).linger(LIMIT);
                let reader = s.spawn("reader", async {
                    let mut received = 0;
                    while let Some(buf) = client.recv(s.pool()).await? {
                        received += buf.len();
                        sleep(LIMIT * buf.len() as u32 / 100_000).await?;
                    }
                    Ok(received)
                });
                let mut accepted = 0;
                while accepted < 1 << 20 {
                    accepted += write(&mut stream, &[1; 1 << 17]).await?;
                }
                drop(stream);
                Ok((accepted, reader.await?))
            });
            let (accepted, received) = both.await.unwrap();
            assert_eq!(accepted, received);
        });
    });
}

#[test]
fn a_stream_that_moves_out_of_a_cancelled_scope_works_again() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let mut stream = None;
        let first = scope("first").timeout(SHORT * 10).fail_fast(async |s| {
            read(stream.insert(PollStream::new(server.into(), &s.spawner()))).await
        });
        first.await.unwrap_err();
        let second = scope("second").fail_fast(async |s| {
            let mut stream = stream.unwrap();
            stream.move_to(&s.spawner());
            write(&mut stream, b"?").await?;
            client.send_all(client.read_exact(s.pool(), 1).await?).await?;
            read(&mut stream).await
        });
        assert_eq!(second.await.unwrap(), b"?");
    });
}

#[test]
fn a_stream_that_outlives_its_scope_has_no_operation_and_fails() {
    on_every_backend(async || {
        let (_client, server) = pair().await;
        let service = scope("service").fail_fast(async |s| -> io::Result<_> {
            let mut stream = PollStream::new(server.into(), &s.spawner());
            within(SHORT, read(&mut stream)).await.unwrap_err();
            Ok(stream)
        });
        let mut stream = service.await.unwrap();
        assert_eq!(stats().operations, 0);
        let errors =
            [read(&mut stream).await.unwrap_err(), write(&mut stream, b"x").await.unwrap_err()];
        assert!(errors.iter().all(|error| Cancelled::from_io(error).unwrap().scope() == "service"));
    });
}
