//! Waiting for any descriptor to be ready.
//!
//! A wait moves no data: the system call that does is made afterwards, by the caller's own poll.
//! So what is built on this holds no buffer while it is idle, and has nothing to lose to a
//! cancellation (G5).

use super::backoff::Backoff;
use super::mode::ChangedMode;
use crate::buf::Pool;
use crate::context::Core;
use crate::context::op::Op;
use crate::driver::{Request, SharedFd, Sink};
use crate::error::Cancelled;
use crate::task::cancellable;
use crate::util::WaitList;
use socket2::SockRef;
use std::cell::{Cell, OnceCell};
use std::future::poll_fn;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::task::ready;
use std::{fmt, io};

/// Attempts in a row that may find a ready descriptor unready, before further ones are paced.
const FALSE_ALARMS: u32 = 8;

/// What to wait for on a [`Descriptor`]. An error or a hang-up ends either wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interest {
    /// A read would not block.
    Read,
    /// A write would not block.
    Write,
}

/// Any descriptor that `poll(2)` can wait for, as the base of a type of your own: an eventfd, a
/// timerfd, a pidfd, inotify, a terminal, a raw socket.
///
/// It belongs to the first runtime in which it waits. Dropping it closes the descriptor.
///
/// ```
/// use ringfence::io::{Descriptor, Interest};
/// use nix::{sys::eventfd::EventFd, unistd::read};
///
/// async fn next_count(counter: &Descriptor) -> std::io::Result<u64> {
///     let mut count = [0; 8];
///     counter.when_ready(Interest::Read, |fd| Ok(read(fd, &mut count)?)).await?;
///     Ok(u64::from_ne_bytes(count))
/// }
///
/// let counter = Descriptor::from_fd(EventFd::from_value(3)?.into())?;
/// assert_eq!(ringfence::Runtime::new()?.block_on(next_count(&counter))?, 3);
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Descriptor {
    pub(super) handle: Rc<SharedFd>,
    core: OnceCell<Rc<Core>>,
    readers: Turns,
    writers: Turns,
    /// Set if the descriptor came in blocking mode.
    mode: Option<ChangedMode>,
}

impl Descriptor {
    /// Takes over `fd` and makes it non-blocking. Its duplicates share that mode, even those in
    /// other processes, so a blocking one gets its mode back when its last `Descriptor` is dropped.
    ///
    /// # Errors
    /// `Unsupported` in the simulator.
    pub fn from_fd(fd: OwnedFd) -> io::Result<Descriptor> {
        let mut descriptor = Descriptor::as_it_is(fd)?;
        // SAFETY: `release` drops the result first, and nothing else closes the descriptor.
        descriptor.mode = unsafe { ChangedMode::set_nonblocking(descriptor.as_fd()) }?;
        Ok(descriptor)
    }

    /// Takes over `fd` and makes it non-blocking for good.
    pub(super) fn nonblocking(fd: OwnedFd) -> io::Result<Descriptor> {
        let descriptor = Descriptor::as_it_is(fd)?;
        SockRef::from(&descriptor).set_nonblocking(true)?;
        Ok(descriptor)
    }

    fn as_it_is(fd: OwnedFd) -> io::Result<Descriptor> {
        Core::require_real("descriptors")?;
        Ok(Descriptor::of(SharedFd::new(fd)))
    }

    /// Takes over a handle that is non-blocking. A simulated one must not be asked for its descriptor.
    pub(super) fn of(handle: SharedFd) -> Descriptor {
        Descriptor {
            handle: Rc::new(handle.only_polled()),
            core: OnceCell::new(),
            readers: Turns::default(),
            writers: Turns::default(),
            mode: None,
        }
    }

    /// Gives up the descriptor, in blocking mode.
    pub fn into_fd(mut self) -> io::Result<OwnedFd> {
        let fd = self.release().expect("it is released once");
        SockRef::from(&fd).set_nonblocking(false)?;
        Ok(fd)
    }

    /// Takes the descriptor, even from under a wait whose future was dropped.
    fn release(&mut self) -> Option<OwnedFd> {
        self.mode = None;
        // SAFETY: `as_fd` borrows from `self`, and the handle is only polled.
        unsafe { self.handle.release() }
    }

    /// Waits until the descriptor is ready, which it may be already. There is no state to clear.
    ///
    /// Readiness is a hint: the call that follows can still fail with `WouldBlock`.
    /// [`when_ready`](Self::when_ready) takes care of that.
    ///
    /// # Cancellation
    /// Nothing is consumed.
    pub async fn ready(&self, interest: Interest) -> io::Result<()> {
        until_ready(self.core(), &self.handle, interest).await
    }

