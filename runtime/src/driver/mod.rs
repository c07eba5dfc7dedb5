//! The one seam between the runtime and the kernel.
//!
//! The [`Dispatcher`] holds what all backends have in common: batching, repeating a cancel that
//! missed, continuing a short send, and recovering from an empty buffer ring. A [`Backend`] only
//! starts, cancels and completes [`Request`]s.
//!
//! # Rules
//! Unsafe blocks cite these by number.
//!
//! 1. A request owns all that the kernel may touch for it, and those parts are on the heap.
//! 2. A request stays in the table, untouched, from [`Backend::start`] until the backend reports
//!    its final completion. If that cannot be awaited, the table and the backend are leaked.
//! 3. A request holds its descriptor open, so a number is never reused under an operation. The
//!    kernel holds nothing for one that [waits in epoll](Request::ring_route), which looks the
//!    number up at each attempt, so its descriptor may be [released](SharedFd::release) under it.
//! 4. No request is dropped inside the driver, because dropping one can run user code. It leaves
//!    in a [`Completion`].
//!
//! # What the kernel demands
//! | The kernel | So the driver |
//! |---|---|
//! | A cancel can miss a target that goes on waiting | sends it again while the target lives, after 1 ms and then doubling to 128 ms |
//! | Only the target's last completion says what happened | ignores the answer to the cancel |
//! | Cancelling in bulk, or oldest first, is quadratic | cancels by id, newest first, 128 a turn |
//! | An enter runs only about 20 deferred completions | waits for a whole batch of cancels, or the late ones would look missed |
//! | Closing stops nothing, and descriptor numbers are reused | closes only after the last request has ended |
//! | Two sends on a full socket can interleave | is given one at a time, and continues a short one itself |
//! | One multishot receive can empty the buffer ring | caps it at 64 KiB, and answers an empty ring with a private buffer |
//! | A multishot accept has no back-pressure | waits for one connection, and takes those behind it with `accept4` as they are asked for |
//! | A request keeps its file open past `close`, and past the death of the process | lets listeners and `Descriptor`s wait in an epoll instance, which holds no file. Those close when they are dropped |
//! | A worker thread lets go of a file only after it has posted the completion | links a no-op to each file call that may go to a worker, and waits for that too |
//! | A zero-copy send lets a stalled peer hold the buffer; `IORING_OP_SPLICE` and `IORING_OP_SHUTDOWN` take a worker thread | uses none of them; a relay calls `splice(2)` itself, without blocking (`io/socket/splice.rs`) |
//! | Buffers are written even after the ring is closed | drains first, and leaks what it cannot drain |

mod backlog;
pub(crate) mod choice;
mod clock;
pub(crate) mod datagram;
mod direct;
mod doorbell;
mod epoll;
pub(crate) mod file;
#[cfg(feature = "tokio")]
mod hosted;
mod op_id;
mod outgoing;
mod registry;
mod request;
mod shared_fd;
#[cfg(feature = "sim")]
pub(crate) mod sim;
mod table;
mod uring;

pub(crate) use clock::{Clock, Nanos, Tick};
pub(crate) use doorbell::Doorbell;
pub(crate) use op_id::OpId;
pub(crate) use outgoing::{Outgoing, Payload, Unsent};
pub(crate) use request::{Peer, Request};
pub(crate) use shared_fd::SharedFd;
pub(crate) use table::Sink;

use crate::memory::{Arena, Chunk};
use crate::util::Process;
use choice::DriverChoice;
use file::{Alignment, FileCall};
use nix::sys::eventfd::{EfdFlags, EventFd};
use socket2::{Domain, Type};
use std::any::Any;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};
use table::{Event, Stage, Table};

/// Cancels sent in one turn. Reaping between batches keeps a mass cancel linear.
const CANCEL_BATCH: usize = 128;
/// A cancel can miss, so it is sent again while its target lives, after a pause that doubles.
const FIRST_RETRY: Duration = Duration::from_millis(1);
const LONGEST_RETRY: Duration = Duration::from_millis(128);

/// How many free blocks for direct I/O a core keeps.
const PADDED_BLOCKS_KEPT: usize = 128;

