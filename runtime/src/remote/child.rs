//! A child on another core: a job on its parent's core, and a scope on its host.

use super::{Receiver, Sender, channel};
use crate::context::{Core, OnDrop};
use crate::error::{Cancelled, Causes, Failure, Fault, Panic, Reason, ScopeError};
use crate::job::{self, Job, Promise};
use crate::scope::{CancelHandle, Scope, ScopeBuilder, scope};
use crate::time;
use crate::tree::Stop;
use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::ops::ControlFlow;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

type Doors = Arc<[Sender<Box<dyn Guest>>]>;
type Queue = Receiver<Box<dyn Guest>>;

thread_local! {
    /// The way to each core, on the threads of [`Cores`](crate::Cores).
    static DOORS: RefCell<Option<Doors>> = const { RefCell::new(None) };
}

/// Runs `body` in a fail-fast scope called `name` on the core with this
/// [index](crate::core_index), as a child of the caller's scope.
///
/// The scope there has the caller's deadline, and is cancelled with the caller. To go on
/// meanwhile, [`spawn`](Scope::spawn) this future.
///
/// ```
/// use ringfence::{Cores, core_index, remote::run_on};
///
/// let hosts = Cores::new().count(2).pin(false).run(async |_| {
///     let child = run_on(1, "where", async |_| std::io::Result::Ok(core_index()));
///     child.await.map_err(|error| error.into_cause())
/// })?;
/// assert_eq!(hosts, [Some(1), Some(1)]);
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
/// Those of the scope. It also fails if there is no such core, and outside [`Cores`](crate::Cores).
///
/// # Cancellation
/// The child is cancelled for the same reason, and this returns once it has been joined. If this
/// future is dropped, the child is cancelled and the caller's scope waits for it.
///
/// # Panics
/// The child's panic resumes here.
pub async fn run_on<T: Send + 'static, E: From<io::Error> + Send + 'static>(
    core: usize,
    name: &'static str,
    body: impl for<'s> AsyncFnOnce(&'s Scope<'s, 'static, E>) -> Result<T, E> + Send + 'static,
) -> Result<T, ScopeError<E>> {
    let home = job::admit().await?;
    let child = start(&home, core, name, body).map_err(|error| failed_to_start(name, error))?;
    let left = || Err(Cancelled::new(Reason::Shutdown, name).into());
    child.end().await.unwrap_or_else(left).map_err(|mut error| {
        // The child can see an inherited deadline pass before this core does, so look at both.
        if let Some(cancelled) = &mut error.0.cancelled {
            *cancelled = child.check().and(home.check()).err().unwrap_or(*cancelled);
        }
        if !error.failures().is_empty() {
            home.tree(|tree| tree.blame(home.node()));
        }
        error
    })
}

/// Where every remote child starts. All that it inherits from its parent is read here.
fn start<T: Send + 'static, E: Send + 'static>(
    home: &Rc<Core>,
    core: usize,
    name: &'static str,
    body: impl for<'s> AsyncFnOnce(&'s Scope<'s, 'static, E>) -> Result<T, E> + Send + 'static,
) -> io::Result<Job<Result<T, ScopeError<E>>>> {
    Core::require_real("other cores")?;
    let doors = doors().unwrap_or_default();
    let door = doors.get(core).ok_or_else(|| {
        let message = match doors.len() {
            0 => "there are no other cores: run this under `Cores`".to_owned(),
            count => format!("there is no core {core}: choose from 0 to {}", count - 1),
        };
        io::Error::new(io::ErrorKind::InvalidInput, message)
    })?;

    let (parent, handle) = (home.node(), CancelHandle::new());
    let scope = time::deadline()
        .into_iter()
        .fold(scope(name).cancel_on(&handle).continuing(home), |s, at| s.deadline(at));

    let (job, promise) = Job::start(home.clone(), parent, name, Duration::MAX, Arc::new(handle));
    // If the host has left, the child is dropped, and that ends the job.
    let _ = door.try_send(Box::new(Child { scope, body, promise }));
    Ok(job)
}

