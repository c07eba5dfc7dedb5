//! G12: nothing depends on a destructor running. These are at their best under AddressSanitizer.

use crate::support::*;
use futures_util::task::{ArcWake, waker};
use ringfence::observe::stats;
use ringfence::task::{check_cancelled, yield_now};
use ringfence::time::{sleep, timeout};
use ringfence::{Builder, CancelHandle, Local, Reason, ReportKind, Runtime, Spawner, scope};
use ringfence_net::{TcpListener, TcpStream};
use ringfence_testkit::*;
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::{mem, thread};

fn panic_in<T>(code: impl FnOnce() -> T) -> String {
    message(catch_unwind(AssertUnwindSafe(code)).err().expect("it did not panic"))
}

async fn current_waker() -> Waker {
    poll_fn(|cx| Poll::Ready(cx.waker().clone())).await
}

#[test]
fn the_children_of_a_forgotten_scope_never_run_again_and_it_is_reported() {
    with_every_backend(|builder| {
        let (ran, reports) = (Cell::new(false), Arc::new(Mutex::new(Vec::new())));
        let sink = reports.clone();
        let builder = builder.on_report(move |report| sink.lock().unwrap().push(report.clone()));
        builder.build().unwrap().block_on(with_pool(async |pool| {
            let ((client, server), data) = (pair().await, vec![7u8; 64]);
            let mut forgotten = Box::pin(scope("forgotten").fail_fast(async |s| {
                s.spawn("borrower", async {
                    server.recv(s.pool()).await?;
                    Outcome::Ok(ran.set(std::hint::black_box(&data).len() == 64))
                });
                Ok(())
            }));
            assert!(poll_once(forgotten.as_mut()).await.is_pending());
            yield_now().await?;
            mem::forget(forgotten);
            drop(data);
            client.send_all("x").await?;
            assert_eq!(&*server.read_exact(pool, 1).await?, b"x");
            Ok(settle().await?)
        }));
        let reports = reports.lock().unwrap();
        let reports: Vec<_> = reports.iter().map(|report| (report.kind(), report.path())).collect();
        assert_eq!(
            (ran.get(), reports),
            (false, vec![(ReportKind::ForgottenScope, &["forgotten"][..])])
        );
    });
}

#[test]
fn a_dropped_scope_drops_its_children_and_the_parent_awaits_their_operations() {
    reporting(&[(ReportKind::SkippedCleanup, "timeout/job/cleanup")], async || {
        let (log, (client, _server)) = (Log::default(), pair().await);
        let parent = timeout(LONG, async {
            let mut dropped = Box::pin(job(async |s, _| {
                s.defer("cleanup", LONG, log.run("cleanup"));
                Ok(drop(s.spawn("child", holding(log.on_drop("child"), client.recv(s.pool())))))
            }));
            assert!(poll_once(dropped.as_mut()).await.is_pending());
            yield_now().await?;
            drop(dropped);
            Outcome::Ok((log.events(), stats().tasks, stats().operations))
        });
        assert_eq!(parent.await.unwrap(), (vec!["child"], 0, 1));
        assert_eq!(stats().operations, 0);
    });
}

#[test]
fn a_scope_dropped_during_its_cleanup_reports_the_running_defer_too() {
    let skipped = ["job/running", "job/waiting"].map(|path| (ReportKind::SkippedCleanup, path));
    reporting(&skipped, async || {
        let dropped = pin!(job(async |s, _| {
            s.defer("waiting", LONG, forever());
            Ok(s.defer("running", LONG, forever()))
        }));
        assert!(poll_once(dropped).await.is_pending());
    });
}

/// A scope with a borrowing child, a buffer and a read in flight.
fn reading(stream: &TcpStream) -> Pin<Box<impl Future>> {
    Box::pin(job(async move |s, _| {
        let mut buf = s.pool().alloc().await?;
        buf.append_zeros(8);
        Ok(drop(s.spawn("read", holding(buf, stream.recv(s.pool())))))
    }))
}

