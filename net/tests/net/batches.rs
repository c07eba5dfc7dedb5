//! UDP in batches: offload both ways, receiving ahead, and ancillary data.

use crate::datagram::udp_pair;
use ringfence::io::DatagramSocket;
use ringfence::task::yield_now;
use ringfence_net::{Ecn, RecvBatch, Transmit, UdpOptions, UdpSocket};
use ringfence_testkit::*;
use socket2::SockRef;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::{self, IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::pin::pin;
use std::task::Poll;

fn set_option(socket: &impl AsFd, level: i32, name: i32, value: i32) {
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: it points to an `int`, and says so.
    assert_eq!(unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), 4) }, 0);
}

/// Receives until `count` datagrams have come. Returns them, and how many messages they were.
async fn receive(socket: &UdpSocket, count: usize) -> io::Result<(Vec<Vec<u8>>, usize)> {
    let (mut batch, mut datagrams, mut messages) = (RecvBatch::new(7), Vec::new(), 0);
    while datagrams.len() < count {
        socket.recv_batch(&mut batch).await?;
        messages += batch.len();
        datagrams.extend(batch.iter().flat_map(|it| it.datagrams()).map(Vec::from));
    }
    Ok((datagrams, messages))
}

#[test]
fn any_batch_arrives_as_the_same_datagrams_with_or_without_offload() {
    let bytes = &patterned(70_000);
    with_real_pools(async |pool| {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let sender = UdpSocket::bind(ANY_PORT)?;
            sender.set_send_offload(seed % 4 != 0);
            let roomy = UdpOptions::new().recv_buffer_size(1 << 20);
            let receivers = [roomy.bind(ANY_PORT)?, roomy.bind(ANY_PORT)?];
            receivers[0].receive_ahead()?;
            let (mut batch, mut expected, mut budget) = (Vec::new(), [vec![], vec![]], 200_000);
            let (mut size, mut to) = (100, 0);
            while budget > 0 {
                if random.u8(..5) == 0 {
                    (size, to) = ([1, 99, 100, 1200, 33_000][random.usize(..5)], random.usize(..2));
                }
                let len =
                    [0, size - 1, size, size, size, 3 * size + 1, 70 * size][random.usize(..7)];
                let run = &bytes[random.usize(..251)..][..len.min(69_000)];
                let transmit = Transmit::new(run).to(receivers[to].local_addr()?);
                batch.push(if len > size { transmit.segment_size(size) } else { transmit });
                for datagram in run.chunks(size).chain(run.is_empty().then_some(run)) {
                    budget -= 1000 + datagram.len() as i64;
                    expected[to].push(datagram.to_vec());
                }
            }
            sender.send_batch(&mut batch).await?;
            assert!(batch.is_empty());
            for (receiver, expected) in receivers.iter().zip(expected) {
                let (singly, together) = expected.split_at(random.usize(..=expected.len()));
                for datagram in singly {
                    assert!(
                        *receiver.recv(pool, usize::MAX).await?.buf == **datagram,
                        "seed {seed}"
                    );
                }
                assert!(receive(receiver, together.len()).await?.0 == together, "seed {seed}");
            }
        }
        Ok(())
    });
}

#[test]
fn neighbours_go_through_the_kernel_as_one_message_unless_that_is_off_or_refused() {
    with_real_pools(async |_| {
        for (offload, refused, messages) in [(true, false, 1), (false, false, 20), (true, true, 20)]
        {
            let ((sender, receiver), bytes) = (udp_pair()?, patterned(1950));
            receiver.receive_ahead()?;
            sender.set_send_offload(offload);
            // The kernel cuts up nothing that is to have no checksum.
            set_option(&sender, libc::SOL_SOCKET, libc::SO_NO_CHECK, refused.into());
            sender.send_batch(&mut bytes.chunks(100).map(Transmit::new).collect()).await?;
            let expected = Vec::from_iter(bytes.chunks(100).map(Vec::from));
            assert_eq!(receive(&receiver, 20).await?, (expected, messages));
        }
        Ok(())
    });
}

