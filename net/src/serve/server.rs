//! Serving on every core until told to stop.

use super::acceptor::Shared;
use super::listener::{NO_ADDR, Source};
use super::{Acceptor, Connection, Listener, StopHandle, Stopped, limit};
use crate::{SharedPort, TcpListener};
use ringfence::remote::watch;
use ringfence::signal::{Signal, Signals};
use ringfence::{Cores, Fault, Scope, ScopeError, Spawner, core_count, scope};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, io};

/// A TCP or Unix socket server on every core, which stops gracefully.
///
/// A new connection goes to the core that has the fewest, unless that is saturated and another is not.
///
/// When it is told to stop, it closes its listeners, tells the handlers, and lets them finish. At
/// the end of the grace period it cancels what is left with
/// [`Reason::Shutdown`](ringfence::Reason::Shutdown). It returns when every core has been joined.
///
/// ```
/// use ringfence_net::{Server, SharedPort};
///
/// let server = Server::new(SharedPort::bind("127.0.0.1:0".parse()?)?).stop_on_signals()?;
/// # server.stop_handle().stop();
/// let stopped = server.serve(async |stream, connection| {
///     let pool = connection.pool();
///     while let Some(buf) = stream.recv(pool).await? {
///         stream.send_all(buf).await?;
///     }
///     Ok(())
/// })?;
/// println!("{stopped}");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a server does nothing until `serve` is called"]
pub struct Server<L = TcpListener> {
    source: Source,
    addr: SocketAddr,
    listener: PhantomData<fn() -> L>,
    cores: Cores,
    #[cfg(feature = "tokio")]
    tokio: Option<bool>,
    /// `None` leaves it to the limit on descriptors.
    max_connections: Option<usize>,
    grace: Duration,
    signals: Option<Signals>,
    stop: StopHandle,
    on_core_start: Vec<Box<CoreStart>>,
}

type CoreStart = dyn Fn(&Spawner) -> io::Result<()> + Send + Sync;

impl Server {
    /// A server on `port`, with all the allowed cores.
    pub fn new(port: SharedPort) -> Server {
        Server::with_source(port.local_addr(), Source::Port(port))
    }

    /// The address that it listens on.
    #[must_use]
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// How many connections fit the process's limit on descriptors, if each needs `descriptors_each`,
    /// its own included. It leaves out those that are open, and a few for each core. It is at least 1.
    #[must_use]
    pub fn connections_that_fit(descriptors_each: usize) -> usize {
        limit::capacity(descriptors_each)
    }
}

impl<L: Listener> Server<L> {
    /// A server on a listener that exists: a [`UnixListener`](crate::UnixListener), or one that was
    /// inherited, as from systemd. All cores accept from it.
    /// A stop closes only this process's hold on it.
    ///
    /// # Errors
    /// If no descriptor is free.
    pub fn from_listener(listener: L) -> io::Result<Self> {
        let addr = listener.as_ref().local_addr()?.as_ip().unwrap_or(NO_ADDR);
        Ok(Server::with_source(addr, Source::OneListener(listener.as_ref().try_clone_fd()?)))
    }

    fn with_source(addr: SocketAddr, source: Source) -> Self {
        Server {
            source,
            addr,
            listener: PhantomData,
            cores: Cores::new(),
            #[cfg(feature = "tokio")]
            tokio: None,
            max_connections: None,
            grace: Duration::from_secs(10),
            signals: None,
            stop: StopHandle::new(),
            on_core_start: Vec::new(),
        }
    }

    /// The cores to run on, and their runtimes' settings.
    pub fn cores(self, cores: Cores) -> Self {
        Server { cores, ..self }
    }

    /// Whether each core [hosts tokio](ringfence::Builder::tokio), whatever its `cores` say.
    #[cfg(feature = "tokio")]
    pub fn tokio(self, host: bool) -> Self {
        Server { tokio: Some(host), ..self }
    }

    /// The most handlers that run at once, on all cores together (at least 1). At the limit each
    /// core holds one more connection, and the rest wait in the kernel's backlog.
    ///
    /// The default is 10,000, or the [`connections_that_fit`](Server::connections_that_fit) for two descriptors each if that is
    /// less, so that every handler can open a file or another connection.
    pub fn max_connections(self, max_connections: usize) -> Self {
        Server { max_connections: Some(max_connections), ..self }
    }

    /// How long open connections may go on once it is told to stop (10 seconds by default).
    pub fn grace(self, grace: Duration) -> Self {
        Server { grace, ..self }
    }

