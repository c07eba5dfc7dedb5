//! The semaphore, the mutex and the event.

use crate::{Log, panic_of, turns};
use ringfence::sync::{Event, Mutex, Semaphore, channel, oneshot};
use ringfence::task::check_cancelled;
use ringfence::time::timeout;
use ringfence::{CancelHandle, Cancelled, Reason, scope};
use ringfence_testkit::{SHORT, on_every_backend, poll_once};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;

#[test]
fn a_semaphore_admits_its_permits_in_order_of_arrival() {
    on_every_backend(async || {
        let (semaphore, arrived, admitted) = (Semaphore::new(1), Log::default(), Log::default());
        let user = async |id: usize| {
            turns(id % 3).await?;
            arrived.push(id.to_string());
            let _permit = semaphore.acquire().await?;
            admitted.push(id.to_string());
            turns(2).await
        };
        scope("users").collect_all((0..12).map(user)).await.unwrap();
        let arrived = arrived.take();
        assert_eq!((arrived.len(), semaphore.available()), (12, 1));
        assert_eq!(admitted.take(), arrived);
    });
}

#[test]
fn a_newcomer_never_overtakes_a_waiter() {
    on_every_backend(async || {
        let semaphore = Semaphore::new(1);
        let held = semaphore.acquire().await.unwrap();
        let (mut first, mut second) = (pin!(semaphore.acquire()), pin!(semaphore.acquire()));
        assert!(poll_once(first.as_mut()).await.is_pending());
        assert!(poll_once(second.as_mut()).await.is_pending());
        drop(held);
        assert!(semaphore.try_acquire().is_none());
        assert!(poll_once(pin!(semaphore.acquire())).await.is_pending());
        assert!(poll_once(second.as_mut()).await.is_pending());
        assert!(poll_once(first).await.is_ready());
        assert!(poll_once(second).await.is_ready());
    });
}

#[test]
fn a_dropped_waiter_passes_its_permit_on() {
    on_every_backend(async || {
        let semaphore = Semaphore::new(1);
        let held = semaphore.try_acquire().unwrap();
        let (mut first, mut second) = (Box::pin(semaphore.acquire()), pin!(semaphore.acquire()));
        assert!(poll_once(first.as_mut()).await.is_pending());
        assert!(poll_once(second.as_mut()).await.is_pending());
        drop((held, first));
        assert!(poll_once(second).await.is_ready());
        assert_eq!(semaphore.available(), 1);
    });
}

#[test]
fn a_waiter_that_is_not_polled_holds_up_one_permit_only() {
    on_every_backend(async || {
        let semaphore = Semaphore::new(2);
        let held = [semaphore.try_acquire(), semaphore.try_acquire()];
        let (mut idle, mut next) = (pin!(semaphore.acquire()), pin!(semaphore.acquire()));
        assert!(poll_once(idle.as_mut()).await.is_pending());
        assert!(poll_once(next.as_mut()).await.is_pending());
        drop(held);
        assert!(poll_once(next).await.is_ready());
    });
}

#[test]
fn a_grant_that_races_with_cancellation_stands() {
    on_every_backend(async || {
        let (semaphore, handle) = (Semaphore::new(1), CancelHandle::new());
        let held = semaphore.try_acquire().unwrap();
        let waiter = scope("waiter").cancel_on(&handle);
        let mut waiter = pin!(waiter.fail_fast(async |_| semaphore.acquire().await));
        assert!(poll_once(waiter.as_mut()).await.is_pending());
        handle.cancel();
        drop(held);
        let permit = waiter.await.unwrap();
        assert_eq!(semaphore.available(), 0);
        drop(permit);
        assert_eq!(semaphore.available(), 1);
    });
}

#[test]
fn a_cancelled_scope_refuses_every_wait_and_takes_nothing() {
    on_every_backend(async || {
        let (semaphore, mutex, event) = (Semaphore::new(1), Mutex::new(()), Event::new());
        let ((sender, receiver), (reply, answer)) = (channel(2), oneshot());
        event.set();
        sender.try_send(1).unwrap();
        reply.send(2).unwrap();
        let handle = CancelHandle::new();
        let refused = scope("refused").cancel_on(&handle).fail_fast(async |_| {
            handle.cancel();
            assert!(semaphore.acquire().await.is_err());
            assert!(mutex.lock().await.is_err());
            assert!(event.wait().await.is_err());
            assert_eq!(sender.send(3).await.unwrap_err().into_inner(), 3);
            assert!(receiver.recv().await.is_err());
            assert!(answer.recv().await.is_err());
            check_cancelled()
        });
        assert_eq!(refused.await.unwrap_err().cancelled().unwrap().reason(), Reason::Request);
        assert!(semaphore.try_acquire().is_some() && mutex.try_lock().is_some());
        assert_eq!((receiver.len(), receiver.try_recv(), answer.try_recv()), (1, Some(1), Some(2)));
    });
}

