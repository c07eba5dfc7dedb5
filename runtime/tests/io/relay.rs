//! `Socket::relay_to`, above all where it changes between copying and splicing.

use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use ringfence::io::{Socket, progress_timeout};
use ringfence::task::yield_now;
use ringfence::{CancelHandle, scope};
use ringfence_net::{TcpOptions, TcpStream, UnixStream};
use ringfence_testkit::*;
use socket2::SockRef;
use std::cell::Cell;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{self, Shutdown};
use std::os::fd::AsRawFd;
use std::pin::{Pin, pin};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

/// Enough to be still splicing after the first bytes have been copied.
const BACKLOG: usize = 150_000;

/// A connection whose first end has received [`BACKLOG`] bytes, and the peer that sent them.
async fn backlogged() -> (TcpStream, net::TcpStream) {
    let listener = TcpOptions::new().recv_buffer_size(200_000).bind(ANY_PORT).unwrap();
    let mut peer = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    SockRef::from(&peer).set_send_buffer_size(200_000).unwrap();
    peer.write_all(&patterned(BACKLOG)).unwrap();
    let stream = listener.accept().await.unwrap().0;
    let view = net::TcpStream::from(stream.as_ref().fd().unwrap().try_clone_to_owned().unwrap());
    wait_until(|| view.peek(&mut vec![0; BACKLOG]).is_ok_and(|count| count == BACKLOG)).await;
    (stream, peer)
}

fn reset(peer: net::TcpStream) {
    SockRef::from(&peer).set_linger(Some(Duration::ZERO)).unwrap();
}

/// Relays a backlog, and calls `mishap` between the first send and the first splice.
async fn relay_with(from: &TcpStream, to: &TcpStream, mishap: impl FnOnce()) -> io::Result<()> {
    let mut mishap = Some(mishap);
    let on_progress = || mishap.take_if(|_| to.bytes_sent() > 0).into_iter().for_each(|it| it());
    with_pool(async |pool| Ok(from.as_ref().relay_to(to.as_ref(), pool, on_progress).await)).await
}

/// Relays all that `from` receives, and returns what `reader` gets.
async fn relay_all(from: &Socket, to: &Socket, reader: &impl AsRef<Socket>) -> Vec<u8> {
    let relayed = scope("relay").fail_fast(async |s| {
        s.spawn("relay", from.relay_to(to, s.pool(), || {}));
        recv_to_end(reader, s.pool()).await
    });
    relayed.await.unwrap()
}

/// Sends runs of large and of small messages through a relay, each after the one before has come.
async fn mixed_traffic<S: AsRef<Socket>>((writer, from): (S, S), (to, reader): (S, S)) {
    let [writer, from, to, reader] = [&writer, &from, &to, &reader].map(S::as_ref);
    let sizes = [700_000, 1, 2, 3, 4, 5, 6, 65_536, 65_537, 300_000, 16_384, 9, 1 << 20];
    let (all, reported) = (patterned(5 + sizes.iter().sum::<usize>()), Cell::new(0));
    let exchange = scope("exchange").fail_fast(async |s| {
        from.unread(&all[..5]);
        let on_progress = || {
            let unreported = to.bytes_sent() - reported.replace(to.bytes_sent());
            assert!(unreported <= 256 * 1024, "{unreported} bytes went out in silence");
        };
        s.spawn("relay", from.relay_to(to, s.pool(), on_progress));
        assert_eq!(*reader.read_exact(s.pool(), 5).await?, all[..5]);
        let mut rest = &all[5..];
        for size in sizes {
            let message = rest.split_off(..size).unwrap();
            s.spawn("write", writer.send_all(message.to_vec()));
            assert!(*reader.read_exact(s.pool(), size).await? == *message, "{size} bytes");
        }
        writer.shutdown(Shutdown::Write).await?;
        Ok::<_, io::Error>(reader.recv(s.pool()).await?.is_none())
    });
    assert!(exchange.await.unwrap(), "the end is passed on");
    assert_eq!([to.bytes_sent(), reported.get()], [all.len() as u64; 2]);
    assert!(!from.was_interrupted() && !to.was_interrupted());
}

