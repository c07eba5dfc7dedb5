//! Telling a server to stop, and what came of it.

use ringfence::remote::{self, Receiver, Sender};
use ringfence::signal::{Signal, Signals};
use ringfence::time::{now, sleep};
use ringfence::{CancelHandle, Cancelled, Local, Reason, Report, ReportKind, scope, task};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, mem};

/// How long a join may take before the log says that it is held up.
const SLOW_JOIN: Duration = Duration::from_secs(1);

/// The most reports that one [`Stopped`] holds.
const REPORT_LIMIT: usize = 1024;

/// Stops a [`Server`](crate::Server) from any thread, before it has started too, and tells whoever
/// holds it of the stop. Clones are the same handle.
///
/// ```
/// use ringfence_net::{Server, SharedPort};
///
/// let server = Server::new(SharedPort::bind(([127, 0, 0, 1], 0).into())?);
/// let stop = server.stop_handle();
/// std::thread::spawn(move || stop.stop());
/// assert!(server.serve(async |stream, _| stream.send_all("hello").await)?.is_clean());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct StopHandle(Arc<State>);

#[derive(Debug)]
struct State {
    /// Nothing is sent. The stop drops the sender, which wakes every receiver.
    running: (Mutex<Option<Sender<()>>>, Receiver<()>),
    asked_at: OnceLock<Instant>,
    accepting: CancelHandle,
    forced_at: OnceLock<Instant>,
    serving: CancelHandle,
    joined_at: Mutex<Option<Instant>>,
    forced: AtomicUsize,
    tokio_tasks_dropped: AtomicUsize,
    reports: Mutex<Vec<Report>>,
}

impl StopHandle {
    pub(super) fn new() -> StopHandle {
        let (sender, receiver) = remote::channel(1);
        StopHandle(Arc::new(State {
            running: (Mutex::new(Some(sender)), receiver),
            asked_at: OnceLock::new(),
            accepting: CancelHandle::new(),
            forced_at: OnceLock::new(),
            serving: CancelHandle::new(),
            joined_at: Mutex::default(),
            forced: AtomicUsize::new(0),
            tokio_tasks_dropped: AtomicUsize::new(0),
            reports: Mutex::default(),
        }))
    }

    /// Closes the listeners and starts the grace period. It does not wait for either.
    pub fn stop(&self) {
        self.0.asked_at.get_or_init(now);
        self.0.accepting.cancel_with(Reason::Shutdown);
        let sender = self.0.running.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        drop(sender);
    }

    /// Whether the server has been told to stop.
    #[must_use]
    pub fn is_stopping(&self) -> bool {
        self.0.asked_at.get().is_some()
    }

    /// Waits until the server has been told to stop, so that an event stream or a WebSocket can end
    /// by itself within the grace period.
    ///
    /// The future is `Send`, as axum and tonic demand, and must be polled on the thread that made it.
    ///
    /// # Cancellation
    /// Nothing is lost.
    pub fn stopping(&self) -> impl Future<Output = Result<(), Cancelled>> + Send + Unpin + use<> {
        let state = self.0.clone();
        Local::new(async move { state.running.1.recv().await.map(drop) })
    }

    /// Like [`stop`](Self::stop), but skips what is left of the grace period.
    pub fn stop_now(&self) {
        self.stop();
        self.0.forced_at.get_or_init(now);
        self.0.serving.cancel_with(Reason::Shutdown);
    }

    /// Cancelled when the grace period starts.
    pub(super) fn accepting(&self) -> &CancelHandle {
        &self.0.accepting
    }

    /// Cancelled when the grace period ends.
    pub(super) fn serving(&self) -> &CancelHandle {
        &self.0.serving
    }

    pub(super) fn note_closed(&self, connections: usize) {
        if self.0.forced_at.get().is_some() {
            self.0.forced.fetch_add(connections, Ordering::Relaxed);
        }
    }

    pub(super) fn note_report(&self, report: &Report) {
        if let ReportKind::TokioTasksDropped(count) = report.kind() {
            self.0.tokio_tasks_dropped.fetch_add(count, Ordering::Relaxed);
        } else if self.is_stopping() {
            let mut reports = self.0.reports.lock().unwrap_or_else(PoisonError::into_inner);
            // What was abandoned comes last and matters most, and a thread pool bounds it.
            if reports.len() < REPORT_LIMIT || report.kind() == ReportKind::Abandoned {
                reports.push(report.clone());
            }
        }
    }

