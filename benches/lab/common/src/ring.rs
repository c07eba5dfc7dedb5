//! A bare io_uring with no runtime, for the floor and the load generator.
//!
//! Rings and their buffers are never freed, so the kernel cannot outlive them.

use std::alloc::{Layout, alloc, alloc_zeroed, handle_alloc_error};
use std::io;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use io_uring::types::{BufRingEntry, SubmitArgs, Timespec};
use io_uring::{CompletionQueue, IoUring, SubmissionQueue, Submitter, cqueue, squeue};
use nix::errno::Errno;

const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;

/// A registered ring that runs completions only when its thread asks for them.
pub struct Ring {
    submitter: Submitter<'static>,
    submissions: SubmissionQueue<'static>,
    completions: CompletionQueue<'static>,
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_cqsize(8192)
            .setup_submit_all()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .build(1024)?;
        let (mut submitter, submissions, completions) = Box::leak(Box::new(ring)).split();
        submitter.register_ring_fd()?;
        Ok(Self { submitter, submissions, completions })
    }

    pub fn submitter(&self) -> &Submitter<'static> {
        &self.submitter
    }

    /// Queues a request, first submitting the queue if it is full.
    ///
    /// # Safety
    /// What `request` points to must stay valid until its final completion.
    #[inline]
    pub unsafe fn push(&mut self, request: &squeue::Entry) -> io::Result<()> {
        // SAFETY: the caller keeps the request's memory valid.
        while unsafe { self.submissions.push(request) }.is_err() {
            self.enter(0, None)?;
        }
        Ok(())
    }

    /// The next of the completions that the last `enter` brought.
    #[inline]
    pub fn pop(&mut self) -> Option<cqueue::Entry> {
        self.completions.next()
    }

    /// Whether `enter` has anything to submit or to bring.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.submissions.is_empty() || self.submissions.taskrun() || self.submissions.cq_overflow()
    }

    /// Submits the queue, then waits for `completions` of them or until `patience` has passed.
    pub fn enter(&mut self, completions: usize, patience: Option<Duration>) -> io::Result<()> {
        self.submissions.sync();
        self.completions.sync();
        let entered = match patience.map(Timespec::from) {
            Some(limit) => {
                self.submitter.submit_with_args(completions, &SubmitArgs::new().timespec(&limit))
            }
            None => self.submitter.submit_and_wait(completions),
        };
        self.submissions.sync();
        self.completions.sync();
        entered.map(drop).or_else(|error| match error.raw_os_error().map(Errno::from_raw) {
            Some(Errno::EINTR | Errno::ETIME | Errno::EBUSY) => Ok(()),
            _ => Err(error),
        })
    }
}

/// The buffers that a ring's receives choose from.
pub struct Buffers {
    entries: *mut BufRingEntry,
    memory: *mut u8,
    count: u16,
    size: usize,
    tail: u16,
}

/// A buffer that the kernel has filled, and will leave alone until it is recycled.
pub struct Filled {
    id: u16,
    bytes: &'static [u8],
}

impl Filled {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.bytes
    }
}

impl Buffers {
    pub const GROUP: u16 = 0;

    /// Gives `ring` its buffers. `count` is a power of two.
    pub fn register(ring: &Ring, count: u16, size: usize) -> io::Result<Self> {
        assert!(count.is_power_of_two());
        let mut buffers = Self {
            entries: pages(usize::from(count) * size_of::<BufRingEntry>(), alloc_zeroed).cast(),
            memory: pages(usize::from(count) * (size + CACHE_LINE), alloc),
            count,
            size,
            tail: 0,
        };
        let entries = buffers.entries as u64;
        // SAFETY: `entries` is page-aligned, holds `count` entries and is never freed.
        unsafe { ring.submitter.register_buf_ring_with_flags(entries, count, Self::GROUP, 0) }?;
        (0..count).for_each(|id| buffers.provide(id));
        Ok(buffers)
    }

    /// Takes the buffer that a receive filled, if it filled one.
    ///
    /// # Safety
    /// `completion` must come from the ring that has these buffers, and be taken only once.
    #[inline]
    pub unsafe fn take(&self, completion: &cqueue::Entry) -> Option<Filled> {
        let id = cqueue::buffer_select(completion.flags())?;
        let len = usize::try_from(completion.result()).unwrap_or(0);
        // SAFETY: the kernel wrote `len` bytes there, and writes no more before `recycle`, which
        // consumes the only way to them.
        let bytes = unsafe { std::slice::from_raw_parts(self.start(id), len) };
        Some(Filled { id, bytes })
    }

    #[inline]
    pub fn recycle(&mut self, filled: Filled) {
        self.provide(filled.id);
    }

    /// The spare line between buffers puts their first bytes in different cache sets.
    fn start(&self, id: u16) -> *mut u8 {
        self.memory.wrapping_add(usize::from(id) * (self.size + CACHE_LINE))
    }

    #[inline]
    fn provide(&mut self, id: u16) {
        let slot = usize::from(self.tail & (self.count - 1));
        // SAFETY: the slot is in bounds, and the kernel has consumed it since a buffer is out.
        let entry = unsafe { &mut *self.entries.add(slot) };
        entry.set_addr(self.start(id) as u64);
        entry.set_len(self.size as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: `entries` is the ring's first entry, and the kernel reads the tail atomically.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(self.entries).cast_mut()) };
        tail.store(self.tail, Ordering::Release);
    }
}

fn pages(len: usize, allocate: unsafe fn(Layout) -> *mut u8) -> *mut u8 {
    let layout = Layout::from_size_align(len, PAGE).expect("the buffers fit in memory");
    // SAFETY: both callers pass the global allocator and a length that is not zero.
    let start = unsafe { allocate(layout) };
    if start.is_null() {
        handle_alloc_error(layout);
    }
    start
}
