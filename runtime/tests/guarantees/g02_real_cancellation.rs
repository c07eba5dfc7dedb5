//! G2: cancelling a scope takes its operations out of the kernel.

use crate::support::*;
use ringfence::observe::stats;
use ringfence::task::yield_now;
use ringfence::time::timeout;
use ringfence::{CancelHandle, Reason, scope};
use ringfence_net::TcpListener;
use ringfence_testkit::*;
use std::cell::Cell;
use std::io::{ErrorKind, Read, Write};
use std::pin::pin;
use std::{fs, thread};

const ACCEPT: u8 = 13;
const SEND: u8 = 26;
const RECV: u8 = 27;

/// The opcodes of the requests that the kernel has parked, in all rings of the process.
fn parked_in_the_kernel() -> Vec<u8> {
    let files = fs::read_dir("/proc/self/fdinfo").unwrap();
    let text: String =
        files.filter_map(|file| fs::read_to_string(file.ok()?.path()).ok()).collect();
    assert!(text.contains("PollList:"), "the process has no ring");
    let lines = text.lines().filter_map(|line| line.trim().strip_prefix("op="));
    let opcodes = lines.map(|line| line.split(',').next().unwrap().parse().unwrap());
    let mut parked: Vec<_> = opcodes.filter(|op| [ACCEPT, SEND, RECV].contains(op)).collect();
    parked.sort_unstable();
    parked
}

#[test]
fn the_kernel_lists_the_requests_before_the_deadline_and_none_when_the_scope_returns() {
    let test = async || {
        let (client, _server) = narrow_pair().await;
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let seen = Cell::new(false);
        // A stalled machine can miss a deadline before it has looked. Then it gets a longer one.
        for doublings in 2..14 {
            let request = scope("request").timeout(SHORT * (1 << doublings)).fail_fast(async |s| {
                s.spawn("accept", listener.accept());
                s.spawn("recv", client.recv(s.pool()));
                s.spawn("send", client.send_all(vec![0; TOO_MUCH]));
                // The accept waits in epoll, where the kernel holds nothing for it.
                while parked_in_the_kernel() != [SEND, RECV] {
                    yield_now().await?;
                }
                seen.set(true);
                Ok(())
            });
            assert_eq!(cancellation(request.await), (Reason::Deadline, "request"));
            assert_eq!(parked_in_the_kernel(), [0; 0]);
            drop(client.take_unsent());
            if seen.get() {
                return;
            }
        }
        panic!("the kernel never listed the requests");
    };
    in_own_process(|| with_io_uring(|builder| run(&builder, test())));
}

#[test]
fn operations_are_cancelled_though_nothing_polls_the_scope() {
    on_every_backend(async || {
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let mut unpolled = pin!(scope("unpolled").timeout(SHORT).fail_fast(async |s| {
            s.spawn("nested", timeout(LONG, listener.accept()));
            Ok(())
        }));
        assert!(poll_once(unpolled.as_mut()).await.is_pending());
        assert_eq!(stats().operations, 1);
        wait_until(|| stats().operations == 0).await;
        assert_eq!(cancellation(unpolled.await), (Reason::Deadline, "unpolled"));
    });
}

#[test]
fn five_thousand_reads_on_a_ring_of_eight_are_cancelled_in_one_poll() {
    const READS: usize = 5_000;
    let test = async || {
        let sockets = idle_sockets(READS);
        let reads = job(async |s, cancel| {
            sockets.iter().for_each(|(_, socket)| drop(s.spawn("read", socket.recv(s.pool()))));
            wait_until(|| stats().operations == READS).await;
            yield_now().await?;
            Ok(cancel())
        });
        assert_eq!(reads.await.unwrap_err().after_cancel().len(), READS);
        assert_eq!((stats().operations, stats().cancels_won), (0, READS as u64));
    };
    with_descriptors(2 * READS, || {
        with_real_backends(|builder| run(&builder.queue_sizes(8, 8), test()))
    });
}

