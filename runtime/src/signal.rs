//! Unix signals, as something to wait for.
//!
//! A handler sets a bit for each signal, and one thread passes it on to the subscribers. No signal
//! has to be blocked, so it does not matter which threads were started first.

use crate::context::simulation;
use crate::error::{Cancelled, Panic};
use crate::remote::{self, Receiver, Sender};
use crate::time::sleep;
use crate::util::{Process, affinity, futex, lock};
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// The time between two attempts to start the thread in the child of a `fork`.
const RESTART_PAUSE: Duration = Duration::from_millis(100);

/// A signal that a program can handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Signal {
    /// `SIGHUP`
    Hangup,
    /// `SIGINT`
    Interrupt,
    /// `SIGQUIT`
    Quit,
    /// `SIGTERM`
    Terminate,
    /// `SIGUSR1`
    User1,
    /// `SIGUSR2`
    User2,
    /// `SIGCHLD`
    Child,
}

impl Signal {
    fn number(self) -> libc::c_int {
        match self {
            Signal::Hangup => libc::SIGHUP,
            Signal::Interrupt => libc::SIGINT,
            Signal::Quit => libc::SIGQUIT,
            Signal::Terminate => libc::SIGTERM,
            Signal::User1 => libc::SIGUSR1,
            Signal::User2 => libc::SIGUSR2,
            Signal::Child => libc::SIGCHLD,
        }
    }

    fn bit(self) -> u32 {
        1 << self as u32
    }
}

/// A subscription to some signals. It is `Send + Sync`, and every subscription gets every signal
/// that it asked for. In the child of a `fork` it gets the child's.
///
/// From the first subscription on, a signal no longer has its default effect, even after all have
/// been dropped.
///
/// ```
/// use ringfence::signal::{Signal, Signals};
///
/// # ringfence::Runtime::new().unwrap().block_on(async {
/// let reloads = Signals::new([Signal::Hangup])?;
/// # nix::sys::signal::raise(nix::sys::signal::SIGHUP)?;
/// assert_eq!(reloads.recv().await?, Signal::Hangup);
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[derive(Debug)]
pub struct Signals {
    queue: Receiver<Signal>,
    subscriber: Arc<Subscriber>,
}

#[derive(Debug)]
struct Subscriber {
    wanted: Vec<Signal>,
    /// The bits of the signals in the queue, which holds each kind at most once.
    unread: AtomicU32,
    queue: Sender<Signal>,
}

#[derive(Default)]
struct Registry {
    /// Where the thread that passes signals on was started.
    relay: Option<Process>,
    /// The bits of the signals that have a handler.
    handled: u32,
    subscribers: Vec<Arc<Subscriber>>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { relay: None, handled: 0, subscribers: Vec::new() });

/// The bits of the signals that have come and not been passed on. The thread sleeps on it as a
/// futex: unlike a pipe, that cannot fill up, and the child of a `fork` has its own.
static PENDING: AtomicU32 = AtomicU32::new(0);

impl Signals {
    /// Subscribes to `signals`. It needs no runtime, and misses nothing that is sent once it returns.
    ///
    /// # Errors
    /// If no thread can be started.
    pub fn new(signals: impl IntoIterator<Item = Signal>) -> io::Result<Signals> {
        let wanted: Vec<_> = signals.into_iter().collect();
        #[cfg(feature = "sim")]
        if let Some(thread) = simulation::thread() {
            let signals = thread.global::<SimulatedSignals>();
            let mut registry = lock(&signals.0);
            wanted.iter().for_each(|signal| registry.handled |= signal.bit());
            return Ok(registry.subscribe(wanted));
        }
        let mut registry = lock(&REGISTRY);
        registry.ensure_relay()?;
        wanted.iter().try_for_each(|&signal| registry.handle(signal))?;
        Ok(registry.subscribe(wanted))
    }

    /// Waits for the next signal. Repeats of one that has not been read merge into it, so after
    /// [`Signal::Child`], look at every child. No kind is lost.
    ///
    /// # Cancellation
    /// The signal is kept for the next call.
    pub async fn recv(&self) -> Result<Signal, Cancelled> {
        while !simulation::is_simulated() && lock(&REGISTRY).ensure_relay().is_err() {
            sleep(RESTART_PAUSE).await?;
        }
        let signal = self.queue.recv().await?.expect("this keeps the sender");
        self.subscriber.unread.fetch_and(!signal.bit(), Ordering::AcqRel);
        Ok(signal)
    }
}

impl Registry {
    fn subscribe(&mut self, wanted: Vec<Signal>) -> Signals {
        let (sender, queue) = remote::channel(wanted.len().max(1));
        let subscriber = Arc::new(Subscriber { wanted, unread: AtomicU32::new(0), queue: sender });
        self.subscribers.retain(|subscriber| !subscriber.queue.is_closed());
        self.subscribers.push(subscriber.clone());
        Signals { queue, subscriber }
    }

    /// Starts the thread, unless this process has it.
    fn ensure_relay(&mut self) -> io::Result<()> {
        if !self.relay.is_some_and(Process::is_current) {
            affinity::spawn_unpinned("ringfence-signal", relay)?;
            self.relay = Some(Process::current());
        }
        Ok(())
    }

    fn handle(&mut self, signal: Signal) -> io::Result<()> {
        if self.handled & signal.bit() == 0 {
            let handler = move || {
                PENDING.fetch_or(signal.bit(), Ordering::AcqRel);
                futex::wake(&PENDING);
            };
            // SAFETY: the handler is an atomic and one system call, which are async-signal-safe. It
            // neither allocates nor panics, and the registry saves and restores `errno` around it.
            unsafe { signal_hook_registry::register(signal.number(), handler) }?;
            self.handled |= signal.bit();
        }
        Ok(())
    }
}

/// Passes signals on to the subscribers, for ever.
fn relay() {
    loop {
        futex::wait(&PENDING, 0);
        let pending = PENDING.swap(0, Ordering::AcqRel);
        // A copy, since sending wakes, and a waker is user code.
        let subscribers = lock(&REGISTRY).subscribers.clone();
        subscribers.iter().for_each(|subscriber| subscriber.offer(pending));
    }
}

impl Subscriber {
    /// Queues those of the signals with the bits `pending` that it wants.
    fn offer(&self, pending: u32) {
        for &signal in self.wanted.iter().filter(|signal| pending & signal.bit() != 0) {
            if self.unread.fetch_or(signal.bit(), Ordering::AcqRel) & signal.bit() == 0 {
                // One waker's panic must not end the signals of the whole process.
                Panic::contain(|| _ = self.queue.try_send(signal));
            }
        }
    }
}

/// The subscriptions of a simulated host's program.
#[cfg(feature = "sim")]
#[derive(Default)]
pub(crate) struct SimulatedSignals(Mutex<Registry>);

#[cfg(feature = "sim")]
impl SimulatedSignals {
    /// Returns false if the program has never subscribed to `signal`.
    pub(crate) fn deliver(&self, signal: Signal) -> bool {
        let subscribers = lock(&self.0).subscribers.clone();
        subscribers.iter().for_each(|subscriber| subscriber.offer(signal.bit()));
        lock(&self.0).handled & signal.bit() != 0
    }
}
