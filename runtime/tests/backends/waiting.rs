//! A call that cannot go on sleeps in the kernel, and goes on when it can.

use ringfence::io::{Descriptor, Interest, Socket};
use ringfence::observe::stats;
use ringfence::task::yield_now;
use ringfence::time::timeout;
use ringfence::{Builder, scope};
use ringfence_net::{TcpListener, TcpStream};
use ringfence_testkit::*;
use socket2::{Domain, SockRef, Type};
use std::io::{self, ErrorKind, Write};
use std::net::{self, SocketAddr};
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::time::Duration;

/// The calls in which a core waits.
pub(crate) const WAITS: &[libc::c_long] = &[
    libc::SYS_io_uring_enter,
    libc::SYS_epoll_pwait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
];

/// A connection whose far end is a blocking socket.
pub(crate) fn with_peer() -> (TcpStream, net::TcpStream) {
    let listener = net::TcpListener::bind(ANY_PORT).unwrap();
    let peer = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    peer.set_nodelay(true).unwrap();
    (TcpStream::from_std(listener.accept().unwrap().0).unwrap(), peer)
}

/// An address whose backlog is full, for as long as the rest is kept.
pub(crate) fn full_listener() -> (SocketAddr, impl Sized) {
    let listener = socket2::Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    listener.bind(&ANY_PORT.into()).unwrap();
    listener.listen(0).unwrap();
    let address = listener.local_addr().unwrap().as_socket().unwrap();
    let first = net::TcpStream::connect(address).unwrap();
    await_readable(&listener);
    (address, (listener, first))
}

/// Blocks until the kernel has something for `fd`.
pub(crate) fn await_readable(fd: &impl std::os::fd::AsRawFd) {
    let mut poll = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: it points to one `pollfd`.
    assert_eq!(unsafe { libc::poll(&mut poll, 1, LONG.as_millis() as i32) }, 1);
}

/// Checks that the core does not keep waking during `test`.
pub(crate) fn assert_sleeps(builder: &Builder, test: impl AsyncFn() + Sync) {
    let mut waits = 0;
    let count = |_| {
        waits += 1;
        None
    };
    intercept(WAITS, count, || run(builder, test()));
    assert!(waits < 50, "the core woke {waits} times");
}

async fn stuck<T: std::fmt::Debug>(call: impl Future<Output = io::Result<T>>) {
    let error = timeout(Duration::from_millis(100), call).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
}

pub(crate) async fn next_bytes(socket: &Socket) -> io::Result<Option<Vec<u8>>> {
    let bytes = scope("recv").timeout(LONG).fail_fast(async |s| -> io::Result<_> {
        Ok(socket.recv(s.pool()).await?.map(|buf| buf.to_vec()))
    });
    Ok(bytes.await?)
}