#[test]
fn a_mutex_is_held_across_waits() {
    on_every_backend(async || {
        let total = Mutex::new(0);
        let add = async || -> Result<(), Cancelled> {
            let mut total = total.lock().await?;
            let before = *total;
            turns(2).await?;
            *total = before + 1;
            Ok(())
        };
        scope("adders").collect_all((0..20).map(|_| add())).await.unwrap();
        assert_eq!(total.into_inner(), 20);
    });
}

#[test]
fn a_mutex_survives_a_waiter_that_times_out_and_a_holder_that_panics() {
    on_every_backend(async || {
        let mutex = Mutex::new(1);
        let holder = async {
            let mut value = mutex.lock().await.unwrap();
            assert_eq!(timeout(SHORT, mutex.lock()).await.unwrap_err().reason(), Reason::Deadline);
            *value = 2;
            panic!("holder");
        };
        assert_eq!(panic_of(holder).await, "holder");
        assert_eq!(*mutex.try_lock().unwrap(), 2);
    });
}

#[test]
fn an_event_ends_every_wait_before_and_after_it() {
    on_every_backend(async || {
        let event = Event::new();
        let all = scope("all").fail_fast(async |s| {
            let waiters = [(); 3].map(|()| s.spawn("waiter", event.wait()));
            turns(3).await?;
            assert!(!event.is_set() && waiters.iter().all(|waiter| !waiter.is_finished()));
            event.set();
            event.wait().await
        });
        all.await.unwrap();
        assert!(event.is_set());
    });
}

#[test]
fn sizes_of_zero_are_refused_with_a_remedy() {
    on_every_backend(async || {
        let queue = channel::<()>(1).1;
        let no_workers =
            async { scope("none").workers(0, &queue, async |()| turns(0).await).await };
        assert!(panic_of(no_workers).await.ends_with("use 1 or more"));
        assert!(panic_of(async { channel::<()>(0) }).await.ends_with("use 1 or more"));
    });
}

#[test]
fn handles_stay_on_their_core_and_errors_travel() {
    use ringfence::sync::*;
    // `check` is ambiguous, and so does not compile, for a type that is `Send` or `Sync`.
    trait OneCore<Which> {
        fn check() {}
    }
    impl<T> OneCore<()> for T {}
    impl<T: Send> OneCore<u8> for T {}
    impl<T: Sync> OneCore<u16> for T {}
    Semaphore::check();
    Permit::check();
    Event::check();
    Mutex::<u8>::check();
    MutexGuard::<u8>::check();
    Sender::<u8>::check();
    Reservation::<u8>::check();
    Receiver::<u8>::check();
    OneshotSender::<u8>::check();
    OneshotReceiver::<u8>::check();

    fn travels<T: std::error::Error + Send + Sync + 'static>() {}
    travels::<SendError<u8>>();
    travels::<ringfence::QuorumError<std::io::Error>>();
    travels::<ringfence::Incomplete<u8, std::io::Error>>();
}

#[test]
fn each_wait_goes_by_its_name() {
    let runtime = ringfence::Runtime::builder().simulate(0).build().unwrap();
    let (semaphore, mutex, event) = (Semaphore::new(1), Mutex::new(()), Event::new());
    let (full, empty, reply) = (channel(1), channel::<()>(1), oneshot::<()>());
    let _held = (semaphore.try_acquire(), mutex.try_lock(), full.0.try_send(()));
    let stuck = scope("all").fail_fast(async |s| {
        s.spawn("task", semaphore.acquire());
        s.spawn("task", mutex.lock());
        s.spawn("task", event.wait());
        s.spawn_optional("task", full.0.send(()));
        s.spawn("task", empty.1.recv());
        s.spawn("task", reply.1.recv());
        Ok(())
    });
    // The simulator reports a deadlock with the path of every wait.
    let panic = catch_unwind(AssertUnwindSafe(|| runtime.block_on(stuck))).unwrap_err();
    let report = panic.downcast_ref::<String>().unwrap();
    let names =
        Vec::from_iter(report.lines().filter_map(|path| Some(path.split_once("/task/")?.1)));
    assert_eq!(names, ["channel recv", "channel send", "event", "mutex", "oneshot", "semaphore"]);
}
