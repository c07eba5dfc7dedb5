//! `Notify`, `watch`, `broadcast` and the unbounded channels.

use ringfence::remote::broadcast::{self, RecvError};
use ringfence::remote::{self, Notify, watch};
use ringfence::sync::{self, SendError};
use ringfence::time::{sleep, timeout};
use ringfence::{Cores, Reason, core_index};
use ringfence_testkit::*;
use std::io;
use std::pin::pin;

async fn is_ready(future: impl Future) -> bool {
    // A turn of its own, so that only the wait itself can make it pending.
    settle().await.unwrap();
    poll_once(pin!(future)).await.is_ready()
}

#[test]
fn notify_one_ends_the_oldest_wait_and_keeps_one_notification_at_most() {
    on_every_backend(async || {
        let notify = Notify::new();
        let mut waits = [(); 3].map(|()| Box::pin(notify.notified()));
        for wait in &mut waits {
            assert!(!is_ready(wait).await);
        }
        notify.notify_one();
        notify.notify_one();
        let [first, second, mut third] = waits;
        assert!(!is_ready(&mut third).await && is_ready(second).await);
        drop(first);
        assert!(is_ready(third).await);
        notify.notify_one();
        notify.notify_one();
        assert!(is_ready(notify.notified()).await && !is_ready(notify.notified()).await);
    });
}

#[test]
fn notify_waiters_ends_the_waits_made_so_far_and_leaves_a_kept_notification() {
    on_every_backend(async || {
        let notify = Notify::new();
        let (mut polled, unpolled) = (pin!(notify.notified()), notify.notified());
        assert!(!is_ready(&mut polled).await);
        notify.notify_waiters();
        assert!(is_ready(polled).await && is_ready(unpolled).await);
        assert_eq!(timeout(SHORT, notify.notified()).await.unwrap_err().reason(), Reason::Deadline);

        notify.notify_one();
        let _made = notify.notified();
        notify.notify_waiters();
        assert!(is_ready(notify.notified()).await);
    });
}

#[test]
fn a_watcher_sees_the_latest_value_once_and_then_the_end() {
    on_every_backend(async || {
        let (sender, mut receiver) = watch::channel(0);
        assert!(!is_ready(receiver.changed()).await);
        let held = receiver.get();
        assert_eq!([*sender.send(1), *sender.clone().send(2), *held], [0, 1, 0]);
        let (mut behind, mut late) = (receiver.clone(), sender.subscribe());
        assert_eq!(receiver.changed().await.unwrap().as_deref(), Some(&2));
        assert!(!is_ready(receiver.changed()).await && sender.receiver_count() == 3);
        assert_eq!(receiver.wait_for(|&it| it == 2).await.unwrap().as_deref(), Some(&2));

        let mut waiting = pin!(late.wait_for(|&it| it == 3));
        assert!(!is_ready(&mut waiting).await);
        drop(sender);
        assert_eq!(waiting.await, Ok(None));
        assert_eq!(behind.changed().await.unwrap().as_deref(), Some(&2));
        assert_eq!((behind.changed().await, *behind.get()), (Ok(None), 2));
    });
}

#[test]
fn a_broadcast_receiver_that_falls_behind_is_told_how_far_and_holds_up_nobody() {
    on_every_backend(async || {
        let (sender, mut slow) = broadcast::channel(3);
        let mut quick = sender.subscribe();
        for number in 0..10 {
            assert_eq!((sender.send(number), quick.recv().await), (Ok(2), Ok(Some(number))));
        }
        assert_eq!(sender.subscribe().try_recv(), Ok(None));
        drop(sender);
        for expected in [Err(RecvError::Lagged(7)), Ok(Some(7)), Ok(Some(8)), Ok(Some(9)), Ok(None)]
        {
            assert_eq!(slow.recv().await, expected);
        }
        let (alone, _) = broadcast::channel(1);
        assert_eq!(alone.send(1), Err(SendError::Closed(1)));
    });
}

#[test]
fn a_cancelled_scope_takes_neither_a_change_nor_a_message() {
    on_every_backend(async || {
        let ((setter, mut watcher), (sender, mut receiver)) =
            (watch::channel(0), broadcast::channel(1));
        setter.send(1);
        sender.send(1).unwrap();
        let cancelled = timeout(SHORT, async {
            sleep(LONG).await.unwrap_err();
            watcher.changed().await.unwrap_err();
            watcher.wait_for(|_| true).await.unwrap_err();
            receiver.recv().await
        });
        assert!(matches!(cancelled.await, Err(RecvError::Cancelled(_))));
        assert!(is_ready(watcher.changed()).await && receiver.try_recv() == Ok(Some(1)));
    });
}

#[test]
fn no_wake_is_lost_between_cores() {
    const ROUNDS: u32 = 300;
    with_real_backends(|builder| {
        let ((news, first), (answers, answered)) = (broadcast::channel(1), watch::channel(0));
        let notify = Notify::new();
        let ran = Cores::new().count(2).runtime(builder).run(async |_| {
            let (mut heard, mut answered) = (first.clone(), answered.clone());
            timeout(LONG, async {
                for round in 1..=ROUNDS {
                    if core_index() == Some(0) {
                        news.send(round)?;
                        answered.wait_for(|&it| it == round).await?;
                        notify.notify_one();
                    } else {
                        answers.send(heard.recv().await?.unwrap());
                        notify.notified().await?;
                    }
                }
                io::Result::Ok(())
            })
            .await
        });
        ran.unwrap();
    });
    assert_travels!(true: Notify, watch::Sender<u8>, watch::Receiver<u8>, broadcast::Sender<u8>);
    assert_travels!(true: broadcast::Receiver<u8>, remote::UnboundedSender<u8>);
}

#[test]
fn an_unbounded_channel_takes_all_without_a_wait() {
    on_every_backend(async || {
        let ((near, here), (far, there)) = (sync::unbounded_channel(), remote::unbounded_channel());
        for number in 0..3000 {
            near.send(number).and(far.clone().send(number)).unwrap();
        }
        drop(near);
        for number in 0..3000 {
            assert_eq!([here.recv().await, there.recv().await], [Ok(Some(number)); 2]);
        }
        drop(there);
        assert_eq!((here.recv().await, far.send(1)), (Ok(None), Err(SendError::Closed(1))));
    });
}