#[test]
fn a_kernel_that_knows_no_offload_is_given_single_datagrams() {
    in_own_process(|| {
        // It would get a run as one piece.
        let outside = net::UdpSocket::bind(ANY_PORT).unwrap();
        set_option(&outside, libc::SOL_UDP, libc::UDP_GRO, 1);
        intercept(
            &[libc::SYS_getsockopt, libc::SYS_setsockopt],
            |_| Some(libc::ENOPROTOOPT),
            || {
                with_real_pools(async |_| {
                    let socket = UdpSocket::bind(ANY_PORT)?;
                    socket.receive_ahead()?;
                    let run = |to| Transmit::new(b"aabbc").segment_size(2).to(to);
                    let mut batch = vec![run(outside.local_addr()?), run(socket.local_addr()?)];
                    socket.send_batch(&mut batch).await?;
                    assert_eq!([(); 3].map(|()| outside.recv(&mut [0; 8]).unwrap()), [2, 2, 1]);
                    assert_eq!(receive(&socket, 3).await?.0, [&b"aa"[..], b"bb", b"c"]);
                    Ok(())
                });
            },
        );
    });
}

#[test]
fn a_transmit_that_fails_is_left_first_and_the_rest_can_follow() {
    with_real_pools(async |_| {
        let ((sender, receiver), long) = (udp_pair()?, vec![0; 65_508]);
        let mixed =
            Transmit::new(b"x").to(receiver.local_addr()?).source(Ipv6Addr::LOCALHOST.into());
        let bad = [Transmit::new(&long), Transmit::new(b"x").segment_size(0), mixed];
        let good = Transmit::new(b"ok");
        let mut batch = Vec::from_iter(bad.into_iter().flat_map(|bad| [good, good, bad]));
        batch.push(good);
        for (left, cause) in [(8, "too long"), (5, "segment_size"), (2, "IPv6")] {
            let error = sender.send_batch(&mut batch).await.unwrap_err();
            assert!(error.to_string().contains(cause) && batch.len() == left, "{error}: {batch:?}");
            let _ = batch.remove(0);
        }
        sender.send_batch(&mut batch).await?;
        assert_eq!(receive(&receiver, 7).await?.0, [b"ok"; 7]);
        Ok(())
    });
}

#[test]
fn a_socket_on_all_addresses_learns_the_destination_and_the_mark_and_answers_from_there() {
    let second = IpAddr::from([127, 0, 0, 2]);
    let mut cases = vec![(IpAddr::from(Ipv4Addr::UNSPECIFIED), second)];
    match net::UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)) {
        Ok(_) => cases.extend(
            [second, Ipv6Addr::LOCALHOST.into()].map(|to| (Ipv6Addr::UNSPECIFIED.into(), to)),
        ),
        Err(_) => skip("there is no IPv6 loopback"),
    }
    with_real_pools(async |_| {
        for &(all, to) in &cases {
            let server = UdpOptions::new().only_v6(false).bind(SocketAddr::new(all, 0))?;
            let client =
                UdpSocket::bind(if to.is_ipv4() { ANY_PORT } else { SocketAddr::new(to, 0) })?;
            // It hears only answers from that very address.
            client.connect(SocketAddr::new(to, server.local_addr()?.port()))?;
            for socket in [&server, &client] {
                socket.report_ancillary_data()?;
                socket.forbid_fragments()?;
                socket.receive_ahead()?;
            }
            let mut batch = RecvBatch::new(4);
            for ecn in (0..4).map(Ecn::from_bits) {
                client
                    .send_batch(&mut vec![Transmit::new(b"ping").segment_size(2).ecn(ecn)])
                    .await?;
                server.recv_batch(&mut batch).await?;
                batch.iter_mut().for_each(|message| message.bytes.make_ascii_uppercase());
                let ping = batch.iter().next().unwrap();
                let destination = ping.destination.unwrap();
                assert_eq!((destination.to_canonical(), ping.ecn), (to, Some(ecn)));
                let answer = Transmit::new(ping.bytes).to(ping.sender).source(destination).ecn(ecn);
                server.send_batch(&mut vec![answer]).await?;
                client.recv_batch(&mut batch).await?;
                let echo = batch.iter().next().unwrap();
                assert_eq!((echo.bytes, echo.ecn, echo.sender.ip()), (&b"PING"[..], Some(ecn), to));
            }
        }
        Ok(())
    });
}

