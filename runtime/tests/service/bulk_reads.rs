//! A `PollStream` whose peer sends in bulk, so that it waits for readiness and receives by itself.

use ringfence::io::PollStream;
use ringfence::observe::{Observer, stats};
use ringfence::time::within;
use ringfence::{CancelHandle, Cancelled, Spawner, scope};
use ringfence_net::TcpStream;
use ringfence_testkit::*;
use std::future::poll_fn;
use std::io::{self, Write};
use std::pin::pin;

const LARGE: usize = 64 * 1024;

async fn read(stream: &mut PollStream, room: usize) -> io::Result<Vec<u8>> {
    let mut room = Box::new_uninit_slice(room);
    poll_fn(|cx| stream.poll_read(cx, &mut room).map_ok(<[u8]>::to_vec)).await
}

/// Sends `len` bytes, and reads them.
async fn pass(from: &TcpStream, to: &mut PollStream, len: usize) -> io::Result<()> {
    let passing = scope("pass").fail_fast(async |s| {
        s.spawn("send", from.send_all(patterned(len)));
        let mut all = Vec::new();
        while all.len() < len {
            all.extend(read(to, 2 * LARGE).await?);
        }
        assert!(all == patterned(len));
        io::Result::Ok(())
    });
    Ok(passing.await?)
}

/// Whether the stream, with nothing to read, waits for readiness and not in a receive.
async fn waits_for_readiness(stream: &mut PollStream, observer: &Observer) -> bool {
    assert!(poll_once(pin!(read(stream, LARGE))).await.is_pending());
    observer.snapshot(LONG).await.unwrap().to_string().contains("readable")
}

/// A stream that has taken its peer for one that sends in bulk.
async fn in_bulk(scope: &Spawner, observer: &Observer) -> io::Result<(TcpStream, PollStream)> {
    let (client, server) = pair().await;
    let mut stream = PollStream::new(server.into(), scope);
    pass(&client, &mut stream, 4 * LARGE).await?;
    assert!(waits_for_readiness(&mut stream, observer).await);
    Ok((client, stream))
}

fn observed(test: impl AsyncFn(&Observer)) {
    with_real_backends(|builder| {
        let observer = Observer::new();
        run(&builder.observer(&observer), test(&observer));
    });
}

#[test]
fn any_mix_of_large_and_small_messages_and_reads_keeps_every_byte_in_order() {
    let sent = patterned(3 << 20);
    for seed in seeds(4) {
        on_every_backend(async || {
            let ((client, server), mut random) = (pair().await, fastrand::Rng::with_seed(seed));
            let size =
                |random: &mut fastrand::Rng| 1 + (random.usize(..1 << 18) >> random.u8(..12));
            let service = scope("service").fail_fast(async |s| -> io::Result<_> {
                let (mut rest, mut sizes) = (&sent[..], random.fork());
                s.spawn("writer", async move {
                    while let Some(piece @ [_, ..]) =
                        rest.split_off(..rest.len().min(size(&mut sizes)))
                    {
                        client.send_all(piece.to_vec()).await?;
                    }
                    Ok(())
                });
                let (mut stream, mut all) = (PollStream::new(server.into(), &s.spawner()), vec![]);
                loop {
                    let bytes = match random.u8(..4) {
                        0 => {
                            let shown =
                                poll_fn(|cx| stream.poll_fill(cx).map_ok(<[u8]>::to_vec)).await?;
                            let count = shown.len().min(size(&mut random));
                            stream.consume(count);
                            shown[..count].to_vec()
                        }
                        _ => read(&mut stream, size(&mut random)).await?,
                    };
                    if bytes.is_empty() {
                        assert_eq!(stream.as_ref().progress().received(), all.len() as u64);
                        return Ok(all);
                    }
                    all.extend(bytes);
                }
            });
            assert!(service.await.unwrap() == sent, "seed {seed}");
        });
    }
}

#[test]
fn it_goes_back_to_receives_when_the_messages_are_small_again() {
    observed(async |observer| {
        let service = scope("service").fail_fast(async |s| -> io::Result<_> {
            let (client, mut stream) = in_bulk(&s.spawner(), observer).await?;
            for _ in 0..4 {
                pass(&client, &mut stream, 100).await?;
            }
            Ok(waits_for_readiness(&mut stream, observer).await)
        });
        assert!(!service.await.unwrap());
    });
}

