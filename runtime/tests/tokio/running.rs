//! Each runtime's work goes on while the other waits, and while it never does.

use crate::*;
use nix::sched::sched_getaffinity;
use nix::sys::resource::{UsageWho, getrusage};
use nix::unistd::Pid;
use ringfence::io::PollStream;
use ringfence::observe::{Observer, stats};
use ringfence::time::{sleep, timeout, within};
use ringfence::{CancelHandle, Cores, Local, ReportKind, Runtime, scope, task};
use ringfence_net::TcpListener;
use ringfence_testkit::*;
use std::future::{pending, poll_fn};
use std::io::{self, IoSlice, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{sync::mpsc, thread};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[test]
fn tokios_timers_tasks_and_blocking_jobs_work_in_a_task() {
    beside_idle_and_busy_guests(async || {
        tokio::time::sleep(SHORT).await;
        let home = thread::current().id();
        assert_eq!(tokio::spawn(async { thread::current().id() }).await.unwrap(), home);
        assert_ne!(tokio::task::spawn_blocking(|| thread::current().id()).await.unwrap(), home);
    });
}

#[test]
fn a_socket_of_tokios_and_one_of_ours_talk_on_one_core() {
    beside_idle_and_busy_guests(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let addr = listener.local_addr().unwrap();
        let client = tokio::spawn(async move {
            let mut stream = tokio::net::TcpStream::connect(addr).await?;
            for round in 0..500 {
                stream.write_u32(round).await?;
                assert_eq!(stream.read_u32().await?, round);
            }
            io::Result::Ok(())
        });
        with_pool(async |pool| {
            let (stream, _) = timeout(LONG, listener.accept()).await?;
            while let Some(buf) = timeout(LONG, stream.recv(pool)).await? {
                stream.send_all(buf).await?;
            }
            client.await?
        })
        .await;
    });
}

#[test]
fn more_sockets_than_one_wait_reports_are_all_served() {
    on_hosts(async || {
        let mut pairs = Vec::new();
        for _ in 0..150 {
            pairs.push(pair_with_std().await);
        }
        let all = scope("all").timeout(LONG).fail_fast(async |s| {
            for (_, server) in &pairs {
                s.spawn("read", async { server.recv(s.pool()).await.map(drop) });
            }
            sleep(SHORT).await?;
            pairs.iter().try_for_each(|(client, _)| io::Write::write_all(&mut &*client, b"x"))
        });
        all.await.unwrap();
    });
}

#[test]
fn our_timers_and_other_threads_wake_the_core() {
    beside_idle_and_busy_guests(async || {
        // The second deadline is earlier than the one that the timer is set for.
        let nested = timeout(LONG, async {
            tokio::time::sleep(SHORT).await;
            sleep(SHORT).await
        });
        nested.await.unwrap();
        let (sender, receiver) = futures_channel::oneshot::channel();
        thread::spawn(move || (thread::sleep(SHORT), sender.send(7)));
        assert_eq!(receiver.await, Ok(7));
    });
}

#[test]
fn a_task_of_tokios_can_cancel_a_scope_and_use_our_timers() {
    beside_idle_and_busy_guests(async || {
        let handle = CancelHandle::new();
        let cancel = handle.clone();
        tokio::spawn(Local::new(async move { sleep(SHORT).await.map(|()| cancel.cancel()) }));
        let waiting = scope("waiting").cancel_on(&handle).fail_fast(async |_| sleep(LONG).await);
        assert!(waiting.await.unwrap_err().cancelled().is_some());
    });
}

/// As a WebSocket does after an upgrade. Nothing but the write, or the drop, tells the core.
#[test]
fn a_task_of_tokios_can_write_to_our_socket_and_close_it() {
    beside_idle_and_busy_guests(async || {
        let (mut client, server) = pair_with_std().await;
        let (got_it, has_it) = futures_channel::oneshot::channel();
        let peer = tokio::task::spawn_blocking(move || {
            client.read_exact(&mut [0; 5])?;
            got_it.send(()).unwrap();
            client.read(&mut [0])
        });
        let owner = scope("owner").fail_fast(async |s| {
            let mut stream = Local::new(Box::new(PollStream::new(server.into(), &s.spawner())));
            tokio::spawn(async move {
                assert!(poll_fn(|cx| stream.poll_fill(cx).is_pending().into()).await);
                tokio::time::sleep(SHORT).await;
                poll_fn(|cx| stream.poll_write(cx, &[IoSlice::new(b"hello")])).await.unwrap();
                has_it.await.unwrap();
                tokio::time::sleep(SHORT).await;
            });
            peer.await?
        });
        assert_eq!(owner.await.unwrap(), 0);
    });
}

