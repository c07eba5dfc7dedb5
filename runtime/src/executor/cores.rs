//! One runtime on each CPU, under root scopes that stand or fall together.

use crate::context::simulation;
use crate::driver::choice::Driver;
use crate::error::{Causes, Failure, Fault, Hook, Reason, Report, ScopeError, Unclaimed, discard};
use crate::executor::{Agreement, Builder, Runtime};
use crate::remote::group::{CoreGroup, set_core_index};
use crate::scope::{CancelHandle, Scope, scope};
use crate::util::{OnDrop, affinity};
use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::{fmt, io, mem, panic, thread};

/// The name of each core's root scope.
const ROOT: &str = "core";

/// Starts a thread and a runtime for each core. All use the same driver: if one has to fall back to
/// epoll, all do.
///
/// ```
/// use ringfence::{Cores, core_index};
///
/// let indices = Cores::new().count(2).run(async |_| std::io::Result::Ok(core_index()))?;
/// assert_eq!(indices, [Some(0), Some(1)]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Cores {
    count: usize,
    pin: bool,
    runtime: Builder,
    #[cfg(feature = "tokio")]
    tokio: Option<bool>,
    inspectors: Vec<Hook>,
}

impl fmt::Debug for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cores")
            .field("count", &self.count)
            .field("pin", &self.pin)
            .field("runtime", &self.runtime)
            .finish_non_exhaustive()
    }
}

impl Default for Cores {
    fn default() -> Cores {
        Cores::new()
    }
}

impl Cores {
    /// All the [allowed](Self::allowed) cores, not pinned, with the default runtime settings.
    pub fn new() -> Cores {
        Cores {
            count: Cores::allowed(),
            pin: false,
            runtime: Builder::default(),
            #[cfg(feature = "tokio")]
            tokio: None,
            inspectors: Vec::new(),
        }
    }

    /// How many CPUs this process may use, by its affinity and its cgroup's quota. A pinned core
    /// gets the same answer as the thread that started it. In the simulator, the host's cores.
    #[must_use]
    pub fn allowed() -> usize {
        #[cfg(feature = "sim")]
        if let Some(thread) = simulation::thread() {
            return thread.world.cores(thread.host());
        }
        affinity::parallelism()
    }

    /// Runs this many cores: from 1 to 4,096, or to the allowed number if they are pinned.
    pub fn count(self, count: usize) -> Cores {
        Cores { count, ..self }
    }

    /// Whether each thread is tied to one of the allowed CPUs, in order (off by default).
    ///
    /// It suits a process that has those CPUs to itself. Threads and processes that your code
    /// starts on a pinned core inherit its one CPU; ringfence's own threads do not.
    pub fn pin(self, pin: bool) -> Cores {
        Cores { pin, ..self }
    }

    /// The settings of every core's runtime.
    pub fn runtime(self, runtime: Builder) -> Cores {
        Cores { runtime, ..self }
    }

    /// Whether each core [hosts tokio](Builder::tokio), whatever the runtime's settings say. Each
    /// tokio runtime goes on until every core's body has ended, since they may share a pool.
    #[cfg(feature = "tokio")]
    pub fn tokio(self, host: bool) -> Cores {
        Cores { tokio: Some(host), ..self }
    }

    /// Shows every [`Report`] to `inspect` too, on its way to the hook or the log.
    pub fn inspect_reports(mut self, inspect: impl Fn(&Report) + Send + Sync + 'static) -> Cores {
        self.inspectors.push(Arc::new(inspect));
        self
    }

    /// The runtime's settings, with the inspectors in front of its hook.
    fn inspected_runtime(&self) -> Builder {
        let (inspectors, hook) = (self.inspectors.clone(), self.runtime.hook.clone());
        let runtime = self.runtime.clone();
        #[cfg(feature = "tokio")]
        let runtime = self.tokio.into_iter().fold(runtime, Builder::tokio);
        runtime.on_report(move |report| {
            inspectors.iter().for_each(|inspect| inspect(report));
            report.send(hook.as_ref());
        })
    }

    /// Runs `body` in a fail-fast root scope on every core, and returns their values in the order
    /// of [`core_index`](crate::core_index). No body starts unless every core has, and a core whose
    /// body has ended still hosts [remote children](crate::remote::run_on) until all have.
    ///
    /// # Errors
    /// A failure on one core cancels and joins the others, and comes first in the error. A core
    /// that cannot start is a failure too.
    ///
    /// # Panics
    /// A panic on a core resumes here, after all have been joined.
    pub fn run<'env, T: Send, E: Send + From<io::Error> + 'env>(
        self,
        body: impl for<'s> AsyncFn(&'s Scope<'s, 'env, E>) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, ScopeError<E>> {
        self.run_beside(body, |_| {})
    }

