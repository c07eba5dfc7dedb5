//! TCP over links that are cut, slow or narrow.

use crate::*;
use ringfence::sim::Network;
use ringfence::time::{now, timeout};

#[test]
fn a_partition_stops_both_directions_and_heals_at_once() {
    sim::run(0..16, async || {
        let ((a, to_a), (_, to_b)) = (echo_host("a").await, echo_host("b").await);
        sim::partition(&[sim::this_host()], &[a]);
        assert_eq!(kind(timeout(60 * SECOND, ping(&to_a)).await), Some(ErrorKind::TimedOut));
        ping(&to_b).await.unwrap();
        sim::heal();
        timeout(SHORT, pong(&to_a)).await.unwrap();
    });
}

#[test]
fn a_cut_stops_one_direction() {
    sim::run(0..16, async || {
        let listener = TcpListener::bind(([0; 4], 80).into()).unwrap();
        let [log, theirs] = Log::new();
        let host = sim::host("a").start(async move || {
            let stream = TcpStream::connect("test:80").await?;
            pong(&stream).await?;
            theirs.push("heard");
            stream.send_all("ping").await
        });
        let (stream, _) = listener.accept().await.unwrap();
        sim::cut(host, sim::this_host());
        assert_eq!(kind(timeout(SECOND, ping(&stream)).await), Some(ErrorKind::TimedOut));
        assert_eq!(log.take(), ["heard"]);
        sim::heal();
        pong(&stream).await.unwrap();
    });
}

#[test]
fn tcp_gives_up_on_a_long_partition_when_linux_does() {
    sim::run(0..8, async || {
        let (host, stream) = echo_host("a").await;
        sim::partition(&[sim::this_host()], &[host]);
        let start = now();
        assert_eq!(kind(TcpStream::connect("a:7").await), Some(ErrorKind::TimedOut));
        assert_eq!((now() - start).as_secs(), 127);
        assert_eq!(kind(ping(&stream).await), Some(ErrorKind::TimedOut));
        assert_eq!((now() - start).as_secs(), 127 + 924);
    });
}

#[test]
fn each_direction_of_a_link_has_its_own_latency_and_bandwidth() {
    sim::run(0..8, async || {
        let ((a, to_a), (b, to_b)) = (echo_host("a").await, echo_host("b").await);
        sim::set_link(a, sim::this_host(), Network::new().latency(HOUR..=HOUR));
        sim::set_link(sim::this_host(), b, Network::new().bandwidth(10_000));
        let start = now();
        ping(&to_a).await.unwrap();
        assert_eq!((now() - start).as_secs(), 3600);

        let start = now();
        to_b.send_all(vec![7; 50_000]).await.unwrap();
        with_pool(async |pool| to_b.read_exact(pool, 50_000).await.map(drop)).await;
        assert_eq!((now() - start).as_secs(), 5);
    });
}

#[test]
fn under_every_fault_a_stream_brings_its_bytes_in_order_or_fails() {
    let bytes = ringfence_testkit::patterned(3000);
    sim::check_replay(0..60, async || {
        let (host, stream) = echo_host("a").await;
        sim::Faults::new().inject(SECOND);
        for part in bytes.chunks(100) {
            let echo = async |pool: ringfence::buf::Pool<'_>| {
                stream.send_all(part.to_vec()).await?;
                stream.read_exact(pool, part.len()).await.map(|it| assert_eq!(&*it, part))
            };
            let is_ok = with_pool(async |pool| Ok(timeout(HOUR, echo(pool)).await.is_ok())).await;
            if !is_ok {
                break;
            }
            sleep(SECOND / 30).await.unwrap();
        }
        sleep(2 * SECOND).await.unwrap();
        assert!(host.is_running());
        timeout(SHORT, ping(&TcpStream::connect("a:7").await.unwrap())).await.unwrap();
    });
}