/// The settings that reach a backend.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    /// `None` leaves it to the environment.
    pub(crate) driver: Option<DriverChoice>,
    /// Whether io_uring may use what is newer than Linux 6.1.
    pub(crate) newer_features: bool,
    /// `None` leaves it to the backend.
    pub(crate) queues: Option<Queues>,
    /// How many runtimes start together, and so share the limit on locked memory.
    pub(crate) runtimes: usize,
    pub(crate) buffers: usize,
    pub(crate) buffer_size: usize,
    /// The core sleeps inside tokio, which watches the backend's descriptor.
    pub(crate) hosts_tokio: bool,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            driver: None,
            newer_features: true,
            queues: None,
            runtimes: 1,
            buffers: 256,
            buffer_size: 16 * 1024,
            hosts_tokio: false,
        }
    }
}

/// The sizes of a ring's queues, in entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Queues {
    pub(crate) submissions: u32,
    pub(crate) completions: u32,
}

impl Default for Queues {
    fn default() -> Queues {
        Queues { submissions: 256, completions: 4096 }
    }
}

/// One way of running requests. It reports through [`Table::received`] and [`Table::end`].
trait Backend: Any {
    /// Starts a request. Returns false, having done nothing, if there is no room before a `wait`.
    fn start(&mut self, id: OpId, table: &mut Table) -> bool;

    /// Asks a request in flight to stop. That may miss: only the request's own end says what
    /// happened. Returns false if there is no room before a `wait`.
    fn cancel(&mut self, id: OpId, table: &mut Table) -> bool;

    /// Submits what was started, and collects completions. It blocks for up to `timeout` if there
    /// are none, and returns early when the doorbell rings.
    fn wait(&mut self, table: &mut Table, timeout: Option<Duration>) -> io::Result<()>;

    fn socket(&mut self, domain: Domain, kind: Type) -> io::Result<SharedFd> {
        SharedFd::socket(domain, kind)
    }

    /// Whether it can run this call as a [`Request::File`], without blocking.
    fn runs_file_call(&self, _: &FileCall) -> bool {
        false
    }

    /// A block of this size for direct I/O, if it has one that makes its calls cheaper.
    fn registered_block(&mut self, _size: usize) -> Option<Chunk> {
        None
    }

    /// The descriptor that becomes readable when it has completions, if it has one.
    #[cfg(feature = "tokio")]
    fn descriptor(&self) -> Option<std::os::fd::RawFd> {
        None
    }

    /// Whether it needs no `wait` until that descriptor next becomes readable.
    #[cfg(feature = "tokio")]
    fn is_quiet(&mut self) -> bool {
        false
    }

    /// How often a submission or completion queue has been found full.
    fn overflows(&self) -> u64 {
        0
    }
}

/// News of a request, for its sink.
pub(crate) enum Completion {
    Received { tag: u32, sink: Rc<dyn Sink>, bytes: Chunk },
    Ended { tag: u32, sink: Rc<dyn Sink>, request: Request, result: i32 },
}

/// Running totals since the core started.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    pub(crate) submitted: u64,
    pub(crate) cancels_sent: u64,
    /// Requests that were asked to stop, and did.
    pub(crate) cancels_won: u64,
    /// Requests that were asked to stop, and completed instead.
    pub(crate) cancels_lost: u64,
    pub(crate) empty_rings: u64,
    pub(crate) overflows: u64,
}

pub(crate) struct Dispatcher {
    backend: Box<dyn Backend>,
    choice: DriverChoice,
    table: Table,
    arena: Rc<Arena>,
    /// Blocks for direct I/O, with room to spare for an aligned start.
    padded_arena: Rc<Arena>,
    clock: Clock,
    doorbell: Doorbell,
    unstarted: VecDeque<OpId>,
    /// Newest first, which is the order in which the kernel finds them quickly.
    uncancelled: BinaryHeap<(OpId, Duration)>,
    retries: BinaryHeap<Reverse<(Tick, OpId, Duration)>>,
    counters: Counters,
    process: Process,
}

impl Dispatcher {
    pub(crate) fn new(config: &Config) -> io::Result<Dispatcher> {
        let arena = Arena::new(config.buffer_size, config.buffers);
        let doorbell =
            Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let (backend, choice) = open(config, &arena, &doorbell)?;
        Ok(Dispatcher {
            choice,
            ..Dispatcher::with_backend(backend, arena, Clock::real(), Doorbell::Real(doorbell))
        })
    }

