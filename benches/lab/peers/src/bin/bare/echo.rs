//! The cheapest echo known for small messages: multishot receives into a shared ring of buffers,
//! direct descriptors, and idle deadlines that one periodic timer sweeps.

use std::collections::VecDeque;
use std::io;
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use io_uring::types::{Fd, Fixed, Timespec};
use io_uring::{cqueue, opcode, squeue};
use lab::ring::{Buffers, Filled, Ring};
use lab::server::{self, BUFFER, Flags};

const BUFFERS: u16 = 256;
const MAX_CONNECTIONS: u64 = 16_384;
const SWEEPS_PER_TIMEOUT: u32 = 8;

// A request's `user_data` is one of these, with its connection's slot in the low half.
const ACCEPT: u64 = 1 << 32;
const RECEIVE: u64 = 2 << 32;
const SEND: u64 = 3 << 32;
const SWEEP: u64 = 4 << 32;
const IGNORE: u64 = 5 << 32;

#[derive(Clone, Copy, PartialEq)]
enum Reading {
    /// A receive is in the kernel, or waits in `Server::starved`.
    Armed,
    /// The receive ended early, and starts again when the queue has been sent.
    Paused,
    Ended,
}

struct Connection {
    reading: Reading,
    /// Only one send is in flight, which keeps the bytes in order.
    sending: Option<Filled>,
    sent: usize,
    queue: VecDeque<Filled>,
    active_at: Instant,
}

struct Server {
    ring: Ring,
    buffers: Buffers,
    listener: TcpListener,
    /// By the slot of their direct descriptor.
    connections: Vec<Connection>,
    /// Connections whose receive found no buffer.
    starved: Vec<u32>,
    recycled: bool,
    idle_timeout: Duration,
    sweep_period: &'static Timespec,
    now: Instant,
}

pub fn serve(flags: Flags, descriptor_limit: u64) -> Result<()> {
    let ring = Ring::new()?;
    ring.submitter().register_files_sparse(descriptor_limit.min(MAX_CONNECTIONS) as u32)?;
    let mut server = Server {
        buffers: Buffers::register(&ring, BUFFERS, BUFFER)?,
        ring,
        listener: server::listen(flags.listen)?,
        connections: Vec::new(),
        starved: Vec::new(),
        recycled: false,
        idle_timeout: flags.idle_timeout,
        sweep_period: Box::leak(Box::new((flags.idle_timeout / SWEEPS_PER_TIMEOUT).into())),
        now: Instant::now(),
    };
    server.accept()?;
    server.sweep()?;
    loop {
        server.turn()?;
    }
}

impl Server {
    fn turn(&mut self) -> Result<()> {
        self.ring.enter(1, None)?;
        self.now = Instant::now();
        while let Some(completion) = self.ring.pop() {
            let slot = completion.user_data() as u32;
            match completion.user_data() - u64::from(slot) {
                ACCEPT => self.accepted(&completion)?,
                RECEIVE => self.received(slot, &completion)?,
                SEND => self.sent(slot, completion.result())?,
                SWEEP => self.sweep()?,
                _ => {}
            }
        }
        if !self.starved.is_empty() && std::mem::take(&mut self.recycled) {
            std::mem::take(&mut self.starved)
                .into_iter()
                .try_for_each(|slot| self.receive(slot))?;
        }
        Ok(())
    }

    fn accepted(&mut self, completion: &cqueue::Entry) -> Result<()> {
        let result = completion.result();
        let slot = u32::try_from(result).with_context(|| format!("accept gave {result}"))?;
        let unused = || Connection {
            reading: Reading::Ended,
            sending: None,
            sent: 0,
            queue: VecDeque::new(),
            active_at: self.now,
        };
        self.connections.resize_with(self.connections.len().max(slot as usize + 1), unused);
        self.connections[slot as usize].active_at = self.now;
        self.receive(slot)?;
        if !cqueue::more(completion.flags()) {
            self.accept()?;
        }
        Ok(())
    }

    fn received(&mut self, slot: u32, completion: &cqueue::Entry) -> io::Result<()> {
        let connection = &mut self.connections[slot as usize];
        if completion.result() == -libc::ENOBUFS {
            self.starved.push(slot);
            return Ok(());
        } else if completion.result() <= 0 {
            connection.reading = Reading::Ended;
        } else if !cqueue::more(completion.flags()) {
            connection.reading = Reading::Paused;
        }
        connection.active_at = self.now;
        // SAFETY: the completion was popped from this ring just now.
        let filled = unsafe { self.buffers.take(completion) };
        if connection.sending.is_some() {
            connection.queue.extend(filled);
            return Ok(());
        }
        connection.sending = filled;
        self.advance(slot)
    }

    fn sent(&mut self, slot: u32, result: i32) -> io::Result<()> {
        let connection = &mut self.connections[slot as usize];
        // A failed send drops its buffer. The receive sees the same error, and ends.
        connection.sent += usize::try_from(result).unwrap_or(BUFFER);
        let sent = connection.sent;
        if let Some(filled) = connection.sending.take_if(|filled| sent >= filled.bytes().len()) {
            connection.sent = 0;
            connection.sending = connection.queue.pop_front();
            self.buffers.recycle(filled);
            self.recycled = true;
        }
        self.advance(slot)
    }

    /// Starts the next step of a connection that has no send in flight.
    fn advance(&mut self, slot: u32) -> io::Result<()> {
        let connection = &self.connections[slot as usize];
        match (&connection.sending, connection.reading) {
            (Some(filled), _) => {
                let rest = &filled.bytes()[connection.sent..];
                let send = opcode::Send::new(Fixed(slot), rest.as_ptr(), rest.len() as u32);
                self.push(send.flags(libc::MSG_NOSIGNAL).build(), SEND | u64::from(slot))
            }
            (None, Reading::Armed) => Ok(()),
            (None, Reading::Paused) => self.receive(slot),
            (None, Reading::Ended) => self.push(opcode::Close::new(Fixed(slot)).build(), IGNORE),
        }
    }

    fn accept(&mut self) -> io::Result<()> {
        let accept = opcode::AcceptMulti::new(Fd(self.listener.as_raw_fd()));
        self.push(accept.allocate_file_index(true).build(), ACCEPT)
    }

    fn receive(&mut self, slot: u32) -> io::Result<()> {
        self.connections[slot as usize].reading = Reading::Armed;
        let receive = opcode::RecvMulti::new(Fixed(slot), Buffers::GROUP);
        self.push(receive.build(), RECEIVE | u64::from(slot))
    }

    fn sweep(&mut self) -> io::Result<()> {
        for slot in 0..self.connections.len() {
            let Connection { reading, active_at, .. } = self.connections[slot];
            if reading == Reading::Armed && self.now - active_at >= self.idle_timeout {
                self.push(opcode::AsyncCancel::new(RECEIVE | slot as u64).build(), IGNORE)?;
            }
        }
        self.push(opcode::Timeout::new(self.sweep_period).build(), SWEEP)
    }

    fn push(&mut self, request: squeue::Entry, user_data: u64) -> io::Result<()> {
        // SAFETY: this server's requests point only to `sweep_period`, which is `'static`, and to
        // a buffer in `Connection::sending`, which stays there until its send completes.
        unsafe { self.ring.push(&request.user_data(user_data)) }
    }
}
