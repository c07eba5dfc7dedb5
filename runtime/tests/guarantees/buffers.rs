//! Pools, their limits and reservations, and `Buf`.

use crate::support::*;
use ringfence::buf::{Buf, Pool};
use ringfence::observe::stats;
use ringfence::scope;
use ringfence::time::{sleep, timeout};
use ringfence_testkit::*;
use std::io::{ErrorKind, Write};
use std::pin::pin;

async fn is_full(pool: Pool<'_>) -> bool {
    timeout(SHORT, pool.alloc()).await.is_err()
}

#[test]
fn at_the_limit_alloc_and_recv_wait_until_the_last_view_is_dropped() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let limited = scope("limited").buffer_limit(1).fail_fast(async |s| {
            client.send_all("x").await?;
            let whole = s.pool().alloc().await?;
            let view = whole.slice(..);
            drop(whole);
            let mut recv = pin!(server.recv(s.pool()));
            assert!(poll_once(recv.as_mut()).await.is_pending() && is_full(s.pool()).await);
            assert_eq!((s.pool().held(), stats().operations), (1, 0), "nothing is armed");
            drop(view);
            Outcome::Ok(recv.await?.unwrap().to_vec())
        });
        assert_eq!(limited.await.unwrap(), b"x");
    });
}

#[test]
fn a_limit_counts_the_pools_inside_it_and_a_reservation_survives_their_greed() {
    on_every_backend(async || {
        let outer = scope("outer").buffer_limit(4).fail_fast(async |outer| {
            let reserved = scope("reserved").reserve_buffers(1).fail_fast(async |s| {
                let pool = outer.pool();
                let greedy = [pool.alloc().await?, pool.alloc().await?];
                let inner = scope("inner").buffer_limit(100).fail_fast(async |inner| {
                    let _reserved = inner.pool().alloc().await?;
                    let _last = inner.pool().alloc().await?;
                    Outcome::Ok((pool.held(), is_full(inner.pool()).await))
                });
                assert_eq!(inner.await?, (4, true));
                let _rest = (greedy, pool.alloc().await?);
                assert!(is_full(pool).await);
                let _mine = s.pool().alloc().await?;
                Outcome::Ok(is_full(s.pool()).await)
            });
            Outcome::Ok((reserved.await?, outer.pool().held()))
        });
        assert_eq!(outer.await.unwrap(), (true, 0));
    });
}

#[test]
fn a_reservation_waits_until_it_fits_and_one_that_never_could_panics() {
    on_every_backend(async || {
        let outer = scope("outer").buffer_limit(2).fail_fast(async |s| {
            let reserving =
                |count| scope("inner").reserve_buffers(count).fail_fast(async |_| Outcome::Ok(()));
            let held = s.pool().alloc().await?;
            let mut waiting = pin!(reserving(2));
            assert!(poll_once(waiting.as_mut()).await.is_pending());
            drop(held);
            waiting.await?;
            Outcome::Ok(panic_of(reserving(3)).await)
        });
        assert!(outer.await.unwrap().contains("raise the limit"));
    });
}

#[test]
fn no_waiter_is_stranded_among_limits_reservations_and_cancels() {
    on_every_backend(async || {
        let outer = scope("outer").buffer_limit(4).timeout(LONG).fail_fast(async |outer| {
            for seed in 0..12 {
                let builder = scope("inner").buffer_limit(2 + seed % 2).reserve_buffers(seed % 3);
                let inner = builder.fail_fast(async move |s| {
                    for task in 0..3 {
                        s.spawn("user", async move {
                            let mut random = fastrand::Rng::with_seed((seed * 3 + task) as u64);
                            for _ in 0..10 {
                                let patience = if random.bool() { LONG } else { SHORT / 50 };
                                let _buf = timeout(patience, s.pool().alloc()).await;
                                assert!(stats().buffers <= 4 && s.pool().held() <= 2 + seed % 2);
                                sleep(SHORT / 50 * random.u32(..3)).await?;
                            }
                            Outcome::Ok(())
                        });
                    }
                    Ok(())
                });
                outer.spawn("inner", async { Outcome::Ok(inner.await?) });
            }
            Ok(())
        });
        outer.await.unwrap();
    });
}

#[test]
fn a_flood_at_a_handler_that_stopped_reading_is_slowed_and_starves_nobody() {
    let test = async || {
        let (flooder, flooded) = narrow_pair().await;
        let all = job(async |s, _| {
            let flooder = s.own(flooder);
            let flood = s.spawn_background("flood", flooder.send_all(vec![0; 4 * TOO_MUCH]));
            // Leaves a standing receive armed, which the flood feeds.
            s.own(flooded).recv(s.pool()).await?;
            let echoes = (0..99u8).map(async |id| {
                let (client, server) = pair().await;
                for _ in 0..3 {
                    client.send_all(vec![id; 10]).await?;
                    assert_eq!(*server.read_exact(s.pool(), 10).await?, [id; 10]);
                }
                Outcome::Ok(())
            });
            futures_util::future::try_join_all(echoes).await?;
            let before = stats().operations_started;
            sleep(SHORT * 4).await?;
            assert!(stats().operations_started - before < 10, "something spins");
            assert!(!flood.is_finished() && flooder.bytes_sent() < TOO_MUCH as u64);
            Ok(())
        });
        all.await.unwrap();
    };
    with_every_backend(|builder| run(&builder.buffers(8), test()));
}

#[test]
fn a_buf_is_filled_sliced_and_shared_without_a_copy() {
    let test = async |pool: Pool<'_>| {
        let mut buf = pool.alloc().await?;
        assert_eq!((buf.len(), buf.room(), pool.buffer_size()), (0, 8, 8));
        write!(buf, "{}", 12_345)?;
        buf.append_zeros(2)[0] = b'!';
        assert_eq!((buf.append(b"abc"), &*buf), (1, &b"12345!\0a"[..]));
        assert_eq!(buf.write_all(b"more").unwrap_err().kind(), ErrorKind::WriteZero);

        let mut view = buf.slice(1..=4);
        view.advance(1);
        view.truncate(2);
        assert_eq!((&*view, view.as_ptr()), (&b"34"[..], buf[2..].as_ptr()));
        assert_eq!((view.room(), view.append(b"x"), view.append_zeros(1).len()), (0, 0, 0));
        assert!(buf.get_mut().is_none() && pool.held() == 1);

        drop(view);
        buf.get_mut().unwrap()[0] = b'0';
        assert_eq!(&buf[..2], b"02");
        buf.clear();
        assert_eq!(buf.append_zeros(100), [0; 8], "old bytes never show");
        assert!(panic_of(async { buf.slice(4..9) }).await.contains("outside a buffer of 8 bytes"));
        Ok(())
    };
    with_every_backend(|builder| run(&builder.buffer_size(8), with_pool(test)));
}

#[test]
fn a_buf_takes_over_a_vec_bytes_or_a_static_without_a_copy() {
    let (vec, bytes, fixed) = (vec![1, 2], bytes::Bytes::from(vec![3]), &b"four"[..]);
    let addresses = [vec.as_ptr(), bytes.as_ptr(), fixed.as_ptr()];
    let mut bufs: [Buf<'_>; 3] = [vec.into(), bytes.into(), fixed.into()];
    assert_eq!(bufs.each_ref().map(|buf| buf.as_ptr()), addresses);
    assert_eq!(bufs.each_mut().map(|buf| buf.get_mut().is_some()), [true, false, false]);
}