#[test]
fn large_and_small_messages_keep_their_order_and_are_counted() {
    on_every_backend(async || {
        mixed_traffic(pair().await, pair().await).await;
        mixed_traffic(pair().await, narrow_pair().await).await;
    });
    on_real_backends(async || {
        mixed_traffic(UnixStream::pair().unwrap(), UnixStream::pair().unwrap()).await;
    });
}

#[test]
fn bulk_is_spliced_and_the_small_messages_after_it_are_not() {
    let splices = AtomicU32::new(0);
    let count = |_| {
        splices.fetch_add(1, SeqCst);
        None
    };
    let test = async || {
        let ((from, mut writer), (to, reader)) = (backlogged().await, pair().await);
        let exchange = scope("exchange").fail_fast(async |s| {
            s.spawn("relay", from.as_ref().relay_to(to.as_ref(), s.pool(), || {}));
            reader.read_exact(s.pool(), BACKLOG).await?;
            assert!(splices.swap(0, SeqCst) >= 2);
            for _ in 0..100 {
                writer.write_all(b"x")?;
                reader.read_exact(s.pool(), 1).await?;
            }
            writer.shutdown(Shutdown::Write)
        });
        exchange.await.unwrap();
        // Four small steps end the splicing, and each is two calls.
        assert!(splices.swap(0, SeqCst) <= 8);
    };
    intercept(&[libc::SYS_splice], count, || on_real_backends(test));
}

/// The counts of splices rely on this.
#[test]
fn a_call_that_is_interrupted_while_it_is_judged_counts_once() {
    extern "C" fn ignore(_: libc::c_int) {}
    in_own_process(|| {
        // SAFETY: the handler does nothing.
        unsafe { signal(Signal::SIGUSR1, SigHandler::Handler(ignore)) }.unwrap();
        let (subject, mut calls) = (std::sync::OnceLock::new(), 0);
        let interrupt = |_| {
            calls += 1;
            if calls == 1 {
                // SAFETY: the thread waits for this answer, so it is alive.
                unsafe { libc::pthread_kill(*subject.get().unwrap(), libc::SIGUSR1) };
                // A wait that the signal has ended does not see the answer unless that is quicker.
                (0..100).for_each(|_| thread::yield_now());
            }
            None
        };
        intercept(&[libc::SYS_pipe2], interrupt, || {
            // SAFETY: it has no preconditions.
            subject.set(unsafe { libc::pthread_self() }).unwrap();
            io::pipe().unwrap();
        });
        assert_eq!(calls, 1);
    });
}

#[test]
fn it_copies_when_a_pipe_or_a_splice_is_refused() {
    use libc::{EINVAL, EMFILE, ENOSYS, EPERM, SYS_fcntl, SYS_pipe2, SYS_splice};
    // With one call let through, the refusal finds bytes in the pipe.
    let refusals = [
        (SYS_pipe2, EMFILE, 0),
        (SYS_fcntl, EPERM, 0),
        (SYS_splice, ENOSYS, 0),
        (SYS_splice, EINVAL, 1),
    ];
    for (call, error, allowed) in refusals {
        let (relaying, calls) = (AtomicBool::new(false), AtomicU32::new(0));
        let judge =
            |_| (relaying.load(SeqCst) && calls.fetch_add(1, SeqCst) >= allowed).then_some(error);
        let test = async || {
            let ((from, _), (to, reader)) = (backlogged().await, pair().await);
            relaying.store(true, SeqCst);
            assert!(relay_all(from.as_ref(), to.as_ref(), &reader).await == patterned(BACKLOG));
            relaying.store(false, SeqCst);
            assert_eq!(to.bytes_sent(), BACKLOG as u64);
            assert!((allowed + 1..50).contains(&calls.swap(0, SeqCst)), "call {call}");
        };
        intercept(&[call], judge, || on_real_backends(test));
    }
}

