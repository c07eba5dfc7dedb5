//! Combinators, channels and threads from elsewhere.

use crate::support::*;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use ringfence::observe::stats;
use ringfence::time::{sleep, timeout, within};
use ringfence::{Reason, scope};
use ringfence_net::TcpListener;
use ringfence_testkit::*;
use std::cell::Cell;
use std::future::poll_fn;
use std::sync::Mutex;
use std::task::Poll;
use std::thread;

#[test]
fn futures_unordered_is_woken_by_every_kind_of_wait() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let nap = async || Outcome::Ok(sleep(SHORT).await?);
        let all = job(async |s, _| {
            let waits = FuturesUnordered::from_iter([
                nap().boxed_local(),
                async { Ok(assert!(within(SHORT, foreign()).await.is_err())) }.boxed_local(),
                async { Ok(s.spawn("task", nap()).await?) }.boxed_local(),
                async { Ok(job(async |s, _| Ok(drop(s.spawn("child", nap())))).await?) }
                    .boxed_local(),
                async { server.recv(s.pool()).await.map(drop) }.boxed_local(),
                nap().then(|_| client.send_all("x")).boxed_local(),
            ]);
            Ok(waits.map(Result::unwrap).count().await)
        });
        assert_eq!(timeout(LONG, async { Outcome::Ok(all.await?) }).await.unwrap(), 6);
    });
}

#[test]
fn a_cancellation_reaches_every_wait_inside_futures_unordered() {
    reporting(&[], async || {
        let (listener, told) = (TcpListener::bind(ANY_PORT).unwrap(), Cell::new(0));
        let wait = async |index: u32| match index % 3 {
            0 => forever().await,
            1 => listener.accept().await.map(drop),
            _ => Ok(job(async |s, _| Ok(drop(s.spawn("child", foreign())))).await?),
        };
        let all = scope("all").timeout(SHORT).fail_fast(async |_| {
            let mut waits: FuturesUnordered<_> = (0..600).map(wait).collect();
            while let Some(result) = waits.next().await {
                assert_eq!(cancellation(result), (Reason::Deadline, "all"));
                told.update(|count| count + 1);
            }
            Outcome::Ok(())
        });
        all.await.unwrap_err();
        assert_eq!((told.get(), stats().operations), (600, 0));
    });
}

#[test]
fn a_started_wait_that_moves_to_another_task_wakes_that_one() {
    on_every_backend(async || {
        let moved = job(async |s, _| {
            let mut nap = Box::pin(sleep(SHORT));
            let mut inner = Box::pin(job(async |_, _| Ok(sleep(SHORT).await?)));
            assert!(poll_once(nap.as_mut()).await.is_pending());
            assert!(poll_once(inner.as_mut()).await.is_pending());
            s.spawn("nap", async { Ok(nap.await?) });
            s.spawn("inner", async { Ok(inner.await?) });
            Ok(())
        });
        within(LONG, moved).await.unwrap().unwrap();
    });
}

#[test]
fn the_channels_of_tokio_and_futures_wake_a_sleeping_core_from_another_thread() {
    on_real_backends(async || {
        let (ask, mut asked) = tokio::sync::mpsc::channel::<u32>(1);
        let (answer, mut answers) = futures_channel::mpsc::unbounded();
        let (finish, finished) = tokio::sync::oneshot::channel();
        thread::spawn(move || {
            while let Some(number) = asked.blocking_recv() {
                answer.unbounded_send(number * 2).unwrap();
            }
            finish.send(()).unwrap();
        });
        let exchange = scope("exchange").timeout(LONG).fail_fast(async |s| {
            s.spawn("ask", async move {
                for number in 0..200 {
                    ask.send(number).await.unwrap();
                }
                Outcome::Ok(())
            });
            for number in 0..200 {
                assert_eq!(answers.next().await, Some(number * 2));
            }
            Ok(finished.await.unwrap())
        });
        exchange.await.unwrap();
    });
}

#[test]
fn a_thread_that_holds_a_mutex_can_wake_ten_thousand_tasks_that_each_take_it() {
    const TASKS: usize = 10_000;
    on_real_backends(async || {
        // The tasks' wakers, until the other thread takes them.
        let parked = std::sync::Arc::new(Mutex::new(Some(Vec::new())));
        let all = scope("all").timeout(LONG).fail_fast(async |s| {
            for _ in 0..TASKS {
                s.spawn(
                    "task",
                    poll_fn(|cx| match &mut *parked.lock().unwrap() {
                        Some(wakers) => {
                            wakers.push(cx.waker().clone());
                            Poll::Pending
                        }
                        None => Poll::Ready(Outcome::Ok(())),
                    }),
                );
            }
            wait_until(|| parked.lock().unwrap().as_ref().unwrap().len() == TASKS).await;
            let parked = parked.clone();
            Ok(thread::spawn(move || {
                let mut held = parked.lock().unwrap();
                held.take().unwrap().into_iter().for_each(std::task::Waker::wake);
            }))
        });
        all.await.unwrap().join().unwrap();
    });
}
