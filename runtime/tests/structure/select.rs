//! `select!`.

use crate::{Log, fail, forever, ms, panic_of, turns};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ringfence::sync::{Mutex, RwLock, channel};
use ringfence::time::{now, sleep, timeout};
use ringfence::{
    CancelHandle, Cancelled, Reason, ReportKind, Runtime, remote, scope, select, shield,
};
use ringfence_net::{TcpListener, TcpStream, UdpSocket};
use ringfence_testkit::*;
use std::future::{pending, ready};
use std::io;
use std::pin::pin;
use std::sync::mpsc;

async fn with_cleanup(log: &Log) -> io::Result<()> {
    let inner = scope("inner").fail_fast(async |s| {
        s.defer("defer", LONG, async { Ok(turns(2).await.map(|()| log.push("deferred"))?) });
        log.hang("body").await
    });
    Ok(inner.await?)
}

#[test]
fn losers_are_cancelled_and_joined_before_the_handler_runs() {
    on_every_backend(async || {
        let log = Log::default();
        let yielding = async {
            turns(usize::MAX).await.unwrap_err();
            log.push("told");
        };
        let parent = scope("parent").fail_fast(async |_| {
            select! {
                _ = with_cleanup(&log) => unreachable!(),
                () = yielding => unreachable!(),
                () = pending() => unreachable!(),
                won = turns(3) => won.map(|()| log.push("won")),
            }?
        });
        parent.await.unwrap();
        assert_eq!(log.take(), ["told", "body stopped", "deferred", "won"]);
    });
}

/// `receive` is waiting, and `deliver` has made it ready, when another arm wins.
async fn lose_though_ready(receive: impl Future, deliver: impl Future) {
    let winner = async {
        turns(1).await.unwrap();
        deliver.await;
        // The kernel's answer comes in, and the loser is not polled meanwhile.
        ringfence::task::check_cancelled().unwrap();
    };
    select! {
        biased;
        () = winner => {}
        _ = receive => unreachable!(),
            late _ => panic!("it took what it should have left"),
    }
    .unwrap();
}

#[test]
fn a_losing_wait_leaves_its_message_or_its_lock() {
    on_every_backend(async || {
        let ((sender, receiver), (far, near)) = (channel(1), remote::channel(1));
        lose_though_ready(receiver.recv(), sender.send(1)).await;
        lose_though_ready(near.recv(), far.send(2)).await;
        assert_eq!((receiver.try_recv(), near.try_recv()), (Some(1), Some(2)));

        let (tell, mut told) = tokio::sync::mpsc::channel(1);
        lose_though_ready(told.recv(), tell.send(3)).await;
        assert_eq!(told.try_recv(), Ok(3));

        let lock = Mutex::new(());
        let held = lock.try_lock();
        lose_though_ready(lock.lock(), async { drop(held) }).await;
        assert!(lock.try_lock().is_some());

        let lock = RwLock::new(());
        let held = lock.try_read();
        lose_though_ready(lock.write(), async { drop(held) }).await;
        assert!(lock.try_write().is_some());
    });
}

#[test]
fn a_losing_wait_leaves_its_notification_its_change_or_its_broadcast() {
    on_every_backend(async || {
        let notify = remote::Notify::new();
        lose_though_ready(notify.notified(), async { notify.notify_one() }).await;
        assert!(poll_once(pin!(notify.notified())).await.is_ready());

        let (sender, mut receiver) = remote::watch::channel(0);
        lose_though_ready(receiver.changed(), async { sender.send(1) }).await;
        assert!(poll_once(pin!(receiver.changed())).await.is_ready());

        let (sender, mut receiver) = remote::broadcast::channel(1);
        lose_though_ready(receiver.recv(), async { sender.send(1) }).await;
        assert_eq!(receiver.try_recv(), Ok(Some(1)));
    });
}

#[test]
fn no_byte_or_connection_is_lost_whichever_arm_wins() {
    on_every_backend(async || {
        let ((client, server), listener) = (pair().await, TcpListener::bind(ANY_PORT).unwrap());
        let all = scope("all").fail_fast(async |s| -> io::Result<_> {
            let (mut bytes, mut accepted, mut clients) = (Vec::new(), 0, Vec::new());
            for byte in 0..100 {
                let act = async {
                    clients.push(TcpStream::connect(listener.local_addr()?).await?);
                    client.send_all(vec![byte]).await
                };
                let mut act = pin!(act);
                loop {
                    select! {
                        acted = &mut act => break acted?,
                        buf = server.recv(s.pool()) => bytes.extend_from_slice(&buf?.unwrap()),
                        connection = listener.accept() => accepted += connection.map(|_| 1)?,
                    }?;
                }
            }
            bytes.extend_from_slice(&server.read_exact(s.pool(), 100 - bytes.len()).await?);
            for _ in accepted..100 {
                listener.accept().await?;
            }
            Ok(bytes)
        });
        assert_eq!(
            timeout(LONG, async { io::Result::Ok(all.await?) }).await.unwrap(),
            Vec::from_iter(0..100)
        );
    });
}

