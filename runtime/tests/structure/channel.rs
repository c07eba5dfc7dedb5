//! The bounded channel and the oneshot.

use crate::forever;
use futures_util::future::join;
use ringfence::sync::{SendError, channel, oneshot};
use ringfence::task::yield_now;
use ringfence::time::{timeout, within};
use ringfence::{CancelHandle, Cancelled, Reason, scope};
use ringfence_testkit::{LONG, SHORT, on_every_backend, pair, poll_once};
use std::cell::Cell;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

#[test]
fn a_full_channel_holds_its_sender_back_and_keeps_the_order() {
    on_every_backend(async || {
        let (sender, receiver) = channel(3);
        let all = scope("all").fail_fast(async |s| -> io::Result<_> {
            s.spawn("sender", async move {
                for number in 0..500 {
                    sender.send(number).await?;
                }
                Ok(())
            });
            let (mut received, mut peak) = (Vec::new(), 0);
            while let Some(number) = receiver.recv().await? {
                received.push(number);
                crate::turns(3).await?;
                peak = peak.max(receiver.len());
            }
            Ok((received, peak))
        });
        assert_eq!(all.await.unwrap(), (Vec::from_iter(0..500), 3));
    });
}

#[test]
fn a_cancelled_send_gives_its_value_back() {
    on_every_backend(async || {
        let ((sender, receiver), handle, returned) =
            (channel(1), CancelHandle::new(), Cell::new(None));
        sender.try_send("first").unwrap();
        assert_eq!(sender.try_send("eager"), Err(SendError::Full("eager")));
        let mut sending = pin!(scope("send").cancel_on(&handle).fail_fast(async |_| {
            returned.set(sender.send("second").await.err());
            io::Result::Ok(())
        }));
        assert!(poll_once(sending.as_mut()).await.is_pending());
        handle.cancel();
        let cancelled = *sending.await.unwrap_err().cancelled().unwrap();
        assert_eq!(returned.get(), Some(SendError::Cancelled("second", cancelled)));
        assert_eq!(Cancelled::from_io(&returned.get().unwrap().into()), Some(cancelled));
        assert_eq!((receiver.try_recv(), receiver.try_recv()), (Some("first"), None));
    });
}

#[test]
fn a_send_that_times_out_drops_its_value_and_queues_nothing() {
    on_every_backend(async || {
        let ((sender, receiver), value) = (channel(1), Rc::new(()));
        sender.try_send(Rc::new(())).unwrap();
        let cancelled = within(SHORT, sender.send(value.clone())).await.unwrap_err();
        assert_eq!(cancelled.reason(), Reason::Deadline);
        assert_eq!((Rc::strong_count(&value), receiver.len()), (1, 1));
    });
}

#[test]
fn a_reservation_holds_room_until_it_is_used_or_dropped() {
    on_every_backend(async || {
        let (sender, receiver) = channel(1);
        let unused = sender.reserve().await.unwrap();
        assert_eq!(timeout(SHORT, sender.reserve()).await.unwrap_err().reason(), Reason::Deadline);
        drop(unused);
        sender.reserve().await.unwrap().unwrap().send(1).unwrap();
        assert_eq!(sender.try_send(2), Err(SendError::Full(2)));
        assert_eq!(receiver.try_recv(), Some(1));
        let late = sender.reserve().await.unwrap().unwrap();
        drop(receiver);
        assert_eq!(late.send(3), Err(SendError::Closed(3)));
    });
}

#[test]
fn the_last_message_goes_to_the_next_receiver_if_the_first_is_dropped() {
    on_every_backend(async || {
        let (sender, receiver) = channel(1);
        let mut first = Box::pin(receiver.recv());
        let (mut second, mut third) = (pin!(receiver.recv()), pin!(receiver.recv()));
        assert!(poll_once(first.as_mut()).await.is_pending());
        assert!(poll_once(second.as_mut()).await.is_pending());
        assert!(poll_once(third.as_mut()).await.is_pending());
        sender.try_send("last").unwrap();
        drop(sender);
        assert!(poll_once(second.as_mut()).await.is_pending(), "the end came before the message");
        drop(first);
        assert_eq!(poll_once(second).await, Poll::Ready(Ok(Some("last"))));
        assert_eq!(poll_once(third).await, Poll::Ready(Ok(None)));
    });
}

#[test]
fn the_last_receiver_to_go_releases_senders_and_those_who_await_replies() {
    on_every_backend(async || {
        let ((sender, receiver), (reply, answer)) = (channel(1), oneshot::<u8>());
        sender.try_send(Some(reply)).unwrap();
        let mut waiting = pin!(sender.send(None));
        let other = receiver.clone();
        drop(receiver);
        assert!(poll_once(waiting.as_mut()).await.is_pending());
        drop(other);
        assert_eq!(io::Error::from(waiting.await.unwrap_err()).kind(), io::ErrorKind::BrokenPipe);
        assert!(matches!(sender.try_send(None), Err(SendError::Closed(None))));
        assert_eq!(answer.recv().await, Ok(None));
    });
}

