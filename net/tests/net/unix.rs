//! Unix streams: names, credentials, and the contract of a stream.

#[allow(clippy::duplicate_mod, reason = "one contract for two types")]
#[path = "stream.rs"]
mod stream;

use ringfence::scope;
use ringfence::time::timeout;
use ringfence_net::{UnixListener, UnixStream};
use ringfence_testkit::{on_real_backends as on_its_backends, *};
use socket2::{Domain, MsgHdr, SockAddr, SockRef, Socket, Type};
use std::io::{ErrorKind, IoSlice, Write};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::SocketAddr;
use std::time::Duration;

async fn pair() -> (UnixStream, UnixStream) {
    let listener = UnixListener::bind_addr(&abstract_name()).unwrap();
    let client = UnixStream::connect_addr(&listener.local_addr().unwrap()).await.unwrap();
    (client, listener.accept().await.unwrap().0)
}

async fn narrow_pair() -> (UnixStream, UnixStream) {
    let (client, server) = UnixStream::pair().unwrap();
    SockRef::from(&client.as_ref().fd().unwrap()).set_send_buffer_size(65_536).unwrap();
    (client, server)
}

#[test]
fn a_path_and_an_abstract_name_both_work_and_bind_only_once() {
    with_real_pools(async |pool| {
        let dir = scratch();
        let name = |addr: SocketAddr| {
            (addr.as_pathname().map(ToOwned::to_owned), addr.as_abstract_name().map(<[u8]>::to_vec))
        };
        for addr in [SocketAddr::from_pathname(dir.join("socket"))?, abstract_name()] {
            let listener = UnixListener::bind_addr(&addr)?;
            assert_eq!(UnixListener::bind_addr(&addr).unwrap_err().kind(), ErrorKind::AddrInUse);
            let client = UnixStream::connect_addr(&addr).await?;
            let (server, peer) = listener.accept().await?;
            assert!(peer.is_unnamed() && client.local_addr()?.is_unnamed());
            assert_eq!(name(listener.local_addr()?), name(addr.clone()));
            assert_eq!(name(client.peer_addr()?), name(addr));
            client.send_all("hello").await?;
            assert_eq!(&*server.read_exact(pool, 5).await?, b"hello");
        }
        Ok(())
    });
}

#[test]
fn the_longest_names_work_and_longer_ones_are_errors() {
    with_real_pools(async |_| {
        let dir = scratch();
        let of_length = |len: usize| dir.join(&"x".repeat(len - dir.join("").as_os_str().len()));
        let listener = UnixListener::bind(of_length(107))?;
        assert_eq!(listener.local_addr()?.as_pathname(), Some(&*of_length(107)));
        UnixStream::connect(of_length(107)).await?;

        let mut name = abstract_name().as_abstract_name().unwrap().to_vec();
        name.resize(107, 0);
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        assert_eq!(listener.local_addr()?.as_abstract_name(), Some(&*name));

        for path in [of_length(108), of_length(5000), "".into(), dir.join("a\0b")] {
            let error = UnixListener::bind(&path).unwrap_err();
            assert!(error.to_string().contains("1 to 107 bytes"), "{error}");
            assert_eq!(
                UnixStream::connect(path).await.unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
        }
        Ok(())
    });
}

#[test]
fn a_missing_socket_and_a_stale_one_are_told_apart() {
    with_real_pools(async |_| {
        let dir = scratch();
        let path = dir.join("socket");
        assert_eq!(UnixStream::connect(&path).await.unwrap_err().kind(), ErrorKind::NotFound);
        // Not a listener, which would live on for a moment in a child that another test forks.
        Socket::new(Domain::UNIX, Type::STREAM, None)?.bind(&SockAddr::unix(&path)?)?;
        let error = UnixStream::connect(&path).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        Ok(())
    });
}

#[test]
fn a_bind_replaces_a_socket_file_that_was_left_behind_and_nothing_else() {
    use ringfence_net::UnixDatagram;
    let test = async |_: ringfence::buf::Pool<'_>| {
        let dir = scratch();
        let path = &dir.join("socket");
        let assert_taken = |path: &std::path::Path| {
            let refused = [UnixListener::bind(path).err(), UnixDatagram::bind(path).err()];
            assert_eq!(refused.map(|error| Some(error?.kind())), [Some(ErrorKind::AddrInUse); 2]);
        };
        // Bound, and about to listen.
        let starting = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        starting.bind(&SockAddr::unix(path)?)?;
        assert_taken(path);
        drop(starting);

        let datagrams = UnixDatagram::bind(path)?;
        assert_taken(path);
        drop(datagrams);

        let listener = UnixListener::bind(path)?;
        assert_taken(path);
        let _client = UnixStream::connect(path).await?;
        listener.accept().await?;
        assert!(timeout(SHORT, listener.accept()).await.is_err(), "a probe has connected");
        drop(listener);

        std::fs::write(dir.join("file"), "kept")?;
        std::os::unix::fs::symlink(path, dir.join("link"))?;
        assert_taken(&dir.join("file"));
        assert_taken(&dir.join("link"));
        assert_eq!(std::fs::read(dir.join("file"))?, b"kept");
        Ok(())
    };
    // Alone, since a socket lives on for a moment in a child that another test starts.
    in_own_process(|| with_real_pools(test));
}