#[test]
fn a_started_scope_outlives_its_runtime_and_panics_clearly_elsewhere() {
    with_every_backend(|builder| {
        for ending in ["dropped", "another runtime", "no runtime"] {
            let runtime = builder.build().unwrap();
            let (client, _server) = runtime.block_on(pair());
            let mut started = reading(&client);
            assert!(runtime.block_on(poll_once(started.as_mut())).is_pending());
            drop(runtime);
            let said = match ending {
                "dropped" => continue,
                "another runtime" => panic_in(|| builder.build().unwrap().block_on(started)),
                _ => panic_in(|| started.as_mut().poll(&mut Context::from_waker(Waker::noop()))),
            };
            assert!(said.contains("belongs to a ringfence runtime other than"), "{said}");
        }
    });
}

#[test]
fn a_started_scope_can_go_on_in_a_later_block_on() {
    with_every_backend(|builder| {
        let runtime = builder.build().unwrap();
        let mut started =
            pin!(job(async |s, _| Ok(s.spawn("child", async { Ok(sleep(SHORT).await?) }).await?)));
        assert!(runtime.block_on(poll_once(started.as_mut())).is_pending());
        runtime.block_on(started).unwrap();
    });
}

#[test]
fn a_wait_without_a_runtime_or_a_socket_under_another_panics_clearly() {
    let said = panic_in(|| pin!(sleep(SHORT)).poll(&mut Context::from_waker(Waker::noop())));
    assert!(said.contains("no ringfence runtime is running"), "{said}");
    with_every_backend(|builder| {
        let (first, second) = (builder.build().unwrap(), builder.build().unwrap());
        let (client, _server) = first.block_on(pair());
        let said = panic_in(|| second.block_on(client.send_all("x")));
        assert!(said.contains("belongs to a ringfence runtime other than"), "{said}");
    });
}

#[test]
fn a_nested_block_on_panics_and_the_runtime_goes_on() {
    with_every_backend(|builder| {
        let (runtime, other) = (builder.build().unwrap(), builder.build().unwrap());
        for inner in [&runtime, &other] {
            let said = panic_in(|| runtime.block_on(async { inner.block_on(async {}) }));
            assert!(said.contains("await the future instead"), "{said}");
            runtime.block_on(sleep(SHORT)).unwrap();
        }
    });
}

#[test]
fn dropping_the_runtime_takes_a_forgotten_operation_out_of_the_kernel() {
    with_real_backends(|builder| {
        let runtime = builder.build().unwrap();
        let (mut client, server) = runtime.block_on(pair_with_std());
        let mut started = reading(&server);
        assert!(runtime.block_on(poll_once(started.as_mut())).is_pending());
        runtime.block_on(yield_now()).unwrap();
        mem::forget(started);
        drop(runtime);
        client.write_all(b"x").unwrap();
        let fd = server.as_ref().fd().unwrap().try_clone_to_owned().unwrap();
        let mut unread = std::net::TcpStream::from(fd);
        unread.set_nonblocking(false).unwrap();
        unread.set_read_timeout(Some(LONG)).unwrap();
        assert_eq!(unread.read(&mut [0; 2]).unwrap(), 1);
    });
}

#[test]
fn a_waker_that_outlives_its_task_or_its_runtime_does_no_harm() {
    with_real_backends(|builder| {
        let runtime = builder.build().unwrap();
        let of_a_task =
            job(async |s, _| Ok(s.spawn("child", async { Ok(current_waker().await) }).await?));
        let wakers = [runtime.block_on(current_waker()), runtime.block_on(of_a_task).unwrap()];
        let wake_all = || wakers.iter().for_each(Waker::wake_by_ref);
        let wake_everywhere = || {
            wake_all();
            thread::scope(|threads| threads.spawn(wake_all).join().unwrap());
        };
        let busy = || {
            job(async |s, _| {
                let child = s.spawn("child", async { Ok(sleep(SHORT).await?) });
                wake_everywhere();
                Ok(child.await?)
            })
        };
        runtime.block_on(busy()).unwrap();
        drop(runtime);
        wake_everywhere();
        builder.build().unwrap().block_on(busy()).unwrap();
    });
}