#[test]
fn relays_share_one_pipe_and_idle_ones_have_none() {
    let test = async || {
        let mut streams = Vec::new();
        for _ in 0..8 {
            streams.push((backlogged().await, pair().await));
        }
        let (before, most) = (open_descriptors(), Cell::new(0));
        let exchange = scope("exchange").fail_fast(async |s| {
            for ((from, _), (to, _)) in &streams {
                let look = || most.set(most.get().max(open_descriptors()));
                s.spawn_background("relay", from.as_ref().relay_to(to.as_ref(), s.pool(), look));
            }
            for (_, (_, reader)) in &streams {
                assert!(*reader.read_exact(s.pool(), BACKLOG).await? == patterned(BACKLOG));
            }
            wait_until(|| open_descriptors() == before).await;
            io::Result::Ok(())
        });
        exchange.await.unwrap();
        assert_eq!(most.get(), before + 2);
    };
    in_own_process(|| on_real_backends(test));
}

#[test]
fn a_send_from_elsewhere_is_not_split() {
    on_real_backends(async || {
        let ((from, _), (to, reader)) = (backlogged().await, narrow_pair().await);
        let exchange = scope("exchange").fail_fast(async |s| {
            let mut relay = pin!(from.as_ref().relay_to(to.as_ref(), s.pool(), || {}));
            let received = s.spawn("reader", recv_to_end(&reader, s.pool()));
            until_first_send(relay.as_mut(), &to).await?;
            let mut other = Box::pin(to.send_all(vec![0xFF; TOO_MUCH]));
            assert!(poll_once(other.as_mut()).await.is_pending());
            s.spawn("other", other);
            relay.await?;
            io::Result::Ok(received.await?)
        });
        let mut received = exchange.await.unwrap();
        let start = received.windows(64).position(|run| run == [0xFF; 64]).unwrap();
        assert!(received.drain(start..start + TOO_MUCH).all(|byte| byte == 0xFF));
        assert!(received == patterned(BACKLOG));
    });
}

/// Polls a relay of a backlog until it has copied once, and so waits to splice.
async fn until_first_send(mut relay: Pin<&mut impl Future>, to: &TcpStream) -> io::Result<()> {
    loop {
        let has_sent = to.bytes_sent() > 0;
        assert!(poll_once(relay.as_mut()).await.is_pending());
        if has_sent {
            return Ok(());
        }
        yield_now().await?;
    }
}

#[test]
fn stopping_a_splice_loses_nothing_and_sends_no_more() {
    on_real_backends(async || {
        let ((from, _), (to, reader)) = (backlogged().await, pair().await);
        let stopped = scope("stopped").fail_fast(async |s| {
            let relay = pin!(from.as_ref().relay_to(to.as_ref(), s.pool(), || {}));
            until_first_send(relay, &to).await?;
            Ok::<_, io::Error>(to.bytes_sent())
        });
        assert_eq!(stopped.await.unwrap(), to.bytes_sent());
        assert!(to.bytes_sent() < BACKLOG as u64 && from.was_interrupted());
        assert!(relay_all(from.as_ref(), to.as_ref(), &reader).await == patterned(BACKLOG));
    });
}

#[test]
fn a_relay_that_is_stopped_at_any_poll_loses_nothing() {
    let test = async |polls: usize, cancel: bool, ahead: usize| {
        let ((writer, from), (to, reader)) = (pair().await, narrow_pair().await);
        let all = patterned(3000);
        from.unread(&all[..1000]);
        writer.send_all(all[1000..].to_vec()).await.unwrap();
        drop(writer);
        with_pool(async |pool| {
            // A send from elsewhere, which the relay has to wait behind.
            let mut other = Box::pin(to.send_all(vec![0xFF; ahead]));
            let other = poll_once(other.as_mut()).await.is_pending().then_some(other);
            let handle = CancelHandle::new();
            let stopped = scope("stopped").cancel_on(&handle).fail_fast(async |s| {
                let (calls, from, to) = (Cell::new(0), from.as_ref(), to.as_ref());
                let on_progress = || {
                    if cancel && calls.replace(calls.get() + 1) == polls {
                        handle.cancel();
                    }
                };
                let mut relay = pin!(from.relay_to(to, s.pool(), on_progress));
                for _ in 0..=polls {
                    if poll_once(relay.as_mut()).await.is_ready() {
                        break;
                    }
                    yield_now().await?;
                }
                io::Result::Ok(())
            });
            let _ = stopped.await;
            let received = scope("drain").fail_fast(async |s| {
                s.spawn("other", async {
                    if let Some(other) = other {
                        other.await?;
                    }
                    to.shutdown(Shutdown::Write).await
                });
                recv_to_end(&reader, pool).await
            });
            let mut kept = received.await?.split_off(ahead);
            kept.extend(to.take_unsent().unwrap_or_default());
            kept.extend(recv_to_end(&from, pool).await?);
            assert!(kept == all, "{} bytes after {polls} polls, {cancel}, {ahead}", kept.len());
            Ok(())
        })
        .await;
    };
    on_every_backend(async || {
        for (polls, cancel) in (0..4).flat_map(|polls| [(polls, false), (polls, true)]) {
            test(polls, cancel, 0).await;
            test(polls, cancel, 100_000).await;
        }
    });
}

