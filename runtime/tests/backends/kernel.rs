//! The facts about io_uring that the driver relies on, asked of the kernel directly.

use crate::waiting::{await_readable, full_listener};
use io_uring::types::Fd;
use io_uring::{IoUring, cqueue, opcode, squeue};
use libc::{EAGAIN, EALREADY, ECANCELED, EINVAL, ENOBUFS, ENOENT, EPIPE};
use nix::sys::eventfd::EventFd;
use nix::sys::signal::{SigSet, Signal};
use ringfence_testkit::*;
use socket2::{Domain, SockAddr, Socket, Type};
use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::{ptr, thread};

const POLL_FIRST: u16 = 1;
const GROUP: u16 = 0;

/// What requests point to. It outlives any ring, and nobody reads it.
static mut SCRATCH: [u8; 4096] = [0; _];

/// A ring set up like the driver's.
struct Ring {
    ring: IoUring,
    ids: u64,
    /// Each request's results so far, and whether more will come.
    results: HashMap<u64, (Vec<i32>, bool)>,
}

impl Ring {
    fn push(&mut self, entry: squeue::Entry) -> u64 {
        self.ids += 1;
        // SAFETY: entries point to `SCRATCH`, or to an address that lives until they are submitted.
        unsafe { self.ring.submission().push(&entry.user_data(self.ids)) }.unwrap();
        self.results.insert(self.ids, (Vec::new(), true));
        self.ids
    }

    fn cancel(&mut self, id: u64) -> u64 {
        self.push(opcode::AsyncCancel::new(id).build())
    }

    fn enter(&mut self, wanted: u32) {
        let queued = self.ring.submission().len() as u32;
        let flags = io_uring::EnterFlags::GETEVENTS.bits();
        // SAFETY: it takes no argument.
        let entered = unsafe { self.ring.submitter().enter::<()>(queued, wanted, flags, None) };
        assert!(entered.is_ok() || entered.unwrap_err().kind() == ErrorKind::Interrupted);
        for done in self.ring.completion() {
            let (results, more) = self.results.get_mut(&done.user_data()).unwrap();
            results.push(done.result());
            *more = cqueue::more(done.flags());
        }
    }

    fn is_waiting(&mut self, id: u64) -> bool {
        self.enter(0);
        self.results[&id].1
    }

    /// All the results of a request, once it has ended.
    fn end(&mut self, id: u64) -> Vec<i32> {
        while self.results[&id].1 {
            self.enter(1);
        }
        self.results[&id].0.clone()
    }

    fn run(&mut self, entry: squeue::Entry) -> Vec<i32> {
        let id = self.push(entry);
        self.end(id)
    }

    /// Checks that a request waits, and that a cancel ends it.
    fn assert_parks(&mut self, entry: squeue::Entry) {
        let id = self.push(entry);
        assert!(self.is_waiting(id));
        self.cancel(id);
        assert_eq!(self.end(id), [-ECANCELED]);
    }

    fn provide(&mut self, count: u16, size: i32) {
        let provide = opcode::ProvideBuffers::new(scratch(), size, count, GROUP, 0);
        assert_eq!(self.run(provide.build()), [0]);
    }
}

fn scratch() -> *mut u8 {
    (&raw mut SCRATCH).cast()
}

fn fd(socket: &impl AsRawFd) -> Fd {
    Fd(socket.as_raw_fd())
}

fn recv(socket: &TcpStream) -> opcode::Recv {
    opcode::Recv::new(fd(socket), scratch(), 64)
}

fn deliver(peer: &TcpStream, bytes: &[u8], socket: &TcpStream) {
    (&*peer).write_all(bytes).unwrap();
    await_readable(socket);
}

/// Calls `test` with a ring, a non-blocking socket and its peer.
fn fact(test: impl Fn(&mut Ring, TcpStream, TcpStream)) {
    with_io_uring(|_| {
        let mut builder = IoUring::builder();
        builder.setup_single_issuer().setup_defer_taskrun().setup_taskrun_flag();
        let mut ring = Ring { ring: builder.build(8).unwrap(), ids: 0, results: HashMap::new() };
        let listener = TcpListener::bind(ANY_PORT).unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        socket.set_nonblocking(true).unwrap();
        test(&mut ring, socket, listener.accept().unwrap().0);
    });
}

#[test]
fn requests_wait_on_non_blocking_sockets_until_they_are_cancelled() {
    fact(|ring, socket, _peer| {
        ring.assert_parks(recv(&socket).build());

        let listener = TcpListener::bind(ANY_PORT).unwrap();
        listener.set_nonblocking(true).unwrap();
        let accept = opcode::Accept::new(fd(&listener), ptr::null_mut(), ptr::null_mut());
        ring.assert_parks(accept.flags(libc::SOCK_NONBLOCK).build());

        // A Unix socket, because no late acknowledgement can make room in it.
        let (full, _peer) = std::os::unix::net::UnixStream::pair().unwrap();
        full.set_nonblocking(true).unwrap();
        while (&full).write(&[0; 4096]).is_ok() {}
        ring.assert_parks(opcode::Send::new(fd(&full), scratch(), 4096).build());
    });
}

#[test]
fn a_receive_with_dontwait_does_not_wait() {
    fact(|ring, socket, _peer| {
        assert_eq!(ring.run(recv(&socket).flags(libc::MSG_DONTWAIT).build()), [-EAGAIN]);
    });
}