#[test]
fn thread_locals_can_hold_a_runtime_a_socket_and_a_waker_in_any_order() {
    thread_local! {
        static KEPT: [RefCell<Option<Box<dyn Any>>>; 1] = Default::default();
        static KEPT_TOO: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
    }
    fn keep(builder: &Builder, runtime_first: bool) {
        // Destructors are registered at the first use, before or after the runtime's own.
        KEPT.with(|_| {});
        let runtime: Runtime = builder.build().unwrap();
        let (sockets, waker) = (runtime.block_on(pair()), runtime.block_on(current_waker()));
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let mut accepting = Box::pin(async move { timeout(LONG, listener.accept()).await });
        assert!(runtime.block_on(poll_once(accepting.as_mut())).is_pending());
        let rest = (sockets, OnDrop(move || waker.wake_by_ref()), accepting);
        let mut both: [Box<dyn Any>; 2] = [Box::new(runtime), Box::new(rest)];
        both.rotate_left(usize::from(runtime_first));
        let [one, other] = both;
        KEPT.with(|kept| kept[0].replace(Some(one)));
        KEPT_TOO.set(Some(other));
    }
    in_own_process(|| {
        with_real_backends(|builder| {
            let before = open_descriptors();
            for runtime_first in [false, true] {
                let builder = builder.clone();
                thread::spawn(move || keep(&builder, runtime_first)).join().unwrap();
                assert_eq!(open_descriptors(), before);
            }
        })
    });
}

/// Uses the tree and the driver, which panics if either is borrowed.
fn reenter() {
    let _ = stats();
    let _ = check_cancelled();
}

#[test]
fn wakers_may_call_back_into_the_runtime() {
    struct Reentrant(Waker, Arc<AtomicUsize>);
    impl ArcWake for Reentrant {
        fn wake_by_ref(this: &Arc<Self>) {
            reenter();
            this.1.fetch_add(1, Ordering::Relaxed);
            this.0.wake_by_ref();
        }
    }
    impl Drop for Reentrant {
        fn drop(&mut self) {
            reenter();
        }
    }
    async fn with_such_wakers<F: Future>(wakes: &Arc<AtomicUsize>, future: F) -> F::Output {
        let mut future = pin!(future);
        poll_fn(|cx| {
            let waker = waker(Arc::new(Reentrant(cx.waker().clone(), wakes.clone())));
            future.as_mut().poll(&mut Context::from_waker(&waker))
        })
        .await
    }
    on_every_backend(async || {
        let (wakes, (client, server)) = (&Arc::default(), pair().await);
        let all = scope("all").buffer_limit(1).fail_fast(async |s| {
            let held = s.pool().alloc().await?;
            s.spawn("alloc", with_such_wakers(wakes, async { Ok(drop(s.pool().alloc().await?)) }));
            for _ in 0..2 {
                s.spawn("send", with_such_wakers(wakes, client.send_all("x")));
                s.spawn(
                    "recv",
                    with_such_wakers(wakes, async {
                        server.read_exact(s.pool(), 1).await.map(drop)
                    }),
                );
            }
            let timed_out = with_such_wakers(wakes, timeout(SHORT, forever())).await;
            drop(held);
            Outcome::Ok(cancellation(timed_out).0)
        });
        assert_eq!(with_such_wakers(wakes, all).await.unwrap(), Reason::Deadline);
        assert!(wakes.load(Ordering::Relaxed) >= 7);
    });
}

#[test]
fn destructors_may_call_back_into_the_runtime() {
    struct Owner(Arc<AtomicUsize>);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            b"bytes"
        }
    }
    impl Drop for Owner {
        fn drop(&mut self) {
            reenter();
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }
    on_every_backend(async || {
        let (drops, (client, _server)) = (Arc::<AtomicUsize>::default(), pair().await);
        let owner = || Owner(drops.clone());
        let bytes = || bytes::Bytes::from_owner(owner());
        let all = job(async |s, cancel| {
            s.own(owner());
            s.spawn("result", async { Ok(owner()) });
            s.spawn("dropped", holding(owner(), foreign()));
            client.send_all(bytes()).await?;
            client.send_vectored([bytes(), bytes()]).await?;
            assert!(poll_once(pin!(client.send_all(bytes()))).await.is_pending());
            Ok(cancel())
        });
        all.await.unwrap_err();
        assert_eq!(drops.load(Ordering::Relaxed), 7);
    });
}