    /// Like [`run`](Self::run), and meanwhile runs `watcher` on the calling thread, where no busy core
    /// can delay it. It is cancelled and joined when every core has ended.
    ///
    /// ```
    /// use ringfence::{Cores, remote};
    ///
    /// let (orders, inbox) = remote::channel(1);
    /// let watcher = async { _ = orders.send("stop").await };
    /// let cores = Cores::new().count(1);
    /// let got = cores.run_watched(watcher, async |_| std::io::Result::Ok(inbox.recv().await?))?;
    /// assert_eq!(got, [Some("stop")]);
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    /// As for `run`.
    ///
    /// # Panics
    /// As for `run`, and inside a runtime. A panic of `watcher` cancels the cores, and resumes here.
    pub fn run_watched<'env, T: Send, E: Send + From<io::Error> + 'env>(
        self,
        watcher: impl Future<Output = ()>,
        body: impl for<'s> AsyncFn(&'s Scope<'s, 'env, E>) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, ScopeError<E>> {
        // It does little I/O, so it is not worth a ring.
        let runtime = Runtime::builder().driver(Driver::Epoll).buffers(1).build();
        let runtime = runtime.map_err(not_started)?;
        // If it is going to panic, then before any core has started.
        runtime.block_on(async {});
        self.run_beside(body, |ended| {
            let watching = scope("watcher").cancel_on(ended).fail_fast(async |_| {
                watcher.await;
                io::Result::Ok(())
            });
            // It fails only by being cancelled.
            let _ = runtime.block_on(watching);
        })
    }

    /// `meanwhile` gets a handle that is cancelled when every core has ended.
    fn run_beside<'env, T: Send, E: Send + From<io::Error> + 'env>(
        self,
        body: impl for<'s> AsyncFn(&'s Scope<'s, 'env, E>) -> Result<T, E> + Sync,
        meanwhile: impl FnOnce(&CancelHandle),
    ) -> Result<Vec<T>, ScopeError<E>> {
        let roots = Roots { stop: CancelHandle::new(), first_failed: OnceLock::new() };
        let (running, ended) = (AtomicUsize::new(self.count), CancelHandle::new());
        let meanwhile = || {
            let stop_cores = OnDrop(|| roots.stop.cancel_with(Reason::Failure));
            meanwhile(&ended);
            mem::forget(stop_cores);
        };
        let results = self.cpus().and_then(|cpus| {
            let group = CoreGroup::new(cpus.len());
            let main = |index, runtime: Runtime| {
                let _ended = OnDrop(|| {
                    if running.fetch_sub(1, Ordering::AcqRel) == 1 {
                        ended.cancel();
                    }
                });
                // Dropped before that, since it waits for what is under way.
                let runtime = { runtime };
                // Another core's panic would drop it.
                Unclaimed(Some(runtime.block_on(group.host(index, roots.root(index, &body)))))
            };
            #[cfg(feature = "sim")]
            if let Some(caller) = simulation::thread() {
                let settings = self.inspected_runtime();
                return super::simulated::on_each_core(
                    &caller,
                    &settings,
                    cpus.len(),
                    main,
                    meanwhile,
                );
            }
            self.on_each_core(cpus, main, meanwhile)
        });
        let results = results.map_err(not_started)?;
        merge(
            results.into_iter().filter_map(|mut it| it.0.take()).collect(),
            roots.first_failed.get().copied(),
        )
    }

    /// Starts every core, and if all have started, runs `main` on each and `meanwhile` on this thread.
    ///
    /// Each thread votes with the driver that it got, and sends its error if it has one. A channel
    /// ends when every thread has dropped its sender, so one that fails early holds nobody up.
    fn on_each_core<T: Send>(
        &self,
        cpus: Vec<Option<usize>>,
        main: impl Fn(usize, Runtime) -> T + Sync,
        meanwhile: impl FnOnce(),
    ) -> io::Result<Vec<T>> {
        let all_started = &OnceLock::new();
        let (main, settings) = (&main, &self.inspected_runtime().one_of(cpus.len()));
        let agreement = &Agreement::default();
        thread::scope(|threads| {
            let (vote, votes) = mpsc::channel();
            let (complain, complaints) = mpsc::channel();
            let spawned = cpus.into_iter().enumerate().map(|(index, cpu)| {
                let (complain, vote) = (complain.clone(), vote.clone());
                let unpin = affinity::unpinner();
                thread::Builder::new().name(format!("ringfence-{index}")).spawn_scoped(
                    threads,
                    move || {
                        unpin();
                        set_core_index(index);
                        let runtime = cpu
                            .map_or(Ok(()), affinity::pin_to)
                            .and_then(|()| agreement.build(settings, vote));
                        let runtime = runtime.map_err(|error| complain.send(error)).ok();
                        drop(complain);
                        runtime.filter(|_| *all_started.wait()).map(|runtime| main(index, runtime))
                    },
                )
            });
            let spawned: io::Result<Vec<_>> =
                spawned.collect::<io::Result<_>>().map_err(affinity::no_thread);
            drop((complain, vote));
            agreement.settle(votes);
            let started =
                spawned.and_then(|spawned| complaints.iter().next().map_or(Ok(spawned), Err));
            all_started.get_or_init(|| started.is_ok());
            let started = started?;
            meanwhile();
            let joined: Vec<_> = started.into_iter().map(|thread| thread.join()).collect();
            Ok(joined
                .into_iter()
                .filter_map(|joined| joined.unwrap_or_else(|payload| panic::resume_unwind(payload)))
                .collect())
        })
    }

    /// The CPU to pin each core to.
    fn cpus(&self) -> io::Result<Vec<Option<usize>>> {
        let is_simulated = simulation::is_simulated();
        if !is_simulated {
            self.runtime.require_real()?;
        }
        let most = if self.pin { Cores::allowed() } else { 4096 };
        if !(1..=most).contains(&self.count) {
            let remedy = if self.pin && self.count > 0 { ", or turn pinning off" } else { "" };
            let message =
                format!("cannot run {} cores here: choose from 1 to {most}{remedy}", self.count);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        if !self.pin || is_simulated {
            return Ok(vec![None; self.count]);
        }
        Ok(affinity::allowed()?.take(self.count).map(Some).collect())
    }
}

