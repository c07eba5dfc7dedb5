use crate::cores;
use ringfence::remote::{channel, oneshot};
use ringfence::sync::SendError;
use ringfence::time::timeout;
use ringfence::{Cancelled, core_index, scope};
use ringfence_testkit::{SHORT, on_real_backends, poll_once, with_real_backends};
use std::io;
use std::pin::pin;
use std::sync::Mutex;
use std::task::Poll;
use std::time::Duration;

#[test]
fn every_message_arrives_once_and_in_order_though_waits_keep_timing_out() {
    const EACH: u32 = 1000;
    const TINY: Duration = Duration::from_micros(30);
    with_real_backends(|builder| {
        let (sender, receiver) = channel(2);
        let senders = Mutex::new(vec![sender.clone(), sender]);
        let received = cores(4, builder).run(async |_| -> io::Result<_> {
            let (me, mut got) = (core_index().unwrap(), Vec::new());
            if me < 2 {
                let sender = senders.lock().unwrap().pop().unwrap();
                for number in 0..EACH {
                    while timeout(TINY, sender.reserve())
                        .await
                        .map(|room| room.unwrap().send((me, number)).unwrap())
                        .is_err()
                    {}
                }
            } else if me == 2 {
                while timeout(TINY, receiver.recv_all(&mut got)).await != Ok(0) {}
            } else {
                while let next @ (Ok(Some(_)) | Err(_)) = timeout(TINY, receiver.recv()).await {
                    got.extend(next.ok().flatten());
                }
            }
            Ok(got)
        });
        let received = received.unwrap();
        for (got, from) in received.iter().flat_map(|got| [(got, 0), (got, 1)]) {
            assert!(got.iter().filter(|message| message.0 == from).is_sorted());
        }
        let mut all = received.concat();
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter((0..2).flat_map(|from| (0..EACH).map(move |n| (from, n)))));
    });
}

#[test]
fn a_cancelled_send_gives_its_message_back() {
    on_real_backends(async || {
        let (sender, receiver) = channel(1);
        sender.send(1).await.unwrap();
        assert!(matches!(sender.try_send(2), Err(SendError::Full(2))));
        let mut outcome = None;
        let sending = scope("s").timeout(SHORT).fail_fast(async |_| {
            outcome = Some(sender.send(3).await);
            Ok::<_, Cancelled>(())
        });
        sending.await.unwrap_err();
        assert!(matches!(outcome, Some(Err(SendError::Cancelled(3, _)))));
        assert_eq!((receiver.try_recv(), receiver.try_recv()), (Some(1), None));
    });
}

#[test]
fn what_a_dropped_waiter_was_granted_goes_to_the_next_in_line() {
    on_real_backends(async || {
        let (sender, receiver) = channel(1);
        let (mut first, mut second) = (Box::pin(receiver.recv()), pin!(receiver.recv()));
        assert!(poll_once(first.as_mut()).await.is_pending());
        assert!(poll_once(second.as_mut()).await.is_pending());
        sender.try_send(1).unwrap();
        assert_eq!(receiver.try_recv(), None, "no newcomer overtakes");

        let (mut third, mut fourth) = (Box::pin(sender.send(3)), Box::pin(sender.send(4)));
        assert!(poll_once(third.as_mut()).await.is_pending());
        assert!(poll_once(fourth.as_mut()).await.is_pending());
        drop(first);
        assert_eq!(poll_once(second).await, Poll::Ready(Ok(Some(1))));
        drop(third);
        assert!(matches!(poll_once(fourth.as_mut()).await, Poll::Ready(Ok(()))));
        drop(fourth);
        drop(sender);
        assert_eq!((receiver.recv().await, receiver.recv().await), (Ok(Some(4)), Ok(None)));
    });
}

#[test]
fn a_receiver_that_leaves_releases_senders_and_those_who_wait_for_a_reply() {
    on_real_backends(async || {
        let ((requests, server), (reply, mut answer)) = (channel(1), oneshot::<u8>());
        requests.send(Some(reply)).await.unwrap();
        let mut blocked = pin!(requests.send(None));
        assert!(poll_once(blocked.as_mut()).await.is_pending());
        drop(server);
        assert!(matches!(blocked.await, Err(SendError::Closed(None))));
        assert_eq!(answer.recv().await, Ok(None));
    });
}

#[test]
fn a_reply_is_kept_across_a_timeout_or_given_back() {
    on_real_backends(async || {
        let (reply, mut answer) = oneshot();
        timeout(SHORT, answer.recv()).await.unwrap_err();
        std::thread::spawn(|| reply.send(7).unwrap());
        assert_eq!((answer.recv().await, answer.try_recv()), (Ok(Some(7)), None));

        let (reply, _) = oneshot();
        assert!(reply.is_closed());
        assert!(matches!(reply.send(8), Err(SendError::Closed(8))));
    });
}
