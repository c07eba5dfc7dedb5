//! Connecting by name. No name but `localhost` reaches a system resolver that has a network.

use ringfence::io::{Descriptor, Interest};
use ringfence::observe::stats;
use ringfence::time::timeout;
use ringfence::{Cancelled, ReportKind};
use ringfence_net::{TcpListener, TcpOptions, TcpStream, lookup};
use ringfence_testkit::*;
use socket2::{Domain, Socket, Type};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

/// Any port on `::1`, or on IPv4's loopback where there is no IPv6.
fn other_family() -> SocketAddr {
    let v6 = (Ipv6Addr::LOCALHOST, 0).into();
    std::net::TcpListener::bind(v6).map(|_| v6).unwrap_or_else(|_| {
        skip("there is no IPv6 loopback, so only IPv4 is tried");
        ANY_PORT
    })
}

/// A port that is ours, and refuses connections.
fn refusing(addr: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None)?;
    socket.bind(&addr.into())?;
    let addr = socket.local_addr()?.as_socket().unwrap();
    Ok((socket, addr))
}

/// A listener whose backlog is full, so that the kernel ignores further connects.
async fn stalling(addr: SocketAddr) -> io::Result<(impl Sized, SocketAddr)> {
    let (socket, addr) = refusing(addr)?;
    socket.listen(0)?;
    let (listener, filler) = (Descriptor::from_fd(socket.into())?, TcpStream::connect(addr).await?);
    listener.ready(Interest::Read).await?;
    Ok(((listener, filler), addr))
}

/// How many sockets the kernel is still trying to connect to `addr`.
fn connecting_to(addr: SocketAddr) -> usize {
    let table = if addr.is_ipv6() { "/proc/self/net/tcp6" } else { "/proc/self/net/tcp" };
    let syn_sent = format!(":{:04X} 02 ", addr.port());
    std::fs::read_to_string(table).unwrap().matches(&syn_sent).count()
}

fn resolving_to(addrs: &[SocketAddr]) -> TcpOptions {
    let addrs = addrs.to_vec();
    TcpOptions::new().resolver(move |_, _| Ok(addrs.clone()))
}

#[test]
fn numeric_addresses_of_every_type_need_no_thread() {
    // The simulator has no threads.
    on_every_backend(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let addr = listener.local_addr().unwrap();
        let (port, text) = (addr.port(), addr.to_string());
        macro_rules! all_connect {
            ($($target:expr),*) => {$(
                assert_eq!(TcpStream::connect($target).await.unwrap().peer_addr().unwrap(), addr);
            )*};
        }
        all_connect!(addr, &*text, &text, text.clone(), (addr.ip(), port));
        all_connect!(
            (Ipv4Addr::LOCALHOST, port),
            ("127.0.0.1", port),
            ("127.0.0.1".to_owned(), port)
        );
        all_connect!([addr], &[addr, addr][..], vec![addr]);

        let v6 = vec![SocketAddr::from((Ipv6Addr::LOCALHOST, 80))];
        assert_eq!(lookup("[::1]:80").await.unwrap(), v6);
        assert_eq!(lookup(("::1", 80)).await.unwrap(), v6);
        assert_eq!(lookup(("[::1]", 80)).await.unwrap(), v6);
    });
}

#[test]
fn a_malformed_address_is_refused_before_any_lookup() {
    with_real_pools(async |_| {
        let options = TcpOptions::new().resolver(|host, _| panic!("{host:?} was looked up"));
        let long = format!("{}:80", "é".repeat(5000));
        for text in [
            "",
            "db",
            "db:",
            ":80",
            "db:65536",
            "db:http",
            "::1",
            "::1:80",
            "[::1]",
            "[db]:80",
            "http://db:80",
            "d b:80",
            "d\0b:80",
            "db\n:80",
            &long,
        ] {
            let error = options.connect(text).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{text:?}");
            assert!(error.to_string().len() < 400 && !error.to_string().contains('\n'));
        }
        let error = options.connect(Vec::new()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        Ok(())
    });
}

#[test]
fn localhost_goes_through_the_systems_resolver() {
    with_real_pools(async |_| {
        let listener = TcpListener::bind(ANY_PORT)?;
        let addr = listener.local_addr()?;
        let found = lookup(format!("localhost:{}", addr.port())).await?;
        assert!(found.contains(&addr) && found.iter().all(|addr| addr.ip().is_loopback()));
        // The source is IPv4, so this cannot reach whatever has that port on `::1`.
        let stream = TcpOptions::new().source(ANY_PORT).connect(("localhost", addr.port())).await?;
        assert_eq!(stream.peer_addr()?, addr);
        Ok(())
    });
}

#[test]
fn a_resolver_runs_off_the_core_and_its_failures_name_the_host() {
    with_real_pools(async |_| {
        let core = thread::current().id();
        let options = TcpOptions::new().resolver(move |host, port| {
            assert!(thread::current().id() != core && port == 80);
            if host == "empty.test" { Ok(vec![]) } else { Err(ErrorKind::NetworkDown.into()) }
        });
        for (host, kind) in
            [("empty.test", ErrorKind::NotFound), ("down.test", ErrorKind::NetworkDown)]
        {
            let error = options.connect(format!("{host}:80")).await.unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(host), "{error:?}");
        }
        Ok(())
    });
}