fn not_started<E: From<io::Error>>(error: io::Error) -> ScopeError<E> {
    ScopeError::single(Failure::silent(ROOT, Fault::Error(error.into())))
}

/// What ties the root scopes together.
struct Roots {
    stop: CancelHandle,
    first_failed: OnceLock<usize>,
}

impl Roots {
    async fn root<'env, T, E: 'env>(
        &self,
        index: usize,
        body: &impl for<'s> AsyncFn(&'s Scope<'s, 'env, E>) -> Result<T, E>,
    ) -> Result<T, ScopeError<E>> {
        // The others are told at the failure, and not after this core's join.
        let fail = || {
            self.first_failed.get_or_init(|| index);
            self.stop.cancel_with(Reason::Failure);
        };
        let unless_ok = |ok: &Cell<bool>| {
            if !ok.get() {
                fail();
            }
        };
        let (body_ok, scope_ok) = (Cell::new(false), Cell::new(false));
        let _scope = OnDrop(|| unless_ok(&scope_ok));
        let on_failure = |failure: Failure<E>| {
            if !matches!(failure.peek(), Fault::Skipped(_)) {
                fail();
            }
            ControlFlow::Break(failure)
        };
        let root = scope(ROOT).cancel_on(&self.stop).supervise(on_failure, async |s| {
            let _body = OnDrop(|| unless_ok(&body_ok));
            body(s).await.inspect(|_| body_ok.set(true))
        });
        root.await.inspect(|_| scope_ok.set(true))
    }
}

/// All the values, or all the errors as one, with those of core `first` in front.
fn merge<T, E>(
    mut results: Vec<Result<T, ScopeError<E>>>,
    first: Option<usize>,
) -> Result<Vec<T>, ScopeError<E>> {
    let Some(first) = first else { return results.into_iter().collect() };
    results[..=first].rotate_right(1);
    let mut all = Causes::default();
    for ScopeError(causes) in results.into_iter().filter_map(|it| it.map(discard).err()) {
        all.failures.extend(causes.failures);
        all.after_cancel.extend(causes.after_cancel);
        all.cleanup.extend(causes.cleanup);
        all.cancelled = all.cancelled.or(causes.cancelled);
    }
    all.cancelled = all.cancelled.filter(|_| all.failures.is_empty() && all.cleanup.is_empty());
    Err(ScopeError(Box::new(all)))
}