#[test]
fn tokio_runs_beside_a_task_that_never_waits_and_on_a_core_that_spins() {
    on_hosts(async || {
        let (timer, start) = (tokio::spawn(tokio::time::sleep(SHORT)), Instant::now());
        while !timer.is_finished() {
            assert!(start.elapsed() < LONG);
            task::yield_now().await.unwrap();
        }
    });
    with_hosts(|builder| {
        // Each would take a whole spin, if tokio had to wait for its end.
        run(&builder.spin(Duration::from_secs(1)), async {
            let start = Instant::now();
            for _ in 0..LONG.as_secs() {
                tokio::spawn(async {}).await.unwrap();
            }
            assert!(start.elapsed() < LONG);
        });
    });
}

#[test]
fn an_idle_core_is_not_woken() {
    let usage = || {
        let usage = getrusage(UsageWho::RUSAGE_THREAD).unwrap();
        (usage.voluntary_context_switches(), usage.user_time() + usage.system_time())
    };
    on_hosts(async || {
        let (listener, before) = (TcpListener::bind(ANY_PORT).unwrap(), usage());
        timeout(Duration::from_millis(500), listener.accept()).await.unwrap_err();
        let (sleeps, cpu) = (usage().0 - before.0, usage().1 - before.1);
        assert!(sleeps < 10 && cpu.tv_usec() < 100_000, "{sleeps} sleeps, {cpu}");
    });
}

#[test]
fn a_cancellation_drops_a_future_of_tokios_but_not_a_task_that_it_spawned() {
    on_hosts(async || {
        let (held, mut spawned) = (Arc::new(()), None);
        let waiting = within(SHORT, async {
            let _held = held.clone();
            spawned = Some(tokio::spawn(pending::<()>()));
            tokio::time::sleep(LONG).await;
        });
        waiting.await.unwrap_err();
        assert_eq!((Arc::strong_count(&held), stats().tokio_tasks), (1, 1));
        spawned.unwrap().abort();
    });
}

#[test]
fn blocking_on_tokio_panics_and_the_runtime_goes_on() {
    with_hosts(|builder| {
        let runtime = builder.build().unwrap();
        let blocks = async { tokio::runtime::Handle::current().block_on(async {}) };
        catch_unwind(AssertUnwindSafe(|| runtime.block_on(blocks))).unwrap_err();
        assert_eq!(runtime.block_on(async { tokio::spawn(async { 7 }).await.unwrap() }), 7);
    });
}

#[test]
fn there_is_no_tokio_unless_it_is_asked_for_and_none_in_the_simulator() {
    on_every_backend(async || assert!(tokio::runtime::Handle::try_current().is_err()));
    let refused = Runtime::builder().tokio(true).simulate(0).build().unwrap_err();
    assert_eq!(refused.kind(), io::ErrorKind::Unsupported);
}

#[test]
fn tokios_blocking_threads_do_not_share_a_cores_pin() {
    let cpus = || sched_getaffinity(Pid::from_raw(0)).unwrap();
    let cores = Cores::new().count(1).pin(true).tokio(true).runtime(Runtime::builder());
    let found = cores.run(async |_| io::Result::Ok(tokio::task::spawn_blocking(cpus).await?));
    assert_eq!(found.unwrap(), [cpus()]);
}

#[test]
fn a_task_of_tokios_that_blocks_is_reported_as_a_stall() {
    with_hosts(|builder| {
        let observer = Observer::builder().stall_threshold(SHORT).build();
        let ((seen, stalls), is_blocking) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
        let blocks = is_blocking.clone();
        let builder = builder.observer(&observer).on_report(move |report| {
            if is_blocking.load(Ordering::SeqCst) && report.path() == ["tokio"] {
                let _ = seen.send(report.kind());
            }
        });
        run(&builder, async {
            let blocker = tokio::spawn(async move {
                blocks.store(true, Ordering::SeqCst);
                stalls.recv_timeout(LONG)
            });
            assert_eq!(blocker.await.unwrap(), Ok(ReportKind::Stall));
        });
    });
}

#[test]
fn a_tokio_that_is_idle_or_only_busy_is_no_stall() {
    const THRESHOLD: Duration = Duration::from_millis(500);
    with_epoll(|builder| {
        let observer = Observer::builder().stall_threshold(THRESHOLD).build();
        let (builder, reports) = recording(builder.tokio(true).observer(&observer));
        run(&builder, async {
            sleep(2 * THRESHOLD).await.unwrap();
            let busy = tokio::spawn(never_idle());
            sleep(2 * THRESHOLD).await.unwrap();
            busy.abort();
        });
        assert!(reports.lock().unwrap().is_empty(), "{reports:?}");
    });
}
