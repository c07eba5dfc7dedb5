use crate::process::*;
use ringfence_testkit::{ANY_PORT, patterned};
use socket2::{Domain, Socket, Type};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

/// A proxy, and the upstream that it knows by name.
fn start(driver: &str, flags: &str) -> (Process, TcpListener) {
    let upstream = TcpListener::bind(ANY_PORT).unwrap();
    let port = upstream.local_addr().unwrap().port();
    (Process::start(PROXY, driver, &format!("--upstream localhost:{port} {flags}")), upstream)
}

/// Both ends of a connection through the proxy: the client's, then the upstream's.
fn through(proxy: &Process, upstream: &TcpListener) -> (TcpStream, TcpStream) {
    (proxy.connect(), patient(upstream.accept().unwrap().0))
}

fn assert_reset(mut stream: &TcpStream) {
    assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn a_transfer_that_outlasts_the_grace_period_is_reset() {
    on_each_driver(|driver| {
        let (proxy, upstream) = start(driver, "--idle-timeout 1h --grace 50ms");
        let (mut client, mut server) = through(&proxy, &upstream);
        server.write_all(b"half").unwrap();
        client.read_exact(&mut [0; 4]).unwrap();
        proxy.signal(nix::sys::signal::SIGTERM);
        [client, server].iter().for_each(assert_reset);
    });
}

#[test]
fn after_a_request_and_a_fin_the_whole_answer_trickles_back() {
    on_each_driver(|driver| {
        let (proxy, upstream) = start(driver, PATIENT);
        let ((mut client, mut server), sent) = (through(&proxy, &upstream), patterned(1 << 20));
        client.write_all(b"request").unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(io::read_to_string(&server).unwrap(), "request");
        let mut got = vec![0; 1 << 14];
        for piece in sent.chunks(got.len()) {
            server.write_all(piece).unwrap();
            client.read_exact(&mut got).unwrap();
            assert!(got == piece);
        }
        drop(server);
        assert_eq!(client.read(&mut got).unwrap(), 0);
    });
}

#[test]
fn with_a_silent_upstream_both_sides_are_reset_after_the_idle_timeout() {
    on_each_driver(|driver| {
        let (proxy, upstream) = start(driver, "--idle-timeout 100ms --connect-timeout 1h");
        let start = Instant::now();
        let (client, server) = through(&proxy, &upstream);
        thread::scope(|threads| {
            for side in [&client, &server] {
                threads.spawn(move || {
                    assert_reset(side);
                    assert!(start.elapsed() >= Duration::from_millis(100));
                });
            }
        });
    });
}

#[test]
fn a_reset_on_either_side_resets_the_other_and_spares_the_rest() {
    on_each_driver(|driver| {
        let (proxy, upstream) = start(driver, PATIENT);
        let (mut bystander, mut its_server) = through(&proxy, &upstream);
        let (deaf, _deaf_too) = through(&proxy, &upstream);
        flood(&deaf);
        for from_client in [true, false] {
            let (client, server) = through(&proxy, &upstream);
            let (rude, other) = if from_client { (client, server) } else { (server, client) };
            reset(rude);
            assert_reset(&other);
        }
        bystander.write_all(b"x").unwrap();
        its_server.read_exact(&mut [0]).unwrap();
    });
}

#[test]
fn an_upstream_that_refuses_or_stalls_resets_the_client_and_is_logged() {
    on_each_driver(|driver| {
        for (stalls, why) in [(false, "refused"), (true, "ran out of time")] {
            let upstream = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            upstream.bind(&ANY_PORT.into()).unwrap();
            let addr = upstream.local_addr().unwrap().as_socket().unwrap();
            // With its backlog full, a listener ignores further attempts.
            let _filler = stalls.then(|| {
                upstream.listen(0).unwrap();
                TcpStream::connect(addr).unwrap()
            });
            let limit = if stalls { "50ms" } else { "1h" };
            let flags = format!("--upstream {addr} --connect-timeout {limit} {PATIENT}");
            let mut proxy = Process::start(PROXY, driver, &flags);
            assert_reset(&proxy.connect());
            proxy.signal(nix::sys::signal::SIGTERM);
            proxy.await_log(why);
        }
    });
}