    /// Acts on the signals and keeps the time of the grace period, until it is cancelled. It runs
    /// on a thread that serves nobody, so a busy core cannot delay it.
    pub(super) async fn watch(
        &self,
        signals: Option<&Signals>,
        grace: Duration,
    ) -> Result<(), Cancelled> {
        let watching = scope("watch").fail_fast(async |s| {
            if let Some(signals) = signals {
                s.spawn("signals", async {
                    let (first, at) = (signals.recv().await?, now());
                    self.stop();
                    while signals.recv().await? == first && now() - at < repeat_window(first) {}
                    self.stop_now();
                    Ok(())
                });
            }
            wait_for(self.accepting(), Duration::MAX).await?;
            log::info!(target: "ringfence", "stopping: open connections have {grace:?} to finish");
            wait_for(self.serving(), grace).await?;
            self.stop_now();
            sleep(SLOW_JOIN).await?;
            log::warn!(
                target: "ringfence",
                "still waiting for work that cannot be cancelled: a blocking job, a shield, a disk or tokio's tasks"
            );
            Ok(())
        });
        watching.await.map_err(|error| error.into_cause())
    }

    /// Called as each core's service scope returns. A hosted tokio's last second comes after that.
    pub(super) fn note_joined(&self) {
        let mut joined_at = self.0.joined_at.lock().unwrap_or_else(PoisonError::into_inner);
        *joined_at = Some(now());
    }

    /// Called when every core has ended.
    pub(super) fn conclude(&self) -> Stopped {
        let (state, now) = (&*self.0, now());
        let joined_at =
            state.joined_at.lock().unwrap_or_else(PoisonError::into_inner).unwrap_or(now);
        // A grace period that ended after every core had drained forced nothing.
        let (forced_at, end) = match state.forced_at.get() {
            Some(&forced_at) if forced_at < joined_at => (forced_at, now),
            _ => (joined_at, joined_at),
        };
        let reports = mem::take(&mut *state.reports.lock().unwrap_or_else(PoisonError::into_inner));
        let (abandoned, reports) =
            reports.into_iter().partition(|report| report.kind() == ReportKind::Abandoned);
        Stopped {
            forced: state.forced.load(Ordering::Relaxed),
            abandoned,
            reports,
            tokio_tasks_dropped: state.tokio_tasks_dropped.load(Ordering::Relaxed),
            drained_in: state.asked_at.get().map_or(Duration::ZERO, |&at| forced_at - at),
            joined_in: end - forced_at,
        }
    }
}

/// For how long a repeat of `signal` is the same request to stop. A supervisor such as `timeout`
/// signals its child and then the child's process group, so one request arrives twice.
fn repeat_window(signal: Signal) -> Duration {
    // Shorter than a person takes to press Ctrl-C again.
    Duration::from_millis(if signal == Signal::Interrupt { 100 } else { 250 })
}

/// Waits until `handle` is cancelled, or for `at_most`.
async fn wait_for(handle: &CancelHandle, at_most: Duration) -> Result<(), Cancelled> {
    let _ = scope("wait").cancel_on(handle).fail_fast(async |_| sleep(at_most).await).await;
    task::check_cancelled()
}

/// How a [`Server`](crate::Server) stopped. It prints as one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stopped {
    /// Connections that were still open when the grace period ended, and so were cancelled.
    pub forced: usize,
    /// Jobs that are still stuck on their threads, such as a name lookup that hangs.
    pub abandoned: Vec<Report>,
    /// What else was reported while it stopped, such as cleanup that overran. The first 1,024.
    pub reports: Vec<Report>,
    /// Tasks of hosted tokio runtimes that had not ended, and were dropped. Pools keep such tasks, so
    /// they do not make the stop unclean.
    pub tokio_tasks_dropped: usize,
    /// How much of the grace period was used.
    pub drained_in: Duration,
    /// From the end of the grace period until every core was joined. Zero if they ended within it.
    pub joined_in: Duration,
}

impl Stopped {
    /// Whether everything ended by itself within the grace period, the service scopes' children too.
    #[must_use]
    pub fn is_clean(&self) -> bool {
        self.forced == 0
            && self.joined_in.is_zero()
            && self.abandoned.is_empty()
            && self.reports.is_empty()
    }
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stopped after {:.1?}; connections forced: {}", self.drained_in, self.forced)?;
        if !self.joined_in.is_zero() {
            write!(f, "; joined in {:.1?}", self.joined_in)?;
        }
        if self.tokio_tasks_dropped > 0 {
            write!(f, "; tokio tasks dropped: {}", self.tokio_tasks_dropped)?;
        }
        self.abandoned.iter().try_for_each(|report| write!(f, "; {report}"))?;
        match self.reports.as_slice() {
            [] => Ok(()),
            [only] => write!(f, "; {only}"),
            [first, rest @ ..] => write!(f, "; {first} (and {} more reports)", rest.len()),
        }
    }
}
