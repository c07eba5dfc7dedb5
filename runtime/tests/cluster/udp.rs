//! Datagrams: the kernel's answers, and the faults of a link.

use crate::*;
use ringfence::io::{Ecn, RecvBatch, Transmit};
use ringfence::sim::Network;
use ringfence::time::timeout;
use ringfence_net::{SharedUdpPort, UdpOptions, UdpSocket};
use ringfence_testkit::{ANY_PORT, LONG, on_every_backend};

#[test]
fn udp_behaves_as_the_kernels() {
    on_every_backend(async || {
        with_pool(async |pool| {
            let (a, b) = (UdpSocket::bind(ANY_PORT)?, UdpSocket::bind(ANY_PORT)?);
            let (at_a, at_b) = (a.local_addr()?, b.local_addr()?);
            assert_eq!(kind(UdpSocket::bind(at_a)), Some(ErrorKind::AddrInUse));
            assert_eq!(kind(a.peer_addr()), Some(ErrorKind::NotConnected));
            assert_eq!(a.send("x").await.unwrap_err().raw_os_error(), Some(libc::EDESTADDRREQ));
            let too_long = a.send_to(vec![0; 65_508], at_b).await;
            assert_eq!(too_long.unwrap_err().raw_os_error(), Some(libc::EMSGSIZE));
            for (sent, kept) in [("", ""), ("whole", "whole"), ("too long", "too l")] {
                a.send_to(sent, at_b).await?;
                let (got, from) = b.recv_from(pool, 5).await?;
                assert_eq!((&*got.buf, got.truncated, from), (kept.as_bytes(), sent != kept, at_a));
            }

            b.report_ancillary_data()?;
            let run = Transmit::new(b"aabbc").to(at_b).segment_size(2).ecn(Ecn::Ect0);
            a.send_batch(&mut vec![run]).await?;
            let (mut batch, mut got) = (RecvBatch::new(8), Vec::new());
            while got.len() < 3 {
                b.recv_batch(&mut batch).await?;
                for message in batch.iter() {
                    assert_eq!(
                        (message.destination, message.ecn),
                        (Some(at_b.ip()), Some(Ecn::Ect0))
                    );
                    got.extend(message.datagrams().map(<[u8]>::to_vec));
                }
            }
            assert_eq!(got, [&b"aa"[..], b"bb", b"c"]);

            let shared = UdpOptions::new().reuse_port(true);
            let first = shared.bind(ANY_PORT)?;
            shared.bind(first.local_addr()?)?;

            // A connected socket takes nothing from others, so to `a` its port is closed.
            b.connect(first.local_addr()?)?;
            a.connect(at_b)?;
            a.send("anybody?").await?;
            assert_eq!(kind(a.recv_from(pool, 5).await), Some(ErrorKind::ConnectionRefused));
            Ok(())
        })
        .await;
    });
}

#[test]
fn a_shared_port_refuses_a_second_server_and_spreads_the_senders() {
    on_every_backend(async || {
        with_pool(async |pool| {
            let port = SharedUdpPort::bind(ANY_PORT)?;
            let (address, eager) = (port.local_addr(), UdpOptions::new().reuse_address(true));
            let is_taken = || {
                let second = eager.clone().reuse_port(true).bind_shared(address);
                [kind(second), kind(UdpSocket::bind(address))] == [Some(ErrorKind::AddrInUse); 2]
            };
            assert!(is_taken());
            UdpSocket::bind(ANY_PORT)?.send_to("early", address).await?;
            let first = port.socket()?;
            assert_eq!(&*first.recv(pool, 8).await?.buf, b"early");
            let sockets = [first, port.socket()?];
            assert!(is_taken());
            for _ in 0..64 {
                UdpSocket::bind(ANY_PORT)?.send_to("ping", address).await?;
            }
            for socket in sockets {
                assert_eq!(&*timeout(LONG, socket.recv(pool, 8)).await?.buf, b"ping");
            }
            UdpSocket::bind(address).map(drop)
        })
        .await;
    });
}

#[test]
fn a_host_serves_a_shared_port_on_all_its_cores() {
    let serve = || {
        let port = SharedUdpPort::bind(([0; 4], 53).into())?;
        let served = ringfence::Cores::new().run(async |s| -> io::Result<()> {
            let (socket, core) = (port.socket()?, ringfence::core_index().unwrap());
            loop {
                let (_, sender) = socket.recv_from(s.pool(), 8).await?;
                socket.send_to([core as u8], sender).await?;
            }
        });
        Ok(served.map(drop)?)
    };
    sim::run(0..8, async || {
        let address = (sim::host("a").cores(3).start_blocking(serve).address(), 53).into();
        sleep(SECOND).await.unwrap();
        let mut cores = BTreeSet::new();
        for _ in 0..64 {
            let socket = UdpSocket::bind(([0; 4], 0).into()).unwrap();
            socket.send_to("who", address).await.unwrap();
            cores.insert(with_pool(async |pool| Ok(socket.recv(pool, 1).await?.buf[0])).await);
        }
        assert_eq!(cores, [0, 1, 2].into());
    });
}

/// Has a host send the numbers up to `count`, once `prepare` has been given it.
async fn sent_to_the_test(count: u8, prepare: impl FnOnce(Host)) -> UdpSocket {
    let (socket, test) = (UdpSocket::bind(([0; 4], 53).into()).unwrap(), sim::this_host());
    let host = sim::host("a").start(async move || {
        let socket = UdpSocket::bind(([0; 4], 0).into())?;
        for number in 0..count {
            socket.send_to([number], (test.address(), 53).into()).await?;
        }
        Ok(())
    });
    prepare(host);
    host.wait().await.unwrap();
    socket
}

async fn drain(socket: &UdpSocket) -> Vec<u8> {
    with_pool(async |pool| {
        let mut numbers = Vec::new();
        while let Ok((datagram, _)) = timeout(HOUR, socket.recv_from(pool, 1)).await {
            numbers.push(datagram.buf[0]);
        }
        Ok(numbers)
    })
    .await
}

#[test]
fn datagrams_are_lost_repeated_and_reordered_only_on_request() {
    let on = |network: Network| {
        outcomes(async || {
            drain(&sent_to_the_test(2, |_| sim::set_network(network.clone())).await).await
        })
    };
    assert_eq!(on(Network::new()), [[0, 1]]);
    assert_eq!(on(Network::new().loss(0.5)), [&[][..], &[0], &[0, 1], &[1]]);
    assert_eq!(on(Network::new().duplicates(1.0)), [[0, 0, 1, 1]]);
    assert_eq!(on(Network::new().latency(SHORT..=SECOND)), [[0, 1], [1, 0]]);
}

#[test]
fn a_cut_loses_datagrams_and_a_hold_keeps_them() {
    sim::run(0..8, async || {
        let holds = sim::random().is_multiple_of(2);
        let block = if holds { sim::hold } else { sim::cut };
        let socket = sent_to_the_test(3, |host| block(host, sim::this_host())).await;
        assert!(drain(&socket).await.is_empty());
        sim::heal();
        assert_eq!(drain(&socket).await, if holds { vec![0, 1, 2] } else { vec![] });
    });
}

#[test]
fn a_socket_that_is_not_read_drops_what_it_has_no_room_for() {
    sim::run([0], async || {
        let socket = UdpSocket::bind(ANY_PORT).unwrap();
        for _ in 0..1000 {
            socket.send_to([0; 1000], socket.local_addr().unwrap()).await.unwrap();
        }
        assert!((90..=213).contains(&drain(&socket).await.len()));
    });
}
