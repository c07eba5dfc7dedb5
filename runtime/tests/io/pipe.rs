use nix::sys::signal::{SigHandler, SigSet, Signal, raise, signal};
use ringfence::buf::Pool;
use ringfence::io::{PipeReader, PipeWriter, pipe};
use ringfence::observe::stats;
use ringfence::scope;
use ringfence::time::{sleep, timeout};
use ringfence_testkit::*;
use std::io::{self, ErrorKind, Read};
use std::pin::pin;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

/// More than a pipe holds, even with pages of 64 KiB.
const LARGE: usize = 3 << 20;

/// Sends `parts` side by side and closes, while it receives under timeouts that often fire.
async fn pass(
    writer: PipeWriter,
    parts: &[Vec<u8>],
    reader: &PipeReader,
    pool: Pool<'_>,
) -> io::Result<Vec<u8>> {
    let passing = scope("pass").fail_fast(async |s| {
        s.spawn("writer", async move {
            let sends = scope("sends").fail_fast(async |s| {
                parts.iter().for_each(|part| drop(s.spawn("send", writer.send_all(part.clone()))));
                Ok(())
            });
            Ok(sends.await?)
        });
        let mut all = Vec::new();
        loop {
            match timeout(Duration::from_micros(50), reader.recv(pool)).await {
                Ok(Some(buf)) => all.extend_from_slice(&buf),
                Ok(None) => return Ok(all),
                Err(error) if error.kind() == ErrorKind::TimedOut => sleep(SHORT / 50).await?,
                Err(error) => return Err(error),
            }
        }
    });
    Ok(passing.await?)
}

#[test]
fn sends_do_not_interleave_and_timed_out_receives_lose_nothing() {
    with_real_pools(async |pool| {
        let (reader, writer) = pipe()?;
        let parts = [patterned(LARGE), vec![], vec![1], vec![2; 100_000]];
        assert!(pass(writer, &parts, &reader, pool).await? == parts.concat());
        assert!(reader.recv(pool).await?.is_none());
        Ok(())
    });
}

#[test]
fn a_child_process_can_be_at_the_other_end() {
    with_real_pools(async |pool| {
        let mut cat = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let writer = PipeWriter::from_fd(cat.stdin.take().unwrap().into())?;
        let reader = PipeReader::from_fd(cat.stdout.take().unwrap().into())?;
        assert!(pass(writer, &[patterned(LARGE)], &reader, pool).await? == patterned(LARGE));
        assert!(cat.wait()?.success());
        Ok(())
    });
}

#[test]
fn bytes_for_a_dropped_receive_stay_in_the_pipe() {
    with_real_pools(async |pool| {
        let (reader, writer) = pipe()?;
        let mut recv = Box::pin(reader.recv(pool));
        assert!(poll_once(recv.as_mut()).await.is_pending());
        assert_eq!(stats().buffers, 0);
        writer.send_all("kept").await?;
        wait_until(|| stats().operations == 0).await;
        drop(recv);
        assert_eq!(std::fs::File::from(reader.into_fd()?).read(&mut [0; 8])?, 4);
        Ok(())
    });
}

#[test]
fn half_a_send_is_counted_exactly_and_blocks_further_sends_until_it_is_taken() {
    for dropped in [false, true] {
        with_real_pools(async |pool| {
            let (reader, writer) = pipe()?;
            let send = writer.send_all(patterned(LARGE));
            if dropped {
                assert!(poll_once(pin!(send)).await.is_pending());
            } else {
                assert_eq!(timeout(SHORT, send).await.unwrap_err().kind(), ErrorKind::TimedOut);
            }
            assert!(writer.send_all("x").await.unwrap_err().to_string().contains("take_unsent"));
            let rest = writer.take_unsent().unwrap();
            assert_eq!(writer.bytes_sent() as usize + rest.len(), LARGE);
            assert!(pass(writer, &[rest], &reader, pool).await? == patterned(LARGE));
            Ok(())
        });
    }
}

#[test]
fn a_pipe_without_a_reader_is_an_error_and_not_a_signal() {
    static SIGNALS: AtomicU32 = AtomicU32::new(0);
    extern "C" fn count(_: i32) {
        SIGNALS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only touches an atomic.
    unsafe { signal(Signal::SIGPIPE, SigHandler::Handler(count)) }.unwrap();
    with_real_pools(async |_| {
        let (reader, writer) = pipe()?;
        let mut send = pin!(writer.send_all(patterned(LARGE)));
        assert!(poll_once(send.as_mut()).await.is_pending());
        drop(reader);
        assert_eq!(send.await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        Ok(())
    });
    assert!(!SigSet::thread_get_mask().unwrap().contains(Signal::SIGPIPE));
    raise(Signal::SIGPIPE).unwrap();
    assert_eq!(SIGNALS.load(Ordering::Relaxed), 1, "only the one raised here is delivered");
}

#[test]
fn a_fifo_waits_for_its_first_writer_and_ends_after_it() {
    use std::os::unix::fs::OpenOptionsExt;
    with_real_pools(async |pool| {
        for message in ["", "hello"] {
            let dir = scratch();
            let path = dir.join("fifo");
            nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU)?;
            let fifo =
                std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path)?;
            let reader = PipeReader::from_fd(fifo.into())?;
            let mut first = pin!(reader.recv(pool));
            assert!(poll_once(first.as_mut()).await.is_pending());
            settle().await?;
            assert!(poll_once(first.as_mut()).await.is_pending());
            std::fs::write(&path, message)?;
            assert_eq!(first.await?.as_deref().unwrap_or_default(), message.as_bytes());
            assert!(reader.recv(pool).await?.is_none());
        }
        // A redirected standard input, which never hangs up.
        let null = PipeReader::from_fd(std::fs::File::open("/dev/null")?.into())?;
        assert!(null.recv(pool).await?.is_none());
        Ok(())
    });
}

#[test]
fn a_duplicate_gets_its_mode_back_when_the_last_wrapper_is_dropped() {
    use nix::fcntl::{F_GETFL, fcntl};
    use std::os::fd::{AsFd, AsRawFd};
    let flags = |fd: &dyn AsFd| fcntl(fd.as_fd(), F_GETFL).unwrap();
    let wrap =
        |fd: &dyn AsFd| PipeReader::from_fd(fd.as_fd().try_clone_to_owned().unwrap()).unwrap();
    let (stdin, _writer) = io::pipe().unwrap();
    // The same pipe as another open file, which its owner wants non-blocking.
    let reopened = std::fs::File::open(format!("/proc/self/fd/{}", stdin.as_raw_fd())).unwrap();
    socket2::SockRef::from(&reopened).set_nonblocking(true).unwrap();
    let before = [flags(&stdin), flags(&reopened)];

    let [first, second, other] = [wrap(&stdin), wrap(&stdin), wrap(&reopened)];
    drop(first);
    assert_eq!(flags(&stdin), before[0] | libc::O_NONBLOCK, "the second would block its core");
    drop(second);
    assert_eq!([flags(&stdin), flags(&reopened)], before);
    drop(other);
    assert_eq!([flags(&stdin), flags(&reopened)], before);
}
