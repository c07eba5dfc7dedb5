use ringfence::io::{progress_timeout, until_stalled};
use ringfence::time::{now, sleep, within};
use ringfence::{Cancelled, Reason};
use ringfence_testkit::*;
use std::cell::Cell;
use std::io;
use std::time::Duration;

#[test]
fn bytes_count_when_the_peer_has_them_and_not_when_the_kernel_does() {
    on_real_backends(async || {
        let (client, server) = narrow_pair().await;
        let progress = server.as_ref().progress();
        within(SHORT * 10, server.send_all(vec![0; TOO_MUCH])).await.unwrap_err();
        let sent = server.bytes_sent();
        assert!(progress.acknowledged() < sent && progress.is_delivering());

        with_pool(async |pool| {
            client.read_exact(pool, sent as usize).await?;
            client.send_all("abc").await?;
            server.read_exact(pool, 3).await.map(drop)
        })
        .await;
        wait_until(|| !progress.is_delivering()).await;
        assert_eq!((progress.acknowledged(), progress.received()), (sent, 3));
        assert_eq!(progress.total(), sent + 3);
    });
}

#[test]
fn a_stall_is_never_found_early_and_at_most_a_quarter_late() {
    with_simulator(|builder| {
        run(&builder, async {
            for steps in 0..20 {
                let (count, last) = (Cell::new(0), Cell::new(now()));
                let work = async {
                    for step in 0..steps {
                        sleep(LONG * (99 - step) / 100).await?;
                        count.set(count.get() + 1);
                        last.set(now());
                    }
                    sleep(Duration::MAX).await
                };
                let error: Cancelled =
                    progress_timeout(LONG, || count.get(), work).await.unwrap_err();
                assert_eq!((error.reason(), count.get()), (Reason::Deadline, steps.into()));
                assert!((LONG..LONG * 126 / 100).contains(&(now() - last.get())));
            }
        });
    });
}

#[test]
fn no_limit_spins_or_panics_and_a_cancellation_ends_the_wait() {
    on_every_backend(async || {
        until_stalled(Duration::ZERO, || 0).await.unwrap();
        within(SHORT, until_stalled(Duration::MAX, || 0)).await.unwrap_err();
        let foreign = progress_timeout(SHORT, || 0, std::future::pending::<io::Result<()>>());
        assert_eq!(foreign.await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    });
}

#[test]
fn a_stream_that_is_set_to_reset_ends_cleanly_if_it_is_carried_on() {
    on_every_backend(async || {
        for way in ["dropped", "sent on", "shut down"] {
            let (client, server) = pair().await;
            server.as_ref().reset_on_drop();
            match way {
                "sent on" => server.send_all("more").await.unwrap(),
                "shut down" => server.shutdown(std::net::Shutdown::Write).await.unwrap(),
                _ => {}
            }
            drop(server);
            let end = with_pool(async |pool| Ok(recv_to_end(&client, pool).await)).await;
            assert_eq!(end.is_err(), way == "dropped", "{way}");
        }
    });
}
