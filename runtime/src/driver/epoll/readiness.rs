//! What is known about each descriptor, so that a call that would block is not even made.
//!
//! A descriptor is registered once, edge-triggered, when a call on it first blocks, and for writing
//! only when a write does. From then on a direction counts as ready from an event until a call finds
//! that it is not.

use crate::driver::registry::{Registration, Registry, Side, Source};
use crate::driver::{OpId, SharedFd};
use crate::util::Process;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::EventFd;
use socket2::{Protocol, SockRef};
use std::cell::RefCell;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::time::Duration;

/// The event data of the doorbell. All others are keys of [`Registry::sources`].
const DOORBELL: u64 = u64::MAX;

/// Events taken in one wait. Each may fill a buffer, and so few stay in the CPU's cache.
const BATCH: usize = 64;

const FAILED: EpollFlags = EpollFlags::EPOLLERR.union(EpollFlags::EPOLLHUP);
/// What a read stops short of: the end of the stream, an error, or TCP's urgent mark.
const BOUNDARY: EpollFlags = FAILED.union(EpollFlags::EPOLLRDHUP).union(EpollFlags::EPOLLPRI);
const READABLE: EpollFlags = BOUNDARY.union(EpollFlags::EPOLLIN);
const WRITABLE: EpollFlags = FAILED.union(EpollFlags::EPOLLOUT);

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Read,
    Write,
}

/// One direction of one registered descriptor.
#[derive(Clone, Copy)]
pub(super) struct Place {
    source: u32,
    direction: Direction,
}

pub(super) struct Readiness {
    registry: Rc<Registry>,
    events: [EpollEvent; BATCH],
}

impl Readiness {
    pub(super) fn new(doorbell: Option<&EventFd>) -> io::Result<Readiness> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        // Every write is an edge, so the eventfd is never read.
        let rings = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, DOORBELL);
        doorbell.map(|doorbell| epoll.add(doorbell, rings)).transpose()?;
        let registry = Registry { epoll, sources: RefCell::default(), process: Process::current() };
        Ok(Readiness { registry: Rc::new(registry), events: [EpollEvent::empty(); BATCH] })
    }

    /// The epoll instance, which is readable while it has events.
    pub(super) fn raw(&self) -> RawFd {
        self.registry.epoll.0.as_raw_fd()
    }

    #[inline]
    fn source(&self, handle: &SharedFd) -> Option<u32> {
        let watch = handle.registration.borrow();
        let ours = |watch: &&Registration| watch.registry.as_ptr() == Rc::as_ptr(&self.registry);
        watch.as_ref().filter(ours).map(|watch| watch.source)
    }

    fn side<T>(&self, place: Place, work: impl FnOnce(&mut Side) -> T) -> T {
        let mut sources = self.registry.sources.borrow_mut();
        work(&mut sources[place.source as usize].sides[place.direction as usize])
    }

    /// Where to wait, if a call is known to block.
    #[inline]
    pub(super) fn blocked(&self, handle: &SharedFd, direction: Direction) -> Option<Place> {
        let place = Place { source: self.source(handle)?, direction };
        self.side(place, |side| side.blocked).then_some(place)
    }

    /// Whether a descriptor that is not blocked for reading is known to have had an event since it was.
    #[inline]
    pub(super) fn has_had_event(&self, handle: &SharedFd) -> bool {
        handle.reports_blocked_reads.get() && self.source(handle).is_some()
    }

    /// Notes that a call would have blocked, and says where to wait.
    pub(super) fn block(&self, handle: &SharedFd, direction: Direction) -> Result<Place, Errno> {
        let source = self.source(handle).map_or_else(|| self.register(handle, direction), Ok)?;
        if matches!(direction, Direction::Write) {
            self.watch_writes(handle, source)?;
        }
        let place = Place { source, direction };
        self.side(place, |side| side.blocked = true);
        Ok(place)
    }

    /// Notes that a read from a stream did not fill its buffer.
    #[inline]
    pub(super) fn read_short(&self, handle: &SharedFd) {
        if let Some(source) = self.source(handle) {
            let source = &mut self.registry.sources.borrow_mut()[source as usize];
            source.sides[Direction::Read as usize].blocked = source.short_read_drains;
        }
    }

    /// The kernel reports what is ready already, so nothing since the blocked call is missed.
    fn register(&self, handle: &SharedFd, direction: Direction) -> Result<u32, Errno> {
        let fd = handle.fd().map_err(|_| Errno::EBADF)?;
        let is_tcp = matches!(SockRef::from(&fd).protocol(), Ok(Some(Protocol::TCP)));
        let mut sources = self.registry.sources.borrow_mut();
        let source = sources.vacant_key() as u32;
        let watches_writes = matches!(direction, Direction::Write);
        self.registry.epoll.add(fd, interest(source, watches_writes))?;
        sources.insert(Source {
            sides: Default::default(),
            short_read_drains: is_tcp,
            watches_writes,
            sent_unawaited: 0,
        });
        let registry = Rc::downgrade(&self.registry);
        handle.registration.replace(Some(Registration {
            registry,
            source,
            fd: Some(handle.raw()),
        }));
        Ok(source)
    }

    /// As at registering, the kernel reports room that has come since the blocked call.
    fn watch_writes(&self, handle: &SharedFd, source: u32) -> Result<(), Errno> {
        let is_watched = &mut self.registry.sources.borrow_mut()[source as usize].watches_writes;
        if !*is_watched {
            let fd = handle.fd().map_err(|_| Errno::EBADF)?;
            self.registry.epoll.modify(fd, &mut interest(source, true))?;
            *is_watched = true;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn park(&self, place: Place, id: OpId) {
        let source = &mut self.registry.sources.borrow_mut()[place.source as usize];
        source.sides[place.direction as usize].waiting.push(id);
        source.sent_unawaited = 0;
    }

    pub(super) fn unpark(&self, place: Place, id: OpId) {
        self.side(place, |side| {
            // From the back, since cancels come newest first.
            let position = side.waiting.iter().rposition(|&waiting| waiting == id);
            side.waiting.remove(position.expect("it was parked here"));
        });
    }

    /// Waits for events, and moves the requests that they concern to `woken`, oldest first.
    /// Returns whether it left none behind.
    pub(super) fn wait(
        &mut self,
        timeout: Option<Duration>,
        woken: &mut Vec<OpId>,
    ) -> io::Result<bool> {
        // Rounded up, or the last millisecond before a deadline would be a spin.
        let timeout = timeout.map_or(EpollTimeout::NONE, |timeout| {
            timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(EpollTimeout::MAX)
        });
        let count = match self.registry.epoll.wait(&mut self.events, timeout) {
            Err(Errno::EINTR) => return Ok(false),
            result => result?,
        };
        let mut sources = self.registry.sources.borrow_mut();
        for event in self.events[..count].iter().filter(|event| event.data() != DOORBELL) {
            let source = &mut sources[event.data() as usize];
            source.short_read_drains &= !event.events().intersects(BOUNDARY);
            for (side, ready) in source.sides.iter_mut().zip([READABLE, WRITABLE]) {
                if event.events().intersects(ready) {
                    side.blocked = false;
                    woken.append(&mut side.waiting);
                }
            }
        }
        Ok(count < BATCH)
    }
}

fn interest(source: u32, with_writes: bool) -> EpollEvent {
    let events = if with_writes { READABLE | WRITABLE } else { READABLE };
    EpollEvent::new(events | EpollFlags::EPOLLET, source.into())
}
