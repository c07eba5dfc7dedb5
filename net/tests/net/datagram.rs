//! One contract for UDP and Unix datagram sockets, and then what is particular to each.

use ringfence::observe::stats;
use ringfence::time::{sleep, timeout};
use ringfence::{Cancelled, scope};
use ringfence_net::{UdpOptions, UdpSocket, UnixDatagram};
use ringfence_testkit::*;
use socket2::SockRef;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::time::Duration;

pub(crate) fn udp_pair() -> io::Result<(UdpSocket, UdpSocket)> {
    let (one, other) = (UdpSocket::bind(ANY_PORT)?, UdpSocket::bind(ANY_PORT)?);
    one.connect(other.local_addr()?)?;
    other.connect(one.local_addr()?)?;
    Ok((one, other))
}

fn udp_pair_receiving_ahead() -> io::Result<(UdpSocket, UdpSocket)> {
    let (sender, receiver) = udp_pair()?;
    receiver.receive_ahead().map(|()| (sender, receiver))
}

macro_rules! contract {
    ($family:ident, $pair:expr) => {
        mod $family {
            use super::*;

            #[test]
            fn truncation_is_flagged_and_an_empty_datagram_is_not_the_end() {
                with_real_pools(async |pool| {
                    let (sender, receiver) = $pair?;
                    for len in [2000, 512, 0, 513, 1] {
                        sender.send(patterned(len)).await?;
                    }
                    for (len, cut) in
                        [(512, true), (512, false), (0, false), (512, true), (1, false)]
                    {
                        let datagram = receiver.recv(pool, 512).await?;
                        assert_eq!((&*datagram.buf, datagram.truncated), (&*patterned(len), cut));
                    }
                    Ok(())
                });
            }

            #[test]
            fn a_datagram_may_be_larger_than_a_pool_buffer() {
                with_real_pools(async |pool| {
                    let (sender, receiver) = $pair?;
                    let block = pool.buffer_size();
                    for (len, max) in [
                        (65_507, usize::MAX),
                        (65_507, 40_000),
                        (block + 1, block + 1),
                        (block + 1, block),
                        (block, usize::MAX),
                        (0, usize::MAX),
                        (1, 0),
                    ] {
                        sender.send(patterned(len)).await?;
                        let datagram = receiver.recv(pool, max).await?;
                        assert_eq!(*datagram.buf, patterned(len.min(max)));
                        assert_eq!((datagram.truncated, pool.held()), (len > max, 1));
                    }
                    Ok(())
                });
            }

            #[test]
            fn an_idle_socket_holds_no_buffer_and_a_timeout_leaves_the_kernel() {
                with_real_pools(async |pool| {
                    let (_sender, receiver) = $pair?;
                    let mut recv = pin!(timeout(SHORT, receiver.recv(pool, 512)));
                    assert!(poll_once(recv.as_mut()).await.is_pending());
                    assert_eq!((stats().operations, stats().buffers), (1, 0));
                    assert_eq!(recv.await.unwrap_err().kind(), ErrorKind::TimedOut);
                    assert_eq!(stats().operations, 0);
                    Ok(())
                });
            }

            #[test]
            fn a_datagram_for_a_dropped_call_stays_with_the_socket() {
                with_real_pools(async |pool| {
                    let (sender, receiver) = $pair?;
                    // Dropped before its wait is submitted, while it is armed, and after it has ended.
                    for (armed, ended) in [(false, false), (true, false), (true, true)] {
                        let mut recv = Box::pin(receiver.recv(pool, 8));
                        assert!(poll_once(recv.as_mut()).await.is_pending());
                        if armed {
                            settle().await?;
                        }
                        sender.send("kept").await?;
                        wait_until(|| !ended || stats().operations == 0).await;
                        drop(recv);
                        assert_eq!(&*receiver.recv(pool, 8).await?.buf, b"kept");
                    }
                    Ok(())
                });
            }

            #[test]
            fn receives_that_race_with_timeouts_see_the_exact_sequence() {
                with_real_pools(async |pool| {
                    let (sender, receiver) = $pair?;
                    let sender = sender.into_std()?;
                    let peer = std::thread::spawn(move || {
                        for number in 0..300u32 {
                            std::thread::sleep(Duration::from_micros(u64::from(number % 7) * 30));
                            sender.send(&number.to_be_bytes()).unwrap();
                            sender.recv(&mut []).unwrap();
                        }
                    });
                    let mut next = 0u32;
                    while next < 300 {
                        match timeout(Duration::from_micros(100), receiver.recv(pool, 4)).await {
                            Ok(datagram) => assert_eq!(*datagram.buf, next.to_be_bytes()),
                            Err(error) if error.kind() == ErrorKind::TimedOut => continue,
                            Err(error) => return Err(error),
                        }
                        next += 1;
                        receiver.send([]).await?;
                    }
                    peer.join().unwrap();
                    Ok(())
                });
            }

            #[test]
            fn a_cancelled_scope_neither_sends_nor_receives() {
                with_real_pools(async |pool| {
                    let (sender, receiver) = $pair?;
                    sender.send("first").await?;
                    let refused = timeout(SHORT, async {
                        sleep(LONG).await.unwrap_err();
                        assert!(
                            Cancelled::from_io(&sender.send("never").await.unwrap_err()).is_some()
                        );
                        receiver.recv(pool, 8).await
                    });
                    assert_eq!(refused.await.unwrap_err().kind(), ErrorKind::TimedOut);
                    sender.send("last").await?;
                    assert_eq!(&*receiver.recv(pool, 8).await?.buf, b"first");
                    assert_eq!(&*receiver.recv(pool, 8).await?.buf, b"last");
                    Ok(())
                });
            }

            #[test]
            fn a_full_pool_holds_up_only_its_own_receivers() {
                with_real_pools(async |roomy| {
                    let (sender, receiver) = $pair?;
                    let limited = scope("limited").buffer_limit(1).fail_fast(async |s| {
                        let held = s.pool().alloc().await?;
                        sender.send("one").await?;
                        sender.send("two").await?;
                        let mut waiting = pin!(receiver.recv(s.pool(), 8));
                        assert!(poll_once(waiting.as_mut()).await.is_pending());
                        assert_eq!(&*receiver.recv(roomy, 8).await?.buf, b"one");
                        drop(held);
                        assert_eq!(&*waiting.await?.buf, b"two");
                        io::Result::Ok(())
                    });
                    Ok(limited.await?)
                });
            }
        }
    };
}

