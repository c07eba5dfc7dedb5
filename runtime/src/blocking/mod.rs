//! Running code that blocks, on threads that are not cores.

mod pool;
#[cfg(feature = "sim")]
mod simulated;

pub use pool::ThreadPool;

use crate::context::Core;
use crate::context::job::{self, Job, Promise};
use crate::error::{Cancelled, Panic};
use crate::task::cancellable;
use crate::tree::{NodePtr, Stop};
use std::io;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// Runs `job` on another thread, and shows it in the task tree as `name`.
///
/// The process shares 128 threads for this, and further jobs queue. Use a [`ThreadPool`] for
/// another limit.
///
/// ```
/// # ringfence::Runtime::new()?.block_on(async {
/// let sum = ringfence::blocking("sum", |stop| {
///     (0..1000).try_fold(0, |sum, n| stop.check().map(|()| sum + n))
/// });
/// assert_eq!(sum.await??, 499_500);
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
/// If it is cancelled. `WouldBlock` if the system allows no more threads.
///
/// # Cancellation
/// A job that is still queued never starts. One that runs cannot be stopped: its [`StopFlag`] is
/// raised, and its scope waits for it, even if this future is dropped. If it saw the flag, this
/// fails and the job's value is dropped. Otherwise the value stands.
///
/// # Panics
/// The job's panic resumes here.
pub fn blocking<T: Send + 'static>(
    name: &'static str,
    job: impl FnOnce(&StopFlag) -> T + Send + 'static,
) -> impl Future<Output = io::Result<T>> {
    static SHARED: ThreadPool = ThreadPool::new("ringfence-job", 128);
    SHARED.run(name, job)
}

/// Tells a [`blocking`] job that it is no longer wanted.
#[derive(Debug)]
pub struct StopFlag {
    why: OnceLock<Cancelled>,
    seen: AtomicBool,
}

impl StopFlag {
    /// Fails once the job's scope is cancelled or its future is dropped. The job then counts as cut
    /// short, whatever it returns.
    pub fn check(&self) -> Result<(), Cancelled> {
        #[cfg(feature = "sim")]
        crate::driver::sim::Thread::current().inspect(|thread| thread.work());
        let Some(&why) = self.why.get() else { return Ok(()) };
        self.seen.store(true, Ordering::Relaxed);
        Err(why)
    }
}

/// A job's flag, and its place in the queue.
struct Control {
    flag: StopFlag,
    pool: &'static ThreadPool,
    /// What takes the pool's place on a simulated host.
    #[cfg(feature = "sim")]
    simulated: Option<Arc<simulated::Pool>>,
    ticket: u64,
}

impl Stop for Control {
    fn stop(&self, why: Cancelled) {
        self.flag.why.get_or_init(|| why);
        #[cfg(feature = "sim")]
        self.simulated.iter().for_each(|pool| pool.withdraw(self.ticket));
        self.pool.withdraw(self.ticket);
    }
}

/// A struct, because the order in which a closure drops what it holds is not specified.
struct Work<F, T> {
    code: F,
    control: Arc<Control>,
    promise: Promise<T>,
}

impl<F: FnOnce(&StopFlag) -> T, T> Work<F, T> {
    fn run(self) {
        let Work { code, control, promise } = self;
        promise.fulfil(Panic::catch(|| code(&control.flag)));
    }
}

impl ThreadPool {
    /// Like [`blocking`], on this pool.
    ///
    /// # Errors
    /// As for `blocking`.
    ///
    /// # Cancellation
    /// As for `blocking`.
    ///
    /// # Panics
    /// The job's panic resumes here.
    pub async fn run<T: Send + 'static>(
        &'static self,
        name: &'static str,
        job: impl FnOnce(&StopFlag) -> T + Send + 'static,
    ) -> io::Result<T> {
        let core = job::admit().await?;
        let parent = core.node();
        let (job, control) = self.start(core, parent, name, Duration::MAX, job)?;
        let value = job.end().await.filter(|_| !control.flag.seen.load(Ordering::Relaxed));
        value.ok_or_else(|| job.check().expect_err("only its scope stops a held job").into())
    }

    /// Runs a call that can hang and cannot be interrupted, such as a name lookup, without holding
    /// up the caller's deadline.
    ///
    /// The job belongs to the core's root, and not to the caller's scope. It keeps its thread until
    /// it ends, so give such jobs a pool of their own. At its end,
    /// [`block_on`](crate::Runtime::block_on) waits up to `grace` for the job. Then it abandons it,
    /// and reports that as [`Abandoned`](crate::ReportKind::Abandoned).
    ///
    /// # Errors
    /// As for [`blocking`].
    ///
    /// # Cancellation
    /// Fails at once. A job that is still queued never starts, and the value of one that runs is
    /// dropped.
    ///
    /// # Panics
    /// The job's panic resumes here, or is reported if this no longer waits.
    pub async fn run_abandonable<T: Send + 'static>(
        &'static self,
        name: &'static str,
        grace: Duration,
        job: impl FnOnce(&StopFlag) -> T + Send + 'static,
    ) -> io::Result<T> {
        let core = job::admit().await?;
        let (job, _) = self.start(core.clone(), core.root(), name, grace, job)?;
        Ok(cancellable(name, job.end()).await?.expect("nothing stops a held job of the root"))
    }

    fn start<T: Send + 'static>(
        &'static self,
        core: Rc<Core>,
        parent: NodePtr,
        name: &'static str,
        grace: Duration,
        code: impl FnOnce(&StopFlag) -> T + Send + 'static,
    ) -> io::Result<(Job<T>, Arc<Control>)> {
        #[cfg(feature = "sim")]
        let thread = core.clock.thread().cloned();
        let flag = StopFlag { why: OnceLock::new(), seen: AtomicBool::new(false) };
        let control = Arc::new(Control {
            flag,
            pool: self,
            #[cfg(feature = "sim")]
            simulated: thread.as_ref().map(|thread| simulated::Pool::of(self, thread)),
            ticket: self.ticket(),
        });
        let (job, promise) = Job::start(core, parent, name, grace, control.clone());
        let work = Work { code, control: control.clone(), promise };
        let work = Box::new(move || work.run());
        #[cfg(feature = "sim")]
        if let Some((pool, thread)) = control.simulated.as_ref().zip(thread) {
            pool.submit(&thread, control.ticket, work);
            return Ok((job, control));
        }
        self.submit(control.ticket, work)?;
        Ok((job, control))
    }
}