#[test]
fn a_source_comes_apart_right_after_its_splice_is_dropped() {
    on_real_backends(async || {
        let ((from, _), (to, _reader)) = (backlogged().await, pair().await);
        let (parts, sent) = with_pool(async |pool| {
            until_first_send(pin!(from.as_ref().relay_to(to.as_ref(), pool, || {})), &to).await?;
            Ok((from.into_std().await?, to.bytes_sent() as usize))
        })
        .await;
        let (mut stream, mut rest) = parts;
        stream.read_to_end(&mut rest).unwrap();
        assert!(rest == patterned(BACKLOG)[sent..]);
    });
}

#[test]
fn a_receiver_that_stalls_leaves_the_rest_in_the_kernel() {
    on_real_backends(async || {
        let ((writer, from), (to, reader)) = (pair().await, narrow_pair().await);
        let all = patterned(4 * TOO_MUCH);
        let exchange = scope("exchange").fail_fast(async |s| {
            s.spawn("writer", async {
                writer.send_all(all.clone()).await?;
                writer.shutdown(Shutdown::Write).await
            });
            let relay = from.as_ref().relay_to(to.as_ref(), s.pool(), || {});
            progress_timeout(SHORT * 20, || to.bytes_sent(), relay).await.unwrap_err();
            to.shutdown(Shutdown::Write).await?;
            let sent = recv_to_end(&reader, s.pool()).await?;
            assert!(sent == all[..to.bytes_sent() as usize]);
            let (unsent, rest) = (to.take_unsent().unwrap(), recv_to_end(&from, s.pool()).await?);
            assert!(unsent.len() <= 256 * 1024 && [sent, unsent, rest].concat() == all);
            Ok(())
        });
        exchange.await.unwrap();
    });
}

