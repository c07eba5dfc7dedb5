use ringfence::buf::Pool;
use ringfence::fs::{File, OpenOptions};
use ringfence::time::timeout;
use ringfence::{Cancelled, scope};
use ringfence_net::{TcpStream, UnixStream};
use ringfence_testkit::*;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::ops::Range;
use std::pin::pin;

const LEN: usize = (3 << 20) + 77;
const ALL: Range<u64> = 0..LEN as u64;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Cached,
    Cold,
    Direct,
}

/// Runs `test` with a file of [`LEN`] patterned bytes in each state, and the means to change it.
fn with_each_state(test: impl AsyncFn(&File, std::fs::File, Pool<'_>) -> io::Result<()>) {
    with_real_pools(async |pool| {
        for state in [State::Cached, State::Cold, State::Direct] {
            println!("{state:?}");
            let dir = scratch();
            let path = &dir.join("file");
            std::fs::write(path, patterned(LEN))?;
            if state == State::Cold {
                evict(path, 0);
            }
            let file =
                OpenOptions::new().read(true).direct(state == State::Direct).open(path).await?;
            test(&file, std::fs::File::options().write(true).open(path)?, pool).await?;
        }
        Ok(())
    });
}

/// Runs `send`, ends the stream, and returns what the peer got.
async fn delivered(
    (ours, peer): &(TcpStream, TcpStream),
    pool: Pool<'_>,
    send: impl Future<Output = io::Result<()>>,
) -> io::Result<Vec<u8>> {
    let exchange = scope("exchange").fail_fast(async |s| {
        let received = s.spawn("peer", recv_to_end(peer, pool));
        send.await?;
        ours.shutdown(Shutdown::Write).await?;
        Ok(received.await?)
    });
    Ok(exchange.await?)
}

#[test]
fn any_range_arrives_whole_and_in_its_place_among_other_sends() {
    let bytes = patterned(LEN);
    with_each_state(async |file, _, pool| {
        for range in [1..LEN - 1, 0..0, 4095..4097, LEN - 20_000..LEN] {
            let pair = narrow_pair().await;
            let ours = &pair.0;
            let sends = async {
                let mut head = pin!(ours.send_all(vec![1; TOO_MUCH]));
                let mut body = pin!(ours.send_file(file, range.start as u64..range.end as u64));
                let mut tail = pin!(ours.send_all("tail"));
                assert!(poll_once(head.as_mut()).await.is_pending());
                assert!(poll_once(body.as_mut()).await.is_pending());
                assert!(poll_once(tail.as_mut()).await.is_pending());
                futures_util::future::try_join3(tail, body, head).await.map(drop)
            };
            let expected = [&vec![1; TOO_MUCH], &bytes[range.clone()], b"tail"].concat();
            assert!(delivered(&pair, pool, sends).await? == expected, "{range:?}");
            assert_eq!((ours.bytes_sent(), ours.was_interrupted()), (expected.len() as u64, false));
        }
        Ok(())
    });
}

#[test]
fn a_cut_send_refuses_further_sends_and_can_be_resumed() {
    with_each_state(async |file, _, pool| {
        let pair = narrow_pair().await;
        let ours = &pair.0;
        let mut patience = SHORT / 2;
        while ours.bytes_sent() == 0 {
            patience *= 2;
            let error = timeout(patience, ours.send_file(file, ALL)).await.unwrap_err();
            assert!(Cancelled::from_io(&error).is_some() && ours.was_interrupted());
        }
        assert_eq!(ours.take_unsent(), None);
        for error in [ours.send_all("x").await, ours.send_file(file, ALL).await] {
            assert!(error.unwrap_err().to_string().contains("take_unsent_range"));
        }
        let rest = ours.take_unsent_range().unwrap();
        assert!(delivered(&pair, pool, ours.send_file(file, rest)).await? == patterned(LEN));
        Ok(())
    });
}

#[test]
fn a_file_that_shrinks_while_it_is_sent_is_an_error() {
    const SHRUNK: usize = (2 << 20) + 5;
    with_each_state(async |file, editor, pool| {
        let pair = narrow_pair().await;
        let mut send = pin!(pair.0.send_file(file, ALL));
        assert!(poll_once(send.as_mut()).await.is_pending());
        editor.set_len(SHRUNK as u64)?;
        let failing = async {
            let error = send.await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
            assert!(error.to_string().contains(&format!("{SHRUNK} of the {LEN} bytes")), "{error}");
            Ok(())
        };
        assert!(delivered(&pair, pool, failing).await? == patterned(SHRUNK));
        assert_eq!(pair.0.take_unsent_range(), Some(SHRUNK as u64..ALL.end));
        Ok(())
    });
}

#[test]
fn a_bad_range_sends_nothing_and_leaves_the_stream_usable() {
    with_each_state(async |file, _, _| {
        let (ours, _peer) = UnixStream::pair()?;
        let kind = async |range| ours.send_file(file, range).await.unwrap_err().kind();
        assert_eq!(kind(Range { start: 2, end: 1 }).await, ErrorKind::InvalidInput);
        assert_eq!(kind(0..u64::MAX).await, ErrorKind::InvalidInput);
        assert_eq!(kind(ALL.end..1 << 40).await, ErrorKind::UnexpectedEof);
        ours.send_file(file, 0..20_000).await?;
        assert_eq!(ours.bytes_sent(), 20_000);
        Ok(())
    });
}

#[test]
fn a_peer_that_leaves_is_an_error_and_no_signal() {
    in_own_process(|| {
        // SAFETY: the default action runs no code.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        with_each_state(async |file, _, _| {
            let (ours, peer) = UnixStream::pair()?;
            drop(peer);
            assert_eq!(ours.send_file(file, ALL).await.unwrap_err().kind(), ErrorKind::BrokenPipe);
            Ok(())
        });
    });
}

