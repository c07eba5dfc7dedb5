use ringfence::io::PollStream;
use ringfence::observe::stats;
use ringfence::time::within;
use ringfence::{Cancelled, scope};
use ringfence_net::TcpStream;
use ringfence_testkit::{LONG, SHORT, on_every_backend, pair};
use std::future::poll_fn;
use std::io::{self, IoSlice};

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

async fn read_to_end(stream: &TcpStream) -> io::Result<Vec<u8>> {
    let all = scope("reader").fail_fast(async |s| -> io::Result<_> {
        let mut all = Vec::new();
        while let Some(buf) = stream.recv(s.pool()).await? {
            all.extend_from_slice(&buf);
        }
        Ok(all)
    });
    Ok(all.await?)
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
fn accepted_bytes_go_out_after_a_drop() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let both = scope("service").fail_fast(async |s| -> io::Result<_> {
            let mut stream = PollStream::new(server.into(), &s.spawner()).linger(LONG);
            let accepted = stuff(&mut stream).await;
            drop(stream);
            Ok((accepted, read_to_end(&client).await?.len()))
        });
        let (accepted, received) = both.await.unwrap();
        assert_eq!(accepted, received);
    });
}

#[test]
fn the_linger_ends_if_the_peer_never_reads() {
    on_every_backend(async || {
        let (_client, server) = pair().await;
        let service = scope("service").timeout(LONG).fail_fast(async |s| -> io::Result<_> {
            Ok(stuff(&mut PollStream::new(server.into(), &s.spawner()).linger(SHORT)).await)
        });
        service.await.unwrap();
        assert_eq!(stats().operations, 0);
    });
}

#[test]
fn a_send_timeout_ends_writing_for_good() {
    on_every_backend(async || {
        let (_client, server) = pair().await;
        let service = scope("service").fail_fast(async |s| -> io::Result<_> {
            let mut stream = PollStream::new(server.into(), &s.spawner()).send_timeout(SHORT);
            while write(&mut stream, &[1; 1 << 16]).await.is_ok() {}
            Ok(write(&mut stream, b"more").await.unwrap_err().kind())
        });
        assert_eq!(service.await.unwrap(), io::ErrorKind::TimedOut);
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
