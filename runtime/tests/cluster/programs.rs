//! What a host's program may use: cores, servers, signals and blocking jobs.

use crate::*;
use ringfence::remote::{self, run_on};
use ringfence::signal::{Signal, Signals};
use ringfence::task::core_busy_time;
use ringfence::time::{now, timeout};
use ringfence::{Cores, ThreadPool, blocking, core_index};
use ringfence_net::{Server, SharedPort};

#[test]
fn cores_compute_side_by_side_and_reach_each_other() {
    sim::check_replay(0..8, async || {
        let start = now();
        let host = sim::host("a").cores(3).start_blocking(|| {
            let (sender, receiver) = remote::channel(3);
            let got = Cores::new().pin(true).run(async |_| -> io::Result<_> {
                let own = core_index().unwrap();
                sim::compute(HOUR * (own as u32 + 1));
                assert_eq!(core_busy_time(), HOUR * (own as u32 + 1));
                let next = run_on((own + 1) % 3, "ask", async |_| io::Result::Ok(core_index()));
                sender.send(next.await?.unwrap()).await.unwrap();
                Ok(receiver.recv().await?.unwrap())
            });
            assert_eq!(BTreeSet::from_iter(got?), [0, 1, 2].into());
            Ok(())
        });
        host.wait().await.unwrap();
        assert_eq!((now() - start).as_secs(), 3 * 3600);
    });
}

/// It tells each client which core serves it, and waits for that to leave.
fn serve_and_stop(server: impl Fn() -> io::Result<Server> + Copy + Send + Sync + 'static) {
    sim::check_replay(0..16, async || {
        let [log, theirs] = Log::new();
        let host = sim::host("web").cores(4).start_blocking(move || {
            let server = server()?.grace(3 * SECOND).stop_on_signals()?;
            let stopped = server.serve(async |stream, connection| {
                stream.send_all(vec![core_index().unwrap() as u8]).await?;
                stream.recv(connection.pool()).await.map(drop)
            })?;
            theirs.push((stopped.forced, stopped.drained_in.as_secs()));
            Ok(())
        });
        sleep(SHORT).await.unwrap();
        let (mut clients, mut counts) = (Vec::new(), [0; 4]);
        for _ in 0..8 {
            let client = TcpStream::connect("web:80").await.unwrap();
            counts[usize::from(received(&client).await.unwrap()[0])] += 1;
            clients.push(client);
        }
        assert_eq!(counts, [2; 4]);

        // This one is in a backlog at the stop, and is still served.
        host.pause();
        let late = TcpStream::connect("web:80").await.unwrap();
        host.signal(Signal::Terminate);
        host.resume();
        assert!(received(&late).await.is_some());
        sleep(SECOND).await.unwrap();
        assert_eq!(kind(TcpStream::connect("web:80").await), Some(ErrorKind::ConnectionRefused));
        clients.truncate(2);
        host.wait().await.unwrap();
        assert_eq!(log.take(), [(3, 3)]);
    });
}

#[test]
fn a_server_on_a_shared_port_balances_its_cores_and_stops_on_a_signal() {
    serve_and_stop(|| Ok(Server::new(SharedPort::bind(([0; 4], 80).into())?)));
}

#[test]
fn so_does_a_server_on_one_listener() {
    serve_and_stop(|| Server::from_listener(TcpListener::bind(([0; 4], 80).into())?));
}

#[test]
fn a_signal_reaches_one_host_and_ends_a_program_that_does_not_handle_it() {
    sim::run(0..8, async || {
        let [log, theirs] = Log::new();
        let own = Signals::new([Signal::Hangup]).unwrap();
        let host = sim::host("a").start(async move || {
            let signals = Signals::new([Signal::Hangup])?;
            loop {
                theirs.push(signals.recv().await?);
            }
        });
        for signal in [Signal::Hangup, Signal::Child, Signal::Terminate] {
            sleep(SHORT).await.unwrap();
            assert!(host.is_running());
            host.signal(signal);
        }
        assert_eq!((log.take(), host.is_running()), (vec![Signal::Hangup], false));
        timeout(HOUR, own.recv()).await.unwrap_err();
    });
}

#[test]
fn blocking_jobs_keep_to_their_pools_limit_on_each_host_and_can_be_stopped() {
    static TWO: ThreadPool = ThreadPool::new("two", 2);
    let six_hours_of_jobs = async || {
        let jobs = scope("jobs").fail_fast(async |s| {
            (0..6).for_each(|_| drop(s.spawn("job", TWO.run("job", |_| sim::compute(HOUR)))));
            io::Result::Ok(())
        });
        Ok(jobs.await?)
    };
    sim::check_replay(0..8, async || {
        let (start, other) = (now(), sim::host("a").start(six_hours_of_jobs));
        six_hours_of_jobs().await.unwrap();
        other.wait().await.unwrap();
        assert_eq!((now() - start).as_secs(), 3 * 3600);
        let endless = blocking("endless", |stop| while stop.check().is_ok() {});
        assert_eq!(kind(timeout(SHORT, endless).await), Some(ErrorKind::TimedOut));
    });
}

#[test]
fn a_stream_survives_into_std_and_closes_when_that_is_dropped() {
    sim::run(0..8, async || {
        let (ours, theirs) = ringfence_testkit::pair().await;
        let ours = TcpStream::from_std(ours.into_std().await.unwrap().0).unwrap();
        ours.send_all("ping").await.unwrap();
        pong(&theirs).await.unwrap();
        drop(ours.into_std().await.unwrap());
        assert_eq!(received(&theirs).await, None);
    });
}