#[test]
fn peer_credentials_name_this_process() {
    let dir = scratch();
    let owner = std::fs::metadata(dir.join("")).unwrap();
    let peer = UnixStream::pair().unwrap().0.peer_credentials().unwrap();
    assert_eq!(
        (peer.pid, peer.uid, peer.gid),
        (Some(std::process::id()), owner.uid(), owner.gid())
    );
}

#[test]
fn a_connect_to_a_full_backlog_waits_without_a_spin_and_then_succeeds() {
    with_real_pools(async |pool| {
        let name = abstract_name();
        let listener = UnixListener::bind_addr(&name)?;
        SockRef::from(&listener.as_ref().fd().unwrap()).listen(0)?;
        let _fills_it = UnixStream::connect_addr(&name).await?;

        let (mut polls, submitted) = (0, ringfence::observe::stats().operations_started);
        let connect = counting_polls(&mut polls, UnixStream::connect_addr(&name));
        let error = timeout(Duration::from_millis(100), connect).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(polls < 20, "polled {polls} times while it waited");
        assert_eq!(
            ringfence::observe::stats().operations_started,
            submitted,
            "the driver would repeat it"
        );

        let served = scope("serve").fail_fast(async |s| {
            s.spawn("client", async {
                UnixStream::connect_addr(&name).await?.send_all("hi").await
            });
            settle().await?;
            listener.accept().await?;
            // The connect that timed out has left nothing in between.
            assert_eq!(&*listener.accept().await?.0.read_exact(pool, 2).await?, b"hi");
            Ok(())
        });
        Ok(served.await?)
    });
}

#[test]
fn a_passed_descriptor_is_closed_and_the_bytes_around_it_arrive() {
    with_real_pools(async |pool| {
        let (mut peer, stream) = std::os::unix::net::UnixStream::pair()?;
        let (stream, (passed, its_peer)) = (UnixStream::from_std(stream)?, UnixStream::pair()?);
        let mut read = std::pin::pin!(stream.read_exact(pool, 11));
        assert!(poll_once(read.as_mut()).await.is_pending());
        settle().await?;

        // A `cmsghdr` of 20 bytes with one descriptor. A read stops short after such a message.
        let fields =
            [libc::SOL_SOCKET, libc::SCM_RIGHTS, passed.as_ref().fd().unwrap().as_raw_fd(), 0];
        let control = [&20usize.to_ne_bytes()[..], &fields.map(i32::to_ne_bytes).concat()].concat();
        let before = [IoSlice::new(b"before")];
        let message = MsgHdr::new().with_buffers(&before).with_control(&control);
        SockRef::from(&peer).sendmsg(&message, 0)?;
        peer.write_all(b"after")?;
        drop(passed);
        assert_eq!(&*read.await?, b"beforeafter");
        assert!(its_peer.recv(pool).await?.is_none());
        Ok(())
    });
}

#[test]
fn a_peer_that_closed_in_order_ends_the_stream_cleanly_even_after_a_failed_send() {
    with_real_pools(async |pool| {
        let (peer, stream) = UnixStream::pair()?;
        peer.send_all("last words").await?;
        peer.shutdown(std::net::Shutdown::Both).await?;
        assert_eq!(stream.send_all("late").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(recv_to_end(&stream, pool).await?, b"last words");
        Ok(())
    });
}
