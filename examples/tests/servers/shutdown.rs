use crate::process::*;
use nix::sys::signal::{SIGINT, SIGTERM};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

/// Calls `test` with `echo`, and with `proxy` in front of another `echo`.
fn on_both(flags: &str, test: impl Fn(Process)) {
    on_each_driver(|driver| {
        test(Process::start(ECHO, driver, flags));
        let upstream = Process::start(ECHO, driver, PATIENT);
        test(Process::start(PROXY, driver, &format!("--upstream {} {flags}", upstream.addr)));
    });
}

#[test]
fn an_empty_server_exits_at_once_every_time() {
    for signal in [SIGTERM, SIGINT].repeat(3) {
        on_both(PATIENT, |server| {
            server.signal(signal);
            assert!(server.exit().contains("connections forced: 0"));
        });
    }
}

#[test]
fn open_connections_go_on_working_while_new_ones_are_refused() {
    on_both(PATIENT, |server| {
        let client = server.served();
        server.signal(SIGTERM);
        eventually("the port is closed", || TcpStream::connect(server.addr).is_err());
        assert_echoes(&client);
        drop(client);
        assert!(server.exit().contains("connections forced: 0"));
    });
}

#[test]
fn what_is_open_at_the_end_of_the_grace_period_is_closed() {
    on_both("--idle-timeout 1h --grace 100ms", |server| {
        let (client, start) = (server.served(), Instant::now());
        server.signal(SIGTERM);
        assert_closed(&client);
        assert!(start.elapsed() >= Duration::from_millis(100));
        assert!(server.exit().contains("connections forced: 1"));
    });
}

#[test]
fn a_second_signal_skips_the_grace_period() {
    on_both(PATIENT, |mut server| {
        let client = server.served();
        server.signal(SIGINT);
        server.await_log("stopping");
        // Any sooner, and it would be the same request.
        thread::sleep(Duration::from_millis(100));
        assert_echoes(&client);
        server.signal(SIGINT);
        assert_closed(&client);
        assert!(server.exit().contains("connections forced: 1"));
    });
}

#[test]
fn a_signal_of_another_kind_skips_the_grace_period_however_soon_it_comes() {
    on_both(PATIENT, |server| {
        let client = server.served();
        server.signal(SIGTERM);
        server.signal(SIGINT);
        assert_closed(&client);
        assert!(server.exit().contains("connections forced: 1"));
    });
}

#[test]
fn a_signal_that_is_delivered_twice_is_one_request_to_stop() {
    let grace = Duration::from_millis(400);
    let flags = format!("--idle-timeout 1h --grace {grace:?}");
    on_each_driver(|driver| {
        // `timeout` passes a signal on to its child, and then to its process group.
        for through_timeout in [true, false] {
            let prelude = if through_timeout { "exec timeout 60" } else { "exec" };
            let mut server = Process::start_after(prelude, ECHO, driver, &flags);
            let (client, start) = (server.served(), Instant::now());
            server.signal(SIGTERM);
            server.await_log("stopping");
            if !through_timeout && start.elapsed() < Duration::from_millis(100) {
                server.signal(SIGTERM);
            }
            assert_closed(&client);
            assert!(start.elapsed() >= grace, "the grace period was skipped");
            server.exit();
        }
    });
}
