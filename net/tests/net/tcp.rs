//! TCP: addresses, options, and the contract of a stream.

#[path = "stream.rs"]
mod stream;

use ringfence::observe::stats;
use ringfence::time::timeout;
use ringfence_net::{SharedPort, TcpListener, TcpOptions, TcpStream};
use ringfence_testkit::{on_every_backend as on_its_backends, *};
use socket2::SockRef;
use std::io::{ErrorKind, Read, Write};
use std::net::{self, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr};
use std::time::Duration;

/// Closes a connection with a reset.
pub(crate) fn reset(stream: net::TcpStream) {
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
}

async fn check_addresses(any_port: SocketAddr) {
    let listener = TcpListener::bind(any_port).unwrap();
    let address = listener.local_addr().unwrap();
    let client = TcpStream::connect(address).await.unwrap();
    let (server, peer) = listener.accept().await.unwrap();
    assert_eq!([client.peer_addr().unwrap(), server.local_addr().unwrap()], [address; 2]);
    assert_eq!([client.local_addr().unwrap(), server.peer_addr().unwrap()], [peer; 2]);
    assert_eq!((peer.ip(), address.ip()), (any_port.ip(), any_port.ip()));
    assert_eq!(TcpListener::bind(address).unwrap_err().kind(), ErrorKind::AddrInUse);
}

#[test]
fn both_ends_agree_on_their_addresses_over_ipv4() {
    on_every_backend(async || check_addresses(ANY_PORT).await);
}

#[test]
fn both_ends_agree_on_their_addresses_over_ipv6() {
    let any_port = SocketAddr::from((Ipv6Addr::LOCALHOST, 0));
    if net::TcpListener::bind(any_port).is_err() {
        return skip("this machine has no IPv6 loopback");
    }
    on_every_backend(async || check_addresses(any_port).await);
    let listener = TcpOptions::new().only_v6(true).bind(any_port).unwrap();
    assert!(SockRef::from(&listener.as_ref().fd().unwrap()).only_v6().unwrap());
}

#[test]
fn options_reach_the_connecting_and_the_accepted_socket() {
    on_real_backends(async || {
        let options = TcpOptions::new().nodelay(true).keepalive(Duration::MAX).backlog(1);
        let options = options.send_buffer_size(20_000).recv_buffer_size(30_000);
        let listener = options.bind(ANY_PORT).unwrap();
        let source = Ipv4Addr::new(127, 0, 0, 2);
        let options = options.source((source, 0).into());
        let client = options.connect(listener.local_addr().unwrap()).await.unwrap();
        let (server, peer) = listener.accept().await.unwrap();
        assert_eq!(peer.ip(), source);
        for stream in [client, server] {
            let fd = stream.as_ref().fd().unwrap();
            let set = SockRef::from(&fd);
            assert!(set.tcp_nodelay().unwrap() && set.keepalive().unwrap());
            assert_eq!(set.tcp_keepalive_time().unwrap().as_secs(), 32_767);
            // The kernel doubles both.
            assert_eq!(set.send_buffer_size().unwrap(), 40_000);
            assert_eq!(set.recv_buffer_size().unwrap(), 60_000);
            stream.set_nodelay(false).unwrap();
            assert!(!set.tcp_nodelay().unwrap());
        }
    });
}

#[test]
fn a_shared_port_spreads_connections_and_refuses_a_second_server() {
    on_real_backends(async || {
        let port = SharedPort::bind(ANY_PORT).unwrap();
        let address = port.local_addr();
        assert_eq!(SharedPort::bind(address).unwrap_err().kind(), ErrorKind::AddrInUse);
        let listeners = [(); 2].map(|()| port.listener().unwrap());
        assert_eq!(SharedPort::bind(address).unwrap_err().kind(), ErrorKind::AddrInUse);
        assert_eq!(TcpListener::bind(address).unwrap_err().kind(), ErrorKind::AddrInUse);
        let _clients = [(); 64].map(|()| net::TcpStream::connect(address).unwrap());
        for listener in listeners {
            timeout(LONG, listener.accept()).await.unwrap();
        }
    });
}

#[test]
fn a_stream_goes_to_std_and_back_with_its_unread_bytes() {
    on_real_backends(async || {
        let (mut client, server) = pair_with_std().await;
        with_pool(async |pool| {
            client.write_all(b"one two ")?;
            assert_eq!(&*server.read_exact(pool, 4).await?, b"one ");
            let (mut blocking, unread) = server.into_std().await?;
            assert_eq!((&*unread, SockRef::from(&blocking).nonblocking()?), (&b"two "[..], false));
            client.write_all(b"-three")?;
            blocking.read_exact(&mut [0])?;
            client.shutdown(Shutdown::Write)?;
            let server = TcpStream::from_std(blocking)?;
            server.unread(&unread);
            assert_eq!(recv_to_end(&server, pool).await?, b"two three");
            Ok(())
        })
        .await;
    });
}