/// Makes the backend find `socket` empty, so that what follows is learnt from events.
pub(crate) async fn find_empty(socket: &Socket) {
    assert_eq!(timeout(SHORT, next_bytes(socket)).await.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn accept_connect_recv_and_send_sleep_on_a_non_blocking_socket() {
    with_real_backends(|builder| {
        let listener = || TcpListener::bind(ANY_PORT).unwrap();
        assert_sleeps(&builder, async || stuck(listener().accept()).await);
        let (address, _listener) = full_listener();
        assert_sleeps(&builder, async || stuck(TcpStream::connect(address)).await);
        assert_sleeps(&builder, async || stuck(next_bytes(with_peer().0.as_ref())).await);
        assert_sleeps(&builder, async || stuck(with_peer().0.send_all(vec![0; 64 << 20])).await);
    });
}

#[test]
fn a_refused_connect_says_so() {
    on_real_backends(async || {
        let closed = socket2::Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        closed.bind(&ANY_PORT.into()).unwrap();
        let address = closed.local_addr().unwrap().as_socket().unwrap();
        let error = TcpStream::connect(address).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn an_end_that_arrives_with_the_last_bytes_is_seen() {
    on_real_backends(async || {
        let (stream, mut peer) = with_peer();
        find_empty(stream.as_ref()).await;
        peer.write_all(b"bye").unwrap();
        drop(peer);
        assert_eq!(next_bytes(stream.as_ref()).await.unwrap().unwrap(), b"bye");
        assert_eq!(next_bytes(stream.as_ref()).await.unwrap(), None);
    });
}

/// Expects "ab" and then "cd", which have both been sent, with something between that ends a read.
async fn assert_reads_on(socket: &Socket) {
    let both = scope("both").timeout(LONG).fail_fast(async |s| -> io::Result<_> {
        Ok(socket.read_exact(s.pool(), 4).await?.to_vec())
    });
    assert_eq!(both.await.unwrap(), b"abcd");
}

#[test]
fn bytes_behind_an_urgent_mark_are_not_stranded() {
    on_real_backends(async || {
        let (stream, mut peer) = with_peer();
        find_empty(stream.as_ref()).await;
        SockRef::from(&peer).send_out_of_band(b"ab!").unwrap();
        peer.write_all(b"cd").unwrap();
        assert_reads_on(stream.as_ref()).await;
    });
}

#[test]
fn bytes_behind_a_passed_descriptor_are_not_stranded() {
    use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
    use std::os::fd::AsRawFd;
    on_real_backends(async || {
        let (ours, mut peer) = UnixStream::pair().unwrap();
        let socket = Socket::from_fd(ours.into()).unwrap();
        find_empty(&socket).await;
        let passed = std::fs::File::open("/dev/null").unwrap();
        let (bytes, rights) = ([io::IoSlice::new(b"ab")], [passed.as_raw_fd()]);
        let rights = [ControlMessage::ScmRights(&rights)];
        sendmsg::<()>(peer.as_raw_fd(), &bytes, &rights, MsgFlags::empty(), None).unwrap();
        peer.write_all(b"cd").unwrap();
        assert_reads_on(&socket).await;
    });
}

#[test]
fn a_receive_that_is_not_polled_again_takes_a_bounded_amount() {
    on_real_backends(async || {
        let (stream, mut peer) = with_peer();
        peer.set_nonblocking(true).unwrap();
        let flood = scope("flood").fail_fast(async |s| -> io::Result<()> {
            let mut neglected = pin!(stream.recv(s.pool()));
            assert!(poll_once(neglected.as_mut()).await.is_pending());
            for _ in 0..200 {
                let _ = peer.write(&[0; 16 << 10]);
                ringfence::task::yield_now().await?;
            }
            Ok(())
        });
        flood.await.unwrap();
        let taken = stream.into_std().await.unwrap().1.len();
        assert!((1..=128 << 10).contains(&taken), "{taken} bytes");
    });
}

#[test]
fn a_socket_that_is_always_ready_does_not_starve_another() {
    on_real_backends(async || {
        let ((busy, _sink), (quiet, mut peer)) = (with_peer(), with_peer());
        let both = scope("both").fail_fast(async |s| -> io::Result<()> {
            let mut answer = pin!(quiet.recv(s.pool()));
            assert!(poll_once(answer.as_mut()).await.is_pending());
            busy.send_all("x").await?;
            peer.write_all(b"y")?;
            await_readable(&quiet.as_ref().fd().unwrap());
            for _ in 0..8 {
                busy.send_all("x").await?;
            }
            assert!(poll_once(answer).await.is_ready());
            Ok(())
        });
        both.await.unwrap();
    });
}

#[test]
fn a_mass_cancel_sends_one_cancel_for_each_request() {
    const WAITS: u64 = 5000;

    with_io_uring(|builder| {
        let (reader, _writer) = io::pipe().unwrap();
        let silent = Descriptor::from_fd(reader.into()).unwrap();
        let waits = scope("waits").fail_fast(async |s| -> io::Result<()> {
            (0..WAITS).for_each(|_| drop(s.spawn("wait", silent.ready(Interest::Read))));
            while stats().operations < WAITS as usize {
                yield_now().await?;
            }
            yield_now().await?;
            s.cancel_children();
            Ok(())
        });
        run(&builder, async {
            waits.await.unwrap();
            assert_eq!((stats().cancels_won, stats().cancels_sent), (WAITS, WAITS));
        });
    });
}
