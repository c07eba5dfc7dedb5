//! The io_uring backend: one deferred ring a core, entered once a turn.
//!
//! Requests that [wait in epoll](Request::ring_route) go to an epoll backend, which the ring polls.

mod buffers;
mod entries;
mod files;
mod refusal;
mod registered;
mod setup;

use super::epoll::Epoll;
use super::file::FileCall;
use super::request::RingRoute;
use super::table::Table;
use super::{Backend, Config, OpId, Request};
use crate::memory::{Arena, Chunk};
use buffers::BufferRing;
use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use nix::sys::eventfd::EventFd;
use registered::RegisteredBlocks;
use setup::Features;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

/// The `user_data` of entries that are not requests.
const DOORBELL: u64 = u64::MAX;
const CANCEL: u64 = u64::MAX - 1;
const EPOLL: u64 = u64::MAX - 2;

/// Keeps far-off deadlines within what the kernel's time arithmetic holds.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 60 * 60);

/// The ring's poll of the epoll instance.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EpollWatch {
    /// No request has gone to epoll yet.
    Unneeded,
    Unarmed,
    Armed,
    /// The instance has events.
    Fired,
}

pub(super) struct Uring {
    // Declared before `buffers`, so that it closes first.
    ring: IoUring,
    buffers: BufferRing,
    registered: RegisteredBlocks,
    features: Features,
    doorbell: Arc<EventFd>,
    doorbell_armed: bool,
    epoll: Epoll,
    epoll_watch: EpollWatch,
    half_ended: files::HalfEnded,
    /// The last enter brought completions. It runs only so much deferred work at a time, and the
    /// ring's flag does not tell of what it left.
    may_have_more: bool,
    /// Completions wait for an enter. Otherwise the kernel receives at any time.
    is_deferred: bool,
    /// Cancels that have been queued since the last enter.
    cancels: u32,
    overflows: u64,
}

impl Uring {
    pub(super) fn new(
        config: &Config,
        arena: &Rc<Arena>,
        doorbell: Arc<EventFd>,
    ) -> io::Result<Uring> {
        let mut ring = setup::ring(config).map_err(refusal::explain)?;
        let buffers = setup::patiently(|| BufferRing::register(&ring, arena, config.buffers))
            .map_err(refusal::explain)?;
        // Even if the answer is not wanted, since a filter may allow setting up but not entering.
        let features = Features::probe(&mut ring).map_err(refusal::explain)?;
        let features = if config.newer_features { features } else { Features::default() };
        Ok(Uring {
            ring,
            buffers,
            // The rest is left for rings, this process's and others'.
            registered: RegisteredBlocks::Unneeded { budget: setup::locked_share(config) / 8 },
            features,
            doorbell,
            doorbell_armed: false,
            epoll: Epoll::new(arena, None)?,
            epoll_watch: EpollWatch::Unneeded,
            half_ended: files::HalfEnded::default(),
            may_have_more: false,
            is_deferred: !config.hosts_tokio,
            cancels: 0,
            overflows: 0,
        })
    }

    /// Queues an entry, unless the queue is full.
    ///
    /// # Safety
    /// All that `entry` points to must stay valid until its final completion.
    #[inline]
    unsafe fn push(&mut self, entry: &squeue::Entry) -> bool {
        // SAFETY: the caller's promise.
        let pushed = unsafe { self.ring.submission().push(entry) }.is_ok();
        self.overflows += u64::from(!pushed);
        pushed
    }

    fn arm_doorbell(&mut self) {
        // A multishot poll fires at every write, so the eventfd is never read.
        let poll =
            opcode::PollAdd::new(Fd(self.doorbell.as_raw_fd()), libc::POLLIN as u32).multi(true);
        // SAFETY: a poll points to nothing.
        self.doorbell_armed = unsafe { self.push(&poll.build().user_data(DOORBELL)) };
    }

    /// Single-shot, so that events which one look at the instance left behind fire it again.
    fn arm_epoll_watch(&mut self) {
        let poll = opcode::PollAdd::new(Fd(self.epoll.raw()), libc::POLLIN as u32);
        // SAFETY: a poll points to nothing.
        if unsafe { self.push(&poll.build().user_data(EPOLL)) } {
            self.epoll_watch = EpollWatch::Armed;
        }
    }

    #[inline(never)]
    fn start_in_epoll(&mut self, id: OpId, table: &mut Table) -> bool {
        if self.epoll_watch == EpollWatch::Unneeded {
            self.epoll_watch = EpollWatch::Unarmed;
        }
        self.epoll.start(id, table)
    }

    #[inline(never)]
    fn start_on_file(&mut self, id: OpId, request: &mut Request) -> bool {
        let pair = files::linked(id, entries::prepare(request, &self.features, &self.registered));
        // SAFETY: as in `start`. The follower points to nothing.
        let pushed = unsafe { self.ring.submission().push_multiple(&pair) }.is_ok();
        self.overflows += u64::from(!pushed);
        pushed
    }