#[test]
fn an_end_and_a_reset_are_told_apart_at_every_later_read() {
    observed(async |observer| {
        for expected in [Ok(vec![]), Err(io::ErrorKind::ConnectionReset)] {
            let service = scope("service").fail_fast(async |s| -> io::Result<_> {
                let (client, mut stream) = in_bulk(&s.spawner(), observer).await?;
                if expected.is_err() {
                    client.as_ref().reset_on_drop();
                }
                drop(client);
                for _ in 0..3 {
                    assert_eq!(read(&mut stream, LARGE).await.map_err(|it| it.kind()), expected);
                }
                Ok(())
            });
            service.await.unwrap();
        }
    });
}

#[test]
fn a_timeout_loses_nothing_and_nor_does_taking_the_socket_out() {
    observed(async |observer| {
        let service = scope("service").fail_fast(async |s| -> io::Result<_> {
            let (client, mut stream) = in_bulk(&s.spawner(), observer).await?;
            within(SHORT, read(&mut stream, LARGE)).await.unwrap_err();
            s.spawn("writer", async move { client.send_all(patterned(LARGE)).await });
            let mut all = read(&mut stream, 10).await?;
            let socket = stream.into_socket();
            all.extend(&*socket.read_exact(s.pool(), LARGE - 10).await?);
            Ok(all)
        });
        assert!(service.await.unwrap() == patterned(LARGE));
    });
}

#[test]
fn a_cancellation_stops_the_wait_for_readiness() {
    observed(async |observer| {
        let handle = CancelHandle::new();
        let service = scope("service").cancel_on(&handle).fail_fast(async |s| -> io::Result<_> {
            let (_client, mut stream) = in_bulk(&s.spawner(), observer).await?;
            handle.cancel();
            let error = read(&mut stream, LARGE).await.unwrap_err();
            assert!(Cancelled::from_io(&error).is_some(), "{error}");
            Ok(())
        });
        assert!(service.await.unwrap_err().cancelled().is_some());
        assert_eq!(stats().operations, 0);
    });
}

#[test]
fn a_peer_that_never_pauses_is_read_only_256_kib_at_a_time() {
    on_real_backends(async || {
        let (mut client, server) = pair_with_std().await;
        let service = scope("service").fail_fast(async |s| -> io::Result<_> {
            let mut stream = PollStream::new(server.into(), &s.spawner());
            let (mut since_wait, mut most) = (0, 0);
            client.write_all(&[1; LARGE])?;
            for _ in 0..300 {
                // What is read is replaced at once, so the socket is never empty.
                let mut polls = 0;
                let bytes = counting_polls(&mut polls, read(&mut stream, LARGE / 4)).await?;
                client.write_all(&bytes)?;
                since_wait = bytes.len() + if polls == 1 { since_wait } else { 0 };
                most = most.max(since_wait);
            }
            Ok(most)
        });
        let most = service.await.unwrap();
        assert!(most <= 4 * LARGE, "{most} bytes");
    });
}

#[test]
#[cfg(feature = "tokio")]
fn a_reset_that_a_waiting_send_has_met_is_no_clean_end() {
    // The ring of a core that hosts tokio retries a send at the end of any system call.
    with_real_backends(|builder| {
        run(&builder.tokio(true), async {
            let service = scope("service").fail_fast(async |s| -> io::Result<_> {
                let (client, server) = narrow_pair().await;
                let mut stream = PollStream::new(server.into(), &s.spawner());
                pass(&client, &mut stream, 4 * LARGE).await?;
                let part = [io::IoSlice::new(&[1; 1000])];
                while within(SHORT * 10, poll_fn(|cx| stream.poll_write(cx, &part))).await.is_ok() {
                }
                client.send_all(patterned(LARGE / 2)).await?;
                read(&mut stream, 1).await?;
                client.as_ref().reset_on_drop();
                drop(client);
                while !read(&mut stream, LARGE / 4).await?.is_empty() {}
                Ok(())
            });
            let error = service.await.unwrap_err().into_cause();
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
        });
    });
}
