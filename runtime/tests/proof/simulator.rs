//! The simulator's own promises, and its likeness to the kernel.

use ringfence::buf::Pool;
use ringfence::observe::stats;
use ringfence::sim::{self, Network};
use ringfence::sync::Event;
use ringfence::task::{check_cancelled, yield_now};
use ringfence::time::{now, sleep, timeout};
use ringfence::{Cancelled, Cores, Runtime, scope};
use ringfence_net::{TcpListener, TcpOptions, TcpStream, UdpSocket, UnixStream};
use ringfence_testkit::*;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr};
use std::panic::catch_unwind;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

const HOUR: Duration = Duration::from_secs(3600);

async fn with_pool<T>(body: impl AsyncFnOnce(Pool<'_>) -> io::Result<T>) -> T {
    scope("test").fail_fast(async |s| body(s.pool()).await).await.unwrap()
}

fn kind<T>(result: io::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

/// All that `observe` returns over many seeds.
fn outcomes<T: Ord>(observe: impl AsyncFn() -> T) -> Vec<T> {
    let run = |seed| Runtime::builder().simulate(seed).build().unwrap().block_on(observe());
    (0..300).map(run).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn the_clock_jumps_exactly_to_the_next_timer() {
    sim::run(0..4, async || {
        let start = now();
        sleep(HOUR * 24 * 365).await.unwrap();
        timeout(HOUR, sleep(HOUR * 2)).await.unwrap_err();
        assert_eq!(now() - start, HOUR * (24 * 365 + 1));
    });
}

#[test]
fn deadlines_fire_on_tasks_that_never_wait() {
    sim::run(0..4, async || {
        let yielding = async {
            loop {
                yield_now().await?;
            }
        };
        timeout::<(), Cancelled>(SHORT, yielding).await.unwrap_err();
        let computing = async {
            loop {
                check_cancelled()?;
            }
        };
        timeout::<(), Cancelled>(SHORT, computing).await.unwrap_err();
    });
}

#[test]
fn a_deadlock_names_the_waiting_tasks() {
    let panic = catch_unwind(|| {
        sim::run([1], async || {
            let ((client, server), never) = (pair().await, Event::new());
            let stuck = scope("service").fail_fast(async |s| -> io::Result<()> {
                client.send_all("x").await?;
                server.recv(s.pool()).await?;
                s.spawn("reader", async { client.recv(s.pool()).await.map(drop) });
                for _ in 0..3 {
                    s.spawn("worker", async { Ok(never.wait().await?) });
                }
                Ok(())
            });
            stuck.await.unwrap();
        });
    });
    assert_eq!(
        panic.unwrap_err().downcast_ref::<String>().unwrap(),
        "deadlock: nothing can wake these any more:\n  /service/reader/recv\n  /service/worker/event (3 times)"
    );
}

#[test]
fn a_failure_prints_its_seed_and_the_variable_replays_it() {
    const CHILD: &str = "RINGFENCE_TEST_FAILING";
    if env::var_os(CHILD).is_some() {
        return sim::for_each_seed(0..9, |seed| {
            eprintln!("ran {seed}");
            assert!(seed < 2);
        });
    }
    let stderr = |seed: Option<&str>| {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
        child.env(CHILD, "1").env("RUST_BACKTRACE", "0").env_remove("RINGFENCE_SEED");
        let output = child.envs(seed.map(|seed| ("RINGFENCE_SEED", seed))).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(stderr(None).contains("seed 2 failed: run it alone with RINGFENCE_SEED=2"));
    let replayed = stderr(Some("77"));
    assert!(replayed.contains("ran 77") && !replayed.contains("ran 0"), "{replayed}");
    assert!(stderr(Some("")).contains("seed 2 failed"));
    assert!(stderr(Some("seven")).contains("give a whole number"));
}

#[test]
fn what_is_real_is_unsupported() {
    let (outside, std_listener) =
        (TcpListener::bind(ANY_PORT), std::net::TcpListener::bind(ANY_PORT));
    let builder = Runtime::builder().simulate(0);
    builder.build().unwrap().block_on(async {
        let kinds = [
            kind(outside.unwrap().accept().await),
            kind(TcpListener::from_std(std_listener.unwrap())),
            kind(UdpSocket::bind(ANY_PORT).unwrap().into_std()),
            kind(UnixStream::pair()),
            kind(UnixStream::connect_addr(&abstract_name()).await),
            kind(ringfence::io::pipe()),
            kind(ringfence::fs::File::from_std(std::fs::File::open(env::temp_dir()).unwrap())),
        ];
        assert_eq!(kinds, [Some(ErrorKind::Unsupported); 7]);
    });
    let cores = Cores::new().count(1).runtime(builder).run(async |_| io::Result::Ok(()));
    assert_eq!(kind(cores.map_err(io::Error::from)), Some(ErrorKind::Unsupported));
}

#[test]
fn the_seed_decides_the_order_of_tasks() {
    let orders = outcomes(async || {
        let order = RefCell::new(Vec::new());
        let run = scope("order").fail_fast(async |s| -> io::Result<()> {
            for name in ["a", "b", "c"] {
                let order = &order;
                s.spawn(name, async move {
                    sleep(SHORT).await?;
                    order.borrow_mut().push(name);
                    Ok(())
                });
            }
            Ok(())
        });
        run.await.unwrap();
        order.take()
    });
    assert_eq!(orders.len(), 6, "{orders:?}");
}

#[test]
fn reads_are_short_and_rings_run_empty() {
    let seen = outcomes(async || {
        let (client, server) = pair().await;
        client.send_all("abc").await.unwrap();
        let len = with_pool(async |pool| Ok(server.recv(pool).await?.unwrap().len())).await;
        (len, stats().empty_buffer_rings > 0)
    });
    assert!([1, 2, 3].iter().all(|&len| seen.contains(&(len, false))), "{seen:?}");
    assert!(seen.contains(&(3, true)), "{seen:?}");
}

#[test]
fn a_cancel_can_miss_and_is_sent_again() {
    let cancels = outcomes(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        timeout(SHORT, listener.accept()).await.unwrap_err();
        stats().cancels_sent
    });
    assert_eq!(cancels[..3], [1, 2, 3]);
}

#[test]
fn a_cancelled_connect_may_still_connect() {
    let seen = outcomes(async || {
        sim::set_network(Network::new().latency(HOUR..=HOUR));
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let connect = timeout(SHORT, TcpStream::connect(listener.local_addr().unwrap())).await;
        (connect.is_ok(), timeout(HOUR * 9, listener.accept()).await.is_ok())
    });
    assert_eq!(seen, [(false, false), (false, true)]);
}

#[test]
fn latency_delays_bytes_and_capacity_holds_back_a_sender() {
    sim::run(0..8, async || {
        sim::set_network(Network::new().latency(HOUR..=HOUR).capacity(10));
        let start = now();
        let (client, server) = pair().await;
        timeout(SHORT, client.send_all("0123456789 and more")).await.unwrap_err();
        assert_eq!(client.take_unsent().unwrap(), b" and more");
        with_pool(async |pool| server.read_exact(pool, 10).await.map(drop)).await;
        assert!((HOUR * 3..HOUR * 3 + LONG).contains(&(now() - start)));
    });
}

#[test]
fn an_injected_reset_reaches_both_ends() {
    sim::run(0..8, async || {
        let (client, server) = pair().await;
        sim::set_network(Network::new().resets(1.0));
        assert_eq!(kind(client.send_all("x").await), Some(ErrorKind::ConnectionReset));
        let received = with_pool(async |pool| Ok(kind(server.recv(pool).await))).await;
        assert_eq!(received, Some(ErrorKind::ConnectionReset));
        sim::set_network(Network::new());
        pair().await.0.send_all("healed").await.unwrap();
    });
}

#[test]
fn addresses_behave_as_the_kernels() {
    on_every_backend(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let address = listener.local_addr().unwrap();
        let wildcard = SocketAddr::from(([0; 4], address.port()));
        assert_eq!(kind(TcpListener::bind(address)), Some(ErrorKind::AddrInUse));
        assert_eq!(kind(TcpListener::bind(wildcard)), Some(ErrorKind::AddrInUse));
        let client = TcpOptions::new().source(ANY_PORT).connect(address).await.unwrap();
        let (server, peer) = listener.accept().await.unwrap();
        assert_eq!([peer, server.peer_addr().unwrap()], [client.local_addr().unwrap(); 2]);
        assert_eq!([server.local_addr().unwrap(), client.peer_addr().unwrap()], [address; 2]);
        // The client's port is taken, and nothing listens on it.
        assert_eq!(kind(TcpStream::connect(peer).await), Some(ErrorKind::ConnectionRefused));
    });
}

#[test]
fn closing_behaves_as_the_kernels() {
    on_every_backend(async || {
        with_pool(async |pool| {
            let listener = TcpListener::bind(ANY_PORT)?;
            let unaccepted = TcpStream::connect(listener.local_addr()?).await?;
            drop(listener);
            assert_eq!(kind(unaccepted.recv(pool).await), Some(ErrorKind::ConnectionReset));

            let (client, server) = pair().await;
            server.send_all("before").await?;
            client.send_all("unread").await?;
            drop(server);
            assert_eq!(&*client.read_exact(pool, 6).await?, b"before");
            assert_eq!(kind(client.recv(pool).await), Some(ErrorKind::ConnectionReset));
            assert_eq!(kind(client.send_all("x").await), Some(ErrorKind::BrokenPipe));
            client.shutdown(Shutdown::Write).await?;

            let (client, _) = pair().await;
            assert!(client.recv(pool).await?.is_none());
            client.send_all("taken, though nobody is there").await?;
            while client.send_all("x").await.is_ok() {}
            assert_eq!(kind(client.send_all("x").await), Some(ErrorKind::BrokenPipe));
            Ok(())
        })
        .await;
    });
}