#[test]
fn a_refusal_starts_the_next_address_at_once() {
    with_real_pools(async |_| {
        let (_port, refused) = refusing(other_family())?;
        let listener = TcpListener::bind(ANY_PORT)?;
        let options = resolving_to(&[refused, listener.local_addr()?]).stagger(Duration::MAX);
        assert_eq!(options.connect("db.test:1").await?.peer_addr()?, listener.local_addr()?);
        Ok(())
    });
}

#[test]
fn an_address_that_stalls_is_overtaken_and_closed() {
    with_real_pools(async |_| {
        let (_full, stalled) = stalling(other_family()).await?;
        let listener = TcpListener::bind(ANY_PORT)?;
        let options = resolving_to(&[stalled, listener.local_addr()?]).stagger(SHORT);
        assert_eq!(options.connect("db.test:1").await?.peer_addr()?, listener.local_addr()?);
        assert_eq!((connecting_to(stalled), stats().operations), (0, 0));
        Ok(())
    });
}

#[test]
fn the_next_address_waits_for_the_stagger_and_a_deadline_closes_every_attempt() {
    with_real_pools(async |_| {
        let (_full, stalled) = stalling(other_family()).await?;
        let listener = TcpListener::bind(ANY_PORT)?;
        let (options, addrs) = (TcpOptions::new().stagger(LONG), [stalled, listener.local_addr()?]);
        let waited = ringfence::scope("wait").fail_fast(async |s| {
            let connect = s.spawn("connect", async { Ok(options.connect(addrs).await) });
            wait_until(|| connecting_to(stalled) > 0).await;
            timeout(SHORT, listener.accept()).await.unwrap_err();
            drop(connect);
            s.cancel_children();
            io::Result::Ok(())
        });
        waited.await?;
        assert_eq!(connecting_to(stalled), 0);

        let error = timeout(SHORT, options.connect(addrs)).await.unwrap_err();
        assert!(error.kind() == ErrorKind::TimedOut && Cancelled::from_io(&error).is_some());
        assert_eq!((connecting_to(stalled), stats().operations), (0, 0));
        Ok(())
    });
}

#[test]
fn every_address_is_tried_once_with_the_families_alternating() {
    with_real_pools(async |_| {
        let other = other_family();
        let ports = [other, other, other, ANY_PORT, ANY_PORT].map(|addr| refusing(addr).unwrap());
        let [a, b, c, x, y] = ports.each_ref().map(|(_, addr)| *addr);
        let options = resolving_to(&[a, b, a, c, x, y, x]).stagger(Duration::MAX);
        let error = options.connect("db.test:1").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        let order = if other.is_ipv6() { [a, x, b, y, c] } else { [a, b, c, x, y] };
        let refused = io::Error::from_raw_os_error(libc::ECONNREFUSED);
        let list = order.map(|addr| format!("{addr}: {refused}")).join("; ");
        assert_eq!(error.to_string(), format!("none of 5 addresses could be connected to: {list}"));
        Ok(())
    });
}

#[test]
fn a_lookup_that_hangs_holds_up_neither_a_deadline_nor_shutdown() {
    with_real_backends(|builder| {
        let (reports, gate) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Barrier::new(2)));
        let (seen, hang) = (reports.clone(), gate.clone());
        let builder = builder.on_report(move |report| {
            seen.lock().unwrap().push((report.kind(), report.path().last().copied()))
        });
        let options = TcpOptions::new().resolver(move |_, _| {
            hang.wait();
            hang.wait();
            Ok(vec![])
        });
        builder.build().unwrap().block_on(async {
            let mut connect = pin!(timeout(SHORT, options.connect("db.test:1")));
            assert!(poll_once(connect.as_mut()).await.is_pending());
            gate.wait();
            assert_eq!(connect.await.unwrap_err().kind(), ErrorKind::TimedOut);
        });
        assert_eq!(*reports.lock().unwrap(), [(ReportKind::Abandoned, Some("name lookup"))]);
        gate.wait();
    });
}

#[test]
fn the_future_of_a_connect_is_small() {
    let size = size_of_val(&TcpStream::connect(ANY_PORT));
    assert!(size <= 256, "{size} bytes");
}

#[test]
fn a_name_server_that_cannot_be_reached_is_not_a_missing_name() {
    // A network namespace with no interface, from which nothing can be sent.
    let no_network = ["unshare", "-rn"];
    let tried = std::process::Command::new("env").args(no_network).arg("true").status();
    if !tried.unwrap().success() {
        return skip("it needs a network namespace");
    }
    in_own_process_under(&no_network, || {
        on_real_backends(async || {
            let error = lookup("name.test:80").await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::WouldBlock, "{error}");
            assert!(error.to_string().contains("name.test"), "{error}");
            // The resolver itself refuses a name with an empty label.
            assert_eq!(lookup("a..test:80").await.unwrap_err().kind(), ErrorKind::NotFound);
        });
    });
}
