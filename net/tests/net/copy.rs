//! `copy_both_ways`, between a client and a backend.

use crate::tcp::reset;
use ringfence::buf::Pool;
use ringfence::observe::stats;
use ringfence::scope;
use ringfence::sim::{Network, set_network};
use ringfence::time::{now, sleep, timeout, within};
use ringfence_net::{Copied, CopyError, TcpStream, copy_both_ways};
use ringfence_testkit::*;
use std::error::Error;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::time::Duration;

/// Copies as a proxy would, and closes both streams afterwards.
async fn proxy(a: TcpStream, b: TcpStream, idle: Duration) -> Result<Copied, CopyError> {
    with_pool(async |pool| Ok(copy_both_ways(&a, &b, pool, idle).await)).await
}

async fn assert_reset(ends: [TcpStream; 2]) {
    for end in ends {
        let error = with_pool(async |pool| Ok(recv_to_end(&end, pool).await.unwrap_err())).await;
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
}

#[test]
fn a_long_reply_trickles_back_after_the_client_has_finished_sending() {
    on_every_backend(async || {
        let ((client, a), (b, backend)) = (narrow_pair().await, narrow_pair().await);
        let reply = patterned(1 << 20);
        let exchange = scope("exchange").fail_fast(async |s| {
            let copied = s.spawn("proxy", async { Ok(proxy(a, b, LONG).await?) });
            s.spawn("backend", async {
                assert_eq!(recv_to_end(&backend, s.pool()).await?, b"request");
                for part in reply.chunks(50_000) {
                    backend.send_all(part.to_vec()).await?;
                    sleep(SHORT / 5).await?;
                }
                backend.shutdown(Shutdown::Write).await
            });
            client.send_all("request").await?;
            client.shutdown(Shutdown::Write).await?;
            assert!(recv_to_end(&client, s.pool()).await? == reply);
            Ok(copied.await?)
        });
        let copied = exchange.await.unwrap();
        assert_eq!((copied.a_to_b, copied.b_to_a), (7, 1 << 20));
    });
}

#[test]
fn a_silent_backend_resets_both_connections_after_the_idle_time() {
    on_every_backend(async || {
        let ((client, a), (b, backend), start) = (pair().await, pair().await, now());
        let error = proxy(a, b, SHORT * 4).await.unwrap_err();
        assert!(now() - start >= SHORT * 4);
        assert_eq!((error.error.kind(), error.copied), (ErrorKind::TimedOut, Copied::default()));
        assert!(error.source().unwrap().is::<io::Error>());
        assert!(ringfence::Cancelled::from_io(&error.into()).is_some());
        assert_reset([client, backend]).await;
    });
}

#[test]
fn a_copy_that_is_cancelled_resets_both_peers() {
    on_every_backend(async || {
        let ((client, a), (b, backend)) = (pair().await, pair().await);
        let copy =
            async |pool: Pool<'_>| Ok(within(SHORT, copy_both_ways(&a, &b, pool, LONG)).await);
        with_pool(copy).await.unwrap_err();
        drop((a, b));
        assert_reset([client, backend]).await;
    });
}

#[test]
fn a_side_that_never_reads_is_cut_off_and_the_count_is_exact() {
    on_every_backend(async || {
        let ((client, a), (b, backend)) = (narrow_pair().await, narrow_pair().await);
        let flooded = scope("flooded").fail_fast(async |s| {
            s.spawn_background("flood", client.send_all(vec![0; 4 * TOO_MUCH]));
            io::Result::Ok(copy_both_ways(&a, &b, s.pool(), SHORT * 10).await.unwrap_err())
        });
        let error = flooded.await.unwrap();
        assert_eq!((error.error.kind(), stats().operations), (ErrorKind::TimedOut, 0));
        b.shutdown(Shutdown::Write).await.unwrap();
        let received = with_pool(async |pool| recv_to_end(&backend, pool).await).await;
        assert_eq!(error.copied.a_to_b, received.len() as u64);
    });
}

#[test]
fn traffic_in_one_direction_alone_keeps_the_copy_alive() {
    with_simulator(|builder| {
        let test = async |towards_the_client: bool| {
            let ((client, a), (b, backend), start) = (pair().await, pair().await, now());
            let talker = if towards_the_client { &backend } else { &client };
            let exchange = scope("exchange").fail_fast(async |s| {
                s.spawn("talker", async {
                    for _ in 0..10 {
                        sleep(LONG / 2).await?;
                        talker.send_all("x").await?;
                    }
                    io::Result::Ok(())
                });
                Ok(proxy(a, b, LONG).await.unwrap_err().copied)
            });
            let copied = exchange.await.unwrap();
            assert_eq!(copied.a_to_b + copied.b_to_a, 10);
            assert_eq!((now() - start).div_duration_f64(LONG).round(), 6.0);
        };
        [false, true].into_iter().for_each(|direction| run(&builder, test(direction)));
    });
}

#[test]
fn a_reset_on_either_side_is_passed_on_at_once() {
    on_real_backends(async || {
        for swapped in [false, true] {
            let ((resetting, a), (mut other, b)) = (pair_with_std().await, pair_with_std().await);
            reset(resetting);
            let (a, b) = if swapped { (b, a) } else { (a, b) };
            let error = proxy(a, b, LONG).await.unwrap_err();
            assert_eq!(io::Error::from(error).kind(), ErrorKind::ConnectionReset);
            assert_eq!(other.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
    });
}

/// The proxy's one send outlasts the test, and only the bytes acknowledged show the reader's progress.
#[test]
fn a_slow_reader_that_keeps_reading_is_not_idle() {
    const IDLE: Duration = Duration::from_secs(2);
    const STEPS: u32 = 30;
    let test = async || {
        set_network(Network::new().capacity(4_096));
        let (client, a) = pair().await;
        let (b, _backend) = pair().await;
        let exchange = scope("exchange").fail_fast(async |s| {
            b.unread(&vec![0; TOO_MUCH]);
            s.spawn_background("proxy", async {
                Ok(copy_both_ways(&a, &b, s.pool(), IDLE).await?)
            });
            for _ in 0..STEPS {
                sleep(IDLE * 3 / 2 / STEPS).await?;
                assert!(!client.read_exact(s.pool(), 4_096).await?.is_empty());
            }
            io::Result::Ok(())
        });
        timeout(LONG, async { io::Result::Ok(exchange.await?) }).await.unwrap();
    };
    with_simulator(|builder| run(&builder.buffer_size(TOO_MUCH), test()));
}