/// Starts a scope that never ends, with `waker`, and returns it with its spawner.
fn started_service(handle: &CancelHandle, waker: &Waker) -> (Box<dyn Any>, Spawner) {
    let spawner = Rc::new(Cell::new(None));
    let slot = spawner.clone();
    let mut service = Box::pin(scope("service").cancel_on(handle).fail_fast(async move |s| {
        slot.set(Some(s.spawner()));
        forever().await
    }));
    assert!(service.as_mut().poll(&mut Context::from_waker(waker)).is_pending());
    (Box::new(service), spawner.take().unwrap())
}

#[test]
fn a_refused_job_may_own_the_scope_that_refuses_it() {
    on_every_backend(async || {
        let handle = CancelHandle::new();
        let (service, spawner) = started_service(&handle, Waker::noop());
        handle.cancel_with(Reason::Shutdown);
        let refused = spawner.spawn("owner", holding(service, async {})).unwrap_err();
        assert_eq!((refused.reason(), refused.scope()), (Reason::Shutdown, "service"));
    });
}

#[test]
fn what_runs_through_a_spawner_may_drop_its_scope_and_go_on() {
    /// Drops the service when it is polled, and opens a scope when it is dropped itself.
    struct Closer<'a>(Option<Box<dyn Any>>, &'a Cell<bool>);
    impl Future for Closer<'_> {
        type Output = ();
        fn poll(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
            Poll::Ready(drop(self.0.take()))
        }
    }
    impl Drop for Closer<'_> {
        fn drop(&mut self) {
            let late = pin!(scope("late").fail_fast(async |s| {
                s.spawn("child", forever());
                fail("it was not refused").await
            }));
            let polled = late.poll(&mut Context::from_waker(Waker::noop()));
            self.1.set(matches!(polled, Poll::Ready(Err(error)) if error.cancelled().is_some()));
        }
    }
    on_every_backend(async || {
        let (service, spawner) = started_service(&CancelHandle::new(), Waker::noop());
        let was_refused = Cell::new(false);
        let _ = spawner.run(Closer(Some(service), &was_refused)).await;
        assert!(was_refused.get());
    });
}

#[test]
fn the_waker_of_a_scope_may_drop_it_when_a_job_is_spawned() {
    struct Dropper(Mutex<Option<Local<Box<dyn Any>>>>);
    impl ArcWake for Dropper {
        fn wake_by_ref(this: &Arc<Self>) {
            drop(this.0.lock().unwrap().take());
        }
    }
    on_every_backend(async || {
        let (log, dropper) = (Rc::new(Log::default()), Arc::new(Dropper(Mutex::new(None))));
        let (service, spawner) = started_service(&CancelHandle::new(), &waker(dropper.clone()));
        *dropper.0.lock().unwrap() = Some(Local::new(service));
        let noted = log.clone();
        let job = holding(OnDrop(move || noted.note("dropped")), async { panic!("it ran") });
        spawner.spawn("job", job).unwrap();
        assert_eq!((log.events(), stats().tasks), (vec!["dropped"], 0));
        spawner.spawn("late", async {}).unwrap_err();
    });
}

#[test]
fn a_pool_of_another_runtime_only_counts_the_buffer() {
    with_real_backends(|builder| {
        // In two new runtimes, the scope of one has the same number as the receive of the other.
        let (here, elsewhere) = (builder.build().unwrap(), builder.build().unwrap());
        let (_service, spawner) =
            elsewhere.block_on(async { started_service(&CancelHandle::new(), Waker::noop()) });
        let (mut client, server) = std::os::unix::net::UnixStream::pair().unwrap();
        here.block_on(async {
            let server = ringfence_net::UnixStream::from_std(server).unwrap();
            let mut recv = pin!(server.recv(spawner.pool()));
            assert!(poll_once(recv.as_mut()).await.is_pending());
            client.write_all(b"x").unwrap();
            let received = recv.await.unwrap().unwrap();
            assert_eq!((&received[..], spawner.pool().held()), (&b"x"[..], 1));
        });
    });
}