#[test]
fn a_losing_receive_leaves_its_datagram() {
    on_real_backends(async || {
        let socket = UdpSocket::bind(ANY_PORT).unwrap();
        let address = socket.local_addr().unwrap();
        with_pool(async |pool| {
            for byte in 0..20 {
                let byte = [byte];
                lose_though_ready(socket.recv_from(pool, 8), socket.send_to(&byte, address)).await;
                assert_eq!(*socket.recv_from(pool, 8).await?.0.buf, byte);
            }
            io::Result::Ok(())
        })
        .await;
    });
}

#[test]
fn a_loser_that_finishes_all_the_same_goes_to_its_late_handler_first() {
    on_every_backend(async || {
        let log = Log::default();
        let write = shield("write", LONG, async { turns(5).await.map(|()| "written") });
        let selected = select! {
            _ = write => unreachable!(),
                late written => log.push(written.unwrap()),
            _ = forever::<()>() => unreachable!(), late _ => panic!("it was cut short"),
            _ = turns(1) => log.push("won")
        };
        assert_eq!((selected, log.take()), (Ok(()), vec!["written".into(), "won".into()]));
    });
}

#[test]
fn the_failure_of_a_loser_is_reported() {
    with_every_backend(|builder| {
        let (tell, told) = mpsc::channel();
        let builder = builder.on_report(move |it| tell.send((it.kind(), it.to_string())).unwrap());
        run(&builder, async {
            let shielded = async {
                forever::<()>().await.unwrap_err();
                shield("flush", LONG, ready(fail::<()>("disk full"))).await
            };
            let deferred = scope("inner").fail_fast(async |s| {
                s.defer("flush", LONG, ready(fail("disk full")));
                forever::<()>().await
            });
            select! { _ = shielded => {}, _ = deferred => {}, _ = turns(2) => {} }.unwrap();
        });
        let told = told.try_iter().map(|(kind, text)| (kind, text.contains("disk full")));
        assert_eq!(Vec::from_iter(told), [(ReportKind::LostError, true); 2]);
    });
}

#[test]
fn an_arm_that_borrows_its_work_keeps_running() {
    on_virtual_clock(async || {
        let (start, mut ticks, mut ended) = (now(), 0, Vec::new());
        let nap = async |millis| sleep(ms(millis)).await.map(|()| (now() - start).as_millis());
        let (mut by_mut, mut by_pin) = (Box::pin(nap(25)), pin!(nap(35)));
        let mut stream = FuturesUnordered::from_iter([nap(45), nap(55)]);
        while ended.len() < 4 {
            select! {
                at = &mut by_mut, if ended.is_empty() => ended.push(at),
                at = by_pin.as_mut(), if ended.len() < 2 => ended.push(at),
                at = stream.next() => ended.extend(at),
                _ = sleep(ms(4)) => ticks += 1,
            }
            .unwrap();
        }
        assert_eq!((ended, ticks), ([25, 35, 45, 55].map(Ok).into(), 12));
    });
}

#[test]
fn a_cancellation_is_an_error_and_picks_no_arm() {
    on_every_backend(async || {
        let (log, (sender, receiver), handle) = (Log::default(), channel(1), CancelHandle::new());
        let parent = scope("parent").cancel_on(&handle).fail_fast(async |s| {
            s.spawn("canceller", async {
                turns(3).await?;
                sender.try_send(1).unwrap();
                handle.cancel();
                Ok(())
            });
            let (mut lent, mut foreign) = (pin!(with_cleanup(&log)), pending());
            let selected = select! {
                _ = sleep(LONG) => unreachable!(),
                _ = receiver.recv() => unreachable!(),
                () = &mut foreign => unreachable!(),
                _ = &mut lent => unreachable!(),
            };
            assert_eq!(
                selected.map_err(|why: Cancelled| why.reason()),
                Err::<(), _>(Reason::Request)
            );
            select! { () = ready(()) => log.push("picked") }
        });
        assert!(parent.await.unwrap_err().cleanup_failures().is_empty());
        assert_eq!(
            (log.take(), receiver.try_recv()),
            (vec!["body stopped".into(), "deferred".into()], Some(1))
        );
    });
}

