//! Starting, stopping and pausing hosts, and their clocks.

use crate::*;
use ringfence::Cores;
use ringfence::time::{now, system_now, timeout};
use ringfence_net::lookup;
use std::cell::Cell;
use std::net::SocketAddr;

#[test]
fn each_host_has_its_name_address_ports_and_loopback() {
    sim::run(0..8, async || {
        let (a, stream) = echo_host("a").await;
        let b = sim::host("b").address([192, 168, 0, 9]).start(serve_echo);
        assert_eq!(stream.peer_addr().unwrap(), (a.address(), 7).into());
        assert_eq!(stream.local_addr().unwrap().ip(), sim::this_host().address());
        assert_eq!(lookup("B:7").await.unwrap(), [SocketAddr::from(([192, 168, 0, 9], 7))]);
        assert_eq!((b.name(), kind(lookup("c:7").await)), ("b".into(), Some(ErrorKind::NotFound)));
        assert_eq!(
            kind(TcpStream::connect("localhost:7").await),
            Some(ErrorKind::ConnectionRefused)
        );
        let foreign = TcpListener::bind((b.address(), 80).into());
        assert_eq!(kind(foreign), Some(ErrorKind::AddrNotAvailable));
    });
}

struct Farewell<'a>(&'a Log<&'static str>);

impl Drop for Farewell<'_> {
    fn drop(&mut self) {
        self.0.push("dropped");
    }
}

#[test]
fn a_crash_runs_no_cleanup_and_tells_no_peer() {
    sim::run(0..16, async || {
        let [log, theirs] = Log::new();
        let host = sim::host("a").start(async move || {
            let _farewell = Farewell(&theirs);
            let serving = scope("main").fail_fast(async |s| {
                s.defer("goodbye", SECOND, async {
                    theirs.push("deferred");
                    io::Result::Ok(())
                });
                serve_echo().await
            });
            Ok(serving.await?)
        });
        sleep(SHORT).await.unwrap();
        let stream = TcpStream::connect("a:7").await.unwrap();
        ping(&stream).await.unwrap();
        host.crash();
        assert_eq!(kind(timeout(HOUR, pong(&stream)).await), Some(ErrorKind::TimedOut));
        assert_eq!(kind(TcpStream::connect("a:7").await), Some(ErrorKind::TimedOut));
        assert_eq!((log.take(), kind(host.wait().await)), (vec![], Some(ErrorKind::Interrupted)));

        host.restart();
        assert_eq!(kind(ping(&stream).await), Some(ErrorKind::ConnectionReset));
        sleep(SHORT).await.unwrap();
        ping(&TcpStream::connect("a:7").await.unwrap()).await.unwrap();
    });
}

#[test]
fn a_kill_closes_the_sockets() {
    sim::run(0..16, async || {
        let (host, stream) = echo_host("a").await;
        host.kill();
        assert_eq!(received(&stream).await, None);
        assert_eq!(kind(TcpStream::connect("a:7").await), Some(ErrorKind::ConnectionRefused));
    });
}

#[test]
fn all_that_dead_programs_hold_is_freed_and_nothing_is_reported() {
    let (held, [reports, hook]) = (Arc::new(()), Log::new());
    let settings = Runtime::builder().on_report(move |report| hook.push(report.to_string()));
    sim::run(0..2, async || {
        let (held, settings) = (held.clone(), settings.clone());
        let host = sim::host("a").cores(2).start_blocking(move || {
            let cores = Cores::new().runtime(settings.clone()).run(async |s| {
                let (_own, jobs) = (held.clone(), held.clone());
                s.defer("cleanup", SECOND, async { io::Result::Ok(()) });
                ringfence::blocking("job", move |_| (sim::compute(HOUR), jobs)).await.map(drop)
            });
            Ok(cores.map(drop)?)
        });
        // More threads than are kept until the end of the run.
        for _ in 0..40 {
            sleep(Duration::from_micros(sim::random() % 100)).await.unwrap();
            host.restart();
        }
    });
    assert_eq!((Arc::strong_count(&held), reports.take()), (1, vec![]));
}

