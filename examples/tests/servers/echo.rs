use crate::process::*;
use ringfence_testkit::patterned;
use socket2::{Domain, Socket, Type};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::time::{Duration, Instant};
use std::{fs, thread};

#[test]
fn a_large_stream_comes_back_whole() {
    on_each_driver(|driver| {
        let echo = Process::start(ECHO, driver, PATIENT);
        let (client, sent, mut got) = (echo.connect(), patterned(4 << 20), Vec::new());
        thread::scope(|threads| {
            threads.spawn(|| {
                (&client).write_all(&sent).unwrap();
                client.shutdown(Shutdown::Write).unwrap();
            });
            (&client).read_to_end(&mut got).unwrap();
        });
        assert!(got == sent);
    });
}

#[test]
fn a_peer_that_reads_slowly_is_not_idle() {
    const SIZE: usize = 600_000;
    on_each_driver(|driver| {
        let echo = Process::start(ECHO, driver, "--idle-timeout 1500ms");
        let client = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        client.set_recv_buffer_size(8_192).unwrap();
        client.connect(&echo.addr.into()).unwrap();
        let client = patient(client.into());
        thread::scope(|threads| {
            threads.spawn(|| (&client).write_all(&[0; SIZE]).unwrap());
            for _ in 0..100 {
                (&client).read_exact(&mut [0; SIZE / 100]).unwrap();
                thread::sleep(Duration::from_millis(30));
            }
        });
        assert_echoes(&client);
    });
}

#[test]
fn a_peer_that_is_silent_or_never_reads_is_closed_after_the_idle_timeout() {
    on_each_driver(|driver| {
        let echo = Process::start(ECHO, driver, "--idle-timeout 100ms");
        let start = Instant::now();
        assert_closed(&echo.connect());
        assert!(start.elapsed() >= Duration::from_millis(100));
        let before = echo.descriptors();
        let deaf = echo.connect();
        flood(&deaf);
        eventually("the flooder is closed", || echo.descriptors() <= before);
    });
}

#[test]
fn peers_that_reset_or_flood_cost_only_their_own_connections() {
    on_each_driver(|driver| {
        let echo = Process::start(ECHO, driver, &format!("--cores 1 {PATIENT}"));
        let bystander = echo.served();
        let (descriptors, kib) = (echo.descriptors(), echo.figure("status", "VmRSS:"));
        let deaf = echo.connect();
        flood(&deaf);
        for round in 0..100 {
            let mut rude = echo.connect();
            rude.write_all(&patterned(round % 3 * 10_000)).unwrap();
            reset(rude);
            assert_echoes(&bystander);
        }
        assert!(echo.figure("status", "VmRSS:") < kib + 16 * 1024);
        reset(deaf);
        eventually("their descriptors are closed", || echo.descriptors() == descriptors);
        assert_echoes(&bystander);
    });
}

#[test]
fn a_connection_past_the_limit_waits_its_turn() {
    on_each_driver(|driver| {
        let mut echo = Process::start(ECHO, driver, &format!("--max-connections 1 {PATIENT}"));
        let (first, mut second) = (echo.served(), echo.connect());
        second.write_all(b"x").unwrap();
        echo.await_log("clients wait at the limit of 1 connections");
        second.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        second.read(&mut [0]).unwrap_err();
        drop(first);
        patient(second).read_exact(&mut [0]).unwrap();
    });
}

#[test]
fn with_no_descriptor_left_it_neither_spins_nor_exits_and_accepting_resumes() {
    on_each_driver(|driver| {
        let flags = format!("--no-pin --cores 2 --max-connections 1000 {PATIENT}");
        let mut echo = Process::start_after("ulimit -n 64; exec", ECHO, driver, &flags);
        let clients = Vec::from_iter((0..200).map(|_| echo.connect()));
        echo.await_log("accepting is paused");

        // A core that spins never sleeps, however loaded the machine is.
        for core in echo.cores() {
            let state = || fs::read_to_string(echo.proc(&format!("{core}/stat"))).unwrap();
            let mut asleep = 0;
            eventually("the core sleeps", || {
                asleep = if state().contains(") S ") { asleep + 1 } else { 0 };
                asleep == 5
            });
        }

        for mut client in &clients {
            client.write_all(b"x").unwrap();
            client.shutdown(Shutdown::Write).unwrap();
        }
        for client in clients {
            assert_eq!(std::io::read_to_string(client).unwrap(), "x");
        }
    });
}