#[test]
fn a_cancelled_select_on_foreign_futures_returns_and_takes_nothing() {
    on_every_backend(async || {
        let (tell, mut told) = futures_channel::oneshot::channel();
        let (handle, log) = (CancelHandle::new(), Log::default());
        let parent = scope("parent").cancel_on(&handle).fail_fast(async |_| {
            let canceller = async {
                turns(1).await.unwrap();
                tell.send(1).unwrap();
                handle.cancel();
                pending::<()>().await
            };
            let selected = select! { biased; () = canceller => {}, _ = &mut told => {} };
            selected.inspect_err(|_| log.push("returned"))
        });
        parent.await.unwrap_err();
        assert_eq!((log.take(), told.try_recv()), (vec!["returned".into()], Ok(Some(1))));
    });
}

#[test]
fn a_panic_resumes_after_the_other_arms_have_cleaned_up() {
    on_every_backend(async || {
        let log = Log::default();
        let panicking = async { turns(2).await.map(|()| panic!("boom")) };
        let selecting = async {
            select! { _ = with_cleanup(&log) => {}, _ = panicking => {} }
        };
        assert_eq!(panic_of(selecting).await, "boom");
        assert_eq!(log.take(), ["body stopped", "deferred"]);
        let none = async {
            select! { () = ready(()), if log.take().len() > 9 => {} }
        };
        assert!(panic_of(none).await.starts_with("every arm of a `select!` is disabled"));
    });
}

#[test]
fn the_seed_breaks_ties_unless_it_is_biased() {
    let picks = |seed| {
        Runtime::builder().simulate(seed).build().unwrap().block_on(async {
            let mut picks = Vec::new();
            for _ in 0..30 {
                assert_eq!(select! { biased; a = ready(0) => a, b = ready(1) => b }, Ok(0));
                picks.push(
                    select! { a = ready(0) => a, b = ready(1) => b, c = ready(2) => c }.unwrap(),
                );
            }
            picks
        })
    };
    assert_eq!(picks(1), picks(1));
    assert_ne!(picks(1), picks(2));
    assert!((0..3).all(|arm| picks(1).contains(&arm)));
}

#[test]
fn a_handler_can_use_what_the_arms_had_borrowed() {
    on_every_backend(async || {
        let mut list = vec![1];
        let first = async |list: &mut Vec<u32>| list[0];
        select! {
            number = first(&mut list) => list.push(number + 1),
            () = pending() => list.clear(),
        }
        .unwrap();
        assert_eq!(list, [1, 2]);
    });
}

/// The reports that `test` causes.
fn reported(expected: &[&str], test: impl AsyncFn()) {
    with_every_backend(|builder| {
        let (tell, told) = mpsc::channel();
        run(
            &builder.on_report(move |it| tell.send(it.detail().map(str::to_owned)).unwrap()),
            test(),
        );
        assert_eq!(Vec::from_iter(told.try_iter().flatten()), expected);
    });
}

#[test]
fn a_losing_arm_leaves_a_finished_task_its_outcome_unless_it_has_a_late_handler() {
    reported(&["unread"], async || {
        let parent = scope("parent").fail_fast(async |s| {
            let [first, mut kept, late] = [1, 2, 3].map(|value| s.spawn("task", ready(Ok(value))));
            let (unread, mut taken) =
                (s.spawn_optional("optional", ready(fail::<()>("unread"))), None);
            select! {
                biased;
                _ = first => {}
                _ = timeout(LONG, &mut kept) => unreachable!(),
                _ = unread => unreachable!(),
                _ = late => unreachable!(), late value => taken = value.ok(),
            }?;
            Ok::<_, Cancelled>((kept.await?, taken))
        });
        assert_eq!(parent.await.unwrap(), (2, Some(3)));
    });
}

#[test]
fn a_shield_that_fails_in_a_lent_arm_or_in_a_future_that_is_then_dropped_is_reported() {
    for is_lent in [true, false] {
        reported(&["disk full"], async || {
            let parent = scope("parent").fail_fast(async |s| {
                s.spawn_background("stopped", async {
                    let mut work = pin!(async {
                        forever::<()>().await.unwrap_err();
                        shield("flush", LONG, ready(fail::<()>("disk full"))).await
                    });
                    if is_lent {
                        return select! { result = &mut work => result }?;
                    }
                    let result = work.await;
                    pending::<()>().await;
                    result
                });
                Ok(turns(2).await?)
            });
            parent.await.unwrap();
        });
    }
}