contract!(udp, udp_pair());
contract!(udp_receiving_ahead, udp_pair_receiving_ahead());
contract!(unix, UnixDatagram::pair());

#[test]
fn into_std_keeps_what_was_not_received_even_under_a_dropped_call() {
    with_real_pools(async |pool| {
        macro_rules! check {
            ($pair:expr) => {
                let (sender, receiver) = $pair?;
                assert!(poll_once(pin!(receiver.recv(pool, 8))).await.is_pending());
                sender.send("taken").await?;
                sender.send("kept").await?;
                receiver.recv(pool, 8).await?;
                let receiver = receiver.into_std()?;
                assert!(!SockRef::from(&receiver).nonblocking()?);
                assert_eq!(receiver.recv(&mut [0; 8])?, 4);
            };
        }
        check!(udp_pair());
        check!(UnixDatagram::pair());
        Ok(())
    });
}

#[test]
fn udp_answers_each_sender_and_once_connected_hears_only_its_peer() {
    with_real_pools(async |pool| {
        let [server, one, other] = [(); 3].map(|()| UdpSocket::bind(ANY_PORT).unwrap());
        for client in [&one, &other] {
            client.send_to("ping", server.local_addr()?).await?;
            let (ping, from) = server.recv_from(pool, 8).await?;
            server.send_to(ping.buf, from).await?;
            let (echo, from) = client.recv_from(pool, 8).await?;
            assert_eq!((&*echo.buf, from), (&b"ping"[..], server.local_addr()?));
        }
        let error = server.send("to nobody").await.unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EDESTADDRREQ));
        let error = server.send_to(vec![0; 65_508], one.local_addr()?).await.unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE));

        server.connect(one.local_addr()?)?;
        assert_eq!(server.peer_addr()?, one.local_addr()?);
        other.send_to("stranger", server.local_addr()?).await?;
        one.send_to("peer", server.local_addr()?).await?;
        assert_eq!(&*server.recv(pool, 8).await?.buf, b"peer");
        Ok(())
    });
}