#[test]
fn each_start_has_new_thread_locals_and_a_supervisor_restarts_a_failure() {
    thread_local!(static STARTS: Cell<u32> = const { Cell::new(0) });
    sim::run(0..4, async || {
        let ([log, theirs], start) = (Log::new(), now());
        sim::host("a").restart_after(SECOND).start(async move || {
            STARTS.set(STARTS.get() + 1);
            theirs.push((STARTS.get(), (now() - start).as_secs()));
            Err(io::Error::other("again"))
        });
        sleep(SECOND * 5 / 2).await.unwrap();
        assert_eq!((log.take(), STARTS.get()), (vec![(1, 0), (1, 1), (1, 2)], 0));
    });
}

#[test]
fn a_host_that_crashes_itself_goes_no_further() {
    sim::run(0..4, async || {
        let [log, theirs] = Log::new();
        let host = sim::host("a").start(async move || {
            sim::this_host().crash();
            theirs.push("went on");
            Ok(())
        });
        assert_eq!((kind(host.wait().await), log.take()), (Some(ErrorKind::Interrupted), vec![]));
    });
}

#[test]
fn a_panic_or_an_error_of_a_host_fails_the_test() {
    let fail = async || Err(io::Error::other("no luck"));
    let run = |test: &dyn Fn() -> Host| {
        panic_of(|| sim::run([0], async || (test(), sleep(HOUR).await).1.unwrap()))
    };
    assert_eq!(run(&|| sim::host("a").start(async || panic!("oh no"))), "oh no");
    assert_eq!(run(&|| sim::host("a").start(fail)), "the host `a` failed: no luck");
    sim::run([0], async || {
        assert_eq!(sim::host("a").start(fail).wait().await.unwrap_err().to_string(), "no luck");
    });
}

#[test]
fn a_deadlock_names_the_waiting_tasks_of_every_core_of_every_running_host() {
    let stuck = async || {
        let on_all_cores =
            || Ok(ringfence::Cores::new().run(async |_| wait_for_ever().await).map(drop)?);
        let host = sim::host("a").cores(3).start_blocking(on_all_cores);
        let [paused, killed] = ["b", "c"].map(|name| sim::host(name).start(wait_for_ever));
        sleep(SECOND).await.unwrap();
        paused.pause();
        killed.kill();
        host.wait().await.unwrap();
    };
    let expected = [
        "deadlock: nothing can wake these any more:",
        "  /host",
        "on the host `a`:",
        "  /core/service/wor ker/event (3 times)",
        "  /guests/remote recv (3 times)",
        "on the host `b`, which is paused:",
        "  /service/wor ker/event",
    ];
    assert_eq!(panic_of(|| sim::run([0], stuck)), expected.join("\n"));
}

#[test]
fn a_paused_host_answers_once_it_is_resumed() {
    sim::run(0..16, async || {
        let (host, stream) = echo_host("a").await;
        host.pause();
        let queued = TcpStream::connect("a:7").await.unwrap();
        assert_eq!(kind(timeout(HOUR, ping(&stream)).await), Some(ErrorKind::TimedOut));
        host.resume();
        pong(&stream).await.unwrap();
        ping(&queued).await.unwrap();
    });
}

#[test]
fn a_clock_can_be_wrong_and_fast() {
    sim::run(0..4, async || {
        let ([log, theirs], start, date) = (Log::new(), now(), system_now());
        let host = sim::host("a").start(async move || {
            sleep(HOUR).await?;
            theirs.push(system_now());
            Ok(())
        });
        host.set_date(date - 24 * HOUR);
        host.set_clock_rate(2.0);
        host.wait().await.unwrap();
        assert_eq!((now() - start, log.take()), (HOUR / 2, vec![date - 23 * HOUR]));
    });
}

#[test]
fn misuse_is_refused_with_a_remedy() {
    let idle = async || Ok(());
    let refusal = |misuse: &dyn Fn()| panic_of(|| sim::run([0], async || misuse()));
    assert!(refusal(&|| drop(sim::host("a b"))).contains("such as `db-1`"));
    assert!(refusal(&|| _ = ["a", "A"].map(|it| sim::host(it).start(idle))).contains("is taken"));
    assert!(refusal(&|| sim::this_host().crash()).contains("would stop the test"));
    assert!(refusal(&|| sim::Faults::new().inject(HOUR)).contains("no host to break"));
    let stale = Cell::new(None);
    sim::run([0], async || stale.set(Some(sim::host("a").start(idle))));
    assert!(refusal(&|| stale.get().unwrap().crash()).contains("of another run"));
}