#[test]
fn a_cancel_can_miss_and_another_then_ends_its_target() {
    fact(|ring, socket, peer| {
        deliver(&peer, b"x", &socket);
        let target = ring.push(recv(&socket).ioprio(POLL_FIRST).build());
        let first = ring.cancel(target);
        assert_eq!(ring.run(recv(&socket).build()), [1], "this takes what woke the target");
        assert_eq!(ring.end(first), [-ENOENT]);
        assert!(ring.is_waiting(target));
        ring.cancel(target);
        assert_eq!(ring.end(target), [-ECANCELED]);
    });
}

#[test]
fn a_cancelled_connect_goes_on_connecting() {
    fact(|ring, _, _| {
        let (address, _listener) = full_listener();
        let address = SockAddr::from(address);
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
        let connect = opcode::Connect::new(fd(&socket), address.as_ptr().cast(), address.len());
        ring.assert_parks(connect.build());
        assert_eq!(socket.connect(&address).unwrap_err().raw_os_error(), Some(EALREADY));
    });
}

#[test]
fn closing_a_socket_does_not_stop_its_receive() {
    fact(|ring, socket, mut peer| {
        let id = ring.push(recv(&socket).build());
        assert!(ring.is_waiting(id));
        drop(socket);
        peer.set_nonblocking(true).unwrap();
        assert_eq!(peer.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        peer.write_all(b"x").unwrap();
        assert_eq!(ring.end(id), [1]);
    });
}

#[test]
fn an_empty_buffer_group_fails_an_idle_receive_unless_it_polls_first() {
    fact(|ring, socket, peer| {
        let select =
            |recv: opcode::Recv| recv.buf_group(GROUP).build().flags(squeue::Flags::BUFFER_SELECT);
        assert_eq!(ring.run(select(recv(&socket))), [-ENOBUFS]);
        let id = ring.push(select(recv(&socket).ioprio(POLL_FIRST)));
        assert!(ring.is_waiting(id));
        deliver(&peer, b"x", &socket);
        assert_eq!(ring.end(id), [-ENOBUFS]);
        assert_eq!(ring.run(recv(&socket).build()), [1], "the byte is still there");
    });
}

#[test]
fn an_uncapped_multishot_receive_takes_every_buffer() {
    fact(|ring, socket, peer| {
        ring.provide(4, 8);
        deliver(&peer, &[0; 100], &socket);
        let results = ring.run(opcode::RecvMulti::new(fd(&socket), GROUP).build());
        assert_eq!(results, [8, 8, 8, 8, -ENOBUFS]);
    });
}

#[test]
fn the_cap_on_a_multishot_receive_holds_exactly_where_the_probe_says() {
    fact(|ring, socket, peer| {
        ring.provide(8, 8);
        deliver(&peer, &[0; 100], &socket);
        let capped = |fd| opcode::RecvMulti::new(fd, GROUP).total_len(16).build();
        let is_known = ring.run(capped(Fd(-1))) == [-libc::EBADF];
        // Where it is known, the last completion is a success.
        assert_eq!(ring.run(capped(fd(&socket))), if is_known { &[8, 8][..] } else { &[-EINVAL] });
    });
}

#[test]
fn a_deferred_ring_flags_its_work_and_does_it_only_when_entered() {
    fact(|ring, socket, peer| {
        let id = ring.push(recv(&socket).build());
        assert!(ring.is_waiting(id) && !ring.ring.submission().taskrun());
        deliver(&peer, b"x", &socket);
        while !ring.ring.submission().taskrun() {
            thread::yield_now();
        }
        assert!(ring.ring.completion().is_empty());
        assert_eq!(socket.peek(&mut [0]).unwrap(), 1);
        assert!(!ring.is_waiting(id));
    });
}

#[test]
fn completions_beyond_the_queue_are_kept() {
    fact(|ring, _, _| {
        let mut ids = Vec::new();
        for _ in 0..100 {
            ids.push(ring.push(opcode::Nop::new().build()));
            ring.ring.submit().unwrap();
        }
        assert!(ring.ring.submission().cq_overflow());
        ids.into_iter().for_each(|id| assert_eq!(ring.end(id), [0]));
    });
}

#[test]
fn a_multishot_poll_fires_at_every_write_to_an_eventfd_that_is_never_read() {
    fact(|ring, _, _| {
        let doorbell = EventFd::new().unwrap();
        let poll = opcode::PollAdd::new(fd(&doorbell), libc::POLLIN as u32).multi(true);
        let id = ring.push(poll.build());
        for rings in 0..3 {
            assert!(ring.is_waiting(id));
            assert_eq!(ring.results[&id].0.len(), rings);
            doorbell.write(1).unwrap();
        }
    });
}

#[test]
fn a_send_to_a_closed_stream_raises_no_signal() {
    // A blocked signal stays pending even though Rust programs ignore this one.
    let pipe = SigSet::from(Signal::SIGPIPE);
    pipe.thread_block().unwrap();
    on_real_backends(async || {
        let (stream, _peer) = pair().await;
        stream.shutdown(Shutdown::Write).await.unwrap();
        assert_eq!(stream.send_all("x").await.unwrap_err().raw_os_error(), Some(EPIPE));
        assert_eq!(stream.send_vectored(["x"]).await.unwrap_err().raw_os_error(), Some(EPIPE));
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        assert!(status.contains("SigPnd:\t0000000000000000"), "{status}");
    });
    pipe.thread_unblock().unwrap();
}
