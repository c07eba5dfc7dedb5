//! Unix signals, as something to wait for.
//!
//! A handler writes each signal to a pipe, and one thread passes it on to the subscribers. No
//! signal has to be blocked, so it does not matter which threads were started first.

use crate::affinity;
use crate::context::Core;
use crate::error::{Cancelled, Panic};
use crate::lock::lock;
use crate::remote::{self, Receiver, Sender};
use socket2::SockRef;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;

/// Signals that a subscriber may leave unread. Further ones are dropped.
const BACKLOG: usize = 64;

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
    fn number(self) -> u8 {
        let number = match self {
            Signal::Hangup => libc::SIGHUP,
            Signal::Interrupt => libc::SIGINT,
            Signal::Quit => libc::SIGQUIT,
            Signal::Terminate => libc::SIGTERM,
            Signal::User1 => libc::SIGUSR1,
            Signal::User2 => libc::SIGUSR2,
            Signal::Child => libc::SIGCHLD,
        };
        number as u8
    }
}

/// A subscription to some signals. It is `Send + Sync`, and every subscription gets every signal
/// that it asked for.
///
/// From the first subscription on, a signal no longer has its default effect, even after all have
/// been dropped.
#[derive(Debug)]
pub struct Signals(Receiver<Signal>);

struct Subscriber {
    wanted: Vec<Signal>,
    queue: Sender<Signal>,
}

struct Registry {
    /// What the handlers write to. It is never closed.
    pipe: Option<&'static UnixStream>,
    handled: Vec<Signal>,
    subscribers: Vec<Arc<Subscriber>>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { pipe: None, handled: Vec::new(), subscribers: Vec::new() });

impl Signals {
    /// Subscribes to `signals`. It needs no runtime, and misses nothing that is sent once it returns.
    ///
    /// # Errors
    /// If no thread or descriptor is left, and in the simulator.
    pub fn new(signals: impl IntoIterator<Item = Signal>) -> io::Result<Signals> {
        Core::require_real("signals")?;
        let wanted: Vec<_> = signals.into_iter().collect();
        let mut registry = lock(&REGISTRY);
        wanted.iter().try_for_each(|&signal| registry.handle(signal))?;
        let (queue, receiver) = remote::channel(BACKLOG);
        registry.subscribers.retain(|subscriber| !subscriber.queue.is_closed());
        registry.subscribers.push(Arc::new(Subscriber { wanted, queue }));
        Ok(Signals(receiver))
    }

    /// Waits for the next signal. The kernel may merge those of one kind that come close together,
    /// and any that come while 64 are unread are dropped.
    ///
    /// # Cancellation
    /// The signal is kept for the next call.
    pub async fn recv(&self) -> Result<Signal, Cancelled> {
        Ok(self.0.recv().await?.expect("the registry keeps the sender while this lives"))
    }
}

impl Registry {
    fn handle(&mut self, signal: Signal) -> io::Result<()> {
        if self.handled.contains(&signal) {
            return Ok(());
        }
        let pipe = *self.pipe.insert(self.pipe.map_or_else(start_relay, Ok)?);
        let (number, flags) = (signal.number(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        let handler = move || _ = SockRef::from(pipe).send_with_flags(&[number], flags);
        // SAFETY: the handler is one call of `send`, which is async-signal-safe. It neither
        // allocates nor panics, and the registry saves and restores `errno` around it.
        unsafe { signal_hook_registry::register(number.into(), handler) }?;
        self.handled.push(signal);
        Ok(())
    }
}

/// Starts the thread that passes signals on, and returns what it listens to.
fn start_relay() -> io::Result<&'static UnixStream> {
    let (writer, reader) = UnixStream::pair()?;
    let unpin = affinity::unpinner();
    thread::Builder::new().name("ringfence-signal".to_owned()).spawn(move || {
        unpin();
        for number in io::BufReader::new(reader).bytes().map_while(Result::ok) {
            // A copy, since sending wakes, and a waker is user code.
            let subscribers = lock(&REGISTRY).subscribers.clone();
            for Subscriber { wanted, queue } in subscribers.iter().map(Arc::as_ref) {
                if let Some(&signal) = wanted.iter().find(|signal| signal.number() == number) {
                    // One waker's panic must not end the signals of the whole process.
                    Panic::contain(|| _ = queue.try_send(signal));
                }
            }
        }
    })?;
    Ok(Box::leak(Box::new(writer)))
}