    /// Stops on `SIGTERM` or `SIGINT`, and skips the grace period on a second one. They are caught
    /// from this call on.
    ///
    /// A repeat of `SIGTERM` within 250 ms, or of `SIGINT` within 100 ms, is not a second one:
    /// `timeout` and other supervisors deliver one request twice.
    ///
    /// # Errors
    /// As for [`Signals::new`].
    pub fn stop_on_signals(self) -> io::Result<Self> {
        Ok(Server { signals: Some(Signals::new([Signal::Terminate, Signal::Interrupt])?), ..self })
    }

    /// Calls `start` on each core before it serves, to give its service scope work that has nothing
    /// to do with the handler, such as an admin listener. An error stops the server.
    pub fn on_core_start(
        mut self,
        start: impl Fn(&Spawner) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.on_core_start.push(Box::new(start));
        self
    }

    /// A handle that stops it from any thread.
    #[must_use]
    pub fn stop_handle(&self) -> StopHandle {
        self.stop.clone()
    }

    /// Runs `handler` for each connection, and blocks the calling thread until the server has
    /// stopped.
    ///
    /// A handler's error or panic is logged, and costs only its connection. When descriptors run
    /// out, accepting is tried again every 20 ms.
    ///
    /// # Errors
    /// If a setting is out of range, or a core or a listener cannot start.
    ///
    /// # Panics
    /// Inside a runtime.
    pub fn serve(
        self,
        handler: impl AsyncFn(L::Stream, Connection<'_>) -> io::Result<()> + Sync,
    ) -> io::Result<Stopped> {
        self.serve_with(async |acceptor, _| acceptor.serve(&handler).await)
    }

    /// Like [`serve`](Self::serve), with set-up on each core. `each_core` makes what that core's
    /// handlers borrow, and then calls [`Acceptor::serve`].
    ///
    /// Its scope is the core's service scope. Ordinary children of it get the grace period as
    /// connections do, and background children are cancelled as soon as all else has ended.
    ///
    /// # Errors
    /// A failure in that scope, or of its cleanup, cancels every core at once and is returned.
    ///
    /// # Panics
    /// Inside a runtime, and with a panic from that scope.
    pub fn serve_with<'env>(
        self,
        each_core: impl for<'s> AsyncFn(Acceptor<L>, &'s Scope<'s, 'env, io::Error>) -> io::Result<()>
        + Sync,
    ) -> io::Result<Stopped> {
        let Server { source, cores, max_connections, grace, signals, stop, on_core_start, .. } =
            self;
        #[cfg(feature = "tokio")]
        let cores = self.tokio.into_iter().fold(cores, Cores::tokio);
        let is_shared = matches!(source, Source::OneListener(_));
        let source = Mutex::new(Some(source));
        let max_connections =
            max_connections.unwrap_or_else(|| Server::connections_that_fit(2).min(10_000));
        let shared = Arc::new(Shared::new(max_connections, stop.clone())?);
        let (listening, all_listen) = (AtomicUsize::new(0), watch::channel(false).0);
        let reports = stop.clone();
        let cores = cores.inspect_reports(move |report| reports.note_report(report));
        let watcher = async { _ = stop.watch(signals.as_ref(), grace).await };
        let served = cores.run_watched(watcher, async |_| {
            // No core accepts before all listen, or it could use up the descriptors first.
            let source = || source.lock().unwrap_or_else(PoisonError::into_inner);
            let listener = source().as_ref().expect("it stays until all listen").listener();
            if Some(listening.fetch_add(1, Ordering::AcqRel) + 1) == core_count() {
                all_listen.send(true);
            }
            all_listen.subscribe().wait_for(|&all| all).await?;
            // Or it would go on listening after the cores have closed theirs.
            source().take();
            let listener = listener?;
            let service = scope("server").cancel_on(stop.serving()).fail_fast(async |s| {
                on_core_start.iter().try_for_each(|start| start(&s.spawner()))?;
                let acceptor = Acceptor::new(listener, is_shared, shared.clone(), grace);
                // Boxed, or a handler's future could nest too deeply for the compiler.
                Box::pin(each_core(acceptor, s)).await
            });
            let ended = service.await;
            stop.note_joined();
            ended.or_else(unless_forced)
        });
        served.map_err(ScopeError::into_cause)?;
        Ok(stop.conclude())
    }
}

impl<L> fmt::Debug for Server<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("source", &self.source)
            .field("cores", &self.cores)
            .finish_non_exhaustive()
    }
}

/// Being cancelled, and cleanup that overran, are ways to stop. They show in [`Stopped`].
fn unless_forced(error: ScopeError<io::Error>) -> io::Result<()> {
    let mut cleanup = error.cleanup_failures().iter();
    if error.failures().is_empty() && cleanup.all(|it| matches!(it.fault(), Fault::Overrun(_))) {
        return Ok(());
    }
    Err(error.into())
}