/// The error of a scope on another thread that could not be started.
pub(crate) fn failed_to_start<E: From<io::Error>>(
    name: &'static str,
    error: io::Error,
) -> ScopeError<E> {
    let failures = vec![Failure::new(name, Fault::Error(error.into()))];
    ScopeError(Box::new(Causes { failures, ..Causes::default() }))
}

impl Stop for CancelHandle {
    fn stop(&self, why: Cancelled) {
        self.post(why.reason());
    }
}

/// A child on its way to its host.
trait Guest: Send {
    fn run(self: Box<Self>) -> Pin<Box<dyn Future<Output = Result<(), Cancelled>>>>;
}

struct Child<B, T, E> {
    scope: ScopeBuilder,
    body: B,
    promise: Promise<Result<T, ScopeError<E>>>,
}

impl<B, T: Send + 'static, E: Send + 'static> Guest for Child<B, T, E>
where
    B: for<'s> AsyncFnOnce(&'s Scope<'s, 'static, E>) -> Result<T, E> + Send + 'static,
{
    fn run(self: Box<Self>) -> Pin<Box<dyn Future<Output = Result<(), Cancelled>>>> {
        Box::pin(async move {
            let Child { promise, scope, body } = *{ self };
            promise.fulfil(catch(scope.fail_fast(body)).await);
            Ok(())
        })
    }
}

async fn catch<F: Future>(future: F) -> Result<F::Output, Panic> {
    let mut future = pin!(future);
    poll_fn(|cx| match Panic::catch(|| future.as_mut().poll(cx)) {
        Ok(polled) => polled.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    })
    .await
}

pub(crate) fn core_count() -> Option<usize> {
    doors().map(|doors| doors.len())
}

fn doors() -> Option<Doors> {
    DOORS.try_with(|doors| doors.borrow().clone()).ok()?
}

/// The cores of one group, as hosts to each other's children.
pub(crate) struct Hosts {
    doors: Doors,
    /// Each host takes its own, so that a child which comes after it has left is turned away.
    guests: Mutex<Vec<Option<Queue>>>,
    /// Root scopes that have not ended, and so may yet start a child anywhere.
    running: AtomicUsize,
    all_ended: CancelHandle,
}

impl Hosts {
    pub(crate) fn new(count: usize) -> Hosts {
        // Each guest in a queue is a leaf that its parent waits for, which is what bounds them.
        let queues = (0..count).map(|_| channel(usize::MAX));
        let (doors, guests): (Vec<_>, Vec<_>) = queues.map(|(door, q)| (door, Some(q))).unzip();
        let guests = Mutex::new(guests);
        Hosts { doors: doors.into(), guests, running: count.into(), all_ended: CancelHandle::new() }
    }

    /// Runs a core's `root`, and beside it the children that come, until every core's has ended.
    pub(crate) async fn host<T>(&self, index: usize, root: impl Future<Output = T>) -> T {
        DOORS.set(Some(self.doors.clone()));
        let _doors = OnDrop(|| drop(DOORS.take()));
        let queue = job::lock(&self.guests)[index].take().expect("each core hosts once");
        let scope = scope("guests").cancel_on(&self.all_ended);
        let guests = scope.supervise(
            |_| ControlFlow::Continue(()),
            async |s| {
                while let Some(guest) = queue.recv().await? {
                    s.spawn("guest", guest.run());
                }
                Ok(())
            },
        );
        let (mut root, mut guests) = (pin!(catch(root)), pin!(guests));
        let (mut outcome, mut hosting) = (None, true);
        let outcome = poll_fn(|cx| {
            if outcome.is_none()
                && let Poll::Ready(ended) = root.as_mut().poll(cx)
            {
                outcome = Some(ended);
                if self.running.fetch_sub(1, Ordering::AcqRel) == 1 {
                    self.all_ended.cancel_with(Reason::Shutdown);
                }
            }
            hosting = hosting && guests.as_mut().poll(cx).is_pending();
            outcome.take_if(|_| !hosting).map_or(Poll::Pending, Poll::Ready)
        });
        outcome.await.unwrap_or_else(|panic| panic.resume())
    }
}