#[test]
fn ten_thousand_completions_through_a_queue_of_eight_each_arrive_once() {
    const SOCKETS: usize = 5_000;
    let test = async || {
        let (sockets, done) = (idle_sockets(SOCKETS), Cell::new(0));
        let all = job(async |s, _| {
            for (index, (_, socket)) in sockets.iter().enumerate() {
                let (done, pool) = (&done, s.pool());
                s.spawn("read", async move {
                    assert_eq!(*socket.recv(pool).await?.unwrap(), index.to_le_bytes());
                    Ok(done.update(|count| count + 1))
                });
            }
            wait_until(|| stats().operations == SOCKETS).await;
            yield_now().await?;
            for (index, (peer, socket)) in sockets.iter().enumerate() {
                { peer }.write_all(&index.to_le_bytes())?;
                s.spawn("send", socket.send_all("once"));
            }
            Ok(())
        });
        all.await.unwrap();
        assert_eq!(done.get(), SOCKETS);
        for (mut peer, socket) in sockets {
            drop(socket);
            assert_eq!(std::io::read_to_string(&mut peer).unwrap(), "once");
        }
    };
    with_descriptors(2 * SOCKETS, || {
        with_real_backends(|builder| run(&builder.queue_sizes(4, 8), test()))
    });
}

fn idle_sockets(count: usize) -> Vec<(std::os::unix::net::UnixStream, ringfence::io::Socket)> {
    let pairs = (0..count).map(|_| std::os::unix::net::UnixStream::pair().unwrap());
    pairs.map(|(peer, own)| (peer, ringfence::io::Socket::from_fd(own.into()).unwrap())).collect()
}

/// Runs `test` in a process of its own, which may open `count` more descriptors.
fn with_descriptors(count: usize, test: impl FnOnce()) {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    in_own_process(|| {
        let (_, hard) = getrlimit(RLIMIT_NOFILE).unwrap();
        if hard < count as u64 + 100 {
            return skip("the hard limit on descriptors is too low");
        }
        setrlimit(RLIMIT_NOFILE, hard, hard).unwrap();
        test();
    });
}

#[test]
fn a_silent_client_sees_the_end_while_the_runtime_stays_idle() {
    on_real_backends(async || {
        let (mut client, server) = pair_with_std().await;
        let (tell, told) = futures_channel::oneshot::channel();
        thread::spawn(move || tell.send(client.read(&mut [0]).map_err(|error| error.kind())));
        with_pool(async |pool| {
            let error = timeout(SHORT, server.recv(pool)).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            drop(server);
            assert_eq!(told.await.unwrap(), Ok(0));
            Ok(())
        })
        .await;
    });
}

#[test]
fn dropping_a_stream_cancels_its_standing_receive_so_that_it_closes() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        with_pool(async |pool| {
            client.send_all("x").await?;
            server.recv(pool).await?;
            drop(server);
            assert!(client.recv(pool).await?.is_none());
            Ok(())
        })
        .await;
    });
}

#[test]
fn a_handle_cancels_from_another_thread_while_the_core_sleeps() {
    on_real_backends(async || {
        let (handle, listener) = (CancelHandle::new(), TcpListener::bind(ANY_PORT).unwrap());
        let server = scope("server").cancel_on(&handle).fail_fast(async |s| {
            s.spawn("accept", listener.accept());
            yield_now().await?;
            let handle = handle.clone();
            thread::spawn(move || handle.cancel_with(Reason::Shutdown));
            Ok(())
        });
        assert_eq!(cancellation(server.await), (Reason::Shutdown, "server"));
        assert_eq!(stats().operations, 0);
    });
}

#[test]
fn cancelling_a_task_stops_its_operation_and_no_other() {
    on_every_backend(async || {
        let (client, server) = pair().await;
        let one = job(async |s, _| {
            let cancelled = s.spawn("cancelled", client.recv(s.pool()));
            let spared = s.spawn("spared", server.read_exact(s.pool(), 1));
            wait_until(|| stats().operations == 2).await;
            cancelled.cancel();
            assert_eq!(cancellation(cancelled.await), (Reason::Request, "job"));
            assert_eq!(stats().operations, 1);
            client.send_all("x").await?;
            Ok(spared.await?.to_vec())
        });
        assert_eq!(one.await.unwrap(), b"x");
    });
}