    fn enter(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let mut flags = EnterFlags::GETEVENTS | EnterFlags::EXT_ARG;
        flags.set(EnterFlags::NO_IOWAIT, self.features.no_iowait);
        let limit = Timespec::from(timeout.unwrap_or_default().min(LONGEST_WAIT));
        let (cancels, no_time) = (mem::take(&mut self.cancels), Timespec::new());
        let (wanted, args) = match timeout {
            // An enter runs about 20 deferred completions unless it wants more. Cancelled requests
            // that were left behind would look like misses, and be searched for again.
            _ if cancels > 0 => (2 * cancels, SubmitArgs::new().timespec(&no_time)),
            Some(Duration::ZERO) => (0, SubmitArgs::new()),
            Some(_) => (1, SubmitArgs::new().timespec(&limit)),
            None => (1, SubmitArgs::new()),
        };
        let queued = self.ring.submission().len() as u32;
        // SAFETY: `EXT_ARG` takes a `SubmitArgs`, and the queued entries were vouched for in `push`.
        match unsafe { self.ring.submitter().enter(queued, wanted, flags.bits(), Some(&args)) } {
            // What was not submitted stays queued, and goes with the next enter.
            Err(error)
                if !matches!(
                    error.raw_os_error(),
                    Some(libc::ETIME | libc::EINTR | libc::EBUSY | libc::EAGAIN)
                ) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    fn reap(&mut self, table: &mut Table) {
        self.may_have_more = false;
        for completion in self.ring.completion() {
            self.may_have_more = true;
            let (result, flags) = (completion.result(), completion.flags());
            let id = match completion.user_data() {
                CANCEL => continue,
                DOORBELL => {
                    self.doorbell_armed = cqueue::more(flags);
                    continue;
                }
                EPOLL => {
                    self.epoll_watch = EpollWatch::Fired;
                    continue;
                }
                bits if files::is_linked(bits) => {
                    if let Some((id, result)) = self.half_ended.complete(bits, result) {
                        // SAFETY: `result` is the kernel's final answer to this request.
                        unsafe { entries::finish(id, result, table) };
                    }
                    continue;
                }
                bits => OpId::from_bits(bits),
            };
            if let Some(buffer) = cqueue::buffer_select(flags) {
                // SAFETY: the kernel says that it wrote `result` bytes to this buffer.
                let bytes = unsafe { self.buffers.take(buffer, result.max(0) as usize) };
                if !bytes.is_empty() {
                    table.received(id, bytes);
                }
            }
            if result == -libc::ENOBUFS {
                self.buffers.ran_out();
            }
            // Even a successful completion can be the last of a multishot.
            if !cqueue::more(flags) {
                // SAFETY: `result` is the kernel's final answer to this request.
                unsafe { entries::finish(id, result, table) };
            }
        }
    }
}

impl Backend for Uring {
    #[inline]
    fn start(&mut self, id: OpId, table: &mut Table) -> bool {
        let request = table.request(id);
        let entry = match request.ring_route() {
            RingRoute::Epoll => return self.start_in_epoll(id, table),
            RingRoute::Linked => return self.start_on_file(id, request),
            RingRoute::Plain => {
                entries::prepare(request, &self.features, &self.registered).user_data(id.to_bits())
            }
        };
        // SAFETY: the entry points only into the request's heap parts and at its descriptor, which
        // the table holds until the final completion (rules 1 to 3).
        unsafe { self.push(&entry) }
    }

    fn cancel(&mut self, id: OpId, table: &mut Table) -> bool {
        let target = match table.request(id).ring_route() {
            RingRoute::Epoll => return self.epoll.cancel(id, table),
            RingRoute::Linked => files::user_data(id),
            RingRoute::Plain => id.to_bits(),
        };
        self.cancels += 1;
        // SAFETY: a cancel points to nothing.
        unsafe { self.push(&opcode::AsyncCancel::new(target).build().user_data(CANCEL)) }
    }

    fn wait(&mut self, table: &mut Table, mut timeout: Option<Duration>) -> io::Result<()> {
        if !self.doorbell_armed {
            self.arm_doorbell();
        }
        if self.epoll_watch == EpollWatch::Unarmed {
            self.arm_epoll_watch();
        }
        if !self.doorbell_armed || self.epoll_watch == EpollWatch::Unarmed {
            timeout = Some(Duration::ZERO);
        }
        let queue = self.ring.submission();
        let overflowed = queue.cq_overflow();
        let has_work = self.may_have_more || overflowed || !queue.is_empty() || queue.taskrun();
        drop(queue);
        self.overflows += u64::from(overflowed);
        if has_work || timeout != Some(Duration::ZERO) {
            self.buffers.refill();
            self.enter(timeout)?;
        }
        self.reap(table);
        if !self.is_deferred && mem::take(&mut self.may_have_more) {
            self.buffers.refill();
        }
        if self.epoll_watch == EpollWatch::Fired {
            self.epoll_watch = EpollWatch::Unarmed;
            self.epoll.collect(table, Some(Duration::ZERO))?;
        }
        Ok(())
    }

    #[cfg(feature = "tokio")]
    fn descriptor(&self) -> Option<std::os::fd::RawFd> {
        Some(self.ring.as_raw_fd())
    }

    #[cfg(feature = "tokio")]
    fn is_quiet(&mut self) -> bool {
        let (_, submissions, completions) = self.ring.split();
        self.doorbell_armed
            && self.epoll_watch != EpollWatch::Unarmed
            && submissions.is_empty()
            && completions.is_empty()
            && !(submissions.taskrun() || submissions.cq_overflow())
    }

    fn runs_file_call(&self, call: &FileCall) -> bool {
        files::is_for_the_ring(call)
    }

    fn registered_block(&mut self, size: usize) -> Option<Chunk> {
        self.registered.take(&self.ring, size)
    }

    fn overflows(&self) -> u64 {
        self.overflows
    }
}