    fn with_backend(
        backend: Box<dyn Backend>,
        arena: Rc<Arena>,
        clock: Clock,
        doorbell: Doorbell,
    ) -> Dispatcher {
        Dispatcher {
            backend,
            choice: DriverChoice::simulator(),
            table: Table::default(),
            padded_arena: Arena::new(arena.block_size() + Alignment::USUAL, PADDED_BLOCKS_KEPT),
            arena,
            clock,
            doorbell,
            unstarted: VecDeque::new(),
            uncancelled: BinaryHeap::new(),
            retries: BinaryHeap::new(),
            counters: Counters::default(),
            process: Process::current(),
        }
    }

    pub(crate) fn choice(&self) -> &DriverChoice {
        &self.choice
    }

    pub(crate) fn arena(&self) -> &Rc<Arena> {
        &self.arena
    }

    /// A block for direct I/O, if one has room for `len` bytes.
    pub(crate) fn padded_block(&mut self, len: usize) -> Option<Chunk> {
        let size = Some(self.padded_arena.block_size()).filter(|&size| len <= size)?;
        Some(self.backend.registered_block(size).unwrap_or_else(|| self.padded_arena.take()))
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    pub(crate) fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    /// Fails in the child of a `fork`, where the backend's kernel objects are still the parent's.
    #[inline]
    pub(crate) fn check_process(&self) -> io::Result<()> {
        let message = "this runtime was built before the process forked: build one after the fork";
        if self.process.is_current() { Ok(()) } else { Err(io::Error::other(message)) }
    }

    /// Whether `call` may be submitted as a [`Request::File`].
    pub(crate) fn runs_file_call(&self, call: &FileCall) -> bool {
        self.backend.runs_file_call(call)
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.table.len()
    }

    /// Whether the next turn has requests to start.
    #[inline]
    pub(crate) fn has_unstarted(&self) -> bool {
        !self.unstarted.is_empty()
    }

    pub(crate) fn counters(&self) -> Counters {
        Counters { overflows: self.backend.overflows(), ..self.counters }
    }

    pub(crate) fn socket(&mut self, domain: Domain, kind: Type) -> io::Result<SharedFd> {
        self.backend.socket(domain, kind)
    }

    /// Closes the backend. If requests are still in flight it is leaked with them instead, because
    /// the kernel writes to buffers even after their ring is closed (rule 2).
    pub(crate) fn close(self) {
        if self.table.len() > 0 {
            mem::forget(self);
        }
    }

    /// Queues a request for the next turn, and returns its id and name. `tag` comes back in its
    /// completions.
    pub(crate) fn submit(
        &mut self,
        tag: u32,
        sink: Rc<dyn Sink>,
        request: impl FnOnce() -> Request,
    ) -> (OpId, &'static str) {
        let (id, name) = self.table.insert(tag, sink, request);
        self.unstarted.push_back(id);
        self.counters.submitted += 1;
        (id, name)
    }

    /// A request that the backend has not been given yet, and so may still be changed (rule 2).
    pub(crate) fn unstarted(&mut self, id: OpId) -> Option<&mut Request> {
        let entry = self.table.get(id)?;
        (entry.stage == Stage::Queued && !entry.cancelled).then_some(&mut entry.request)
    }

    /// Makes a request end as soon as it can. One that has ended already is left alone.
    pub(crate) fn cancel(&mut self, id: OpId) {
        let Some(entry) = self.table.get(id) else { return };
        if mem::replace(&mut entry.cancelled, true) {
            return;
        }
        match entry.stage {
            Stage::Queued => self.table.end(id, -libc::ECANCELED),
            Stage::InFlight => self.uncancelled.push((id, FIRST_RETRY)),
            Stage::Ended => {}
        }
    }

    /// Gives the backend what is queued, and waits up to `timeout` for completions.
    pub(crate) fn turn(&mut self, mut timeout: Option<Duration>) -> io::Result<()> {
        self.check_process()?;
        if !(self.uncancelled.is_empty() && self.retries.is_empty()) {
            timeout = [timeout, self.send_cancels()].into_iter().flatten().min();
        }
        while let Some(&id) = self.unstarted.front() {
            if let Some(entry) = self.table.get(id).filter(|entry| entry.stage == Stage::Queued) {
                entry.stage = Stage::InFlight;
                if !self.backend.start(id, &mut self.table) {
                    self.table.get(id).expect("it was not started").stage = Stage::Queued;
                    self.backend.wait(&mut self.table, Some(Duration::ZERO))?;
                    continue;
                }
            }
            self.unstarted.pop_front();
        }
        if !self.table.events.is_empty() {
            timeout = Some(Duration::ZERO);
        }
        self.backend.wait(&mut self.table, timeout)
    }

    /// Sends a batch of cancels, and returns how soon more will be due.
    fn send_cancels(&mut self) -> Option<Duration> {
        let now = self.clock.now();
        while let Some(&Reverse((due, id, pause))) = self.retries.peek() {
            if self.table.is_at(id, Stage::InFlight) {
                if due > now {
                    break;
                }
                self.uncancelled.push((id, LONGEST_RETRY.min(pause * 2)));
            }
            self.retries.pop();
        }
        let mut sent = 0;
        while let Some(&(id, pause)) = self.uncancelled.peek() {
            if self.table.is_at(id, Stage::InFlight) {
                if sent == CANCEL_BATCH || !self.backend.cancel(id, &mut self.table) {
                    return Some(Duration::ZERO);
                }
                sent += 1;
                self.counters.cancels_sent += 1;
                self.retries.push(Reverse((now.after(pause), id, pause)));
            }
            self.uncancelled.pop();
        }
        self.retries.peek().map(|&Reverse((due, ..))| due.since(now))
    }

    /// The next thing that the last turn brought.
    #[inline]
    pub(crate) fn next_completion(&mut self) -> Option<Completion> {
        loop {
            let (id, event) = self.table.events.pop_front()?;
            let entry = self.table.get(id).expect("a request outlives its events");
            let mut result = match event {
                Event::Received(bytes) => {
                    return Some(Completion::Received {
                        tag: entry.tag,
                        sink: entry.sink.clone(),
                        bytes,
                    });
                }
                Event::Ended(result) => result,
            };
            self.counters.empty_rings += u64::from(result == -libc::ENOBUFS);
            if goes_on(&mut entry.request, result, &self.arena) {
                if !entry.cancelled {
                    entry.stage = Stage::Queued;
                    self.unstarted.push_back(id);
                    continue;
                }
                result = -libc::ECANCELED;
            }
            if entry.cancelled {
                let won = result == -libc::ECANCELED;
                self.counters.cancels_won += u64::from(won);
                self.counters.cancels_lost += u64::from(!won);
            }
            let tag = entry.tag;
            let (request, sink) = self.table.remove(id);
            return Some(Completion::Ended { tag, sink, request, result });
        }
    }
}

fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Starts the real backend that is asked for, or the best that works.
fn open(
    config: &Config,
    arena: &Rc<Arena>,
    doorbell: &Arc<EventFd>,
) -> io::Result<(Box<dyn Backend>, DriverChoice)> {
    use choice::Driver::{Auto, Epoll, IoUring};
    let mut choice = config.driver.clone().map_or_else(DriverChoice::from_environment, Ok)?;
    if choice.driver != Some(Epoll) {
        match (uring::Uring::new(config, arena, doorbell.clone()), choice.driver == Some(Auto)) {
            (Ok(ring), true) => {
                return Ok((Box::new(ring), DriverChoice::new(IoUring, "it is available")));
            }
            (Ok(ring), false) => return Ok((Box::new(ring), choice)),
            (Err(refusal), true) => choice = DriverChoice::new(Epoll, &refusal.to_string()),
            (Err(refusal), false) => {
                let message =
                    format!("{refusal}; or choose the driver auto or epoll, not {choice}");
                return Err(io::Error::new(refusal.kind(), message));
            }
        }
    }
    Ok((Box::new(epoll::Epoll::new(arena, Some(doorbell))?), choice))
}

/// Takes account of one attempt at a request, and says whether another is needed.
#[inline]
#[deny(clippy::wildcard_enum_match_arm)]
fn goes_on(request: &mut Request, result: i32, arena: &Rc<Arena>) -> bool {
    match request {
        Request::Send { socket, outgoing } if result > 0 => {
            socket.sent.update(|sent| sent + result as u64);
            outgoing.advance(result as usize)
        }
        Request::Recv { private, .. } if result == -libc::ENOBUFS || result == -libc::EAGAIN => {
            // An unused block has no user code behind it, so rule 4 allows dropping it here.
            *private = (result == -libc::ENOBUFS).then(|| arena.take());
            true
        }
        Request::File(call) => call.goes_on(result),
        // The backend waits for readiness before the next attempt at these.
        Request::Accept { .. }
        | Request::Connect { .. }
        | Request::Recv { .. }
        | Request::Send { .. }
        | Request::Ready { .. } => result == -libc::EINTR || result == -libc::EAGAIN,
    }
}