#[test]
fn connections_that_wait_together_are_accepted_in_one_turn_and_only_when_asked_for() {
    on_real_backends(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let connect = |_| net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        // Again, once the listener has been found empty.
        for _ in 0..2 {
            let clients = Vec::from_iter((0..64).map(connect));
            let mut peers = vec![listener.accept().await.unwrap().1];
            let mut polls = 0;
            for _ in 1..64 {
                peers.push(counting_polls(&mut polls, listener.accept()).await.unwrap().1);
            }
            assert_eq!(polls, 63);
            assert!(clients.iter().map(|it| it.local_addr().unwrap()).eq(peers));
            assert!(timeout(SHORT, listener.accept()).await.is_err());
        }
        let _clients = Vec::from_iter((0..3).map(connect));
        for _ in 0..2 {
            listener.accept().await.unwrap();
        }
        let (rest, taken_early) = listener.into_std().await.unwrap();
        assert!(taken_early.is_empty() && rest.accept().is_ok());
    });
}

#[test]
fn a_listener_goes_to_std_with_the_connections_that_it_had_accepted() {
    on_real_backends(async || {
        let listener = TcpListener::from_std(net::TcpListener::bind(ANY_PORT).unwrap()).unwrap();
        let mut accept = Box::pin(listener.accept());
        assert!(poll_once(accept.as_mut()).await.is_pending());
        let client = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        wait_until(|| stats().operations == 0).await;
        drop(accept);
        let (_, accepted) = listener.into_std().await.unwrap();
        let peers: Vec<_> = accepted.iter().map(|stream| stream.peer_addr().unwrap()).collect();
        assert_eq!(peers, [client.local_addr().unwrap()]);
    });
}

#[test]
fn a_reset_never_turns_into_a_clean_end() {
    on_real_backends(async || {
        for a_send_hears_of_it in [false, true] {
            let (client, server) = pair_with_std().await;
            reset(client);
            while a_send_hears_of_it && server.send_all("x").await.is_ok() {}
            with_pool(async |pool| {
                for _ in 0..2 {
                    assert_eq!(
                        server.recv(pool).await.unwrap_err().kind(),
                        ErrorKind::ConnectionReset
                    );
                }
                let exact = server.read_exact(pool, 1).await.unwrap_err();
                assert_eq!(exact.kind(), ErrorKind::ConnectionReset);
                Ok(())
            })
            .await;
            assert_eq!(server.into_std().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
    });
}

#[test]
fn accept_passes_over_connections_that_failed_and_returns_the_errors_of_the_listener() {
    use libc::{ECONNABORTED, EHOSTUNREACH, EMFILE, ENETDOWN, EPROTO};
    let mut errors = [EPROTO, ENETDOWN, EMFILE, ECONNABORTED, EHOSTUNREACH].into_iter();
    // A filter cannot see into a ring. What follows the error is the same code on both drivers.
    let test = |builder| {
        ringfence_testkit::run(&builder, async {
            let listener = TcpListener::bind(ANY_PORT).unwrap();
            let client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            assert_eq!(listener.accept().await.unwrap_err().raw_os_error(), Some(EMFILE));
            assert_eq!(listener.accept().await.unwrap().1, client.local_addr().unwrap());
        });
    };
    let on_epoll = || ringfence_testkit::with_epoll(test);
    ringfence_testkit::intercept(&[libc::SYS_accept4], |_| errors.next(), on_epoll);
}

#[test]
fn shutdown_succeeds_after_a_reset_which_a_receive_still_reports() {
    use std::net::Shutdown;
    ringfence_testkit::on_every_backend(async || {
        let (client, server) = ringfence_testkit::pair().await;
        server.as_ref().reset_on_drop();
        drop(server);
        ringfence_testkit::wait_until(|| client.peer_addr().is_err()).await;
        for how in [Shutdown::Write, Shutdown::Read, Shutdown::Both] {
            client.shutdown(how).await.unwrap();
        }
        let after = ringfence_testkit::with_pool(async |pool| Ok(client.recv(pool).await.err()));
        assert_eq!(after.await.unwrap().kind(), std::io::ErrorKind::ConnectionReset);
    });
}

#[test]
fn bind_host_passes_over_addresses_of_other_machines_but_not_over_a_port_in_use() {
    on_real_backends(async || {
        // The first is reserved for documentation. It is only bound, which sends nothing.
        let (foreign, own) = (Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::LOCALHOST);
        let with = |ips: Vec<Ipv4Addr>| {
            TcpOptions::new()
                .resolver(move |_, port| Ok(ips.iter().map(|&ip| (ip, port).into()).collect()))
        };
        let listener = with(vec![foreign, own]).bind_host("service:0").await.unwrap();
        let addr = listener.local_addr().unwrap();
        assert_eq!(SockRef::from(&listener).local_addr().unwrap().as_socket().unwrap().ip(), own);

        let taken = with(vec![own, Ipv4Addr::new(127, 0, 0, 2)]);
        let error = taken.bind_host(("service", addr.port())).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::AddrInUse && error.to_string().contains(&addr.to_string())
        );
        let error = with(vec![foreign]).bind_host("service:0").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddrNotAvailable);
        assert_eq!(
            TcpListener::bind_host("no port").await.unwrap_err().kind(),
            ErrorKind::InvalidInput
        );

        let udp = ringfence_net::UdpSocket::bind_host("localhost:0").await.unwrap();
        assert!(udp.local_addr().unwrap().ip().is_loopback());
    });
}