#[test]
fn a_reset_that_a_splice_finds_never_turns_into_a_clean_end() {
    on_real_backends(async || {
        for of_the_source in [true, false] {
            let ((from, writer), (reader, to)) = (backlogged().await, pair_with_std().await);
            SockRef::from(&to.as_ref().fd().unwrap()).set_send_buffer_size(200_000).unwrap();
            let (broken, peer, _other) =
                if of_the_source { (&from, writer, reader) } else { (&to, reader, writer) };
            let error = relay_with(&from, &to, || reset(peer)).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
            let again = with_pool(async |pool| Ok(broken.recv(pool).await.map(drop))).await;
            assert_eq!(again.unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
    });
}

#[test]
fn a_closed_destination_is_an_error_and_not_a_signal() {
    let test = async || {
        let ((from, _writer), (to, _reader)) = (backlogged().await, pair().await);
        let close = || SockRef::from(&to.as_ref().fd().unwrap()).shutdown(Shutdown::Write).unwrap();
        assert_eq!(relay_with(&from, &to, close).await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert!(!SigSet::thread_get_mask().unwrap().contains(Signal::SIGPIPE));
    };
    in_own_process(|| {
        // SAFETY: no handler is installed.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
        on_real_backends(test);
    });
}

/// A splice that meets a reset half-way uses up the error and returns its count. The next one gets
/// `EPIPE` and a signal, as after a clean end.
#[test]
fn a_reset_that_a_short_splice_hides_is_still_a_reset() {
    let (ends, splices) = (Mutex::new(None), AtomicU32::new(0));
    // The first call fills the pipe, and the second sends a part of that.
    let judge = |_| {
        if splices.fetch_add(1, SeqCst) == 2 {
            let (reader, to): (_, net::TcpStream) = ends.lock().unwrap().take()?;
            reset(reader);
            let mut hung_up = libc::pollfd { fd: to.as_raw_fd(), events: 0, revents: 0 };
            // SAFETY: it points to one `pollfd`.
            unsafe { libc::poll(&mut hung_up, 1, LONG.as_millis() as i32) };
            assert_eq!(to.take_error().unwrap().unwrap().kind(), ErrorKind::ConnectionReset);
        }
        None
    };
    let test = async || {
        let ((from, _), listener) = (backlogged().await, net::TcpListener::bind(ANY_PORT).unwrap());
        SockRef::from(&listener).set_recv_buffer_size(8192).unwrap();
        let to = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        SockRef::from(&to).set_send_buffer_size(200_000).unwrap();
        let mut both = Some((listener.accept().unwrap().0, to.try_clone().unwrap()));
        let (to, copied) = (Socket::from_fd(to.into()).unwrap(), Cell::new(0));
        // After the first send, leaves room for some of a step but not for all.
        let narrow = || {
            let Some((mut reader, view)) = both.take_if(|_| to.bytes_sent() > 0) else { return };
            copied.set(to.bytes_sent());
            reader.read_exact(&mut vec![0; to.bytes_sent() as usize]).unwrap();
            SockRef::from(&view).set_send_buffer_size(16_384).unwrap();
            *ends.lock().unwrap() = Some((reader, view));
        };
        with_pool(async |pool| {
            let error = from.as_ref().relay_to(&to, pool, narrow).await.unwrap_err();
            assert_eq!((error.kind(), splices.swap(0, SeqCst)), (ErrorKind::ConnectionReset, 3));
            assert_eq!(to.recv(pool).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
            assert!(to.bytes_sent() > copied.get());
            let rest = recv_to_end(&from, pool).await?;
            assert!(rest == patterned(BACKLOG)[to.bytes_sent() as usize..]);
            Ok(())
        })
        .await;
    };
    in_own_process(|| {
        // SAFETY: no handler is installed.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
        // A thread each: a ring that is closing interrupts its thread, whose call then counts twice.
        with_real_backends(|builder| {
            intercept(&[libc::SYS_splice], judge, || run(&builder, test()));
        });
    });
}

#[test]
fn the_destructor_of_a_thread_local_can_relay() {
    fn relay() {
        on_real_backends(async || {
            let ((from, _), (to, reader)) = (backlogged().await, pair().await);
            assert!(relay_all(from.as_ref(), to.as_ref(), &reader).await == patterned(BACKLOG));
        });
    }
    struct Last;
    impl Drop for Last {
        fn drop(&mut self) {
            relay();
        }
    }
    thread_local!(static LAST: Last = const { Last });
    // Thread-locals are destroyed in the reverse order of their first use.
    in_own_process(|| thread::spawn(|| LAST.with(|_| relay())).join().unwrap());
}

/// At TCP's urgent mark a socket is readable, and a splice moves nothing.
#[test]
fn urgent_data_does_not_hold_up_the_stream() {
    on_real_backends(async || {
        let ((from, mut writer), (to, reader)) = (backlogged().await, pair().await);
        SockRef::from(&writer).send_out_of_band(b"!").unwrap();
        writer.write_all(b"after").unwrap();
        drop(writer);
        let received = relay_all(from.as_ref(), to.as_ref(), &reader).await;
        assert!(received == [&patterned(BACKLOG)[..], b"after"].concat());
    });
}

#[test]
fn what_has_piled_up_is_gathered_only_as_far_as_the_pool_allows() {
    on_every_backend(async || {
        for (limit, expected) in [(1, [1, 3, 6]), (3, [6, 6, 6])] {
            let ((writer, from), (to, _reader)) = (pair().await, pair().await);
            ["ccc", "bb", "a"].iter().for_each(|part| from.unread(part.as_bytes()));
            writer.shutdown(Shutdown::Write).await.unwrap();
            let mut sent = Vec::new();
            let relayed = scope("relay").buffer_limit(limit).fail_fast(async |s| {
                from.as_ref().relay_to(to.as_ref(), s.pool(), || sent.push(to.bytes_sent())).await
            });
            relayed.await.unwrap();
            sent.retain(|&count| count > 0);
            sent.dedup();
            sent.resize(3, 6);
            assert_eq!(sent, expected);
        }
    });
}