#[test]
fn a_refusal_wakes_a_udp_receiver_once_and_the_socket_goes_on() {
    with_real_pools(async |pool| {
        let (socket, peer) = udp_pair()?;
        // The port stays ours, and no longer takes datagrams from `socket`.
        peer.connect(peer.local_addr()?)?;
        let mut recv = pin!(socket.recv(pool, 8));
        assert!(poll_once(recv.as_mut()).await.is_pending());
        settle().await?;
        socket.send("anyone?").await?;
        assert_eq!(recv.await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        peer.send_to("back", socket.local_addr()?).await?;
        assert_eq!(&*socket.recv(pool, 8).await?.buf, b"back");
        Ok(())
    });
}

#[test]
fn udp_options_reach_the_kernel() -> io::Result<()> {
    let options = UdpOptions::new().reuse_port(true).reuse_address(true).broadcast(true).ttl(7);
    let options = options.multicast_ttl(3).multicast_loop(false);
    let socket = options.recv_buffer_size(8192).send_buffer_size(4096).bind(ANY_PORT)?;
    let set = SockRef::from(&socket);
    assert!(set.reuse_address()? && set.broadcast()? && !set.multicast_loop_v4()?);
    assert_eq!((set.ttl_v4()?, set.multicast_ttl_v4()?), (7, 3));
    assert_eq!((set.recv_buffer_size()?, set.send_buffer_size()?), (2 * 8192, 2 * 4096));
    assert_eq!(UdpSocket::bind(socket.local_addr()?).unwrap_err().kind(), ErrorKind::AddrInUse);
    UdpOptions::new().reuse_port(true).bind(socket.local_addr()?)?;
    assert!(UdpOptions::new().ttl(0).bind(ANY_PORT).unwrap_err().to_string().contains("1 to 255"));

    let port = UdpOptions::new().ttl(9).bind_shared(ANY_PORT)?;
    for shared in [port.socket()?, port.socket()?] {
        assert_eq!(SockRef::from(&shared).ttl_v4()?, 9);
    }

    let (group, loopback) = ([239, 255, 77, 1].into(), std::net::Ipv4Addr::LOCALHOST);
    socket.join_multicast_v4(group, loopback)?;
    socket.leave_multicast_v4(group, loopback)?;
    socket.leave_multicast_v4(group, loopback).unwrap_err();
    Ok(())
}

#[test]
fn udp_works_over_ipv6_with_its_own_options() {
    let addr = (std::net::Ipv6Addr::LOCALHOST, 0).into();
    if std::net::UdpSocket::bind(addr).is_err() {
        return skip("there is no IPv6 loopback");
    }
    with_real_pools(async |pool| {
        let options = UdpOptions::new().only_v6(true).ttl(7).multicast_ttl(3).multicast_loop(false);
        let socket = options.bind(addr)?;
        let set = SockRef::from(&socket);
        assert!(set.only_v6()? && !set.multicast_loop_v6()?);
        assert_eq!((set.unicast_hops_v6()?, set.multicast_hops_v6()?), (7, 3));
        socket.send_to("self", socket.local_addr()?).await?;
        assert_eq!(socket.recv_from(pool, 8).await?.1, socket.local_addr()?);
        Ok(())
    });
}

#[test]
fn a_stream_socket_is_refused_as_a_datagram_socket() {
    let (stream, _) = std::os::unix::net::UnixStream::pair().unwrap();
    let error = UnixDatagram::from_std(std::os::fd::OwnedFd::from(stream).into()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn unix_datagrams_go_between_paths_abstract_names_and_no_name() {
    with_real_pools(async |pool| {
        let dir = scratch();
        let server = UnixDatagram::bind(dir.join("server"))?;
        let client = UnixDatagram::bind_addr(&abstract_name())?;
        client.send_to("ping", dir.join("server")).await?;
        let (ping, from) = server.recv_from(pool, 8).await?;
        server.send_to_addr(ping.buf, &from).await?;
        let (echo, from) = client.recv_from(pool, 8).await?;
        assert_eq!((&*echo.buf, from.as_pathname()), (&b"ping"[..], Some(&*dir.join("server"))));

        let nameless = UnixDatagram::unbound()?;
        nameless.connect(dir.join("server"))?;
        assert_eq!(nameless.peer_addr()?.as_pathname(), server.local_addr()?.as_pathname());
        nameless.send("who").await?;
        assert!(server.recv_from(pool, 8).await?.1.is_unnamed());
        assert_eq!(
            UnixDatagram::bind(dir.join("server")).unwrap_err().kind(),
            ErrorKind::AddrInUse
        );
        Ok(())
    });
}

#[test]
fn sends_to_a_full_unix_receiver_wait_in_order_without_a_spin() {
    for connected in [false, true] {
        with_real_pools(async |pool| {
            let name = abstract_name();
            let (receiver, sender) = (UnixDatagram::bind_addr(&name)?, UnixDatagram::unbound()?);
            connected.then(|| sender.connect_addr(&name)).transpose()?;
            let send = async |number: u32| sender.send_to_addr(number.to_be_bytes(), &name).await;
            let mut sent = 0;
            let (wait, mut polls) = (Duration::from_millis(100), 0);
            while timeout(wait, counting_polls(&mut polls, send(sent))).await.is_ok() {
                (sent, polls) = (sent + 1, 0);
            }
            assert!(polls < 40, "polled {polls} times while it waited");

            let drained = scope("drain").fail_fast(async |s| {
                (sent..sent + 20).for_each(|number| drop(s.spawn("send", send(number))));
                settle().await?;
                for number in 0..sent + 20 {
                    assert_eq!(*receiver.recv(pool, 4).await?.buf, number.to_be_bytes());
                }
                Ok(())
            });
            Ok(drained.await?)
        });
    }
}