    /// Calls `attempt` until it gives anything but `WouldBlock` or `Interrupted`, and waits for
    /// readiness in between. It should make one non-blocking call, and return as soon as that has
    /// achieved anything.
    ///
    /// Calls with the same `interest` take turns, in the order of their first polls. If the
    /// descriptor keeps claiming to be ready when it is not, attempts slow to one in 32 ms.
    ///
    /// # Errors
    /// That of `attempt`, or of the wait.
    ///
    /// # Cancellation
    /// What an attempt returns is always delivered. In a cancelled scope none is made.
    pub async fn when_ready<T>(
        &self,
        interest: Interest,
        mut attempt: impl FnMut(BorrowedFd<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        self.in_turn(interest, || attempt(self.as_fd())).await
    }

    /// [`when_ready`](Self::when_ready), for an attempt that needs no descriptor.
    #[inline]
    pub(super) async fn in_turn<T>(
        &self,
        interest: Interest,
        attempt: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let _turn = self.turn(interest).await?;
        self.persist(interest, attempt).await
    }

    fn core(&self) -> &Rc<Core> {
        let core = self.core.get_or_init(Core::current);
        core.assert_current();
        core
    }

    /// Waits for the earlier calls in one direction. Later ones wait until the turn is dropped.
    pub(super) async fn turn(&self, interest: Interest) -> Result<Turn<'_>, Cancelled> {
        let (name, turns) = match interest {
            Interest::Read => ("turn to read", &self.readers),
            Interest::Write => ("turn to write", &self.writers),
        };
        if turns.taken.get() || !turns.waiting.is_empty() {
            let place = turns.waiting.join();
            let first = place.until(|place| !turns.taken.get() && place.is_first());
            // Rare, so boxed.
            Box::pin(cancellable(name, first)).await?;
        }
        turns.taken.set(true);
        Ok(Turn(turns))
    }

    /// [`when_ready`](Self::when_ready), for a caller whose turn it is.
    pub(super) async fn persist<T>(
        &self,
        interest: Interest,
        mut attempt: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        poll_fn(|cx| self.core().admit(cx)).await?;
        let mut backoff = Backoff::after(FALSE_ALARMS);
        loop {
            match attempt() {
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {}
                outcome => return outcome,
            }
            backoff.pause().await?;
            until_ready(self.core(), &self.handle, interest).await?;
            self.core().check_wanted()?;
        }
    }

    /// [`when_ready`](Self::when_ready), for a read that takes a buffer from `pool`. The pool has
    /// room whenever `attempt` is called.
    pub(super) async fn read_with<T>(
        &self,
        pool: Pool<'_>,
        mut attempt: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let if_room = || pool.account.has_room(1).then(&mut attempt).transpose();
            match self.in_turn(Interest::Read, if_room).await? {
                Some(output) => return Ok(output),
                // Out of turn, so that a full pool does not hold up the readers with other pools.
                None => Box::pin(pool.room()).await?,
            }
        }
    }
}

/// The calls in one direction. One that is alone joins no list, and so allocates nothing.
#[derive(Default)]
struct Turns {
    taken: Cell<bool>,
    waiting: WaitList,
}

pub(super) struct Turn<'a>(&'a Turns);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.taken.set(false);
        self.0.waiting.wake_first();
    }
}

/// Waits until `handle` is ready.
pub(super) fn until_ready(
    core: &Rc<Core>,
    handle: &Rc<SharedFd>,
    interest: Interest,
) -> impl Future<Output = io::Result<()>> {
    let events = match interest {
        Interest::Read => libc::POLLIN,
        Interest::Write => libc::POLLOUT,
    };
    let mut op = None;
    poll_fn(move |cx| {
        if op.is_none() {
            core.assert_current();
            ready!(core.admit(cx))?;
        }
        let op = op.get_or_insert_with(|| {
            let request = || Request::Ready { handle: handle.clone(), events };
            Op::start(core, core.notify(cx.waker()), handle.clone(), request)
        });
        op.poll_end(cx).map(|result| op.outcome(result).map(drop))
    })
}

/// Gives up a socket in blocking mode, or a duplicate if [`until_ready`] has left a wait for it with
/// the kernel. A simulated socket gives a stand-in.
pub(super) fn into_blocking(handle: Rc<SharedFd>) -> io::Result<OwnedFd> {
    let is_real = handle.fd().is_ok();
    let fd = match Rc::try_unwrap(handle) {
        Ok(handle) => handle.into_fd()?,
        Err(shared) => shared.duplicate()?,
    };
    is_real.then(|| SockRef::from(&fd).set_nonblocking(false)).transpose()?;
    Ok(fd)
}

/// A wait for readiness brings nothing to keep, so its handle can stand in for a sink.
impl Sink for SharedFd {
    fn ended(&self, _: Request, _: i32) {}
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        drop(self.release());
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.fd().expect("it was made from a real descriptor")
    }
}

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Descriptor").field(&self.handle.raw()).finish()
    }
}