#[test]
fn a_socket_that_receives_ahead_comes_apart_with_every_datagram_single() {
    with_real_pools(async |pool| {
        let ((sender, receiver), bytes) = (udp_pair()?, patterned(3000));
        receiver.receive_ahead()?;
        // More runs than it takes at a time, so that some are still in the kernel.
        for run in bytes.chunks(60) {
            sender.send_batch(&mut vec![Transmit::new(run).segment_size(20)]).await?;
        }
        assert_eq!(*receiver.recv(pool, 99).await?.buf, bytes[..20]);
        let (receiver, unread) = receiver.into_parts()?;
        let from = sender.local_addr()?;
        assert_eq!(unread, Vec::from_iter(bytes[20..].chunks(20).map(|it| (it.to_vec(), from))));
        sender.send_batch(&mut vec![Transmit::new(b"aabb").segment_size(2)]).await?;
        assert_eq!(receiver.recv(&mut [0; 8])?, 2);
        assert!(!SockRef::from(&receiver).nonblocking()?);

        sender.receive_ahead()?;
        assert!(sender.into_std().unwrap_err().to_string().contains("into_parts"));
        Ok(())
    });
}

#[test]
fn a_socket_that_comes_with_gro_set_gives_one_datagram_a_call() {
    with_real_pools(async |pool| {
        let (sender, receiver) = udp_pair()?;
        set_option(&receiver, libc::SOL_UDP, libc::UDP_GRO, 1);
        let receiver = UdpSocket::from_std(receiver.into_std()?)?;
        sender.send_batch(&mut vec![Transmit::new(b"aabb").segment_size(2)]).await?;
        assert_eq!(*receiver.recv(pool, 99).await?.buf, *b"aa");
        assert_eq!(*receiver.recv(pool, 99).await?.buf, *b"bb");
        Ok(())
    });
}

/// A socket that sends much leaves epoll, unless a call waits there.
#[test]
fn a_receive_is_woken_whether_it_began_before_or_after_many_sends() {
    with_real_pools(async |pool| {
        let (busy, peer) = udp_pair()?;
        for sends_while_waiting in [0, 600, 0] {
            let mut receiving = pin!(busy.recv(pool, 9));
            assert!(poll_fn(|cx| Poll::Ready(receiving.as_mut().poll(cx).is_pending())).await);
            yield_now().await?;
            for _ in 0..sends_while_waiting {
                busy.send("out").await?;
            }
            peer.send("in").await?;
            assert_eq!(*receiving.await?.buf, *b"in");
            for _ in 0..600 {
                busy.send("out").await?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_loop_of_batches_gives_other_tasks_their_turn() {
    with_real_pools(async |_| {
        let ((sender, _receiver), bytes, mut polls) = (udp_pair()?, patterned(20_000), 0);
        let mut batch = vec![Transmit::new(&bytes).segment_size(1)];
        counting_polls(&mut polls, sender.send_batch(&mut batch)).await?;
        assert!(polls >= 8, "{polls} polls");
        Ok(())
    });
}

#[test]
fn a_unix_socket_refuses_what_only_udp_has() {
    with_real_pools(async |_| {
        let socket = DatagramSocket::from_fd(std::os::unix::net::UnixDatagram::unbound()?.into())?;
        let errors = [
            socket.recv_batch(&mut RecvBatch::new(1)).await,
            socket.send_batch(&mut Vec::new()).await,
            socket.receive_ahead(),
            socket.report_ancillary_data(),
        ];
        assert_eq!(errors.map(|it| it.unwrap_err().kind()), [ErrorKind::InvalidInput; 4]);
        Ok(())
    });
}
