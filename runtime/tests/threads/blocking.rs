use crate::{panic_text, reporting};
use ringfence::task::yield_now;
use ringfence::time::timeout;
use ringfence::{CancelHandle, Cancelled, Cores, Reason, ReportKind, StopFlag, ThreadPool};
use ringfence::{blocking, scope};
use ringfence_testkit::{LONG, SHORT, on_real_backends, poll_once, run, with_real_backends};
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, mem, thread};

fn until_stopped(stop: &StopFlag) -> Cancelled {
    loop {
        match stop.check() {
            Ok(()) => thread::sleep(Duration::from_millis(1)),
            Err(why) => return why,
        }
    }
}

/// Starts a job that ends a while after it is told to, and returns it with "it has ended".
async fn slow_to_stop() -> (impl Future<Output = io::Result<()>>, Arc<AtomicBool>) {
    let (ended, (start, started)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    let flag = ended.clone();
    let mut job = Box::pin(blocking("slow", move |stop| {
        start.send(()).unwrap();
        until_stopped(stop);
        thread::sleep(SHORT * 4);
        flag.store(true, SeqCst);
    }));
    assert!(poll_once(job.as_mut()).await.is_pending());
    started.recv().unwrap();
    (job, ended)
}

#[test]
fn a_job_runs_on_another_thread() {
    on_real_backends(async || {
        let there = blocking("id", |_| thread::current().id()).await.unwrap();
        assert_ne!(there, thread::current().id());
    });
}

#[test]
fn a_scope_awaits_a_job_whose_future_was_dropped() {
    on_real_backends(async || {
        let ended = scope("s").fail_fast(async |_| io::Result::Ok(slow_to_stop().await.1));
        assert!(ended.await.unwrap().load(SeqCst));
    });
}

#[test]
fn dropping_the_runtime_awaits_a_forgotten_job() {
    with_real_backends(|builder| {
        let runtime = builder.build().unwrap();
        let (job, ended) = runtime.block_on(slow_to_stop());
        mem::forget(job);
        drop(runtime);
        assert!(ended.load(SeqCst));
    });
}

#[test]
fn cancellation_reaches_a_job_that_nothing_polls() {
    on_real_backends(async || {
        let (handle, (tell, told)) = (CancelHandle::new(), mpsc::channel());
        let mut outer = pin!(scope("outer").cancel_on(&handle).fail_fast(async |_| {
            blocking("job", move |stop| {
                tell.send(None).unwrap();
                tell.send(Some(until_stopped(stop))).unwrap();
            })
            .await
        }));
        assert!(poll_once(outer.as_mut()).await.is_pending());
        told.recv().unwrap();
        handle.cancel_with(Reason::Shutdown);
        let why = told.recv_timeout(LONG).unwrap().unwrap();
        assert_eq!((why.reason(), why.scope()), (Reason::Shutdown, "outer"));
        assert_eq!(outer.await.unwrap_err().cancelled(), Some(&why), "it saw the flag");
    });
}

#[test]
fn the_value_of_a_job_that_never_saw_the_flag_stands() {
    on_real_backends(async || {
        let (handle, (meet, met)) = (CancelHandle::new(), mpsc::sync_channel(0));
        let job = blocking("job", move |_| met.iter().count());
        let mut outer = pin!(scope("outer").cancel_on(&handle).fail_fast(async |_| job.await));
        assert!(poll_once(outer.as_mut()).await.is_pending());
        meet.send(()).unwrap();
        handle.cancel();
        drop(meet);
        assert_eq!(outer.await.unwrap(), 1);
    });
}

#[test]
fn a_spurious_wake_is_not_the_end_of_a_job() {
    on_real_backends(async || {
        let (release, released) = mpsc::channel();
        let mut job = pin!(blocking("job", move |_| released.recv().unwrap()));
        for _ in 0..10 {
            assert!(poll_once(job.as_mut()).await.is_pending());
            let waker = poll_fn(|cx| cx.waker().clone().into()).await;
            thread::spawn(|| waker.wake()).join().unwrap();
            yield_now().await.unwrap();
        }
        release.send(7).unwrap();
        assert_eq!(job.await.unwrap(), 7);
    });
}

#[test]
fn a_job_cancelled_in_the_queue_never_starts_and_is_not_waited_for() {
    static ONE: ThreadPool = ThreadPool::new("one", 1);
    on_real_backends(async || {
        let (release, released) = mpsc::channel::<()>();
        let mut first = pin!(ONE.run("first", move |_| _ = released.recv()));
        assert!(poll_once(first.as_mut()).await.is_pending());
        let (start, started) = mpsc::channel();
        let second = timeout(SHORT, ONE.run("second", move |_| start.send(()))).await;
        assert_eq!(second.unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert_eq!(started.try_recv(), Err(mpsc::TryRecvError::Disconnected));
        drop(release);
        first.await.unwrap();
    });
}

#[test]
fn twenty_thousand_queued_jobs_that_each_wake_a_task_when_dropped_are_cancelled_at_once() {
    static ONE: ThreadPool = ThreadPool::new("one", 1);
    on_real_backends(async || {
        let jobs = scope("jobs").fail_fast(async |s| {
            s.spawn("hog", ONE.run("hog", until_stopped));
            for _ in 0..20_000 {
                let (reply, mut answer) = ringfence::remote::oneshot::<()>();
                s.spawn("job", ONE.run("job", |_| drop(reply)));
                s.spawn("waiter", async move { Ok(answer.recv().await?) });
            }
            s.spawn("last", async { Ok(()) }).await?;
            Err::<(), _>(io::Error::other("enough"))
        });
        assert_eq!(jobs.await.unwrap_err().failures().len(), 1);
    });
}

#[test]
fn a_pool_keeps_to_its_limit() {
    static THREE: ThreadPool = ThreadPool::new("three", 3);
    static RUNNING: AtomicUsize = AtomicUsize::new(0);
    static FULL_HOUSE: std::sync::Barrier = std::sync::Barrier::new(3);
    on_real_backends(async || {
        let jobs = scope("jobs").fail_fast(async |s| {
            for _ in 0..30 {
                let job = THREE.run("job", |_| {
                    let others = RUNNING.fetch_add(1, SeqCst);
                    FULL_HOUSE.wait();
                    RUNNING.fetch_sub(1, SeqCst);
                    assert!(others < 3);
                });
                s.spawn("job", job);
            }
            Ok(())
        });
        jobs.await.unwrap();
    });
}

#[test]
fn a_panic_resumes_in_the_caller_or_is_reported() {
    with_real_backends(|builder| {
        let (builder, reports) = reporting(builder);
        let awaited = async { blocking("job", |_| panic!("first")).await.unwrap() };
        let caught = catch_unwind(AssertUnwindSafe(|| run(&builder, awaited)));
        assert_eq!(panic_text(caught.unwrap_err()), "first");
        run(&builder, async {
            let (meet, met) = mpsc::sync_channel(0);
            let job = blocking("job", move |_| (met.iter().count() > 0).then(|| panic!("second")));
            let mut job = Box::pin(job);
            assert!(poll_once(job.as_mut()).await.is_pending());
            meet.send(()).unwrap();
            drop(job);
        });
        let reports: Vec<_> = reports.try_iter().collect();
        assert_eq!(reports, [(ReportKind::UnclaimedPanic, "job".to_owned())]);
    });
}

#[test]
fn a_job_from_a_pinned_core_may_use_every_cpu() {
    // A pool of its own, so that the pinned core is what starts the thread.
    static FRESH: ThreadPool = ThreadPool::new("fresh", 1);
    with_real_backends(|builder| {
        let seen = Cores::new().count(1).pin(true).runtime(builder).run(async |_| {
            let cpus = || std::thread::available_parallelism().unwrap().get();
            FRESH.run("cpus", move |_| cpus()).await.map(|job| (cpus(), job))
        });
        assert_eq!(seen.unwrap(), [(1, Cores::allowed())]);
    });
}

#[test]
fn a_hung_lookup_holds_up_neither_its_deadline_nor_other_jobs_nor_shutdown() {
    static LOOKUPS: ThreadPool = ThreadPool::new("lookups", 1);
    with_real_backends(|builder| {
        let (builder, reports) = reporting(builder);
        let (meet, met) = mpsc::sync_channel(0);
        run(&builder, async {
            let hung = async {
                let mut job =
                    pin!(LOOKUPS.run_abandonable("hung", SHORT, move |_| met.iter().count()));
                assert!(poll_once(job.as_mut()).await.is_pending());
                meet.send(()).unwrap();
                timeout(SHORT, job).await
            };
            let error = timeout(LONG, hung).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::TimedOut);
            let queued = LOOKUPS.run_abandonable("queued", SHORT, |_| unreachable!());
            assert_eq!(timeout(SHORT, queued).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
            assert_eq!(blocking("ordinary", |_| 1).await.unwrap(), 1);
        });
        let reports: Vec<_> = reports.try_iter().collect();
        assert_eq!(reports, [(ReportKind::Abandoned, "hung".to_owned())]);
    });
}

#[test]
fn shutdown_waits_for_a_lookup_that_ends_within_its_grace() {
    static LOOKUPS: ThreadPool = ThreadPool::new("lookups", 1);
    with_real_backends(|builder| {
        let (builder, reports) = reporting(builder);
        let (tell, told) = mpsc::channel();
        run(&builder, async {
            let mut job = pin!(LOOKUPS.run_abandonable("slow", LONG, move |stop| {
                tell.send("started").unwrap();
                until_stopped(stop);
                tell.send("ended").unwrap();
            }));
            assert!(poll_once(job.as_mut()).await.is_pending());
            assert_eq!(told.recv(), Ok("started"));
        });
        assert_eq!(told.try_recv(), Ok("ended"));
        assert_eq!(reports.try_iter().count(), 0);
    });
}

#[test]
fn a_payload_whose_destructor_panics_does_not_cost_the_pool_its_thread() {
    /// Panics when dropped, with a payload that does so this many times more.
    struct Bomb(u8);
    impl Drop for Bomb {
        fn drop(&mut self) {
            match self.0 {
                0 => panic!("the last"),
                more => std::panic::panic_any(Bomb(more - 1)),
            }
        }
    }

    static ONE: ThreadPool = ThreadPool::new("one", 1);
    on_real_backends(async || {
        let (meet, met) = mpsc::sync_channel(0);
        let mut unclaimed = Box::pin(ONE.run("bomb", move |_| (met.iter().count(), Bomb(1))));
        assert!(poll_once(unclaimed.as_mut()).await.is_pending());
        meet.send(()).unwrap();
        drop(unclaimed);
        drop(meet);
        assert_eq!(timeout(LONG, ONE.run("next", |_| 1)).await.unwrap(), 1);
    });
}