/// How many bytes this thread has had read from a disk.
fn read_from_disk() -> Option<u64> {
    let counts = std::fs::read_to_string("/proc/thread-self/io").ok()?;
    counts.lines().find_map(|line| line.strip_prefix("read_bytes: ")?.parse().ok())
}

#[test]
fn a_cold_file_is_not_read_by_the_core() {
    with_real_pools(async |pool| {
        let (dir, pair) = (scratch(), narrow_pair().await);
        let path = &dir.join("file");
        std::fs::write(path, patterned(LEN))?;
        let file = File::open(path).await?;
        // Without reading ahead, which starts reads on whatever thread comes by, and does not wait.
        nix::fcntl::posix_fadvise(&file, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_RANDOM)?;
        evict(path, 0);
        let Some(before) = read_from_disk() else {
            skip("the kernel does not count a thread's reads");
            return Ok(());
        };
        assert!(delivered(&pair, pool, pair.0.send_file(&file, ALL)).await? == patterned(LEN));
        let read = read_from_disk().unwrap() - before;
        assert!(read < LEN as u64 / 4, "the core's thread read {read} bytes");
        Ok(())
    });
}

#[test]
fn a_file_is_copied_where_sendfile_is_refused_and_a_filter_sees_no_new_call() {
    const CACHESTAT: libc::c_long = 451;
    in_own_process(|| {
        // Starts the threads, which would otherwise keep the filter alive while they idle.
        with_each_state(async |file, _, _| {
            futures_util::future::try_join(file.sync_all(), file.sync_all()).await.map(drop)
        });
        let judge = |call: Call| {
            assert_ne!(call.number, CACHESTAT);
            (call.thread_name() != "ringfence-fs").then_some(libc::ENOSYS)
        };
        intercept(&[libc::SYS_sendfile, CACHESTAT], judge, || {
            with_each_state(async |file, _, pool| {
                let pair = narrow_pair().await;
                assert!(
                    delivered(&pair, pool, pair.0.send_file(file, ALL)).await? == patterned(LEN)
                );
                Ok(())
            });
        });
    });
}