#[test]
fn a_oneshot_keeps_its_value_through_a_timeout_and_a_dropped_wait() {
    on_every_backend(async || {
        let (reply, answer) = oneshot();
        assert!(timeout(SHORT, answer.recv()).await.is_err());
        let mut dropped = Box::pin(answer.recv());
        assert!(poll_once(dropped.as_mut()).await.is_pending());
        reply.send(7).unwrap();
        drop(dropped);
        assert_eq!((answer.recv().await, answer.recv().await), (Ok(Some(7)), Ok(None)));

        let (reply, _) = oneshot();
        assert!(reply.is_closed());
        assert_eq!(reply.send(8), Err(SendError::Closed(8)));
    });
}

#[test]
fn an_always_ready_channel_and_a_yielding_loop_starve_neither_io_nor_deadlines() {
    on_every_backend(async || {
        let ((client, server), (sender, receiver)) = (pair().await, channel(1));
        let (drained, yielded) = (Cell::new(0_u64), Cell::new(0_u64));
        let all = scope("busy").fail_fast(async |s| -> io::Result<_> {
            s.spawn_background::<()>("yielder", async {
                loop {
                    yield_now().await?;
                    yielded.update(|count| count + 1);
                }
            });
            s.spawn_background::<()>("drainer", async {
                loop {
                    sender.try_send(())?;
                    receiver.recv().await?;
                    drained.update(|count| count + 1);
                }
            });
            s.spawn("echo", async { server.send_all(server.read_exact(s.pool(), 4).await?).await });
            crate::turns(3).await?;
            client.send_all(&b"ping"[..]).await?;
            assert_eq!(&*client.read_exact(s.pool(), 4).await?, b"ping");
            Ok(timeout(SHORT, forever::<()>()).await.unwrap_err().kind())
        });
        assert_eq!(all.await.unwrap(), io::ErrorKind::TimedOut);
        assert!(drained.get() > 0 && yielded.get() > 0);
    });
}

#[test]
fn a_timed_send_hands_the_message_back() {
    macro_rules! check {
        ($channel:expr) => {
            on_every_backend(async || {
                let (sender, receiver) = $channel;
                assert_eq!(sender.send_timeout(1, Duration::ZERO).await, Ok(()));
                assert_eq!(
                    sender.send_timeout(2, Duration::ZERO).await,
                    Err(SendError::TimedOut(2))
                );
                assert_eq!(sender.send_timeout(3, SHORT).await, Err(SendError::TimedOut(3)));

                let mut outer = None;
                let cut = within(SHORT, async { outer = sender.send_timeout(4, LONG).await.err() });
                let cancelled = cut.await.unwrap_err();
                assert_eq!(outer, Some(SendError::Cancelled(4, cancelled)));

                let (sent, first) = join(sender.send_timeout(5, LONG), receiver.recv()).await;
                assert_eq!((sent, first, receiver.try_recv()), (Ok(()), Ok(Some(1)), Some(5)));
                drop(receiver);
                assert_eq!(sender.send_timeout(6, LONG).await, Err(SendError::Closed(6)));
            })
        };
    }
    check!(channel(1));
    check!(ringfence::remote::channel(1));
}

#[test]
fn a_waker_that_panics_at_a_close_leaves_no_other_waiter_asleep() {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
    use std::task::{Context, Wake, Waker};
    struct Panics(AtomicU32);
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
            std::panic::resume_unwind(Box::new("waker"));
        }
    }
    on_every_backend(async || {
        let ((sender, receiver), woken) = (channel::<()>(1), Arc::new(Panics(0.into())));
        let waker = Waker::from(woken.clone());
        let mut waits = [(); 3].map(|()| Box::pin(receiver.recv()));
        for wait in &mut waits {
            assert!(wait.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        }
        assert_eq!(crate::panic_of(async { drop(sender) }).await, "waker");
        assert_eq!(woken.0.load(Relaxed), 3);
    });
}

#[test]
fn closing_refuses_a_waiting_sender_keeps_the_queue_and_ends_a_waiting_receiver() {
    on_every_backend(async || {
        let (sender, receiver) = channel(1);
        sender.try_send(1).unwrap();
        let mut waiting = pin!(sender.send(2));
        assert!(poll_once(waiting.as_mut()).await.is_pending());
        receiver.close();
        assert!(matches!(waiting.await, Err(SendError::Closed(2))) && sender.is_closed());
        assert_eq!([receiver.recv().await, receiver.recv().await], [Ok(Some(1)), Ok(None)]);

        let (_sender, receiver) = channel::<()>(1);
        let mut waiting = pin!(receiver.recv());
        assert!(poll_once(waiting.as_mut()).await.is_pending());
        receiver.close();
        assert_eq!(waiting.await, Ok(None));
    });
}
